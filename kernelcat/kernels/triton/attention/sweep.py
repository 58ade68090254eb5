"""The inner loop: a tile of queries against a span of keys."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.keys import Span
from kernelcat.kernels.triton.attention.masks import Mask, key_bounds, visible
from kernelcat.kernels.triton.attention.queries import Query, Rows
from kernelcat.kernels.triton.attention.scores import Scoring, score
from kernelcat.kernels.triton.attention.softmax import State, absorb, product
from kernelcat.kernels.triton.fp8 import widen
from kernelcat.kernels.triton.lse import NEG_INF


@triton.jit
def _step(
    state: State,
    fixed: tl.tuple,
    start: tl.tensor,
    READ: tl.constexpr,
    CAUSAL: tl.constexpr,
    EDGE: tl.constexpr,
    C: tl.constexpr,
) -> State:
    query, rows, keys, span, mask, scale, scoring = fixed
    j = start + tl.arange(0, C.keys)
    if EDGE:
        k, k_tail, v, present = READ(keys, span, rows.kv_head, j, j < span.hi, C)
    else:
        k, k_tail, v, present = READ(keys, span, rows.kv_head, j, None, C)
    DTYPE: tl.constexpr = query.main.dtype
    dots = product(query.main, tl.trans(widen(k, DTYPE)), tl.zeros([C.rows, C.keys], tl.float32))
    if C.tail > 0:
        dots = product(query.tail, tl.trans(widen(k_tail, DTYPE)), dots)
    kv_pos = span.position + j
    seen = visible(rows, kv_pos, present, mask, CAUSAL)
    s, factor = score(dots, scale * query.gain, scoring, rows, mask.position + rows.token, kv_pos, seen, C)
    if EDGE:
        s = tl.where(seen, s, NEG_INF)
    return absorb(state, s, factor, widen(v, DTYPE))


@triton.jit
def sweep(
    state: State,
    query: Query,
    rows: Rows,
    keys: tl.tuple,
    span: Span,
    mask: Mask,
    scale: tl.tensor,
    scoring: Scoring,
    READ: tl.constexpr,
    LEVELS: tl.constexpr,
    CAUSAL: tl.constexpr,
    C: tl.constexpr,
) -> State:
    """Add a span's keys to `state`. Tiles outside the window or above the diagonal are never visited.

    `READ` is a reader (see `keys`), which makes `LEVELS` dependent loads in turn: 1 for consecutive rows, 2 for a list.
    """
    lo, hi, clear_lo, clear_hi = key_bounds(rows.first_token, rows.last_token, span, mask, CAUSAL)
    fixed = (query, rows, keys, Span(span.origin, span.position, lo, hi), mask, scale, scoring)
    # Triton divides a loop's stages between the levels of its loads.
    STAGES: tl.constexpr = C.ahead * LEVELS + 1
    if C.one_loop or mask.table is not None:
        # A few new tokens are a single tile, and buffers for their masks would cost the SM one of its programs.
        DEPTH: tl.constexpr = 1 if C.one_loop and LEVELS == 1 and mask.table is not None else STAGES
        for start in tl.range(lo, hi, C.keys, num_stages=DEPTH, disable_licm=C.tight):
            state = _step(state, fixed, start, READ, CAUSAL, True, C)
    else:
        # The tiles that every row sees whole need no masks. One further loop takes the edges on both sides of them.
        tiles = tl.cdiv(tl.maximum(hi - lo, 0), C.keys)
        before = tl.minimum(tl.cdiv(clear_lo - lo, C.keys), tiles)
        clear = tl.maximum((clear_hi - lo) // C.keys - before, 0)
        for tile in tl.range(before, before + clear, num_stages=STAGES):
            state = _step(state, fixed, lo + tile * C.keys, READ, CAUSAL, False, C)
        for edge in tl.range(tiles - clear, num_stages=1):
            start = lo + tl.where(edge < before, edge, edge + clear) * C.keys
            state = _step(state, fixed, start, READ, CAUSAL, True, C)
    return state
