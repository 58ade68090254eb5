"""The kernels that merge the MLA kernels' partial results (see `mla_partials`).

Their time is a few trips to L2, one after the other. So each request takes the shape of block that needs the fewest:
many rows at once if it has few partial results, and many of those at once if it has few rows.
"""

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
from kernelcat.kernels.triton.runtime.launch import Constants


class Merging(NamedTuple):
    """These kernels' own part of `C`. A shape of block is `(halves, ways, width, run, depth)`.

    It has `width` columns of so many `halves` of rows, or of one whose partial results are dealt out so many `ways`.
    A thread has a `run` of the columns, and loads `depth` partial results at a time.
    """

    shapes: tuple[Constants, ...]


class _Request(NamedTuple):
    """Its `count` partial results lie `stride` places apart from `place` on, but the first `skip` places further.

    If `head` is not negative, a running result from that place on comes before them.
    """

    first_row: tl.tensor
    tokens: tl.tensor
    count: tl.tensor
    place: tl.tensor
    stride: tl.tensor
    skip: tl.tensor
    head: tl.tensor


@jit
def _gathered(running: Running) -> Running:
    """The rows of `running` as one."""
    weights = tl.exp(running.largest - pivot(gl.max(running.largest, 0)))
    values = gl.sum(running.sums * weights[:, None], 0, keep_dims=True)
    ROWS: tl.constexpr = gl.SliceLayout(1, values.type.layout)
    zero = gl.zeros([1], gl.float32, ROWS)
    return Running(values, zero + gl.max(running.largest, 0), zero + gl.sum(running.total * weights, 0))


@jit
def _merge_block(
    output: Output, partials: Partials, request: _Request, block: tl.tensor, SHAPE: tl.constexpr, C: tl.constexpr
) -> None:
    HALVES: tl.constexpr = SHAPE.halves
    WAYS: tl.constexpr = SHAPE.ways
    WIDTH: tl.constexpr = SHAPE.width
    DEPTH: tl.constexpr = SHAPE.depth
    HEADS: tl.constexpr = C.kv_heads * C.group
    ACROSS: tl.constexpr = C.v_tile // 2 // WIDTH
    LAYOUT: tl.constexpr = merging_layout(4, WIDTH, SHAPE.run)
    # Blocks of the left and the right halves take turns.
    side, first = block // ACROSS % 2, block // (2 * ACROSS) * HALVES
    column = block % ACROSS * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    lane = gl.arange(0, HALVES * WAYS, gl.SliceLayout(1, LAYOUT))
    row, way = first + lane % HALVES, lane // HALVES
    half, live = 2 * row + side, row < request.tokens * HEADS
    if C.invariant:
        running = mla_partials.load_running(partials, request.head + 2 * half, live & (request.head >= 0), column, C)
    else:
        running = mla_partials.nothing_folded(HALVES * WAYS, WIDTH, LAYOUT)
    for start in range(0, request.count, WAYS * DEPTH):
        loaded: tl.tuple = ()
        for i in gl.static_range(DEPTH):
            index = start + i * WAYS + way
            place = request.place + index * request.stride + gl.where(index == 0, request.skip, 0) + half
            loaded += (mla_partials.load_partial(partials, place, live & (index < request.count), column, C),)
        for i in gl.static_range(0, DEPTH, 2):
            if start + i * WAYS < request.count:
                running = mla_partials.fold(mla_partials.fold(running, loaded[i]), loaded[i + 1])
    if WAYS > 1:
        running = _gathered(running)
    values, lse = mla_partials.finished(running)
    row = first + gl.arange(0, HALVES, gl.SliceLayout(1, LAYOUT))
    kv_head = 0 if C.kv_heads == 1 else row // (request.tokens * C.group)
    token = row // C.group - kv_head * request.tokens
    q_row, head = request.first_row.to(gl.int64) + token, kv_head * C.group + row % C.group
    rows = QueryRows(None, None, None, token, q_row, head, row < request.tokens * HEADS)
    write(output, rows, side * (C.v_tile // 2) + column, values, lse, C)


@jit
def _count_blocks(request: _Request, SHAPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.cdiv(request.tokens * (C.kv_heads * C.group), SHAPE.halves) * (C.v_tile // SHAPE.width)


@jit
def _merge(output: Output, partials: Partials, request: _Request, C: tl.constexpr) -> None:
    """The request's blocks are dealt round the grid's second axis."""
    share = 1 / gl.num_programs(1).to(gl.float32)
    best, least = 0, 1e30
    for i in gl.static_range(len(C.shapes)):
        rounds = tl.ceil((_count_blocks(request, C.shapes[i], C) - 0.5) * share)
        trips = rounds * (tl.cdiv(request.count, C.shapes[i].ways * C.shapes[i].depth) + 0.5) * (1 + 0.02 * i)
        best, least = gl.where(trips < least, i, best), gl.minimum(trips, least)
    for i in gl.static_range(len(C.shapes)):
        if best == i:
            for block in tl.range(
                gl.program_id(1), _count_blocks(request, C.shapes[i], C), gl.num_programs(1), disable_licm=True
            ):
                _merge_block(output, partials, request, block, C.shapes[i], C)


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
    """The grid's first axis is the records. `buffer` is as for the attention kernel."""
    wait_for_previous(C.pdl, triggers_next=True)
    if C.invariant:
        own, partials = mla_pieces.load_record(buffer, gl.program_id(0), C), mla_pieces.partials_of(buffer, C)
        stride = own.tokens * (2 * C.kv_heads * C.group)
        place, head = own.place + 2 * own.has_head * stride, gl.where(own.has_head != 0, own.place, -1)
        request = _Request(own.first_row, own.tokens, own.count, place, stride, 0, head)
    else:
        scratch = Scratch(buffer, splits, rows)
        own, partials = load_record(scratch, gl.program_id(0), C), split_partials(scratch, C)
        place, skip = split_place(scratch, own.first_split, 0, C), split_place(scratch, 0, 1, C)
        request = _Request(own.first_row, gl.where(own.count > 1, own.tokens, 0), own.count, place, 2 * skip, skip, -1)
    _merge(Output(o, sinks, lse, lse_row_stride, lse_head_stride), partials, request, C)
