"""One chunk of KDA, whose decay differs between the key channels.

With G the running sum of the gates, S the start state, q and k normalised, and * the product by elements:

    R = V - (K * exp(G)) Sᵀ               A(X)[i, j] = sum(X[i] * K[j] * exp(G[i] - G[j])) for j <= i, else 0
    O = scale ((Q * exp(G)) Sᵀ + P R)     P = A(Q) T,  T = (I + diag(beta) tril(A(K), -1))⁻¹ diag(beta)
    S = S * exp(G[-1]) + Rᵀ Z             Z = Tᵀ (K * exp(G[-1] - G))

A is a matrix product only if its decay is split into a factor for i and one for j, and exp(-G[j]) would overflow. So
the chunk is halved again and again, and each pair of tokens is computed at the level that parts them, with the decay
split at the border between them. No exponent is then positive, however strong the decay. Each exponent is a sum of
gates, never a difference of large sums, and the tensor cores add those up too.

A chunk whose decay is mild needs no levels: bf16 has the range to split it once, at half of the chunk's total.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.linear.addressing import LOG2_E
from kernelcat.kernels.triton.linear.delta_scan import residual_of
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK
from kernelcat.kernels.triton.linear.delta_solve import (
    LOWEST_GATE,
    dot_pieces,
    in_fp16,
    in_two_pieces,
    invert_unit_triangle,
    share_of_beta,
)

_LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)
# A decay is mild if no channel's base-2 gates add up to less. Half of it leaves bf16 room for a unit row's elements.
_MILD = tl.constexpr(-200.0)


@triton.jit
def _laid_out_like(product: tl.tensor, values: tl.tensor) -> tl.tensor:
    """`values`, spread over the threads as a matrix `product` is, so that what follows from them stays in registers.

    Triton chooses layouts before LLVM finds that the condition is never true.
    """
    return tl.where((product.to(tl.int32, bitcast=True) | 1) == 0, tl.zeros_like(values), values)


@triton.jit
def _normalised(x: tl.tensor, decay: tl.tensor, FINE: tl.constexpr) -> tl.tuple:
    """The unit rows times `decay`, the rows as `_decayed` takes them, and the factors that normalise them."""
    x = _laid_out_like(decay, x)
    wide = x.to(tl.float32)
    norms = tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)[:, None]
    return wide * norms * decay, x if FINE else (wide * norms).to(tl.float16), norms


@triton.jit
def _decayed(x: tl.tensor, norms: tl.tensor, decay: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    """The unit rows times `decay`, in fp16. If `FINE`, `x` is still the fp16 input, and the result is rounded once.

    Otherwise `x` is already normalised. A product in fp16 is quicker, and its roundings do not show in bf16.
    """
    return (x * norms * decay).to(tl.float16) if FINE else x * decay.to(tl.float16)


@triton.jit
def _ones_at(condition: tl.tensor) -> tl.tensor:
    """A product with these ones and zeros chooses two elements at a time, where `tl.where` chooses one."""
    return tl.where(condition, 1.0, 0.0).to(tl.float16)


@triton.jit
def _decay(gates: tl.tensor, chosen: tl.tensor, product: tl.tensor) -> tl.tensor:
    """For each row, the decay over its `chosen` tokens, from base-2 gates."""
    return tl.exp2(tl.dot(_laid_out_like(product, chosen), gates))


@triton.jit
def _up_to_border(SIZE: tl.constexpr) -> tl.tensor:
    """For each token, those between it and the border of two halves of `SIZE`. A later half's token includes itself.

    The pattern within a block of 8 is the same for all the elements that a thread holds, and so is computed once.
    """
    BLOCK: tl.constexpr = SIZE if SIZE > 8 else 8
    index = tl.arange(0, CHUNK)
    row, column = index[:, None], index[None, :]
    inner_row, inner_column = row & BLOCK - 1, column & BLOCK - 1
    pattern = ((inner_row ^ inner_column) < SIZE) & ((inner_column <= inner_row) == ((row & SIZE) != 0))
    return _ones_at((row & -BLOCK) == (column & -BLOCK)) * _ones_at(pattern)


@triton.jit
def _overlaps(
    queries: tl.tensor, keys: tl.tensor, norms: tl.tuple, gates: tl.tensor, overlaps: tl.tensor, FINE: tl.constexpr
) -> tl.tensor:
    """A(Q) below the diagonal of `overlaps`, and A(K)ᵀ above it."""
    index = tl.arange(0, CHUNK)
    row, column = index[:, None], index[None, :]
    for level in tl.static_range(_LEVELS):
        decay = _decay(gates, _up_to_border(1 << level), overlaps)
        # Only the later halves' queries count, which leaves the other rows free for keys.
        later = (row & 1 << level) != 0
        mixed = queries * _ones_at(later) + keys * (1 - _ones_at(later))
        left = _decayed(mixed, tl.where(later, norms[0], norms[1]), decay, FINE)
        products = tl.dot(left, tl.trans(_decayed(keys, norms[1], decay, FINE)))
        # This also fills pairs that are further apart, which a later level overwrites.
        overlaps = tl.where((row & 1 << level) == (column & 1 << level), overlaps, products)
    return overlaps


@triton.jit
def _mild_overlaps(queries: tl.tensor, keys: tl.tensor, gates: tl.tensor, overlaps: tl.tensor) -> tl.tensor:
    """What `_overlaps` returns, for unit rows. The half of each product that is dropped may overflow."""
    index = tl.arange(0, CHUNK)
    row, column = index[:, None], index[None, :]
    # G - G[-1] / 2
    centred = tl.dot(_laid_out_like(overlaps, tl.where(column <= row, 0.5, -0.5).to(tl.float16)), gates)
    earlier, earlier_rest = in_two_pieces(keys * tl.exp2(centred * -1.0), tl.bfloat16)
    decay = tl.exp2(centred)
    later_keys = (keys * decay).to(tl.bfloat16)
    later, later_rest = in_two_pieces(queries * decay, tl.bfloat16)
    # An output may rest on a few of A(Q)'s entries that nearly cancel, so those need more bits than bf16 has.
    scores = tl.dot(later, tl.trans(earlier_rest), tl.dot(later_rest, tl.trans(earlier)))
    overlaps = tl.where(row > column, tl.dot(later, tl.trans(earlier), scores), overlaps)
    return tl.where(row < column, tl.dot(earlier, tl.trans(later_keys)), overlaps)


@triton.jit
def solve_chunk(
    queries: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor,
    beta: tl.tensor,
    solutions: tl.tensor,
    live: tl.tensor,
    factors: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Store -K * exp(G), Q * exp(G), Z and P side by side in the `live` rows `solutions`.

    `factors` gets exp(G[-1]), and after it those on R. The `gates` are in base 2.
    """
    BK: tl.constexpr = C.BK
    FINE: tl.constexpr = keys.dtype.is_fp16()
    index, channel = tl.arange(0, CHUNK), tl.arange(0, BK)[None, :]
    row, column = index[:, None], index[None, :]
    gates = tl.maximum(gates, tl.where(live, LOWEST_GATE * LOG2_E, 0.0), tl.PropagateNan.ALL)
    totals = tl.sum(gates, 0)
    tl.store(factors + tl.arange(0, BK), tl.exp2(totals))
    is_mild = tl.min(totals) > _MILD
    gates = gates.to(tl.float16)

    # Under a strong decay, A(Q)'s diagonal is all there is to an output. It may nearly cancel, so nothing is rounded.
    # The rest of this product is dropped at once: short of registers, ptxas would wait for every matrix instruction.
    overlaps = tl.dot(queries, tl.trans(keys))
    diagonal = tl.sum(tl.where(row == column, overlaps, 0.0), 1, keep_dims=True)
    from_start = _decay(gates, _ones_at(column <= row), overlaps)
    decayed, keys, key_norm = _normalised(keys, from_start, FINE)
    tl.store(solutions + channel, decayed * -1.0, live)
    decayed, queries, query_norm = _normalised(queries, from_start, FINE)
    tl.store(solutions + BK + channel, decayed, live)

    overlaps = _laid_out_like(overlaps, tl.broadcast_to(diagonal * (key_norm * query_norm), CHUNK, CHUNK))
    # fp16's results would show bf16's roundings, and a beta above 1 would magnify them.
    if not FINE and C.MAX_BETA <= 1 and is_mild:
        overlaps = _mild_overlaps(queries, keys, gates, overlaps)
    else:
        overlaps = _overlaps(queries, keys, (query_norm, key_norm), gates, overlaps, FINE)
    scores = in_fp16(tl.where(row >= column, overlaps, 0.0), FINE)
    inverse = invert_unit_triangle(tl.where(row < column, overlaps * beta[None, :], 0.0), C.MAX_BETA > 1 or FINE)
    inverse, beta = in_fp16(inverse, FINE), share_of_beta(beta, factors + BK, FINE)
    tl.store(solutions + 3 * BK + column, dot_pieces(scores, inverse, True) * beta[None, :], live)
    to_end = _decay(gates, _ones_at(column > row), overlaps)
    remaining = keys * key_norm * to_end if FINE else _decayed(keys, key_norm, to_end, FINE)
    tl.store(solutions + 2 * BK + channel, dot_pieces(inverse, in_fp16(remaining, FINE), False) * beta[:, None], live)


@triton.jit
def advance_chunk(
    state: tl.tensor,
    values: tl.tensor,
    solutions: tl.tensor,
    live: tl.tensor,
    factors: tl.tensor,
    outputs: tl.tensor,
    in_values: tl.tensor,
    scale: tl.tensor,
    WGMMA: tl.constexpr,
) -> tl.tensor:
    """Store the chunk's `outputs`, and return the state after it. The formulas are transposed, as in `delta_scan`."""
    BK: tl.constexpr = state.shape[1]
    channel = tl.arange(0, BK)[None, :]
    negated_keys, queries = tl.load(solutions + channel, live, 0.0), tl.load(solutions + BK + channel, live, 0.0)
    solved_keys = tl.load(solutions + 2 * BK + channel, live, 0.0)
    mixing = tl.load(solutions + 3 * BK + tl.arange(0, CHUNK)[None, :], live, 0.0)
    decay = tl.load(factors + tl.arange(0, BK))

    rounded = state.to(values.dtype)
    residual = residual_of(tl.dot(rounded, tl.trans(negated_keys)), values, factors + BK, WGMMA)
    out = tl.dot(residual, tl.trans(mixing), tl.dot(rounded, tl.trans(queries)))
    tl.store(outputs, tl.trans((out * scale).to(values.dtype)), in_values)
    return tl.dot(residual, solved_keys, state * decay[None, :])
