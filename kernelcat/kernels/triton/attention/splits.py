"""Partial results of requests whose keys were split between programs, and the kernel that merges them.

The keys of a batch are cut into `parts` runs. Only a run's first and last request can be incomplete, so the scratch
has two slots a run, whatever the batch. In order it holds the partial outputs `[slots, rows, width]`, their LSEs
`[slots, rows]`, and one record of four integers for each request that may have been split.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Heads, Rows, load_rows, rows_of
from kernelcat.kernels.triton.lse import NEG_INF, merge_rows, merge_two


class Scratch(NamedTuple):
    """`rows` is the number of rows that a request can have for each KV head."""

    base: tl.tensor
    parts: tl.tensor
    rows: tl.tensor


def scratch_size(parts: int, rows: int, kv_heads: int, width: int) -> int:
    return 2 * parts * rows * kv_heads * (width + 1) + 4 * parts


@triton.jit
def _places(
    scratch: Scratch, part: tl.tensor, opens: tl.tensor, kv_head: tl.tensor, row: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a row's output and LSE lie. `opens` picks the slot of the request that begins in the part."""
    place = ((2 * part + opens).to(tl.int64) * C.kv_heads + kv_head) * scratch.rows + row
    count = 2 * scratch.parts.to(tl.int64) * C.kv_heads * scratch.rows
    return scratch.base + place * C.v_tile, scratch.base + count * C.v_tile + place


@triton.jit
def _record(scratch: Scratch, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    count = 2 * scratch.parts.to(tl.int64) * C.kv_heads * scratch.rows
    return (scratch.base + count * (C.v_tile + 1) + 4 * index).to(tl.pointer_type(tl.int32))


@triton.jit
def store_partial(
    scratch: Scratch,
    part: tl.tensor,
    opens: tl.tensor,
    rows: Rows,
    column: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    row = rows.token * C.group + rows.head % C.group
    outputs, lses = _places(scratch, part, opens, rows.kv_head, row, C)
    live = rows.live & (row < scratch.rows)
    tl.store(outputs[:, None] + column[None, :], values, live[:, None])
    tl.store(lses, lse, live)


@triton.jit
def store_record(
    scratch: Scratch,
    index: tl.tensor,
    first_part: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Note that a request lies in `count` parts. With fewer than two there is nothing to merge."""
    record = _record(scratch, index, C)
    tl.store(record, first_part)
    tl.store(record + 1, count)
    tl.store(record + 2, first_row)
    tl.store(record + 3, tokens)


@triton.jit(
    do_not_specialize=["lse_row_stride", "lse_head_stride", "parts", "rows"], do_not_specialize_on_alignment=["lse"]
)
def merge_splits(
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    buffer: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program for each record, KV head and row."""
    scratch = Scratch(buffer, parts, rows)
    row, lane = tl.program_id(0) % rows, tl.program_id(0) // rows
    kv_head, record = lane % C.kv_heads, _record(scratch, lane // C.kv_heads, C)
    if C.overlap:
        gdc_wait()
    first_part, count, first_row, tokens = (
        tl.load(record),
        tl.load(record + 1),
        tl.load(record + 2),
        tl.load(record + 3),
    )
    if (count > 1) & (row < tokens * C.group):
        values, total = tl.zeros([1, C.v_tile], tl.float32), tl.full([1], NEG_INF, tl.float32)
        for start in range(0, count, C.merge_parts):
            index = start + tl.arange(0, C.merge_parts)
            outputs, lses = _places(scratch, first_part + index, index == 0, kv_head, row, C)
            block = load_rows(outputs, index < count, C.v_tile, C.v_tile)
            more, more_lse = merge_rows(block, tl.load(lses, index < count, NEG_INF))
            values, total = merge_two(values, total, more, more_lse)
        output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
        write(output, rows_of(first_row, tokens, kv_head, row, 1, C), tl.arange(0, C.v_tile), values, total, C)
