"""The queries, keys and values of both attention ops' cases, in each format, with poison wherever nobody may read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Inputs
from kernelcat.ops.paged.quantised import BLOCK, NVFP4, encode

_NAN_BYTE = 0x7F
_INT8_STEP = 1 / 32


def spoil(tensor: Tensor, unused: Tensor) -> None:
    """Fill with NaN, or integers with a large value, where `unused`, which broadcasts to the tensor."""
    if tensor.itemsize == 1:
        tensor.view(torch.uint8).masked_fill_(unused.to(tensor.device), _NAN_BYTE)
    else:
        tensor.masked_fill_(unused.to(tensor.device), torch.nan)


def stored(make: Inputs, unused: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Normal values in `dtype`, spoilt where `unused`, and their block scales if that is NVFP4."""
    if dtype.is_floating_point:
        values, blocks = make.normal(*shape, dtype=dtype), None
    else:
        normal = make.normal(*shape, dtype=torch.float32, dense=True)
        values, blocks = encode(normal, dtype, _INT8_STEP if dtype == torch.int8 else None)
        values, blocks = make.place(values), None if blocks is None else make.place(blocks)
    spoil(values if blocks is None else blocks, unused)
    return values, blocks


def keys_and_values(
    make: Inputs, unused: Tensor, rows: Sequence[int], dims: tuple[int, int], dtype: torch.dtype, shared: bool
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Keys, values, and the keywords that their format needs. With `shared`, the values are a view of the keys."""
    k, k_blocks = stored(make, unused, (*rows, dims[0]), dtype)
    if shared:
        v = k[..., : dims[1] // 2 if dtype == NVFP4 else dims[1]]
        v_blocks = None if k_blocks is None else k_blocks[..., : dims[1] // BLOCK]
    else:
        v, v_blocks = stored(make, unused, (*rows, dims[1]), dtype)
    if dtype == torch.int8:
        return k, v, {"k_scale": _INT8_STEP, "v_scale": _INT8_STEP}
    return k, v, {"k_block_scales": k_blocks, "v_block_scales": v_blocks} if dtype == NVFP4 else {}
