"""The online softmax: attention accumulated one tile of keys at a time."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.lse import LN2, NEG_INF, pivot, reciprocal

# In fp16 a weight below 2^-25 would round to 0, and a long context has enough of them to matter. So a row's largest
# weight is not 1 but 2 to this power.
_FP16_HEADROOM = tl.constexpr(15)


class State(NamedTuple):
    """For each row: `row_max`, the sum of the weights `exp2(score - row_max)`, and the sum of the weighted values.

    Scores are in units of ln 2. `row_max` need only be near the largest of them so far, since it cancels in the end.
    """

    acc: tl.tensor
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def operand(x: tl.tensor, QUERY_TYPE: tl.constexpr) -> tl.tensor:
    """Loaded keys or values as `mma` takes them. bf16 stays bf16 beside fp16 queries, whose range is smaller."""
    if x.dtype == tl.bfloat16 and QUERY_TYPE.is_fp16():
        return x
    else:
        return widen(x, QUERY_TYPE)


@triton.jit
def mma(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`. fp32 operands keep their precision, which the default of one tf32 product would not."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    elif a.dtype == tl.float16 and b.dtype == tl.bfloat16:  # an fp16 number is exactly the sum of two in bf16
        high = a.to(tl.float32).to(tl.bfloat16)
        low = (a.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        return tl.dot(low, b, tl.dot(high, b, total))
    elif a.dtype.is_fp8() and a.shape[1] < 32:  # too short for an fp8 instruction
        return tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    else:
        return tl.dot(a, b, total)


@triton.jit
def empty_state(C: tl.constexpr) -> State:
    values = tl.zeros([C.block_m, C.v_tile], tl.float32)
    return State(values, tl.full([C.block_m], NEG_INF, tl.float32), tl.zeros([C.block_m], tl.float32))


@triton.jit
def online_softmax(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    s: tl.tensor,
    factor: tl.tensor,
    WEIGHT_TYPE: tl.constexpr,
    RESCALE_THRESHOLD: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the weights of the scores `s * factor`, the factor `alpha` for earlier sums, and the new max and sum.

    Hidden keys have the score -inf. `row_max` stays while no score passes it by more than `RESCALE_THRESHOLD`, so that
    most tiles rescale nothing.
    """
    largest = tl.max(s, 1) * factor
    if WEIGHT_TYPE.is_fp16():
        # Beyond 2^23 the difference would be rounded, perhaps past fp16's range.
        largest -= tl.where(tl.abs(largest) < 1e6, _FP16_HEADROOM - RESCALE_THRESHOLD, 0)
    higher = tl.maximum(row_max, largest)
    if RESCALE_THRESHOLD > 0:
        higher = tl.where(higher > row_max + RESCALE_THRESHOLD, higher, row_max)
    shift = pivot(higher)
    weights = tl.exp2(s * factor[:, None] - shift[:, None])
    alpha = tl.exp2(row_max - shift)
    return weights, alpha, higher, row_sum * alpha + tl.sum(weights, 1)


@triton.jit
def accumulate(state: State, s: tl.tensor, factor: tl.tensor, v: tl.tensor) -> State:
    """Add a tile of keys, with scores as for `online_softmax`."""
    weights, alpha, row_max, row_sum = online_softmax(state.row_max, state.row_sum, s, factor, v.dtype)
    return State(mma(weights.to(v.dtype), v, state.acc * alpha[:, None]), row_max, row_sum)


@triton.jit
def scale_values(state: State, factor: tl.tensor) -> State:
    return State(state.acc * factor, state.row_max, state.row_sum)


@triton.jit
def normalise(state: State) -> tuple[tl.tensor, tl.tensor]:
    """The output and the natural-log LSE: 0 and -inf for a row that saw no key."""
    # Scores beyond 10^8 are rounded by so much that even the largest may lose its weight.
    row_sum = nan_if((state.row_sum < 2.0**-12) & (state.row_max > NEG_INF), state.row_sum)
    return state.acc * reciprocal(row_sum)[:, None], (state.row_max + tl.log2(row_sum)) * LN2
