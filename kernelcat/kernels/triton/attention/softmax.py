"""The online softmax: attention accumulated one tile of keys at a time."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.checks import nan_if
from kernelcat.kernels.triton.fp8 import widen
from kernelcat.kernels.triton.lse import LN2, NEG_INF, pivot, reciprocal

# In fp16 a weight below 2^-25 would round to 0, and a long context has enough of them to matter. So a row's largest
# weight is not 1 but 2 to this power.
_FP16_HEADROOM = tl.constexpr(15)


class State(NamedTuple):
    """For each row: a score near the largest so far (in units of ln 2), and the weighted values and weights by it."""

    acc: tl.tensor
    top: tl.tensor
    mass: tl.tensor


@triton.jit
def operand(x: tl.tensor, QUERY_TYPE: tl.constexpr) -> tl.tensor:
    """Loaded keys or values as `product` takes them. bf16 stays bf16 beside fp16 queries, whose range is smaller."""
    if x.dtype == tl.bfloat16 and QUERY_TYPE.is_fp16():
        return x
    else:
        return widen(x, QUERY_TYPE)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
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
    values = tl.zeros([C.rows, C.v_tile], tl.float32)
    return State(values, tl.full([C.rows], NEG_INF, tl.float32), tl.zeros([C.rows], tl.float32))


@triton.jit
def weigh(
    top: tl.tensor, mass: tl.tensor, s: tl.tensor, factor: tl.tensor, WEIGHT_TYPE: tl.constexpr, SLACK: tl.constexpr = 0
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For scores `s * factor`, -inf where hidden: their weights, what earlier sums shrink by, the new top and mass.

    The top stays while no score passes it by more than `SLACK`, so that most tiles shrink nothing.
    """
    largest = tl.max(s, 1) * factor
    if WEIGHT_TYPE.is_fp16():
        # Beyond 2^23 the difference would be rounded, perhaps past fp16's range.
        largest -= tl.where(tl.abs(largest) < 1e6, _FP16_HEADROOM - SLACK, 0)
    higher = tl.maximum(top, largest)
    if SLACK > 0:
        higher = tl.where(higher > top + SLACK, higher, top)
    shift = pivot(higher)
    weights = tl.exp2(s * factor[:, None] - shift[:, None])
    shrink = tl.exp2(top - shift)
    return weights, shrink, higher, mass * shrink + tl.sum(weights, 1)


@triton.jit
def absorb(state: State, s: tl.tensor, factor: tl.tensor, v: tl.tensor) -> State:
    """Add a tile of keys, with scores as for `weigh`."""
    weights, shrink, top, mass = weigh(state.top, state.mass, s, factor, v.dtype)
    return State(product(weights.to(v.dtype), v, state.acc * shrink[:, None]), top, mass)


@triton.jit
def scale_values(state: State, factor: tl.tensor) -> State:
    return State(state.acc * factor, state.top, state.mass)


@triton.jit
def normalise(state: State) -> tuple[tl.tensor, tl.tensor]:
    """The output and the natural-log LSE: 0 and -inf for a row that saw no key."""
    # Scores beyond 10^8 are rounded by so much that even the largest may lose its weight.
    mass = nan_if((state.mass < 2.0**-12) & (state.top > NEG_INF), state.mass)
    return state.acc * reciprocal(mass)[:, None], (state.top + tl.log2(mass)) * LN2
