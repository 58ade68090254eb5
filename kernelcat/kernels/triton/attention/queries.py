"""Which queries a program holds.

The query heads that share a KV head are packed into the rows of one tile, token by token, so a key is read once for
its whole group: row `r` of a request is token `r // group`, head `r % group`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.fp8 import widen


class Heads(NamedTuple):
    """A tensor `[rows, heads, width]` whose last axis is dense."""

    base: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor


class Rows(NamedTuple):
    """The rows of a tile. `token` counts within the request, and `q_row` within the batch."""

    kv_head: tl.tensor
    first_token: tl.tensor
    last_token: tl.tensor
    token: tl.tensor
    q_row: tl.tensor
    head: tl.tensor
    live: tl.tensor


class Query(NamedTuple):
    """Loaded queries. A width such as 192 or 576 is held as two powers of two; without a tail, `tail` repeats `main`.

    A dot product with them is to be multiplied by `gain`, row by row.
    """

    main: tl.tensor
    tail: tl.tensor
    gain: tl.tensor


@triton.jit
def rows_at(
    first_row: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, start: tl.tensor, lane: tl.tensor, C: tl.constexpr
) -> Rows:
    """The rows `start + lane` of a request whose `tokens` queries begin at `first_row`. `lane` counts from 0."""
    row = start + lane
    token = row // C.group
    last = tl.minimum((start + lane.shape[0] - 1) // C.group, tokens - 1)
    head = kv_head * C.group + row % C.group
    return Rows(kv_head, start // C.group, last, token, first_row.to(tl.int64) + token, head, token < tokens)


@triton.jit
def rows_of(
    first_row: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr
) -> Rows:
    return rows_at(first_row, tokens, kv_head, start, tl.arange(0, ROWS), C)


@triton.jit
def row_starts(tensor: Heads, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tensor.base + (row.to(tl.int64) * tensor.row_stride + head.to(tl.int64) * tensor.head_stride)


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """`WIDTH` elements from each of `starts`, in a tile `PADDED` wide. The rest is 0. `live` may be None for all."""
    column = tl.arange(0, PADDED)[None, :]
    if live is None:
        if WIDTH == PADDED:
            return tl.load(starts[:, None] + column)
        else:
            return tl.load(starts[:, None] + column, column < WIDTH, 0.0)
    elif WIDTH == PADDED:
        return tl.load(starts[:, None] + column, live[:, None], 0.0)
    else:
        return tl.load(starts[:, None] + column, live[:, None] & (column < WIDTH), 0.0)


@triton.jit
def load_split(
    starts: tl.tensor, live: tl.tensor, C: tl.constexpr, tails: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """Rows of queries or keys, as a main part and a tail, which follows it unless it lies at `tails`."""
    main = load_rows(starts, live, C.main_width, C.main)
    if C.tail > 0:
        return main, load_rows(starts + C.main_width if tails is None else tails, live, C.tail_width, C.tail)
    else:
        return main, main


@triton.jit
def load_query(q: Heads, rows: Rows, C: tl.constexpr) -> Query:
    main, tail = load_split(row_starts(q, rows.q_row, rows.head), rows.live, C)
    return Query(main, tail, tl.full([C.rows], 1.0, tl.float32))


@triton.jit
def in_fp16(query: Query) -> Query:
    """Each row is scaled by a power of two that puts its largest element near 2^14, which spares all above 2^-14."""
    main, tail = widen(query.main, tl.float32), widen(query.tail, tl.float32)
    largest = tl.maximum(tl.max(tl.abs(main), 1), tl.max(tl.abs(tail), 1))
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
    down = (exponent << 23).to(tl.float32, bitcast=True)
    up = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    return Query((main * up).to(tl.float16), (tail * up).to(tl.float16), query.gain * down)


@triton.jit
def for_keys(query: Query, KEY_TYPE: tl.constexpr) -> Query:
    """The queries in the dtype in which they meet keys stored as `KEY_TYPE`.

    fp8 widens to fp16 in one instruction, but to bf16 only by way of fp32. So bf16 queries move to fp16 instead.
    """
    if KEY_TYPE.primitive_bitwidth == 8 and query.main.dtype == tl.bfloat16:
        return in_fp16(query)
    else:
        return query
