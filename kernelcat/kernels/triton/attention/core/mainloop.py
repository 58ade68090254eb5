"""The main loop: a tile of queries against a span of keys."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, Span
from kernelcat.kernels.triton.attention.core.mask import Mask, column_of, key_range, local_keys, positions, visible
from kernelcat.kernels.triton.attention.core.scores import Scoring, biased, score
from kernelcat.kernels.triton.attention.core.softmax import State, accumulate, mma, operand
from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY, untraced
from kernelcat.kernels.triton.common.checks import nan_if, report
from kernelcat.kernels.triton.common.lse import NEG_INF


@triton.jit
def _operand(x: tl.tensor, QUERY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Left to itself, Triton has each warp load the bytes of a whole tile, and widen them all in its registers."""
    wide = operand(x, QUERY_TYPE)
    if C.widen_once and x.dtype.primitive_bitwidth < wide.dtype.primitive_bitwidth:
        wide = untraced(wide)
    return wide


@triton.jit
def _step(
    state: State,
    faults: tl.tensor,
    fixed: tl.tuple,
    j: tl.tensor,
    inside: tl.tensor,
    READ: tl.constexpr,
    CAUSAL: tl.constexpr,
    C: tl.constexpr,
) -> tuple[State, tl.tensor]:
    """`inside` is None for a tile that every row sees whole."""
    query, rows, keys, span, mask, scale, scoring = fixed
    k, k_tail, v, present, strays = READ(keys, span, rows.kv_head, j, inside, C)
    DTYPE: tl.constexpr = query.main.dtype
    dots = mma(query.main, tl.trans(_operand(k, DTYPE, C)), tl.zeros([C.block_m, C.block_n], tl.float32))
    if C.tail_tile > 0:
        dots = mma(query.tail, tl.trans(_operand(k_tail, DTYPE, C)), dots)
    index, q_pos = span.position + j, mask.position + rows.token
    kv_pos = positions(index, present, mask)
    seen = visible(rows, index, kv_pos, present, mask, CAUSAL)
    s, factor = score(dots, scale * query.gain, scoring, rows, q_pos, kv_pos, seen, C)
    s, factor = biased(s, factor, scoring, rows, q_pos, index, kv_pos, seen, C)
    # Weights never go into e4m3, in which those below 2^-17 of a row's largest would vanish however many they are.
    v = _operand(v, tl.float16 if DTYPE.is_fp8() else DTYPE, C)
    if inside is not None:
        if C.patterned or mask.table is not None or mask.tree is not None or mask.bounds is not None:
            # Such a mask may hide a key that holds anything, and a weight of 0 does not cancel a NaN. So the NaN moves
            # from the value to the key's scores.
            finite = tl.abs(v) < float("inf")
            s, v = nan_if(tl.min(finite.to(tl.int32), 1)[None, :] == 0, s), tl.where(finite, v, 0.0)
        s = tl.where(seen, s, NEG_INF)
    return accumulate(state, s, factor, v), tl.maximum(faults, strays)


@triton.jit
def reported(state: State, faults: tl.tensor, alarm: tl.tensor) -> State:
    """`state`, or NaN if one of its keys had a fault. `alarm` is None for keys that are found without an index."""
    if alarm is None:
        return state
    else:
        fault = tl.max(faults)
        report(alarm, fault)
        return State(state.acc, state.row_max, nan_if(fault != 0, state.row_sum))


@triton.jit
def attend_span(
    state: State,
    query: Query,
    rows: QueryRows,
    keys: tl.tuple,
    span: Span,
    mask: Mask,
    scale: tl.tensor,
    scoring: Scoring,
    alarm: tl.tensor,
    READ: tl.constexpr,
    LEVELS: tl.constexpr,
    CAUSAL: tl.constexpr,
    C: tl.constexpr,
) -> State:
    """Add a span's keys to `state`. Tiles outside the window or above the diagonal are never visited.

    `READ` is a reader (see `layout`) that makes `LEVELS` dependent loads in turn: 1 for consecutive rows, 2 for a list.

    With `C.aligned`, tiles start at multiples of their size and take one loop, in order. A tile that is hidden from a
    row changes no bit of its state, so a row's bits then do not depend on which other rows share its tile of queries.
    The reader must report as present only the keys that are `inside`.
    """
    lo, hi, clear_lo, clear_hi = key_range(rows.first_token, rows.last_token, span, mask, CAUSAL)
    fixed = (query, rows, keys, Span(span.origin, span.position, lo, hi), mask, scale, scoring)
    PATTERNED: tl.constexpr = C.patterned or mask.table is not None
    DRAFTS: tl.constexpr = mask.lowest is not None
    # Triton divides a loop's stages between the levels of its loads. AMD's compiler may carry a loaded mask from stage
    # to stage as booleans, which it then cannot pass through shared memory.
    STAGES: tl.constexpr = 1 if (PATTERNED or DRAFTS) and not HAS_ASSEMBLY else C.prefetch * LEVELS + 1
    faults = tl.zeros([C.block_n], tl.int32)
    if C.aligned:
        for start in tl.range(
            lo - lo % C.block_n, hi, C.block_n, num_stages=STAGES, disable_licm=C.recompute_invariants
        ):
            j = start + tl.arange(0, C.block_n)
            state, faults = _step(state, faults, fixed, j, (j >= lo) & (j < hi), READ, CAUSAL, C)
    elif C.one_loop or PATTERNED or DRAFTS:
        # A few new tokens are a single tile, and buffers for their masks would cost the SM one of its programs.
        DEPTH: tl.constexpr = 1 if C.one_loop and (DRAFTS or (LEVELS == 1 and mask.table is not None)) else STAGES
        for start in tl.range(lo, hi, C.block_n, num_stages=DEPTH, disable_licm=C.recompute_invariants):
            j = start + tl.arange(0, C.block_n)
            state, faults = _step(state, faults, fixed, j, j < hi, READ, CAUSAL, C)
    else:
        # The tiles that every row sees whole need no masks. One further loop takes the edges on both sides of them.
        tiles = tl.cdiv(tl.maximum(hi - lo, 0), C.block_n)
        before = tl.minimum(tl.cdiv(clear_lo - lo, C.block_n), tiles)
        clear = tl.maximum((clear_hi - lo) // C.block_n - before, 0)
        for tile in tl.range(before, before + clear, num_stages=STAGES):
            state, faults = _step(
                state, faults, fixed, lo + tile * C.block_n + tl.arange(0, C.block_n), None, READ, CAUSAL, C
            )
        for edge in tl.range(tiles - clear, num_stages=1):
            j = lo + tl.where(edge < before, edge, edge + clear) * C.block_n + tl.arange(0, C.block_n)
            state, faults = _step(state, faults, fixed, j, j < hi, READ, CAUSAL, C)
    return reported(state, faults, alarm)


@triton.jit
def attend_blocks(
    state: State,
    query: Query,
    rows: QueryRows,
    keys: tl.tuple,
    span: Span,
    mask: Mask,
    scale: tl.tensor,
    scoring: Scoring,
    alarm: tl.tensor,
    READ: tl.constexpr,
    LEVELS: tl.constexpr,
    CAUSAL: tl.constexpr,
    C: tl.constexpr,
) -> State:
    """`attend_span` for a mask that may have `blocks`. Those that are hidden from all the rows are never read.

    Outside the rows' local blocks, tiles are filled from their heads' columns alone. The span's `position` must be 0,
    and the reader must report as present only the keys that are `inside`.
    """
    near, beyond = span.lo, span.hi
    if mask.blocks is not None:
        blocks, period = mask.blocks, mask.blocks.size * mask.blocks.stride
        near = tl.maximum(near, local_keys(mask.position + rows.first_token, blocks)[0])
        beyond = tl.minimum(beyond, local_keys(mask.position + rows.last_token, blocks)[1])
        lo, hi, _clear_lo, _clear_hi = key_range(rows.first_token, rows.last_token, span, mask, CAUSAL)
        hi = tl.where(beyond >= hi, tl.minimum(hi, near), hi)
        fixed = (query, rows, keys, Span(span.origin, 0, lo, hi), mask, scale, scoring)
        count = tl.where(lo < hi, tl.cdiv(hi, period) - lo // period, 0) * blocks.columns * blocks.size
        faults = tl.zeros([C.block_n], tl.int32)
        for start in tl.range(0, count, C.block_n, num_stages=C.prefetch * LEVELS + 1):
            n = start + tl.arange(0, C.block_n)
            block = n // blocks.size
            column = column_of(rows.kv_head * C.group + block % blocks.columns, blocks)
            j = (lo // period + block // blocks.columns) * period + column * blocks.size + n % blocks.size
            inside = (j >= lo) & (j < hi) & ((j < near) | (j >= beyond))
            state, faults = _step(state, faults, fixed, j, inside, READ, CAUSAL, C)
        state = reported(state, faults, alarm)
    local = Span(span.origin, span.position, near, beyond)
    return attend_span(state, query, rows, keys, local, mask, scale, scoring, alarm, READ, LEVELS, CAUSAL, C)
