"""The number formats of caches and outputs, in PyTorch. In each of them, value = stored * scale.

NVFP4 is stored as uint8 `[..., D / 2]`, two e2m1 codes a byte with the even element in the low nibble, and e4m3 block
scales `[..., D / 16]`. Its value is code * block scale * scale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import FP8, narrow, widen

Scale = float | Tensor | None
"""None for 1, a number, or a tensor with one element or one for each head."""

NVFP4 = torch.uint8
BLOCK_SCALE = torch.float8_e4m3fn
BLOCK = 16
FORMATS = (torch.int8, *FP8, NVFP4)
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The sizes of the codes 0 to 7. Bit 3 is the sign."""


def _per_head(scale: Scale, values: Tensor) -> Tensor:
    """`scale`, ready to broadcast over `values [..., heads, D]`."""
    if isinstance(scale, Tensor):
        return scale.to(values.dtype).reshape((-1, 1) if scale.numel() > 1 else ())
    return values.new_full((), 1.0 if scale is None else scale)


def _e2m1_codes(y: Tensor) -> Tensor:
    size = y.abs()
    code = torch.zeros_like(y, dtype=torch.uint8)
    for upper in range(1, len(E2M1)):
        middle = (E2M1[upper - 1] + E2M1[upper]) / 2
        code += size > middle if upper % 2 else size >= middle
    return torch.where((y < 0) & (code > 0), code + 8, code)


def encode(values: Tensor, dtype: torch.dtype, scale: Scale = None) -> tuple[Tensor, Tensor | None]:
    """Store `y = values / scale`, of shape `[..., heads, D]`, in `dtype`. Also returns NVFP4's block scales, or None.

    Rounding is to nearest, ties to even, and int8, fp8 and NVFP4 saturate. An NVFP4 block's scale is `max|y| / 6`
    rounded to e4m3, and its codes are `y` divided by that rounded scale, or 0 where it is 0. The code 0 never has a
    sign.
    """
    values = widen(values)
    y = values / _per_head(scale, values)
    if dtype == torch.int8:
        return y.round().clamp(-128, 127).to(dtype), None
    if dtype != NVFP4:
        return narrow(y, dtype), None
    blocks = y.unflatten(-1, (y.shape[-1] // BLOCK, BLOCK))
    block_scales = narrow(blocks.abs().amax(-1) / y.new_full((), E2M1[-1]), BLOCK_SCALE)
    step = block_scales.to(y.dtype)[..., None]
    codes = _e2m1_codes(torch.where(step > 0, blocks / step, 0)).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, block_scales


def decode(stored: Tensor, dtype: torch.dtype, scale: Scale = None, block_scales: Tensor | None = None) -> Tensor:
    """The values `[..., heads, D]` that `stored` stands for, in `dtype`. With `block_scales` it is NVFP4."""
    if block_scales is None:
        values = stored.to(dtype)
    else:
        codes = torch.stack([stored & 15, stored >> 4], -1).flatten(-2)
        numbers = torch.tensor([*E2M1, *(-size for size in E2M1)], dtype=dtype, device=stored.device)
        values = numbers[codes.long()] * block_scales.to(dtype).repeat_interleave(BLOCK, -1)
    return values if scale is None else values * _per_head(scale, values)
