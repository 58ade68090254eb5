"""The part of the chunked delta rule that needs no state, for all chunks at once.

With G the running sum of a chunk's gates, S its start state, and q and k normalised, the chunk is

    R = V - exp(G) K Sᵀ              D[i, j] = exp(G[i] - G[j]) for j <= i, else 0
    O = scale exp(G) Q Sᵀ + P R      P = scale (Q Kᵀ * D) T,  T = (I + tril(beta K Kᵀ * D, -1))⁻¹ diag(beta)
    S = exp(G[-1]) S + Rᵀ Z          Z = Tᵀ diag(exp(G[-1] - G)) K

This kernel stores Z, P and a few factors per token. The norms go into those, so q and k are never rewritten.

Among similar keys, the tokens' updates mostly cancel. Z lets them cancel in fp32, before anything is rounded to 16
bits. Rounding T, or each token's update, would leave errors of several percent in a bf16 model's state.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.scans import owner_in, read
from kernelcat.kernels.triton.common.tensors import Vector
from kernelcat.kernels.triton.linear.addressing import LOG2_E, tile, tokens_at
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK, span

# Rows of a chunk's factors: on K Sᵀ with its sign, on Q Sᵀ, on R, on O, and the single one on the state.
KEY_FACTOR, QUERY_FACTOR, RESIDUAL_FACTOR, OUTPUT_FACTOR, STATE_FACTOR = (
    tl.constexpr(row * CHUNK.value) for row in range(5)
)
FACTORS = tl.constexpr(5 * CHUNK.value)
# exp() of anything lower is 0 in fp32. Stopping here keeps differences of running sums finite and accurate.
LOWEST_GATE = tl.constexpr(-104.0)


@triton.jit
def in_two_pieces(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """fp32 `x` in a 16-bit `dtype`, and what that lacks of it."""
    if dtype.is_bf16():
        # Converting there and back would take one element at a time.
        rounded = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    else:
        rounded = x.to(dtype).to(tl.float32)
    return rounded.to(dtype), (x - rounded).to(dtype)


@triton.jit
def in_fp16(x: tl.tensor, FINE: tl.constexpr) -> tl.tuple:
    """An operand of `dot_pieces`: one piece, or two if `FINE`, which keep about 22 bits."""
    if FINE:
        return in_two_pieces(x, tl.float16)
    else:
        return (x.to(tl.float16),)


@triton.jit
def dot_pieces(left: tl.tuple, right: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """The product of two matrices in pieces, the right one `TRANSPOSED` or not."""
    high = tl.trans(right[0]) if TRANSPOSED else right[0]
    if len(left) == 1:
        return tl.dot(left[0], high)
    else:
        low = tl.trans(right[1]) if TRANSPOSED else right[1]
        return tl.dot(left[0], high, tl.dot(left[0], low, tl.dot(left[1], high)))


@triton.jit
def share_of_beta(beta: tl.tensor, residual_factors: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    """The factor on Z's rows and P's columns. A small beta would take them below fp16's range, so there R gets it."""
    if FINE:
        tl.store(residual_factors + tl.arange(0, CHUNK), beta)
        return tl.full((CHUNK,), 1.0, tl.float32)
    else:
        return beta


@triton.jit
def invert_unit_triangle(triangle: tl.tensor, REFINED: tl.constexpr) -> tl.tensor:
    """(I + triangle)⁻¹ for a strictly lower or upper triangle, by doubling the inverted diagonal blocks.

    Unlike a power series, no intermediate is larger than the result. fp16 has tf32's precision at twice its rate.
    Among similar keys its rounding errors show in fp16's results, and in bf16's with a beta above 1. If `REFINED`, a
    Newton step removes them.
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
    """D below the diagonal and Dᵀ above it, from the running sum of base-2 gates."""
    index, gaps = tl.arange(0, CHUNK), running[:, None] - running[None, :]
    return tl.exp2(tl.where(index[:, None] >= index[None, :], gaps, -gaps))


@triton.jit
def _inverse_norms(gram: tl.tensor) -> tl.tensor:
    index = tl.arange(0, CHUNK)
    return tl.rsqrt(tl.sum(tl.where(index[:, None] == index[None, :], gram, 0.0), 1) + 1e-6)


@triton.jit
def solve_chunk(
    queries: tl.tensor,
    keys: tl.tensor,
    gate: tl.tensor,
    rate: tl.tensor,
    scale: tl.tensor,
    solutions: tl.tensor,
    live: tl.tensor,
    factors: tl.tensor,
    C: tl.constexpr,
    MAY_GROW: tl.constexpr,
    REFINED: tl.constexpr,
) -> None:
    """Store Z and P side by side in the `live` rows `solutions`, and fill `factors`. Positive gates need `MAY_GROW`."""
    FINE: tl.constexpr = keys.dtype.is_fp16()
    index = tl.arange(0, CHUNK)
    row, column = index[:, None], index[None, :]
    query_norm, key_norm = tl.full((CHUNK,), 1.0, tl.float32), tl.full((CHUNK,), 1.0, tl.float32)
    if C.NORMALISE or FINE:
        query_norm = _inverse_norms(tl.dot(queries, tl.trans(queries)))
    overlaps = tl.dot(keys, tl.trans(keys))
    if C.NORMALISE:
        key_norm = _inverse_norms(overlaps)
    if FINE:
        # Short queries or a small scale would take P below fp16's range, so it is that of unit queries.
        tl.store(factors + OUTPUT_FACTOR + index, scale if C.NORMALISE else scale / query_norm)
    else:
        query_norm *= scale
    running = tl.cumsum(tl.where(gate < LOWEST_GATE, LOWEST_GATE, gate) * LOG2_E, 0)
    total = tl.sum(tl.where(index == CHUNK - 1, running, 0.0))
    tl.store(factors + KEY_FACTOR + index, -tl.exp2(running) * key_norm)
    tl.store(factors + QUERY_FACTOR + index, tl.exp2(running) * query_norm)
    tl.store(factors + STATE_FACTOR + index, tl.exp2(total))
    remaining = tl.exp2(total - running) * key_norm

    # D commutes with the products and the inversion. What shrinks the entries is applied before them. Positive gates
    # could take them out of fp16's range, so their share is applied afterwards.
    grows = tl.max(gate) > 0 if MAY_GROW else tl.full((), False, tl.int1)
    growth = tl.zeros_like(running)
    if grows:
        growth = tl.cumsum(tl.maximum(gate, 0.0) * LOG2_E, 0)
    before = _decay(running - growth) * key_norm[None, :]
    upper = tl.where(row < column, overlaps * before * rate[None, :] * key_norm[:, None], 0.0)
    scores = tl.where(row >= column, tl.dot(queries, tl.trans(keys)) * before, 0.0)
    largest = tl.maximum(tl.max(tl.abs(scores), 1), 1e-30)
    scores = in_fp16(scores * (1 / largest)[:, None], FINE)
    inverse = invert_unit_triangle(upper, REFINED or FINE)  # transposed, as Z needs it
    mixing = dot_pieces(scores, in_fp16(inverse, FINE), True) * (largest * query_norm)[:, None]
    if grows:
        after = _decay(growth)
        inverse, mixing = inverse * after, mixing * after
    rate = share_of_beta(rate, factors + RESIDUAL_FACTOR, FINE)
    tl.store(solutions + C.BK + column, mixing * rate[None, :], live)

    if FINE and C.NORMALISE:
        # 1 / |k| could take the weights out of fp16's range. Its power of two goes to the keys, which stay exact.
        power = (key_norm.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        keys, remaining = (keys * power[:, None]).to(keys.dtype), remaining / power
    high, low = in_two_pieces(inverse * remaining[None, :] * rate[:, None], keys.dtype)
    tl.store(solutions + tl.arange(0, C.BK)[None, :], tl.dot(high, keys, tl.dot(low, keys)), live)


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
    solutions: tl.tensor,  # [chunks, HV, CHUNK, BK + CHUNK]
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

    rows = solutions + program * (CHUNK * (C.BK + CHUNK)) + row[:, None] * (C.BK + CHUNK)
    solve_chunk(queries, keys, gate, rate, scale, rows, None, factors + program * FACTORS, C, True, False)
