"""The dtypes and shapes of what the two attention ops return."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import FP8
from kernelcat.ops.paged.quantised import BLOCK, NVFP4
from kernelcat.registry.op import Arguments
from kernelcat.registry.results import NewTensor, given_or

Result = Tensor | tuple[Tensor, Tensor]


def default_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in FP8 else q.dtype


def output_dtype(a: Arguments) -> torch.dtype:
    if a.out is not None:
        return a.out.dtype
    return a.out_dtype or (default_dtype(a.q) if a.out_block_scales is None else NVFP4)


def value_dim(v: Tensor) -> int:
    """The head dim of stored values."""
    return v.shape[-1] * (2 if v.dtype == NVFP4 else 1)


def swizzled_places(a: Arguments) -> tuple[Tensor, Tensor]:
    """The index into swizzled `out_block_scales` that gives them the shape `[..., Hq, Dv / 16]`.

    Tiles of 128 rows by 4 columns follow each other along the rows. In a tile, rows that are 32 apart are neighbours.
    """
    *tokens, heads, _ = a.q.shape
    blocks, width = value_dim(a.v_cache if hasattr(a, "v_cache") else a.v) // BLOCK, a.out_block_scales.shape[1]
    row = torch.arange(math.prod(tokens), device=a.q.device).view(*tokens, 1, 1)
    column = torch.arange(heads * blocks, device=a.q.device).view(heads, blocks)
    place = (row // 128 * (width // 4) + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    return place // width, place % width


def defined(a: Arguments) -> dict[str, Any]:
    """For `Op.defined`."""
    return {"out_block_scales": swizzled_places(a)} if a.out_scales_swizzled else {}


def _planned(a: Arguments, v_dim: int) -> tuple[NewTensor, NewTensor]:
    dtype, rows = output_dtype(a), a.q.shape[:-1]
    lse = NewTensor(rows, torch.float64 if a.q.dtype == torch.float64 else torch.float32)
    return NewTensor((*rows, v_dim // 2 if dtype == NVFP4 else v_dim), dtype), lse


def returned(a: Arguments, v: Tensor) -> Any:
    """For `Op.returns`."""
    out, lse = _planned(a, value_dim(v))
    return (given_or(a.out, out), lse) if a.return_lse else given_or(a.out, out)


def empty_results(a: Arguments, v_dim: int) -> tuple[Tensor, Tensor | None]:
    """The caller's `out` or a new one, and a new LSE if it is asked for. Only metadata is read."""
    new, lse = _planned(a, v_dim)
    out = a.q.new_empty(new.shape, dtype=new.dtype) if a.out is None else a.out
    return out, a.q.new_empty(lse.shape, dtype=lse.dtype) if a.return_lse else None
