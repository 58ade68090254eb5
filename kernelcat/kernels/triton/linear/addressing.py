"""Finding a sequence's tokens, its chunks and its state, on the device.

A strided tensor travels as `(pointer, *strides)`: inputs as `[batch, token, head, channel]`, states as
`[slot, head, row, column]`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import constants, launch, next_power_of_2
from kernelcat.kernels.triton.ragged import Vector, read, write_scan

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


@triton.jit
def span(bounds: tl.tensor, stride: tl.tensor, sequence: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """A sequence's (batch row, first token, length). Without `bounds` it is a whole row of `tokens`."""
    if bounds is None:
        batch, begin, length = sequence, tl.zeros_like(sequence), tokens.to(tl.int64)
    else:
        batch, begin = tl.zeros_like(sequence), element(bounds, stride, sequence)
        length = element(bounds, stride, sequence + 1) - begin
    return batch, begin, length


@triton.jit
def _chunks(source: tl.tuple, sequence: tl.tensor, live: tl.tensor) -> tl.tensor:
    """`source` is a vector of lengths or bounds, then the constants of `number_chunks`."""
    length = read(source[0], sequence, live)
    if source[1].BOUNDS:
        length = read(source[0], sequence + 1, live) - length
    return tl.maximum(tl.cdiv(length, source[1].SIZE) - source[1].SKIP, 0)


@triton.jit(do_not_specialize=["stride", "count"], do_not_specialize_on_alignment=["values"])
def _number_chunks(values: tl.tensor, stride: tl.tensor, firsts: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    write_scan(Vector(firsts, 1), None, _chunks, (Vector(values, stride), C), count, count)


def number_chunks(values: Tensor, size: int, *, bounds: bool, skip: int = 0) -> Tensor:
    """Number the sequences' chunks of `size` tokens in one series, leaving out the first `skip` of each.

    `values` holds N lengths, or N + 1 `bounds`. Returns `[N + 1]`: each sequence's first number, then the total.
    """
    count = values.shape[0] - bounds
    firsts = torch.empty(count + 1, dtype=torch.int64, device=values.device)
    rule = constants(SIZE=size, BOUNDS=bounds, SKIP=skip)
    launch(_number_chunks, (1,), values.device, *indices(values), firsts, count, rule)
    return firsts
