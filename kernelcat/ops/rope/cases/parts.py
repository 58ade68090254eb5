"""Tables, positions and projections, for the cases of several RoPE ops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Inputs


def make_table(make: Inputs, length: int, dim: int, dtype: torch.dtype) -> Tensor:
    """Cosines and sines of random angles, so that a kernel that computes angles of its own fails."""
    angles = 7 * torch.rand(length, dim // 2, generator=make.generator)
    return make.place(torch.cat([angles.cos(), angles.sin()], 1).to(dtype))


def make_positions(make: Inputs, *shape: int, length: int, dtype: torch.dtype | None = None) -> Tensor:
    """Random positions. The last token sits on the table's last row, past which nothing may be read."""
    positions = torch.randint(length, shape, generator=make.generator)
    positions[..., -1:] = length - 1
    return make.ints(positions, dtype)


def make_slices(make: Inputs, *leading: int, widths: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """Neighbouring slices of one projection's output, or under `strided`, tensors whose strides all differ."""
    if make.strided:
        return [make.normal(*leading, width, dtype=dtype) for width in widths]
    fused = make.normal(*leading, sum(widths), dtype=dtype)
    return [fused[..., start:end] for start, end in itertools.pairwise(itertools.accumulate(widths, initial=0))]


def table_bytes(table: Tensor, tokens: int) -> int:
    return min(tokens, len(table)) * table.shape[-1] * table.element_size()
