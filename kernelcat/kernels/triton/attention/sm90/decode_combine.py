"""The kernel that finishes the requests which `decode_sm90` has split.

Each split has a record of the request that runs on into it from the one before, and has programs of its own here. So a
request gets programs in proportion to its partial results, and the longest one of a batch does not hold up the rest.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch, SplitRecord, load_record
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.layout import QueryRows
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.common.lse import NEG_INF, pivot, reciprocal
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads

MOST_SPLITS = 128
_MOST_SPLITS = tl.constexpr(MOST_SPLITS)


@triton.constexpr_function
def _layout(splits: int, width: int) -> object:
    """Of `[rows, splits, width]`. A warp has whole rows, so merging them needs no barrier."""
    across = width // 4
    down = min(32 // across, max(splits // 8, 1))
    return gl.BlockedLayout([1, min(splits, 8), 4], [32 // (across * down), down, across], [4, 1, 1], [2, 1, 0])


@jit
def _places(scratch: Scratch, row: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a row's partial output and LSE lie. Its slots are side by side, so that their distances are constants."""
    place, count = row * (2 * scratch.splits) + slot, 2 * scratch.splits * C.kv_heads * scratch.rows
    return scratch.base + place * C.v_tile, scratch.base + (count * C.v_tile + place)


@jit
def leave_partial(
    scratch: Scratch,
    slot: tl.tensor,
    rows: QueryRows,
    column: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A split has two slots: the even one for the request that runs on into it, the odd for one that opens in it."""
    outputs, lses = _places(scratch, rows.token * (C.kv_heads * C.group) + rows.head, slot, C)
    gl.store(outputs[:, None] + column[None, :], values, rows.live[:, None])
    gl.store(lses, lse, rows.live)


@jit
def _combine(output: Output, scratch: Scratch, record: SplitRecord, SPLITS: tl.constexpr, C: tl.constexpr) -> None:
    """For a request in up to so many `SPLITS`. A thread loads 32 numbers at once, so more splits mean fewer columns."""
    HEADS: tl.constexpr = C.kv_heads * C.group
    WIDTH: tl.constexpr = min(1024 // max(SPLITS, 8), C.v_tile)
    LAYOUT: tl.constexpr = _layout(SPLITS, WIDTH)
    ROWS: tl.constexpr = 4096 // (SPLITS * WIDTH)
    PARTS: tl.constexpr = gl.SliceLayout(2, LAYOUT)
    RESULT: tl.constexpr = gl.SliceLayout(1, LAYOUT)
    ACROSS: tl.constexpr = C.v_tile // WIDTH
    index = gl.arange(0, SPLITS, gl.SliceLayout(0, PARTS))[None, :]
    slots = 2 * index + (index == 0).to(gl.int32)
    count, programs = record.tokens * HEADS, (record.count - 1) * gl.num_programs(0)
    # A block takes every `step`-th row. Spare programs get rows too, since a few neighbours may all be on one SM.
    step = gl.maximum(gl.cdiv(count, ROWS), gl.minimum(count, programs // ACROSS))
    block = (gl.program_id(1) - record.first_split) * gl.num_programs(0) + gl.program_id(0)
    while tl.condition(block < step * ACROSS, disable_licm=True):
        column = block % ACROSS * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, RESULT))
        row = block // ACROSS + step * gl.arange(0, ROWS, gl.SliceLayout(1, PARTS))[:, None]
        live = (index < record.count) & (row < count)
        outputs, lses = _places(scratch, row, 2 * record.first_split, C)
        outputs = outputs[:, :, None] + column[None, :][:, None, :]
        parts = gl.load(outputs + (slots * C.v_tile)[:, :, None], live[:, :, None], 0.0)
        lses = gl.load(lses + slots, live, NEG_INF)
        largest = pivot(gl.max(lses, 1))
        weights = gl.exp(lses - largest[:, None])
        total, sums = gl.sum(weights, 1), gl.sum(parts * weights[:, :, None], 1)
        own = block // ACROSS + step * gl.arange(0, ROWS, gl.SliceLayout(1, RESULT))
        token, head = own // HEADS, own % HEADS
        rows = QueryRows(None, None, None, token, record.first_row.to(gl.int64) + token, head, own < count)
        lse = gl.convert_layout(largest + gl.log(total), own.type.layout, assert_trivial=True)
        factor = gl.convert_layout(reciprocal(total), own.type.layout, assert_trivial=True)
        write(output, rows, column, sums * factor[:, None], lse, C)
        block += programs


@jit(do_not_specialize=["lse_row_stride", "lse_head_stride", "splits", "rows"], do_not_specialize_on_alignment=["lse"])
def combine_decodes_sm90(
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
    """The grid's second axis is the splits after the first."""
    scratch, output = Scratch(buffer, splits, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    wait_for_previous(C.pdl, triggers_next=True)
    record = load_record(scratch, gl.program_id(1) + 1, C)
    if record.count > 32:
        _combine(output, scratch, record, _MOST_SPLITS, C)
    elif record.count > 8:
        _combine(output, scratch, record, 32, C)
    elif record.count > 2:
        _combine(output, scratch, record, 8, C)
    elif record.count == 2:
        _combine(output, scratch, record, 2, C)
