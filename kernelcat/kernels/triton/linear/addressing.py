"""The addresses of tokens and states.

A strided tensor travels as `(pointer, *strides)`: inputs as `[batch, token, head, channel]`, states as
`[slot, head, row, column]`.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector
from kernelcat.kernels.triton.runtime.launch import next_power_of_2

LOG2_E = tl.constexpr(1.4426950408889634)


def indices(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """An optional index tensor as two arguments: in a tuple, each alignment of a slice would be compiled anew."""
    return (None, 0) if tensor is None else (tensor, tensor.stride(0))


def dot_size(size: int) -> int:
    """The smallest tile side that holds `size` and that tensor cores accept."""
    return max(next_power_of_2(size), 16)


@triton.jit
def element(values: tl.tensor, stride: tl.tensor, index: tl.tensor) -> tl.tensor:
    return read(Vector(values, stride), index)


@triton.jit
def tokens_at(tensor: tl.tuple, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tuple:
    """One head's `[token, channel]` matrix from `token` on, as (pointer, row stride, column stride)."""
    return tensor[0] + batch * tensor[1] + token * tensor[2] + head * tensor[3], tensor[2], tensor[4]


@triton.jit
def state_at(states: tl.tuple, slot: tl.tensor, head: tl.tensor) -> tl.tuple:
    """One head's state, as (pointer, row stride, column stride)."""
    return states[0] + slot * states[1] + head * states[2], states[3], states[4]


@triton.jit
def tile(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix[0] + (row.to(tl.int64)[:, None] * matrix[1] + column.to(tl.int64)[None, :] * matrix[2])


@triton.jit
def line(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix[0] + row * matrix[1] + column.to(tl.int64) * matrix[2]
