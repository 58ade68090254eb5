"""Loading the delta rule's inputs, and turning the raw projections into gates."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.linear.addressing import LOG2_E, tile
from kernelcat.kernels.triton.recurrent.sigmoid import sigmoid
from kernelcat.kernels.triton.recurrent.softplus import rough_softplus2, softplus


class Inputs(NamedTuple):
    """The op's tensors, each as `(pointer, *strides)`."""

    q: Any
    k: Any
    v: Any
    a: Any
    b: Any
    A_log: Any
    dt_bias: Any


@triton.jit
def head_at(tensor: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tuple:
    """One head's `[row, channel]` matrix of a packed tensor from `row` on, as (pointer, row stride, column stride)."""
    return tensor[0] + row * tensor[1] + head * tensor[2], tensor[1], tensor[3]


@triton.jit
def state_tile(states: tl.tuple, slot: tl.tensor, head: tl.tensor, value: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Pointers to the rows `value` of one state. With constant strides, a thread needs one address for all of its."""
    first = states[0] + slot * states[1] + head * states[2]
    return tile((first, C.STATE_ROW, C.STATE_COLUMN), value, tl.arange(0, C.BK))


@triton.jit
def load_a(inputs: Inputs, row: tl.tensor, head: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For KDA, the key channels are a further, last axis."""
    first = inputs.a[0] + row * inputs.a[1] + head * inputs.a[2]
    if C.CHANNEL_GATES:
        channel = tl.arange(0, C.BK)
        return tl.load(first + channel.to(tl.int64) * inputs.a[3], live & ((channel < C.K) | (C.K == C.BK)), 0.0)
    else:
        return tl.load(first, live, 0.0)


@triton.jit
def load_b(inputs: Inputs, row: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(inputs.b[0] + row * inputs.b[1] + head * inputs.b[2], live, 0.0)


@triton.jit
def load_weights(inputs: Inputs, head: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A head's `A_log` and `dt_bias`."""
    first = inputs.dt_bias[0] + head * inputs.dt_bias[1]
    if C.CHANNEL_GATES:
        channel = tl.arange(0, C.BK)
        bias = tl.load(first + channel.to(tl.int64) * inputs.dt_bias[2], (channel < C.K) | (C.K == C.BK), 0.0)
    else:
        bias = tl.load(first)
    return tl.load(inputs.A_log[0] + head * inputs.A_log[1]).to(tl.float32), bias.to(tl.float32)


@triton.jit
def gate_of(a: tl.tensor, weights: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The logarithm of the decay."""
    speed, x = tl.exp(weights[0]), a.to(tl.float32) + weights[1]
    return -speed * softplus(x) if C.LOWER_BOUND is None else C.LOWER_BOUND * tl.sigmoid(speed * x)


@triton.jit
def rough_gate2_of(a: tl.tensor, weights: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The same in base 2, and in fewer instructions. A chunk of KDA has thousands of gates, and rounds them to fp16."""
    speed, a = tl.exp(weights[0]), a.to(tl.float32)
    if C.LOWER_BOUND is None:
        return -speed * rough_softplus2(a * LOG2_E + weights[1] * LOG2_E)
    else:
        return C.LOWER_BOUND * LOG2_E * sigmoid(speed * (a + weights[1]))


@triton.jit
def beta_of(b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return C.MAX_BETA * tl.sigmoid(b.to(tl.float32))
