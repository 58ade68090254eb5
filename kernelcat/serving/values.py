"""The numbers in a warm-up's calls. They are drawn here, since a model's own may not be loaded yet, or be all zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Inputs
from kernelcat.ops.common.dtypes import narrow

INT8_STD = 32.0
NORMAL_WEIGHTS = {"A_log": (0.0, 0.3), "dt_bias": (-3.5, 0.7), "weight": (0.0, 0.5), "bias": (0.0, 0.5)}
"""The mean and the spread of a layer's small weights, where they are not near 1. States then last tens of tokens."""


class Values(Inputs):
    """It has generators of its own, so the program's random state stays as it is."""

    def uniform(self, shape: Sequence[int], low: float, high: float, dtype: torch.dtype) -> Tensor:
        drawn = torch.empty(shape, dtype=torch.float32, device=self.device)
        return narrow(drawn.uniform_(low, high, generator=self._normal_source), dtype)

    def integers(self, shape: Sequence[int], low: int, high: int, dtype: torch.dtype) -> Tensor:
        """From `low` up to, but not including, `high`."""
        return torch.randint(low, high, tuple(shape), generator=self._normal_source, dtype=dtype, device=self.device)

    def stored(self, *shape: int, dtype: torch.dtype, std: float = 1.0) -> Tensor:
        """What a cache may hold. `std` applies to floats, and bytes are any pairs of NVFP4 codes."""
        if dtype == torch.uint8:
            return self.integers(shape, 0, 256, dtype)
        if dtype == torch.int8:
            return self.normal(*shape, dtype=torch.float32, std=INT8_STD).clamp_(-128, 127).to(dtype)
        return self.normal(*shape, dtype=dtype, std=std)

    def weights(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        mean, std = NORMAL_WEIGHTS.get(name, (1.0, 0.1))
        return self.normal(*shape, dtype=dtype, std=std).add_(mean)

    def cos_sin(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        angles = self.uniform((rows, -(-width // 2)), -math.pi, math.pi, torch.float32)
        return torch.cat([angles.cos(), angles.sin()], 1)[:, :width].to(dtype).contiguous()


class Blanks(Values):
    """Unwritten tensors on the host, which cost nothing, for calls that are never run."""

    def normal(self, *shape: int, dtype: torch.dtype, std: float = 1.0, dense: bool = False) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    stored = poison = normal

    def uniform(self, shape: Sequence[int], low: float, high: float, dtype: torch.dtype) -> Tensor:
        return self.normal(*shape, dtype=dtype)

    integers = uniform


def layout_of(tensor: Tensor) -> Tensor:
    """A tensor on "meta" with the same shape, strides, dtype and offset."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.empty(max(int(tensor.storage_offset()) + reach + 1, 0), dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def laid_out_like(like: Tensor, values: Tensor) -> Tensor:
    """A copy of `values` with the strides and the alignment of `like`, for which kernels are compiled."""
    offset = int(like.storage_offset()) % (16 // like.itemsize)
    reach = sum(max(size - 1, 0) * step for size, step in zip(values.shape, like.stride(), strict=True))
    view = values.new_empty(offset + reach + 1).as_strided(values.shape, like.stride(), offset)
    # An expanded axis is written once.
    once = tuple(slice(1 if step == 0 else None) for step in like.stride())
    view[once].copy_(values[once])
    return view
