"""A model's layer without its weights: it makes the real layer's calls of the ops, on random numbers."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat.layers import Mixer, Rope
from kernelcat.layers.parallel.scheme import Scheme
from kernelcat.serving.values import Values


class _Projection(nn.Module):
    def __init__(self, width: int, make: Values) -> None:
        super().__init__()
        self._width, self._make = width, make

    def forward(self, x: Tensor) -> Tensor:
        return self._make.normal(*x.shape[:-1], self._width, dtype=x.dtype)


class OneRank(Scheme):
    """The share of the heads that `scheme` gives this rank, without any communication."""

    def __init__(self, scheme: Scheme) -> None:
        if not isinstance(scheme, Scheme) or scheme._exchanges or scheme._tokens is not None or scheme._keys.size > 1:
            got = type(scheme).__name__
            raise ValueError(f"warm_up: parallel: expected TensorParallel or DataParallel, got {got}")
        self._projected, self._attended, self._output = scheme._projected, scheme._attended, scheme._output

    def _mean_over_heads(self, x: Tensor) -> Tensor:
        return x


def weightless(layer: Mixer, make: Values, positions: int) -> Mixer:
    """Move a layer from "meta" to the device of `make`, with RoPE for so many `positions`."""
    for module in list(layer.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, _Projection(child.out_features, make))
        if isinstance(module, nn.Linear) or make.device.type == "meta":
            continue
        for name, matrix in list(module.named_parameters(recurse=False)):
            values = make.normal(*matrix.shape, dtype=matrix.dtype, std=matrix.shape[-1] ** -0.5)
            setattr(module, name, nn.Parameter(values, requires_grad=False))
        for name, like in list(module.named_buffers(recurse=False)):
            if isinstance(module, Rope):
                # Triton may compile for whether the number of rows is a multiple of 16.
                values = make.cos_sin(positions + (len(like) - positions) % 16, like.shape[1], like.dtype)
            else:
                values = make.weights(name, like.shape, like.dtype)
            setattr(module, name, values)
    return layer


def fill_cache(cache: Any, make: Values) -> None:
    """Give a cache from `new_cache` the contents that earlier steps might have left."""
    for field in dataclasses.fields(cache):
        name, pool = field.name, getattr(cache, field.name)
        if dataclasses.is_dataclass(pool):
            fill_cache(pool, make)
        elif not isinstance(pool, Tensor) or pool.is_meta or name.endswith("_scale"):
            continue
        elif name.endswith(("_block_scales", "_states")):  # a compressor's states hold sums of weights
            pool.copy_(make.uniform(pool.shape, 0.2, 0.5, pool.dtype))
        elif pool.dtype == torch.uint8 and getattr(cache, "k_block_scales", None) is None:
            pool.zero_()  # rows that hold their own scales, for which not all bytes are valid
        else:
            pool.copy_(make.stored(*pool.shape, dtype=pool.dtype))
