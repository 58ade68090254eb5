"""Rotation and RMS norm in PyTorch, for every reference that needs them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import widen


def rms(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    """x / sqrt(mean(x²) + eps) · weight over the last axis, in the working dtype."""
    x = widen(x)
    normalised = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normalised if weight is None else normalised * weight.to(x.dtype)


def cos_sin(table: Tensor, positions: Tensor, axes: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each token's cosines and sines `[T, R/2]`, from a table `[P, R]`.

    `positions` is `[T]`, or `[3, T]` with `axes [R/2]`, which names the row that each lane follows.
    """
    half = table.shape[1] // 2
    rows = positions[:, None] if axes is None else positions[axes.long()].T
    lane = torch.arange(half, device=table.device)
    return table[rows.long(), lane], table[rows.long(), half + lane]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, neox: bool, first: int = 0) -> Tensor:
    """A copy of `x [T, H, D]` in the working dtype, with R features from `first` turned by `cos` and `sin [T, R/2]`."""
    x, half = widen(x), cos.shape[-1]
    end = first + 2 * half
    if neox:
        a, b = slice(first, first + half), slice(first + half, end)
    else:
        a, b = slice(first, end, 2), slice(first + 1, end, 2)
    cos, sin = cos.to(x.dtype)[:, None], sin.to(x.dtype)[:, None]
    rotated = x.clone(memory_format=torch.contiguous_format)
    rotated[..., a] = x[..., a] * cos - x[..., b] * sin
    rotated[..., b] = x[..., b] * cos + x[..., a] * sin
    return rotated


def rotate_in_place(x: Tensor, cos: Tensor, sin: Tensor, neox: bool) -> Tensor:
    """Turn the first R features of `x [T, H, D]`, and leave the others unwritten."""
    front = x[..., : 2 * cos.shape[-1]]
    front.copy_(rotate(front, cos, sin, neox))
    return x


def interleaved_axes(sections: Sequence[int], lanes: int, device: torch.device) -> Tensor:
    """Time, height and width in turn; a lane falls back to time once its own axis has had its section."""
    lane = torch.arange(lanes, device=device)
    height, width = ((lane % 3 == axis) & (lane < 3 * sections[axis]) for axis in (1, 2))
    return height + 2 * width


def sectioned_axes(sections: Sequence[int], interleaved: bool, lanes: int, device: torch.device) -> Tensor:
    """The axis that each lane follows: `interleaved`, or in three blocks of these sizes."""
    if interleaved:
        return interleaved_axes(sections, lanes, device)
    lane = torch.arange(lanes, device=device)
    return (lane >= sections[0]).long() + (lane >= sections[0] + sections[1])
