"""The partial results of requests whose keys were split between programs, and the kernel that combines them.

Only a split's first and last request can be incomplete, so the scratch has two slots for each split, whatever the
batch. In order it holds the partial outputs `[slots, rows, width]`, their LSEs `[slots, rows]`, and one record of four
integers for each request that may have been split. The kernel's time is latency and instructions, not bytes.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.layout import QueryRows
from kernelcat.kernels.triton.common.lse import NEG_INF, merge_rows, merge_tiles, merge_two
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads


class Scratch(NamedTuple):
    """`rows` is the number of rows that a request can have for each KV head."""

    base: tl.tensor
    splits: tl.tensor
    rows: tl.tensor


class SplitRecord(NamedTuple):
    """A request of `tokens` queries from `first_row` lies in `count` splits. With fewer than two it is finished."""

    first_split: tl.tensor
    count: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor


def scratch_size(splits: int, rows: int, kv_heads: int, width: int) -> int:
    return 2 * splits * rows * kv_heads * (width + 1) + 4 * splits


@triton.jit
def _places(
    scratch: Scratch, split: tl.tensor, opens: tl.tensor, row: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a row's output and LSE lie. `opens` picks the slot of the request that begins in the split.

    Within a slot, rows count through all the heads of a token and then go on to the next.
    """
    place = (2 * split + opens).to(tl.int64) * (C.kv_heads * scratch.rows) + row
    count = 2 * scratch.splits.to(tl.int64) * C.kv_heads * scratch.rows
    return scratch.base + place * C.v_tile, scratch.base + count * C.v_tile + place


@triton.jit
def _record(scratch: Scratch, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    count = 2 * scratch.splits.to(tl.int64) * C.kv_heads * scratch.rows
    return (scratch.base + count * (C.v_tile + 1) + 4 * index).to(tl.pointer_type(tl.int32))


@triton.jit
def store_partial(
    scratch: Scratch,
    split: tl.tensor,
    opens: tl.tensor,
    rows: QueryRows,
    column: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    row = rows.token * (C.kv_heads * C.group) + rows.head
    outputs, lses = _places(scratch, split, opens, row, C)
    live = rows.live & (row < C.kv_heads * scratch.rows)
    tl.store(outputs[:, None] + column[None, :], values, live[:, None])
    tl.store(lses, lse, live)


@triton.jit
def load_partial(
    scratch: Scratch, record: SplitRecord, index: tl.tensor, row: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The outputs and LSEs that a request's split number `index` left for `row`. One of these two is a vector."""
    outputs, lses = _places(scratch, record.first_split + index, index == 0, row, C)
    live = (index < record.count) & (row < record.tokens * (C.kv_heads * C.group))
    return tl.load(outputs[:, None] + column[None, :], live[:, None], 0.0), tl.load(lses, live, NEG_INF)


@triton.jit
def store_record(scratch: Scratch, index: tl.tensor, record: SplitRecord, C: tl.constexpr) -> None:
    for i in tl.static_range(4):
        tl.store(_record(scratch, index, C) + i, record[i])


@triton.jit
def load_record(scratch: Scratch, index: tl.tensor, C: tl.constexpr) -> SplitRecord:
    """In pairs, so that the compiler cannot put off loading two of the numbers until it has tested the others."""
    pairs = _record(scratch, index, C).to(tl.pointer_type(tl.int64))
    splits, rows = tl.load(pairs), tl.load(pairs + 1)
    return SplitRecord(splits.to(tl.int32), (splits >> 32).to(tl.int32), rows.to(tl.int32), (rows >> 32).to(tl.int32))


class CombineStep(NamedTuple):
    """What a program of `combine_splits` reads at a time."""

    step_splits: int
    step_rows: int
    step_width: int


@triton.jit
def _combined(
    scratch: Scratch, record: SplitRecord, first_row: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A single row's splits are spread over the threads. With several rows each thread reads all, with no barrier."""
    values, total = (
        tl.zeros([C.step_rows, C.step_width], tl.float32),
        tl.full([C.step_rows], NEG_INF, tl.float32),
    )
    for start in range(0, record.count, C.step_splits):
        if C.step_rows == 1:
            block, lses = load_partial(scratch, record, start + tl.arange(0, C.step_splits), first_row, column, C)
            more, more_lse = merge_rows(block, lses)
            values, total = merge_two(values, total, more, more_lse)
        else:
            partials, row = [(values, total)], first_row + tl.arange(0, C.step_rows)
            for i in tl.static_range(C.step_splits):
                partials += [load_partial(scratch, record, start + i, row, column, C)]
            values, total = merge_tiles(partials)
    return values, total


@triton.jit(
    do_not_specialize=["lse_row_stride", "lse_head_stride", "splits", "rows"], do_not_specialize_on_alignment=["lse"]
)
def combine_splits(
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
    """The grid's second axis is the records. A request's blocks of rows and columns are dealt round the first."""
    HEADS: tl.constexpr = C.kv_heads * C.group
    ACROSS: tl.constexpr = C.v_tile // C.step_width
    scratch, output = Scratch(buffer, splits, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    wait_for_previous(C.pdl, triggers_next=True)
    record, block = load_record(scratch, tl.program_id(1), C), tl.program_id(0)
    while block < tl.where(record.count > 1, tl.cdiv(record.tokens * HEADS, C.step_rows) * ACROSS, 0):
        first, column = (
            block // ACROSS * C.step_rows,
            block % ACROSS * C.step_width + tl.arange(0, C.step_width),
        )
        values, total = _combined(scratch, record, first, column, C)
        row = first + tl.arange(0, C.step_rows)
        token, head = row // HEADS, row % HEADS
        own = QueryRows(None, None, None, token, record.first_row.to(tl.int64) + token, head, token < record.tokens)
        write(output, own, column, values, total, C)
        block += tl.num_programs(0)
