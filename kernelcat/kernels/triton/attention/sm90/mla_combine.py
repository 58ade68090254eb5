"""The kernel that merges the MLA kernels' partial results (see `mla_partials`)."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch, load_record
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.layout import QueryRows
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.sm90 import mla_partials, mla_pieces
from kernelcat.kernels.triton.attention.sm90.mla_partials import Partials, Running, merging_layout
from kernelcat.kernels.triton.attention.sm90.mla_results import split_partials, split_place
from kernelcat.kernels.triton.common.lse import pivot
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads

# A deep block folds up to so many partial results by shorter code, which saves a short call half a microsecond.
_FEW = tl.constexpr(6)


class MergeConstants(NamedTuple):
    """This kernel's own part of `C`: the shape of the block that a program merges at a time."""

    merge_rows: int
    merge_width: int  # columns
    merge_run: int  # of those, for each thread
    merge_depth: int  # partial results that a thread loads at a time
    merge_ways: int = 1  # threads that deal out a row's partial results, which changes the order of their sum


class _Rows(NamedTuple):
    """The rows `first .. last` of a request that has `tokens` queries from `first_row`.

    Its `count` partial results lie `stride` places apart from `place` on, but the first `skip` places further. If
    `head` is not negative, a running result from that place on comes before them.
    """

    first: tl.tensor
    last: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor
    count: tl.tensor
    place: tl.tensor
    stride: tl.tensor
    skip: tl.tensor
    head: tl.tensor


@jit
def _gathered(running: Running, WAYS: tl.constexpr) -> Running:
    """Each so many neighbouring rows as one."""
    ROWS: tl.constexpr = running.sums.shape[0] // WAYS
    sums = running.sums.reshape([ROWS, WAYS, running.sums.shape[1]])
    NUMBERS: tl.constexpr = gl.SliceLayout(2, sums.type.layout)
    each = gl.convert_layout(running.largest.reshape([ROWS, WAYS]), NUMBERS)
    largest = gl.max(each, 1)
    weights = tl.exp(each - pivot(largest)[:, None])
    total = gl.sum(gl.convert_layout(running.total.reshape([ROWS, WAYS]), NUMBERS) * weights, 1)
    sums = gl.sum(sums * weights[:, :, None], 1)
    LAYOUT: tl.constexpr = gl.SliceLayout(1, sums.type.layout)
    return Running(sums, gl.convert_layout(largest, LAYOUT), gl.convert_layout(total, LAYOUT))


@jit
def _folded(
    running: Running,
    partials: Partials,
    rows: _Rows,
    half: tl.tensor,
    column: tl.tensor,
    DEPTH: tl.constexpr,
    C: tl.constexpr,
) -> Running:
    """With the partial results of each `half` of a row, which counts within the request."""
    way, live = gl.arange(0, half.shape[0], half.type.layout) % C.merge_ways, half < 2 * rows.last
    for start in range(0, rows.count, C.merge_ways * DEPTH):
        loaded: tl.tuple = ()
        for i in gl.static_range(DEPTH):
            index = start + i * C.merge_ways + way
            place = rows.place + index * rows.stride + half + (gl.where(index == 0, rows.skip, 0) if i == 0 else 0)
            loaded += (mla_partials.load_partial(partials, place, live & (index < rows.count), column, C),)
        for i in gl.static_range(0, DEPTH, 2):
            if start + i * C.merge_ways < rows.count:
                running = mla_partials.fold(mla_partials.fold(running, loaded[i]), loaded[i + 1])
    return running


@jit
def _merge_block(
    output: Output, partials: Partials, rows: _Rows, first: tl.tensor, part: tl.tensor, C: tl.constexpr
) -> None:
    """The rows from `first`, in that `part` of their columns."""
    PARTS: tl.constexpr = C.v_tile // 2 // C.merge_width
    LAYOUT: tl.constexpr = merging_layout(4, C.merge_width, C.merge_run)
    column = part % PARTS * C.merge_width + gl.arange(0, C.merge_width, gl.SliceLayout(0, LAYOUT))
    row = first + gl.arange(0, C.merge_rows * C.merge_ways, gl.SliceLayout(1, LAYOUT)) // C.merge_ways
    half = 2 * row + part // PARTS
    if C.invariant:
        has_head = (row < rows.last) & (rows.head >= 0)
        running = mla_partials.load_running(partials, rows.head + 2 * half, has_head, column, C)
    else:
        running = mla_partials.nothing_folded(C.merge_rows * C.merge_ways, C.merge_width, LAYOUT)
    if C.merge_depth > 2 * _FEW and rows.count <= _FEW:
        running = _folded(running, partials, rows, half, column, _FEW, C)
    else:
        running = _folded(running, partials, rows, half, column, C.merge_depth, C)
    values, lse = mla_partials.finished(_gathered(running, C.merge_ways) if C.merge_ways > 1 else running)
    row = first + gl.arange(0, C.merge_rows, gl.SliceLayout(1, values.type.layout))
    kv_head = 0 if C.kv_heads == 1 else row // (rows.tokens * C.group)
    token, head = row // C.group - kv_head * rows.tokens, kv_head * C.group + row % C.group
    own = QueryRows(None, None, None, token, rows.first_row.to(gl.int64) + token, head, row < rows.last)
    write(
        output,
        own,
        part * C.merge_width + gl.arange(0, C.merge_width, gl.SliceLayout(0, values.type.layout)),
        values,
        lse,
        C,
    )


@jit
def _merge(output: Output, partials: Partials, rows: _Rows, C: tl.constexpr) -> None:
    """The blocks are dealt round the grid's second axis."""
    ACROSS: tl.constexpr = C.v_tile // C.merge_width
    blocks = tl.cdiv(rows.last - rows.first, C.merge_rows) * ACROSS
    for block in tl.range(gl.program_id(1), blocks, gl.num_programs(1), disable_licm=True):
        _merge_block(output, partials, rows, rows.first + block // ACROSS * C.merge_rows, block % ACROSS, C)


@jit(do_not_specialize=["lse_row_stride", "lse_head_stride", "splits", "rows"], do_not_specialize_on_alignment=["lse"])
def mla_combine_sm90(
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    buffer: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Takes the arguments of the core's `combine_splits`. The grid's first axis is the records.

    In the batch-invariant mode it is the tokens that have pieces in the `buffer`, and `splits` is the number of
    requests. A chunk of prefill among decodes then gets programs in proportion to its rows.
    """
    wait_for_previous(C.pdl, triggers_next=True)
    HEADS: tl.constexpr = C.kv_heads * C.group
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    if C.invariant:
        own = mla_pieces.find_record(buffer, splits, gl.program_id(0), C)
        token, stride = gl.minimum(gl.program_id(0) - own.tokens_before, own.tokens), 2 * HEADS * own.tokens
        place, head = own.place + 2 * own.has_head * stride, gl.where(own.has_head != 0, own.place, -1)
        first, last = token * HEADS, gl.minimum(token + 1, own.tokens) * HEADS
        found = _Rows(first, last, own.first_row, own.tokens, own.count, place, stride, 0, head)
        _merge(output, mla_pieces.partials_of(buffer, C), found, C)
    else:
        scratch = Scratch(buffer, splits, rows)
        own = load_record(scratch, gl.program_id(0), C)
        place, skip = split_place(scratch, own.first_split, 0, C), split_place(scratch, 0, 1, C)
        last = gl.where(own.count > 1, own.tokens * HEADS, 0)
        found = _Rows(0, last, own.first_row, own.tokens, own.count, place, 2 * skip, skip, -1)
        _merge(output, split_partials(scratch, C), found, C)
