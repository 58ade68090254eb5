"""The requests of extend, decode and context attention: a run of cached keys, then the new tokens' own."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.keys import Span, read_rows
from kernelcat.kernels.triton.attention.masks import Mask
from kernelcat.kernels.triton.attention.queries import Heads, Rows, for_keys, load_query
from kernelcat.kernels.triton.attention.scores import Scoring
from kernelcat.kernels.triton.attention.softmax import State, empty_state, scale_values
from kernelcat.kernels.triton.attention.sweep import sweep


class Table(NamedTuple):
    """A custom mask: each request's offset into it, and how many leading columns each row has for unlisted keys."""

    entries: tl.tensor = None
    offsets: tl.tensor = None
    skipped: tl.tensor = None


class Ragged(NamedTuple):
    """`cached` and `fresh` are `Keys`. Whatever a call does not have is None.

    Without `q_offsets`, request `b` is row `b`, and its own key is the last cached one. Without `q_lengths`, a request
    ends where the next begins. `cached_scale` and `fresh_scale` multiply dot products, and are None with their
    keys: Triton cannot compare with None a tuple that holds one.
    """

    q: Heads
    q_offsets: tl.tensor = None
    q_lengths: tl.tensor = None
    kv_offsets: tl.tensor = None
    cached: tl.tuple = None
    cached_scale: tl.tensor = None
    v_scale: tl.tensor = None
    fresh: tl.tuple = None
    fresh_scale: tl.tensor = None
    scoring: Scoring = Scoring()
    window: tl.tensor = None
    table: Table = Table()


@triton.jit
def queries_of(p: Ragged, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if p.q_offsets is None:
        return request, live.to(tl.int32)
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
def sizes(p: Ragged, request: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    first_row, tokens = queries_of(p, request, live)
    _, length, oldest = prefix_of(p, request, live)
    tiles = tl.cdiv(length - oldest, C.keys)
    if p.fresh_scale is not None:
        tiles += tl.cdiv(tokens, C.keys)
    return first_row, tokens, tiles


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
        wide = for_keys(query, p.cached.k.base.dtype.element_ty)
        LEVELS: tl.constexpr = 1 if p.cached.slots is None else 2
        mask = masked if C.masked_prefix else unmasked
        state = sweep(state, wide, rows, p.cached, span, mask, p.cached_scale, p.scoring, read_rows, LEVELS, False, C)
        state = scale_values(state, p.v_scale)
    if p.fresh_scale is not None:
        before = tl.cdiv(length - oldest, C.keys)
        lo, hi = tl.maximum(first_tile - before, 0) * C.keys, tl.minimum((last_tile - before) * C.keys, tokens)
        span = Span(first_row, length, lo, hi)
        state = sweep(state, query, rows, p.fresh, span, masked, p.fresh_scale, p.scoring, read_rows, 1, C.causal, C)
    return state
