"""The three formats of a cache of index keys. The docstring of `write_index_keys` describes them."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, narrow
from kernelcat.ops.sparse import fp4

E4M3 = torch.float8_e4m3fn
SCALE_BYTES = 4
_NAN_EXPONENT = 255
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def format_of(k_cache: Tensor, dim: int) -> str:
    if k_cache.dtype != torch.uint8:
        return "plain"
    return "fp8" if k_cache.shape[2] == dim + SCALE_BYTES else "mxfp4"


def check_cache(c: Checker, plain: torch.dtype, written: bool = False) -> str:
    """Check `k_cache` against the head dim D, and return its format. Unquantised, it has the dtype `plain`."""
    dtypes = (plain, torch.uint8) if plain in FLOATS else (torch.uint8,)
    cache, dim = c.tensor("k_cache", "pages page _", dtypes, dense_rows=True, written=written), c["D"]
    widths = [dim] if cache.dtype != torch.uint8 else [dim + SCALE_BYTES] + [fp4.SLOT_BYTES] * (dim == fp4.WIDTH)
    if cache.shape[2] not in widths or c["page"] < 1:
        fail("k_cache", f"shape [pages, page >= 1, {' or '.join(map(str, widths))}]", list(cache.shape))
    if cache.dtype == torch.uint8 and cache.numel() and c["page"] > 1 and cache.stride(1) != cache.shape[2]:
        fail("k_cache", "pages whose bytes follow each other without gaps", f"strides {cache.stride()}")
    return format_of(cache, dim)


def sections(k_cache: Tensor) -> list[Tensor]:
    """Views of a quantised cache's codes and of its scales, each `[pages, page, bytes]`."""
    _, page, width = k_cache.shape
    sizes = width - SCALE_BYTES, SCALE_BYTES
    parts = k_cache.flatten(1).split([page * size for size in sizes], 1)
    return [part.unflatten(1, (page, size)) for part, size in zip(parts, sizes, strict=True)]


def encode_fp8(k: Tensor, power_of_two_scales: bool) -> tuple[Tensor, Tensor]:
    """The bytes of the codes and of the scales. The arithmetic is fp32, so that every backend gives the same bits."""
    k = k.float()
    scale = k.abs().masked_fill(k.isnan(), 0).amax(1, keepdim=True).clamp_min(1e-4) * (1 / 448)
    if power_of_two_scales:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    scaled = k / scale
    codes = narrow(scaled, E4M3).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F)
    return codes, scale.flatten().view(torch.uint8).view(-1, SCALE_BYTES)


def encode_mxfp4(k: Tensor) -> tuple[Tensor, Tensor]:
    spoiled = ~k.isfinite().all(1, keepdim=True)
    codes, exponents = fp4._quantise(k.masked_fill(spoiled, 0))
    return codes, exponents.masked_fill(spoiled, _NAN_EXPONENT)


def read_keys(k_cache: Tensor, page: Tensor, row: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """The values `[n, dim]` of the keys at `k_cache[page, row]`."""
    if (kind := format_of(k_cache, dim)) == "plain":
        return k_cache[page, row].to(dtype)
    codes, scales = (section[page, row] for section in sections(k_cache))
    if kind == "fp8":
        return codes.view(E4M3).to(dtype) * scales.flatten().view(torch.float32).to(dtype)[:, None]
    values = torch.tensor([*_E2M1, *(-size for size in _E2M1)], dtype=dtype, device=codes.device)
    nibbles = torch.stack([codes & 15, codes >> 4], 2).flatten(1).long()
    factors = (scales.to(dtype) - 127).exp2().masked_fill(scales == _NAN_EXPONENT, torch.nan)
    return values[nibbles] * factors.repeat_interleave(fp4.GROUP, 1)
