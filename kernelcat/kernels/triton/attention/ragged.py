"""The requests of the ops on slot lists: a run of cached keys, then the new tokens' own."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.guards import Guard, Sizes, bad_offsets, too_long
from kernelcat.kernels.triton.attention.keys import Span, read_rows
from kernelcat.kernels.triton.attention.masks import Mask
from kernelcat.kernels.triton.attention.queries import Heads, Rows, for_keys, load_query
from kernelcat.kernels.triton.attention.scores import Scoring
from kernelcat.kernels.triton.attention.softmax import State, empty_state, scale_values
from kernelcat.kernels.triton.attention.sweep import sweep
from kernelcat.kernels.triton.attention.variants.scalars import count_of, stride_of, times
from kernelcat.kernels.triton.checks import fault_if, first_of, outside


class Table(NamedTuple):
    """A custom mask: each request's offset into it, and how many leading columns each row has for unlisted keys."""

    entries: tl.tensor = None
    size_code: tl.tensor = None
    offsets: tl.tensor = None
    skipped: tl.tensor = None


class Ragged(NamedTuple):
    """`cached` and `fresh` are `Keys`. Whatever a call does not have is None.

    Without `q_offsets`, request `b` is row `b`, or row `q_rows[b]`, and its own key is the last cached one. Without
    `q_lengths`, a request ends where the next begins. `kv_offsets` point into a list of `listed_code` entries.
    `cached_scale` and `fresh_scale` multiply dot products, and are None with their keys: Triton cannot compare with
    None a tuple that holds one. `k_factor` and `v_factor` point at further scales of the cache.
    """

    guard: Guard
    q: Heads
    q_offsets: tl.tensor = None
    q_lengths: tl.tensor = None
    q_rows: tl.tensor = None
    kv_offsets: tl.tensor = None
    listed_code: tl.tensor = None
    cached: tl.tuple = None
    cached_scale: tl.tensor = None
    v_scale: tl.tensor = None
    k_factor: tl.tensor = None
    v_factor: tl.tensor = None
    fresh: tl.tuple = None
    fresh_scale: tl.tensor = None
    scoring: Scoring = Scoring()
    window: tl.tensor = None
    table: Table = Table()


@triton.jit
def queries_of(p: Ragged, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if p.q_offsets is None:
        return request if p.q_rows is None else tl.load(p.q_rows + request, live, 0).to(tl.int32), live.to(tl.int32)
    else:
        first = tl.load(p.q_offsets + request, live, 0).to(tl.int32)
        if p.q_lengths is None:
            return first, tl.load(p.q_offsets + request + 1, live, 0).to(tl.int32) - first
        else:
            return first, tl.load(p.q_lengths + request, live, 0).to(tl.int32)


@triton.jit
def prefix_of(p: Ragged, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the request's slot list starts, its length, and the first of its keys that any query can see."""
    if p.kv_offsets is None:
        return request * 0, request * 0, request * 0
    else:
        origin = tl.load(p.kv_offsets + request, live, 0)
        length = (tl.load(p.kv_offsets + request + 1, live, 0) - origin).to(tl.int32)
        if p.cached_scale is None:
            return origin, length, length
        elif p.window is None:
            return origin, length, length * 0
        else:
            return origin, length, tl.maximum(length - p.window, 0)


@triton.jit
def _own_rows(p: Ragged, request: tl.tensor, batch: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The start, the end and the fault of a request that may lie anywhere. A faulty one has no rows."""
    live, rows = (request >= 0) & (request < batch), count_of(p.guard.rows_code).to(tl.int64)
    if p.q_rows is None:
        first, tokens = tl.load(p.q_offsets + request, live, 0), tl.load(p.q_lengths + request, live, 0)
    else:
        first, tokens = tl.load(p.q_rows + request, live, 0), live.to(tl.int32)
    fault = fault_if(outside(tokens, rows - first + 1), "q_lengths")
    fault = tl.where(tokens != 0, first_of(fault_if(outside(first, rows), "q_offsets"), fault), 0)
    return first, first + tl.where(fault != 0, 0, tokens), fault


@triton.jit
def _query_fault(p: Ragged, request: tl.tensor, batch: tl.tensor) -> tl.tensor:
    if p.q_rows is not None or p.q_lengths is not None:
        first, end, fault = _own_rows(p, request, batch)
        if p.q_rows is None:
            before, after = _own_rows(p, request - 1, batch), _own_rows(p, request + 1, batch)
            moved = (before[1] > first) | ((end > after[0]) & (request + 1 < batch))
        else:
            moved = first != request
        # Requests are nearly always in order. One that is not is compared with all the others.
        moved &= first < end
        for other in range(batch * (tl.max(moved.to(tl.int32)) if len(moved.shape) > 0 else moved.to(tl.int32))):
            other_first, other_end, _fault = _own_rows(p, other, batch)
            overlap = moved & (other != request) & (tl.maximum(first, other_first) < tl.minimum(end, other_end))
            fault = first_of(fault, fault_if(overlap, "q_offsets" if p.q_lengths is None else "q_lengths"))
        return fault
    elif p.q_offsets is None:
        return request * 0
    else:
        return fault_if(bad_offsets(p.q_offsets, request, batch, count_of(p.guard.rows_code)), "q_offsets")


@triton.jit
def _table_fault(table: Table, request: tl.tensor, tokens: tl.tensor, length: tl.tensor, live: tl.tensor) -> tl.tensor:
    size, columns, fault = stride_of(table.size_code), length.to(tl.int64) + tokens, tokens * 0
    first = tl.load(table.offsets + request, live, 0)
    if table.skipped is not None:
        skipped = tl.load(table.skipped + request, live, 0)
        columns, fault = columns + skipped, fault_if(outside(skipped, tl.minimum(size + 1, 2**31)), "skipped")
    fault = first_of(fault, fault_if(outside(first, size + 1), "mask_offsets"))
    return first_of(fault, fault_if(tokens * columns > size - first, "mask"))


@triton.jit
def sizes(p: Ragged, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    first_row, tokens = queries_of(p, request, request < batch)
    _, length, oldest = prefix_of(p, request, request < batch)
    tiles = tl.cdiv(length - oldest, C.keys)
    if p.fresh_scale is not None:
        tiles += tl.cdiv(tokens, C.keys)

    fault = too_long(p.guard, tokens)
    if p.table.entries is not None:
        fault = first_of(fault, _table_fault(p.table, request, tokens, length, (request < batch) & (tokens > 0)))
    if p.cached_scale is not None:
        fault = first_of(fault_if((length > oldest) & (count_of(p.cached.rows_code) == 0), "slots"), fault)
    if p.kv_offsets is not None:
        fault = first_of(
            fault_if(bad_offsets(p.kv_offsets, request, batch, stride_of(p.listed_code)), "kv_offsets"), fault
        )
    lost = _query_fault(p, request, batch)
    return Sizes(first_row, tokens, tiles, first_of(lost, fault), lost != 0)


@triton.jit
def _table_rows(table: Table, request: tl.tensor, rows: Rows, keys: tl.tensor) -> tl.tensor:
    entry = tl.load(table.offsets + request).to(tl.int64) + rows.token.to(tl.int64) * keys
    if table.skipped is not None:
        entry += (rows.token + 1).to(tl.int64) * tl.load(table.skipped + request)
    return table.entries + entry


@triton.jit
def body(
    p: Ragged, request: tl.tensor, rows: Rows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    first_row, tokens = queries_of(p, request, request >= 0)
    origin, length, oldest = prefix_of(p, request, request >= 0)
    query, state = load_query(p.q, rows, C), empty_state(C)
    unmasked = Mask(length - 1 if p.q_offsets is None else length, p.window, None)
    masked = unmasked
    if p.table.entries is not None:
        masked = Mask(length, p.window, _table_rows(p.table, request, rows, length + tokens))

    if p.cached_scale is not None:
        span = Span(origin, 0, oldest + first_tile * C.keys, tl.minimum(oldest + last_tile * C.keys, length))
        wide, scale = for_keys(query, p.cached.k.base.dtype.element_ty), times(p.cached_scale, p.k_factor)
        LEVELS: tl.constexpr = 1 if p.cached.slots is None else 2
        mask, alarm = masked if C.masked_prefix else unmasked, None if p.cached.slots is None else p.guard.alarm
        state = sweep(state, wide, rows, p.cached, span, mask, scale, p.scoring, alarm, read_rows, LEVELS, False, C)
        state = scale_values(state, times(p.v_scale, p.v_factor))
    if p.fresh_scale is not None:
        before = tl.cdiv(length - oldest, C.keys)
        lo, hi = tl.maximum(first_tile - before, 0) * C.keys, tl.minimum((last_tile - before) * C.keys, tokens)
        span, scale = Span(first_row, length, lo, hi), p.fresh_scale
        state = sweep(state, query, rows, p.fresh, span, masked, scale, p.scoring, None, read_rows, 1, C.causal, C)
    return state
