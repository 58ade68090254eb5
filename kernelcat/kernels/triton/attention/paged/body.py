"""The `Source` of a `PagedProblem`.

A request's keys are its sink tokens, and then those from the oldest that a window or chunk leaves in sight. The
tiles are counted over these two spans, so that the hidden keys between them cost nothing.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import FARTHEST, Source
from kernelcat.kernels.triton.attention.core.faults import Sizes, too_long
from kernelcat.kernels.triton.attention.core.layout import QueryRows, Span
from kernelcat.kernels.triton.attention.core.mainloop import attend_blocks, attend_span, reported
from kernelcat.kernels.triton.attention.core.mask import Blocks, Mask, hull_of, key_range, load_bounds, reach
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state, scale_values
from kernelcat.kernels.triton.attention.paged.operands import load_queries, read
from kernelcat.kernels.triton.attention.paged.problem import (
    PagedProblem,
    PagedRequest,
    PairTable,
    bad_extent,
    evicted,
    key_fault,
    needed_keys,
    request_at,
    scales_of,
)
from kernelcat.kernels.triton.common.checks import fault_if, first_of, outside
from kernelcat.kernels.triton.common.offsets import first_tangled
from kernelcat.kernels.triton.common.tensors import count_of, stride_of

_SCAN = tl.constexpr(1024)
_FAR = tl.constexpr(FARTHEST)


@triton.jit
def _first_tangled(p: PagedProblem, batch: tl.tensor, scan: tl.tensor) -> tl.tensor:
    return first_tangled(p.queries.offsets, 1, batch, scan)


@triton.jit
def sizes(p: PagedProblem, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    r = request_at(p, request, request < batch)
    # If the rows after the last request are cleared, those before the first would be left unwritten.
    lost = bad_extent(p.queries, request, batch, C.clear is not None)
    fault = tl.where(r.tokens > 0, first_of(too_long(p.guard, r.tokens), key_fault(p, r, batch)), 0)
    fault = first_of(fault_if(lost, "q_offsets"), fault)
    sinks, oldest, end = needed_keys(p, r, fault == 0)
    first_row, tokens = r.first_row, r.tokens
    if p.queries.ranges is not None:
        # In a padded batch, the request's rows are somewhere in its own page.
        page_rows = count_of(p.queries.rows_code)
        first_row, tokens = tl.where(lost, request * page_rows, first_row), tl.where(lost, page_rows, tokens)
        lost = request < 0
    return Sizes(first_row, tokens, tl.cdiv(sinks, C.block_n) + tl.cdiv(end - oldest, C.block_n), fault, lost)


@triton.jit
def _tile_origin(sinks: tl.tensor, oldest: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """After the sink tokens, tile `t` begins `t` tiles past this position. Fixed splits count from the position 0."""
    return oldest * 0 if C.invariant else oldest - tl.cdiv(sinks, C.block_n) * C.block_n


@triton.jit
def visited(
    p: PagedProblem, request: tl.tensor, live: tl.tensor, first_token: tl.tensor, last_token: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    r = request_at(p, request, live)
    # A faulty request's bounds must not be read.
    sinks, lo, hi = needed_keys(p, r, live & ~outside(r.first_row, count_of(p.guard.rows_code)))
    origin = _tile_origin(sinks, lo, C)
    if p.offsets is None and p.sink_tokens is None:
        mask = Mask(r.length - r.tokens, p.window, p.rule)
        lo, hi, _clear_lo, _clear_hi = key_range(first_token, last_token, Span(0, 0, lo, hi), mask, C.causal)
    end = tl.maximum(tl.cdiv(hi - origin, C.block_n), tl.cdiv(sinks, C.block_n))
    return (lo - origin) // C.block_n if p.sink_tokens is None else lo * 0, end


@triton.jit
def _offset_faults(p: PagedProblem, r: PagedRequest) -> tl.tensor:
    """Those of all the request's position offsets, since each places a key as well as a query."""
    faults = tl.zeros([_SCAN], tl.int32)
    for start in range(0, r.tokens, _SCAN):
        token = start + tl.arange(0, _SCAN)
        offset = tl.load(p.offsets + r.first_row + token, token < r.tokens, 0)
        faults = tl.maximum(faults, fault_if(outside(offset, r.tokens), "position_offsets"))
    return faults


@triton.jit
def _by_position(p: PagedProblem, r: PagedRequest, rows: QueryRows) -> QueryRows:
    """The rows with their offsets as their tokens, from which masks and scores take the positions."""
    if p.offsets is None:
        return rows
    else:
        offset = tl.load(p.offsets + rows.q_row, rows.live, 0)
        offset = tl.where(outside(offset, r.tokens), 0, offset).to(tl.int32)
        first, last = tl.min(tl.where(rows.live, offset, _FAR)), tl.max(offset)
        return QueryRows(rows.kv_head, first, last, offset, rows.q_row, rows.head, rows.live)


@triton.jit
def _table_rows(p: PagedProblem, table_of_pairs: PairTable, r: PagedRequest, rows: QueryRows) -> tl.tensor:
    """Pointers to each row's entry for key 0. In a padded batch, the padding has entries too."""
    entry = r.number * stride_of(table_of_pairs.request_code) + rows.head * stride_of(table_of_pairs.head_code)
    if p.queries.rows_code is None:
        return table_of_pairs.base + entry + rows.token * stride_of(table_of_pairs.query_code)
    else:
        entry += (rows.q_row - r.number * count_of(p.queries.rows_code)) * stride_of(table_of_pairs.query_code)
        return (
            table_of_pairs.base
            + entry
            + r.origin * (1 if table_of_pairs.key_code is None else stride_of(table_of_pairs.key_code))
        )


@triton.jit
def _within_reach(offsets: tl.tensor, rows: QueryRows, span: Span, mask: Mask, C: tl.constexpr) -> Span:
    """Trim a span of new tokens, whose positions may be in any order, to those that some row may see."""
    lo, hi = span.lo, span.hi
    if hi - lo > C.block_n:
        first, last = reach(rows, mask, C.causal)
        lowest, highest = tl.min(tl.where(rows.live, first, _FAR)), tl.max(tl.where(rows.live, last, -_FAR))
        lo, hi = span.hi, span.lo
        for start in range(span.lo, span.hi, _SCAN):
            j = start + tl.arange(0, _SCAN)
            kv_pos = mask.position + tl.load(offsets + (j - mask.position), j < span.hi, 0).to(tl.int32)
            wanted = (j < span.hi) & (kv_pos >= lowest) & (kv_pos <= highest)
            lo = tl.minimum(lo, tl.min(tl.where(wanted, j, _FAR)))
            hi = tl.maximum(hi, tl.max(tl.where(wanted, j + 1, 0)))
    return Span(0, 0, lo, hi)


@triton.jit
def _attend(
    state: State,
    p: PagedProblem,
    r: PagedRequest,
    rows: QueryRows,
    span: Span,
    new: Span,
    at_sinks: tl.tensor,
    C: tl.constexpr,
) -> State:
    """Add the keys of `span` and `new`, of which only a call with drafts has the latter.

    `at_sinks` says whether to add the sink tokens or the other keys. It is None in a call that has no sink tokens.
    """
    table = None if p.mask.base is None else _table_rows(p, p.mask, r, rows)
    stride = None if p.mask.key_code is None else stride_of(p.mask.key_code)
    entries = None if p.bias.base is None else _table_rows(p, p.bias, r, rows)
    bias_stride = None if p.bias.key_code is None else stride_of(p.bias.key_code)
    given = p.scoring
    slopes = given.slopes if p.slopes_code is None else given.slopes + r.number * stride_of(p.slopes_code)
    scoring = Scoring(given.cap, None, None, None, given.logn_length, slopes, given.buckets, entries, bias_stride)
    blocks = None if C.blocks is None else Blocks(C.blocks[0], C.blocks[1], C.blocks[2], C.blocks[3], C.blocks[4])
    placed, position = _by_position(p, r, rows), r.length - r.tokens
    window = p.window if at_sinks is None else tl.where(at_sinks, _FAR, p.window)
    moved = evicted(p, r) if at_sinks is None else tl.where(at_sinks, 0, evicted(p, r))
    query, keys = load_queries(p, r, placed, at_sinks, C), (p, r, moved)
    scale, _v_scale = scales_of(p, rows, r.number, C)
    # Buffers for a shift's cosines and sines would take four times the keys' own shared memory.
    LEVELS: tl.constexpr = (1 + (p.paging.tables is not None) + (p.paging.beams is not None)) * (p.cos_sin is None)

    alarm = None if p.paging.tables is None else p.guard.alarm
    bounds = None if p.bounds is None else load_bounds(p.bounds, rows.q_row, rows.live)
    hull = None if p.bounds is None else hull_of(bounds, rows.live)
    mask = Mask(position, window, p.rule, table, stride, blocks, bounds, hull)
    state = attend_blocks(state, query, placed, keys, span, mask, scale, scoring, alarm, read, LEVELS, C.causal, C)
    if p.offsets is not None or p.tree is not None:
        words = None if p.tree is None else count_of(p.tree_words_code)
        offsets = None if p.offsets is None else p.offsets + r.first_row
        tree = None if p.tree is None else p.tree + rows.q_row * words
        lowest = 0 if at_sinks is None else tl.where(at_sinks, 0, p.sink_tokens)
        highest = _FAR if at_sinks is None else tl.where(at_sinks, p.sink_tokens - 1, _FAR)
        mask = Mask(
            position, window, p.rule, table, stride, blocks, bounds, hull, lowest, highest, offsets, tree, words
        )
        if p.offsets is not None:
            new = _within_reach(offsets, placed, new, mask, C)
        state = attend_span(state, query, placed, keys, new, mask, scale, scoring, alarm, read, LEVELS, C.causal, C)
    return state


@triton.jit
def body(
    p: PagedProblem, request: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    r, state = request_at(p, request, request >= 0), empty_state(C)
    sinks, oldest, end = needed_keys(p, r, request >= 0)
    origin, cached = _tile_origin(sinks, oldest, C), r.length - r.tokens
    lo, hi = tl.maximum(origin + first_tile * C.block_n, oldest), tl.minimum(origin + last_tile * C.block_n, end)
    new = Span(0, 0, tl.maximum(lo, cached), hi)
    if p.offsets is not None or p.tree is not None:
        hi = tl.minimum(hi, cached)
    if p.sink_tokens is None:
        state = _attend(state, p, r, rows, Span(0, 0, lo, hi), new, None, C)
    else:
        # Two calls in a row would compile every main loop twice.
        for part in range(2):
            at_sinks = part == 0
            start = tl.where(at_sinks, first_tile * C.block_n, lo)
            stop = tl.where(at_sinks, tl.minimum(last_tile * C.block_n, sinks), hi)
            drafts = Span(0, 0, new.lo, tl.where(at_sinks & (cached >= p.sink_tokens), 0, new.hi))
            state = _attend(state, p, r, rows, Span(0, 0, start, stop), drafts, at_sinks, C)
    if p.offsets is not None:
        state = reported(state, _offset_faults(p, r), p.guard.alarm)
    _scale, v_scale = scales_of(p, rows, r.number, C)
    return scale_values(state, v_scale)


PAGED = Source(sizes, body, visited=visited, first_tangled=_first_tangled)
