"""The scales in fp8 checkpoints: those of the weights, and those of the KV cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)

# Whatever it is called, a weight's scale multiplies the stored values.
WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale")
INPUT_SCALES = ("input_scale", "activation_scale")
# As compressed-tensors, ModelOpt and the first fp8 checkpoints name them.
KV_SCALES = {f"{x}_scale": (f"{x}_scale", f"{x}_proj.{x}_scale", f"qkv_proj.{x}_scale", "kv_scale") for x in "kv"}


def dequantised(
    weight: Tensor,
    name: str,
    scale: Tensor,
    block: Sequence[int] | None,
    rows: slice = slice(None),
    columns: slice = slice(None),
) -> Tensor:
    """`weight[rows, columns]` in fp32. The scale `name` has one value, one for each row, or one for each block."""
    if scale.dtype == torch.uint8:  # MXFP8 keeps only the exponents.
        scale = scale.view(torch.float8_e8m0fnu)
    grid, block = (scale.reshape(-1, 1), (1, 1)) if scale.dim() < 2 else (scale, block)
    axes = zip(weight.shape, grid.shape, block or (None, None), strict=False)
    sizes = [size for axis in axes if (size := _block_size(*axis))]
    if grid.dim() != 2 or len(sizes) != 2 or not scale.is_floating_point():
        expected = f"a float for the whole of {list(weight.shape)}, for each row or for each block"
        raise ValueError(f"weights: {name}: expected {expected}, got {scale.dtype} {list(scale.shape)}")
    row, column = (torch.arange(n, device=weight.device) // size for n, size in zip(weight.shape, sizes, strict=True))
    return weight[rows, columns].float() * grid.float().to(weight.device)[row[rows]][:, column[columns]]


def _block_size(length: int, count: int, stated: int | None) -> int | None:
    """The size of `count` blocks that cover `length`, the last perhaps in part. Unless stated, it is a power of two."""
    if count in (1, length):
        return length // count
    sizes = [stated] if stated else [1 << power for power in range(length.bit_length())]
    return next((size for size in sizes if -(-length // size) == count), None)


def kv_scale(found: Mapping[str, Tensor], heads: int, own: range) -> Tensor | None:
    """The one among the tensors `found`: a single value, or that of each head in `own`."""
    if len(found) > 1:
        raise ValueError(f"weights: expected only one of {', '.join(found)}")
    for name, scale in found.items():
        values = scale.detach().flatten().to(torch.float32, copy=True)
        if len(values) not in (1, heads) or not (values.is_meta or bool((values.isfinite() & (values > 0)).all())):
            raise ValueError(f"weights: {name}: expected a positive number, or one for each of {heads} KV heads")
        return values if len(values) == 1 else values[own.start : own.stop]
    return None
