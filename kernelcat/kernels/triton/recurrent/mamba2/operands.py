"""What the Mamba-2 kernels share: their operands, a program's part of a head, and its addresses."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.tensors import View, starts
from kernelcat.kernels.triton.linear.addressing import LOG2_E
from kernelcat.kernels.triton.recurrent.softplus import softplus

SHORT = tl.constexpr(8)
"""A request with at most this many new tokens takes them one at a time, which costs less than a chunk."""


class Operands(NamedTuple):
    """Each tensor with its strides. Those of `x`, `b`, `c` and `out`, whose last axes are dense, are in bytes."""

    x: Any
    x_token: Any
    x_head: Any
    b: Any
    b_token: Any
    b_group: Any
    c: Any
    c_token: Any
    c_group: Any
    out: Any
    out_token: Any
    out_head: Any
    dt: Any
    dt_token: Any
    dt_head: Any
    a_log: Any
    a_log_head: Any
    d: Any
    d_head: Any
    dt_bias: Any
    dt_bias_head: Any
    dt_min: Any
    dt_max: Any


class Part(NamedTuple):
    """A program's part of the work: some rows and columns of one head's state `[P, N]`, and that head's parameters."""

    head: Any
    group: Any
    row: Any
    column: Any
    rate: Any  # A, in base 2
    skip: Any  # D
    dt_bias: Any


@triton.jit
def part_of(operands: Operands, first_column: tl.tensor, C: tl.constexpr) -> Part:
    """Neighbouring programs take the `C.PARTS` blocks of `C.ROWS` rows into which a request's state is cut."""
    number = tl.program_id(0) % C.PARTS
    head = (number // C.BLOCKS).to(tl.int64)
    rate = tl.exp(tl.load(operands.a_log + head * operands.a_log_head).to(tl.float32)) * -LOG2_E
    skip, dt_bias = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if operands.d is not None:
        skip = tl.load(operands.d + head * operands.d_head).to(tl.float32)
    if operands.dt_bias is not None:
        dt_bias = tl.load(operands.dt_bias + head * operands.dt_bias_head).to(tl.float32)
    group = (number // (C.BLOCKS * C.GROUP_HEADS)).to(tl.int64)
    row = number % C.BLOCKS * C.ROWS + tl.arange(0, C.ROWS)
    return Part(head, group, row, first_column + tl.arange(0, C.COLUMNS), rate, skip, dt_bias)


@triton.jit
def token_starts(operands: Operands, part: Part, token: tl.tensor) -> tl.tuple:
    """Pointers to the first elements of these rows of (x, B, C, out). `token` is best an int32."""
    return (
        starts(View(operands.x, None, operands.x_token, operands.x_head), None, token, part.head),
        starts(View(operands.b, None, operands.b_token, operands.b_group), None, token, part.group),
        starts(View(operands.c, None, operands.c_token, operands.c_group), None, token, part.group),
        starts(View(operands.out, None, operands.out_token, operands.out_head), None, token, part.head),
    )


@triton.jit
def load_dt(operands: Operands, part: Part, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(operands.dt + part.head * operands.dt_head + token.to(tl.int64) * operands.dt_token, live, other=0.0)


@triton.jit
def step_size(operands: Operands, part: Part, dt: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`dt` after its bias, its softplus and its limits. NaN stays NaN."""
    size = dt.to(tl.float32) + part.dt_bias
    if C.SOFTPLUS:
        size = softplus(size)
    return tl.where(size < operands.dt_min, operands.dt_min, tl.where(size > operands.dt_max, operands.dt_max, size))


@triton.jit
def _state_at(states: tl.tuple, slot: tl.tensor, part: Part, C: tl.constexpr) -> tl.tuple:
    """Pointers and a mask. The inner strides are constants, so that a thread needs only one address."""
    row, column = part.row[:, None], part.column[None, :]
    start = states[0] + slot * states[1] + part.head * states[2]
    return start + (row.to(tl.int64) * C.ROW_STRIDE + column.to(tl.int64) * C.COLUMN_STRIDE), (row < C.P) & (
        column < C.N
    )


@triton.jit
def load_state(states: tl.tuple, slot: tl.tensor, present: tl.tensor, part: Part, C: tl.constexpr) -> tl.tensor:
    """In fp32, or zeros if it is not `present`."""
    pointers, inside = _state_at(states, slot, part, C)
    return tl.load(pointers, inside & present, other=0.0).to(tl.float32)


@triton.jit
def store_state(states: tl.tuple, slot: tl.tensor, state: tl.tensor, part: Part, C: tl.constexpr) -> None:
    """A negative slot stands for none."""
    if slot >= 0:
        pointers, inside = _state_at(states, slot, part, C)
        tl.store(pointers, state, inside)
