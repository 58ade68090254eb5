"""Which queries a program holds, and where its keys and values lie.

The query heads that share a KV head are packed into the rows of one tile, token by token, so a key is read once for
its whole group: row `r` of a request is token `r // group`, head `r % group`.

A reader is a device function `(keys, span, kv_head, j, inside, C) -> (k, k_tail, v, present, faults)` that loads
the keys `j` of a span, one a row. `inside` is None, or false for the rows past the span's end, which must not be
touched and must come back as 0: a weight of 0 does not cancel a NaN. `present` is the mask of the keys that exist, and
`faults` are those of their slots or pages (see `faults.py`).
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.tensors import Heads


class QueryRows(NamedTuple):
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
def query_rows_at(
    first_row: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, start: tl.tensor, lane: tl.tensor, C: tl.constexpr
) -> QueryRows:
    """The rows `start + lane` of a request whose `tokens` queries begin at `first_row`. `lane` counts from 0."""
    row = start + lane
    token = row // C.group
    last = tl.minimum((start + lane.shape[0] - 1) // C.group, tokens - 1)
    head = kv_head * C.group + row % C.group
    return QueryRows(kv_head, start // C.group, last, token, first_row.to(tl.int64) + token, head, token < tokens)


@triton.jit
def query_rows(
    first_row: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr
) -> QueryRows:
    return query_rows_at(first_row, tokens, kv_head, start, tl.arange(0, ROWS), C)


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
    main = load_rows(starts, live, C.main_width, C.main_tile)
    if C.tail_tile > 0:
        return main, load_rows(starts + C.main_width if tails is None else tails, live, C.tail_width, C.tail_tile)
    else:
        return main, main


@triton.jit
def load_query(q: Heads, rows: QueryRows, C: tl.constexpr) -> Query:
    main, tail = load_split(row_starts(q, rows.q_row, rows.head), rows.live, C)
    return Query(main, tail, tl.full([C.block_m], 1.0, tl.float32))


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


class Keys(NamedTuple):
    """Keys and values `[rows, kv_heads, width]`, and the list of rows to take, or None to take them in order."""

    k: Heads
    v: Heads
    rows_code: tl.tensor
    slots: tl.tensor


class Span(NamedTuple):
    """The keys `lo .. hi` of one request, whose key 0 is at `origin` in its list and has the position `position`."""

    origin: tl.tensor
    position: tl.tensor
    lo: tl.tensor
    hi: tl.tensor


@triton.jit
def key_starts(tensor: Heads, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`row_starts` for 32-bit rows, in one multiply-add of unsigned words. That saves a sixth of a decode's loop."""
    SIZE: tl.constexpr = tensor.base.dtype.element_ty.primitive_bitwidth // 8
    if SIZE > 2 or (tensor.row_stride + row).dtype != tl.int32:
        return row_starts(tensor, row, head)
    else:
        pitch = (tensor.row_stride + head.to(tl.int32) * 0).to(tl.uint32) * SIZE
        first = (tensor.base + head.to(tl.int64) * tensor.head_stride).to(tl.pointer_type(tl.int8))
        return (first + row.to(tl.uint32).to(tl.int64) * pitch.to(tl.int64)).to(tensor.base.dtype)


@triton.jit
def load_pair(
    k_starts: tl.tensor,
    v_starts: tl.tensor,
    live: tl.tensor,
    SHARED: tl.constexpr,
    C: tl.constexpr,
    tails: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """With `SHARED`, the values are the main part of the keys, and one read serves both."""
    k, k_tail = load_split(k_starts, live, C, tails)
    if SHARED:
        return k, k_tail, k
    else:
        return k, k_tail, load_rows(v_starts, live, C.v_width, C.v_tile)


@triton.jit
def entries(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Of a slot list or a page table, and 0 for keys that are not `inside`."""
    if inside is None:
        return tl.load(pointers)
    else:
        return tl.load(pointers, inside, 0)
