"""Partial results of requests whose keys were split between programs.

The keys of a batch are cut into `parts` runs. Only a run's first and last request can be incomplete, so the scratch
has two slots a run, whatever the batch. In order it holds the partial outputs `[slots, rows, width]`, their LSEs
`[slots, rows]`, and one record of four integers for each request that may have been split.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.queries import Rows
from kernelcat.kernels.triton.lse import NEG_INF


class Scratch(NamedTuple):
    """`rows` is the number of rows that a request can have for each KV head."""

    base: tl.tensor
    parts: tl.tensor
    rows: tl.tensor


class Record(NamedTuple):
    """A request of `tokens` queries from `first_row` lies in `count` parts. With fewer than two it is finished."""

    first_part: tl.tensor
    count: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor


def scratch_size(parts: int, rows: int, kv_heads: int, width: int) -> int:
    return 2 * parts * rows * kv_heads * (width + 1) + 4 * parts


@triton.jit
def _places(
    scratch: Scratch, part: tl.tensor, opens: tl.tensor, row: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a row's output and LSE lie. `opens` picks the slot of the request that begins in the part.

    Within a slot, rows count through all the heads of a token and then go on to the next.
    """
    place = (2 * part + opens).to(tl.int64) * (C.kv_heads * scratch.rows) + row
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
    row = rows.token * (C.kv_heads * C.group) + rows.head
    outputs, lses = _places(scratch, part, opens, row, C)
    live = rows.live & (row < C.kv_heads * scratch.rows)
    tl.store(outputs[:, None] + column[None, :], values, live[:, None])
    tl.store(lses, lse, live)


@triton.jit
def load_partial(
    scratch: Scratch, record: Record, index: tl.tensor, row: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The outputs and LSEs that a request's part number `index` left for `row`. One of these two is a vector."""
    outputs, lses = _places(scratch, record.first_part + index, index == 0, row, C)
    live = (index < record.count) & (row < record.tokens * (C.kv_heads * C.group))
    return tl.load(outputs[:, None] + column[None, :], live[:, None], 0.0), tl.load(lses, live, NEG_INF)


@triton.jit
def store_record(scratch: Scratch, index: tl.tensor, record: Record, C: tl.constexpr) -> None:
    for i in tl.static_range(4):
        tl.store(_record(scratch, index, C) + i, record[i])


@triton.jit
def load_record(scratch: Scratch, index: tl.tensor, C: tl.constexpr) -> Record:
    """In pairs, so that the compiler cannot put off loading two of the numbers until it has tested the others."""
    pairs = _record(scratch, index, C).to(tl.pointer_type(tl.int64))
    parts, rows = tl.load(pairs), tl.load(pairs + 1)
    return Record(parts.to(tl.int32), (parts >> 32).to(tl.int32), rows.to(tl.int32), (rows >> 32).to(tl.int32))
