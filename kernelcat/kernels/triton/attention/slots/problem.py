"""The requests of the ops on slot lists: a run of cached keys, then the new tokens' own."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import Source
from kernelcat.kernels.triton.attention.core.faults import Guard, Sizes, bad_offsets, confined, stray, too_long
from kernelcat.kernels.triton.attention.core.layout import (
    Keys,
    QueryRows,
    Span,
    entries,
    for_keys,
    key_starts,
    load_pair,
    load_query,
)
from kernelcat.kernels.triton.attention.core.mainloop import attend_span
from kernelcat.kernels.triton.attention.core.mask import Mask, MaskRule
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state, scale_values
from kernelcat.kernels.triton.common.checks import fault_if, first_of, outside
from kernelcat.kernels.triton.common.offsets import first_tangled
from kernelcat.kernels.triton.common.tensors import Heads, count_of, stride_of, times


class CustomMask(NamedTuple):
    """A custom mask: each request's offset into it, and how many leading columns each row has for unlisted keys."""

    entries: tl.tensor = None
    size_code: tl.tensor = None
    offsets: tl.tensor = None
    skipped: tl.tensor = None


class SlotConstants(NamedTuple):
    """This source's own part of `C`."""

    has_mask: bool = False  # it takes shared memory, and must not shrink the tiles of calls without one
    masked_prefix: bool = False  # the custom mask applies to the cached keys too


class SlotProblem(NamedTuple):
    """`cached` and `new_kv` are `Keys`. Whatever a call does not have is None.

    Without `q_offsets`, request `b` is row `b`, or row `q_rows[b]`, and its own key is the last cached one. Without
    `q_lengths`, a request ends where the next begins. `kv_offsets` point into a list of `listed_code` entries.
    `cached_scale` and `new_scale` multiply dot products, and are None with their keys: Triton cannot compare with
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
    new_kv: tl.tuple = None
    new_scale: tl.tensor = None
    scoring: Scoring = Scoring()
    window: tl.tensor = None
    rule: MaskRule = MaskRule()
    table: CustomMask = CustomMask()


@triton.jit
def queries_of(p: SlotProblem, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if p.q_offsets is None:
        return request if p.q_rows is None else tl.load(p.q_rows + request, live, 0).to(tl.int32), live.to(tl.int32)
    else:
        first = tl.load(p.q_offsets + request, live, 0).to(tl.int32)
        if p.q_lengths is None:
            return first, tl.load(p.q_offsets + request + 1, live, 0).to(tl.int32) - first
        else:
            return first, tl.load(p.q_lengths + request, live, 0).to(tl.int32)


@triton.jit
def prefix_of(p: SlotProblem, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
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
def _own_rows(p: SlotProblem, request: tl.tensor, batch: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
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
def _any_row_moved(p: SlotProblem, batch: tl.tensor) -> tl.tensor:
    """Whether any request is not at its own row. It could then share the row of one that is."""
    lane = tl.arange(0, 32)  # one warp's width, so that the reduction needs no barrier
    moved = lane * 0
    for base in range(0, batch, 32):
        live = base + lane < batch
        moved |= (live & (tl.load(p.q_rows + base + lane, live, 0) != base + lane)).to(tl.int32)
    return tl.max(moved)


@triton.jit
def _query_fault(p: SlotProblem, request: tl.tensor, batch: tl.tensor) -> tl.tensor:
    if p.q_lengths is not None:
        return _own_rows(p, request, batch)[2]  # the core compares the requests of such a source with each other
    elif p.q_rows is not None:
        first, end, fault = _own_rows(p, request, batch)
        for other in range(batch * _any_row_moved(p, batch)):
            other_first, other_end, _fault = _own_rows(p, other, batch)
            overlap = (other != request) & (tl.maximum(first, other_first) < tl.minimum(end, other_end))
            fault = first_of(fault, fault_if(overlap, "q_offsets"))
        return fault
    elif p.q_offsets is None:
        return request * 0
    else:
        return fault_if(bad_offsets(p.q_offsets, request, batch, count_of(p.guard.rows_code)), "q_offsets")


@triton.jit
def _table_fault(
    table: CustomMask, request: tl.tensor, tokens: tl.tensor, length: tl.tensor, live: tl.tensor
) -> tl.tensor:
    size, columns, fault = stride_of(table.size_code), length.to(tl.int64) + tokens, tokens * 0
    first = tl.load(table.offsets + request, live, 0)
    if table.skipped is not None:
        skipped = tl.load(table.skipped + request, live, 0)
        columns, fault = columns + skipped, fault_if(outside(skipped, tl.minimum(size + 1, 2**31)), "skipped")
    fault = first_of(fault, fault_if(outside(first, size + 1), "mask_offsets"))
    return first_of(fault, fault_if(tokens * columns > size - first, "mask"))


@triton.jit
def _first_tangled(p: SlotProblem, batch: tl.tensor, scan: tl.tensor) -> tl.tensor:
    return first_tangled(p.q_offsets, 1, batch, scan)


@triton.jit
def sizes(p: SlotProblem, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    first_row, tokens = queries_of(p, request, request < batch)
    _, length, oldest = prefix_of(p, request, request < batch)
    tiles = tl.cdiv(length - oldest, C.block_n)
    if p.new_scale is not None:
        tiles += tl.cdiv(tokens, C.block_n)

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
def visited(
    p: SlotProblem, request: tl.tensor, live: tl.tensor, first_token: tl.tensor, last_token: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    _, tokens = queries_of(p, request, live)
    _, length, oldest = prefix_of(p, request, live)
    cached, lo = tl.cdiv(length - oldest, C.block_n), oldest
    if p.window is not None and p.q_offsets is not None:
        lo = tl.maximum(length + first_token - p.window, oldest)
    if p.new_scale is None:
        return (tl.minimum(lo, length) - oldest) // C.block_n, cached
    else:
        first = tl.where(lo < length, (lo - oldest) // C.block_n, cached + (lo - length) // C.block_n)
        return first, cached + tl.cdiv(last_token + 1 if C.causal else tokens, C.block_n)


@triton.jit
def read_rows(keys: Keys, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The reader for a slot list, or for consecutive rows."""
    if keys.slots is None:
        row, faults = span.origin.to(tl.int32) + j, j * 0
    else:
        slot = entries(keys.slots + span.origin + j, inside)
        row, faults = confined(slot, keys.rows_code), stray(slot, keys.rows_code, "slots")
    SHARED: tl.constexpr = C.shared_kv and keys.slots is not None
    k, k_tail, v = load_pair(key_starts(keys.k, row, kv_head), key_starts(keys.v, row, kv_head), inside, SHARED, C)
    return k, k_tail, v, j < span.hi, faults


@triton.jit
def _table_rows(table: CustomMask, request: tl.tensor, rows: QueryRows, keys: tl.tensor) -> tl.tensor:
    entry = tl.load(table.offsets + request).to(tl.int64) + rows.token.to(tl.int64) * keys
    if table.skipped is not None:
        entry += (rows.token + 1).to(tl.int64) * tl.load(table.skipped + request)
    return table.entries + entry


@triton.jit
def body(
    p: SlotProblem, request: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    first_row, tokens = queries_of(p, request, request >= 0)
    origin, length, oldest = prefix_of(p, request, request >= 0)
    query, state = load_query(p.q, rows, C), empty_state(C)
    unmasked = Mask(length - 1 if p.q_offsets is None else length, p.window, p.rule)
    masked = unmasked
    if p.table.entries is not None:
        masked = Mask(length, p.window, p.rule, _table_rows(p.table, request, rows, length + tokens))

    if p.cached_scale is not None:
        span = Span(origin, 0, oldest + first_tile * C.block_n, tl.minimum(oldest + last_tile * C.block_n, length))
        wide, scale = for_keys(query, p.cached.k.base.dtype.element_ty), times(p.cached_scale, p.k_factor)
        LEVELS: tl.constexpr = 1 if p.cached.slots is None else 2
        mask, alarm = masked if C.masked_prefix else unmasked, None if p.cached.slots is None else p.guard.alarm
        state = attend_span(
            state, wide, rows, p.cached, span, mask, scale, p.scoring, alarm, read_rows, LEVELS, False, C
        )
        state = scale_values(state, times(p.v_scale, p.v_factor))
    if p.new_scale is not None:
        before = tl.cdiv(length - oldest, C.block_n)
        lo, hi = tl.maximum(first_tile - before, 0) * C.block_n, tl.minimum((last_tile - before) * C.block_n, tokens)
        span, scale = Span(first_row, length, lo, hi), p.new_scale
        state = attend_span(
            state, query, rows, p.new_kv, span, masked, scale, p.scoring, None, read_rows, 1, C.causal, C
        )
    return state


SLOTS = Source(sizes, body, visited=visited, first_tangled=_first_tangled)
