"""Finding a sequence's tokens, its chunks and its state, on the device.

A strided tensor travels as `(pointer, *strides)`: inputs as `[batch, token, head, channel]`, states as
`[slot, head, row, column]`.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import launch, next_power_of_2

LOG2_E = tl.constexpr(1.4426950408889634)


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def vector(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """An optional 1-D tensor as two arguments."""
    return (None, 0) if tensor is None else (tensor, tensor.stride(0))


def dot_size(size: int) -> int:
    """The smallest tile side that holds `size` and that tensor cores accept."""
    return max(next_power_of_2(size), 16)


@triton.jit
def element(values: tl.tensor, stride: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(values + index.to(tl.int64) * stride).to(tl.int64)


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


@triton.jit(do_not_specialize=["stride", "count"], do_not_specialize_on_alignment=["values"])
def _count_chunks(
    values: tl.tensor,
    stride: tl.tensor,
    firsts: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BOUNDS: tl.constexpr,
    SKIP: tl.constexpr,
) -> None:
    total = tl.zeros((), tl.int64)
    for start in range(0, count + 1, 1024):
        index = start + tl.arange(0, 1024).to(tl.int64)
        length = tl.load(values + index * stride, index < count, 0)
        if BOUNDS:
            length = tl.load(values + (index + 1) * stride, index < count, 0) - length
        chunks = tl.maximum(tl.cdiv(length.to(tl.int64), SIZE) - SKIP, 0)
        tl.store(firsts + index, total + tl.cumsum(chunks, 0) - chunks, index <= count)
        total += tl.sum(chunks)


def number_chunks(values: Tensor, size: int, *, bounds: bool, skip: int = 0) -> Tensor:
    """Number the sequences' chunks of `size` tokens in one series, leaving out the first `skip` of each.

    `values` holds N lengths, or N + 1 `bounds`. Returns `[N + 1]`: each sequence's first number, then the total.
    """
    count = values.shape[0] - bounds
    firsts = torch.empty(count + 1, dtype=torch.int64, device=values.device)
    launch(_count_chunks, (1,), values.device, *vector(values), firsts, count, size, bounds, skip)
    return firsts


@triton.jit
def owner(firsts: tl.tensor, count: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """The sequence that `number_chunks` gave the number `chunk`, which must be below the total."""
    low, high = tl.zeros((), tl.int64), count.to(tl.int64)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(firsts + middle) <= chunk
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low
