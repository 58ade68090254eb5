"""The part of the chunked delta rule that needs no state, for all chunks at once.

With G the running sum of a chunk's gates, S its start state, and q and k normalised, the chunk is

    R = V - exp(G) K Sᵀ              D[i, j] = exp(G[i] - G[j]) for j <= i, else 0
    O = scale exp(G) Q Sᵀ + P R      P = scale (Q Kᵀ * D) T,  T = (I + tril(beta K Kᵀ * D, -1))⁻¹ diag(beta)
    S = exp(G[-1]) S + (W R)ᵀ K      W = diag(exp(G[-1] - G)) T

This kernel stores W, P and a few factors per token. The norms go into those, so q and k are never rewritten.
W's diagonal, which carries most of an update, is kept apart in fp32.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.scans import owner_in, read
from kernelcat.kernels.triton.common.tensors import Vector
from kernelcat.kernels.triton.linear.addressing import LOG2_E, tile, tokens_at
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK, span

# Rows of a chunk's factors: on K Sᵀ with its sign, on Q Sᵀ, W's diagonal, 1 / |k|, and on the state.
KEY_FACTOR, QUERY_FACTOR, DIAGONAL, KEY_NORM, STATE_FACTOR = (tl.constexpr(row * CHUNK.value) for row in range(5))
FACTORS = tl.constexpr(5 * CHUNK.value)
# The state has a single factor. The place after it holds 1 if the chunk has a positive gate.
GROWS = tl.constexpr(STATE_FACTOR.value + 1)
# exp() of anything lower is 0 in fp32. Stopping here keeps differences of running sums finite and accurate.
LOWEST_GATE = tl.constexpr(-104.0)


@triton.jit
def invert_unit_triangle(triangle: tl.tensor, REFINED: tl.constexpr) -> tl.tensor:
    """(I + triangle)⁻¹ for a strictly lower or upper triangle, by doubling the inverted diagonal blocks.

    Unlike a power series, no intermediate is larger than the result. fp16 has tf32's precision at twice its rate.
    A beta above 1 magnifies the rounding errors among similar keys. If `REFINED`, a Newton step removes them.
    """
    index = tl.arange(0, CHUNK)
    row, column = index[:, None], index[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, -triangle, 0.0))
    negated = (-triangle).to(tl.float16)
    for level in tl.static_range(1, 6):
        blocks = inverse.to(tl.float16)
        corners = tl.where((row >> level) ^ 1 == column >> level, tl.dot(blocks, negated), 0.0)
        inverse = tl.dot(corners.to(tl.float16), blocks, inverse)
    if REFINED:
        rounded, low = inverse.to(tl.float16), (-triangle - negated.to(tl.float32)).to(tl.float16)
        inverse = rounded.to(tl.float32)
        missing = tl.dot(negated, rounded, tl.dot(low, rounded, tl.where(row == column, 1.0, 0.0) - inverse))
        inverse = tl.dot(rounded, missing.to(tl.float16), inverse)
    return inverse


@triton.jit
def _decay(running: tl.tensor) -> tl.tensor:
    """D, from the running sum of base-2 gates."""
    index = tl.arange(0, CHUNK)
    return tl.where(index[:, None] >= index[None, :], tl.exp2(running[:, None] - running[None, :]), 0.0)


@triton.jit
def _inverse_norms(gram: tl.tensor, NORMALISE: tl.constexpr) -> tl.tensor:
    if NORMALISE:
        index = tl.arange(0, CHUNK)
        factors = tl.rsqrt(tl.sum(tl.where(index[:, None] == index[None, :], gram, 0.0), 1) + 1e-6)
    else:
        factors = tl.full((CHUNK,), 1.0, tl.float32)
    return factors


@triton.jit
def solve_chunk(
    queries: tl.tensor,
    keys: tl.tensor,
    gate: tl.tensor,
    rate: tl.tensor,
    scale: tl.tensor,
    factors: tl.tensor,
    entry: tl.tensor,
    C: tl.constexpr,
    MAY_GROW: tl.constexpr,
    REFINED: tl.constexpr,
) -> tl.tuple:
    """Fill a chunk's `entry` of `factors`, and return what `store_matrices` takes. Positive gates need `MAY_GROW`."""
    row = tl.arange(0, CHUNK)
    query_norm = _inverse_norms(tl.dot(queries, tl.trans(queries)), C.NORMALISE) * scale
    overlaps = tl.dot(keys, tl.trans(keys))
    key_norm = _inverse_norms(overlaps, C.NORMALISE)
    running = tl.cumsum(tl.where(gate < LOWEST_GATE, LOWEST_GATE, gate) * LOG2_E, 0)
    total = tl.sum(tl.where(row == CHUNK - 1, running, 0.0))
    factors += entry * FACTORS + row
    tl.store(factors + KEY_FACTOR, -tl.exp2(running) * key_norm)
    tl.store(factors + QUERY_FACTOR, tl.exp2(running) * query_norm)
    remaining = tl.exp2(total - running)
    if C.SCALES_KEYS:
        tl.store(factors + KEY_NORM, key_norm)
    else:
        remaining *= key_norm
    tl.store(factors + DIAGONAL, remaining * rate)
    grows = tl.max(gate) > 0 if MAY_GROW else tl.full((), False, tl.int1)
    tl.store(factors + STATE_FACTOR, tl.where(row == 0, tl.exp2(total), grows.to(tl.float32)))

    # D commutes with the products and the inversion. What shrinks the entries is applied before them. Positive gates
    # could take them out of fp16's range, so their share is applied afterwards.
    growth = tl.zeros_like(running)
    if grows:
        growth = tl.cumsum(tl.maximum(gate, 0.0) * LOG2_E, 0)
    before = _decay(running - growth) * key_norm[None, :]
    lower = tl.where(row[:, None] > row[None, :], overlaps * before * (rate * key_norm)[:, None], 0.0)
    scores = tl.dot(queries, tl.trans(keys)) * before
    largest = tl.maximum(tl.max(tl.abs(scores), 1), 1e-30)
    scores = (scores * (1 / largest)[:, None]).to(tl.float16)
    inverse = invert_unit_triangle(lower, REFINED)
    mixing = tl.dot(scores, inverse.to(tl.float16)) * (largest * query_norm)[:, None]
    if grows:
        after = _decay(growth)
        inverse, mixing = inverse * after, mixing * after
    return inverse, mixing, remaining, rate


@triton.jit
def store_matrices(solution: tl.tuple, matrices: tl.tensor, live: tl.tensor, GAP: tl.constexpr) -> None:
    """Store W at the `live` addresses `matrices`, and P `GAP` elements further on."""
    inverse, mixing, remaining, rate = solution
    row = tl.arange(0, CHUNK)
    solved = tl.where(row[:, None] > row[None, :], inverse * remaining[:, None] * rate[None, :], 0.0)
    tl.store(matrices, solved, live)
    tl.store(matrices + GAP, mixing * rate[None, :], live)


@triton.jit
def _clear_tail(
    o: tl.tensor, start: tl.tensor, end: tl.tensor, tokens: tl.tensor, head: tl.tensor, C: tl.constexpr
) -> None:
    """Zero those of the CHUNK rows from `start` that come after the last sequence's `end`."""
    if start + CHUNK > end:
        token = start + tl.arange(0, CHUNK)
        for first in range(0, C.V, 32):
            column = first + tl.arange(0, 32)
            inside = ((token >= end) & (token < tokens))[:, None] & (column < C.V)[None, :]
            tl.store(o + (token[:, None] * C.HV + head) * C.V + column[None, :], 0.0, inside)


@triton.jit(
    do_not_specialize=[
        *("g_batch", "g_token", "g_head", "beta_batch", "beta_token", "beta_head"),
        *("bounds_stride", "sequences", "tokens"),
    ],
    do_not_specialize_on_alignment=["g", "beta", "bounds"],
)
def solve_chunks(
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tensor,
    g_batch: tl.tensor,
    g_token: tl.tensor,
    g_head: tl.tensor,
    beta: tl.tensor,
    beta_batch: tl.tensor,
    beta_token: tl.tensor,
    beta_head: tl.tensor,
    bounds: tl.tensor,
    bounds_stride: tl.tensor,
    firsts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    matrices: tl.tensor,  # [chunks, HV, 2, CHUNK, CHUNK]: W, P
    factors: tl.tensor,  # [chunks, HV, FACTORS]
    o: tl.tensor,
    C: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    chunk, head = program // C.HV, program % C.HV
    if bounds is None:
        sequence = (chunk.to(tl.int32) // tl.cdiv(tokens, CHUNK)).to(tl.int64)
        first = sequence * tl.cdiv(tokens, CHUNK)
    else:
        _clear_tail(o, chunk * CHUNK, read(Vector(bounds, bounds_stride), sequences, sequences > 0), tokens, head, C)
        if chunk >= tl.load(firsts + sequences):
            return
        sequence = owner_in(Vector(firsts, 1), sequences, chunk)
        first = tl.load(firsts + sequence)
    batch, begin, length, _ = span(bounds, bounds_stride, sequence, sequences, tokens)
    done = (chunk - first) * CHUNK
    begin += done

    row, channel = tl.arange(0, CHUNK), tl.arange(0, C.BK)
    live = row < tl.minimum(length - done, CHUNK).to(tl.int32)
    inside = live[:, None] & (channel < C.K)[None, :]
    keys = tl.load(tile(tokens_at(k, batch, begin, head // C.GROUP), row, channel), inside, 0.0)
    queries = tl.load(tile(tokens_at(q, batch, begin, head // C.GROUP), row, channel), inside, 0.0)
    gate = tl.load(g + batch * g_batch + (begin + row) * g_token + head * g_head, live, 0.0).to(tl.float32)
    rate = tl.load(beta + batch * beta_batch + (begin + row) * beta_token + head * beta_head, live, 0.0).to(tl.float32)

    solution = solve_chunk(queries, keys, gate, rate, scale, factors, program, C, MAY_GROW=True, REFINED=False)
    matrices += program * (2 * CHUNK * CHUNK) + row[:, None] * CHUNK + row[None, :]
    store_matrices(solution, matrices, None, CHUNK * CHUNK)
