"""Addressing and reading a cache of index keys, in any of the formats of `write_index_keys`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common import nvfp4
from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY
from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.tensors import pack_count

SCALE_BYTES = tl.constexpr(4)
NAN_EXPONENT = tl.constexpr(255)

# Four e4m3 bytes become four fp16 of 2^-8 times their values, for cards without a conversion instruction. Each byte
# moves down one bit, below its sign. Only NaN carries when 1 is added, and that carry fills the exponent's top bit.
_FOUR_E4M3 = tl.constexpr("""{
    .reg .b32 size, carry, high, low;
    and.b32 size, $2, 0x7F7F7F7F;
    add.u32 carry, size, 0x01010101;
    lop3.b32 size, size, carry, 0x80808080, 0xF8;
    shr.u32 high, size, 1;
    lop3.b32 high, high, $2, 0x80808080, 0xD8;
    shl.b32 low, $2, 7;
    and.b32 low, low, 0x80808080;
    prmt.b32 $0, low, high, 0x5140;
    prmt.b32 $1, low, high, 0x7362;
}""")


class Cache(NamedTuple):
    base: Any
    page_stride: Any
    row_stride: Any
    pages_code: Any


def cache_of(k_cache: Tensor) -> Cache:
    """In a quantised cache the row stride is that of the codes, which come first in a page."""
    row_stride = k_cache.shape[2] - SCALE_BYTES.value if k_cache.dtype == torch.uint8 else k_cache.stride(1)
    return Cache(k_cache, k_cache.stride(0), row_stride, pack_count(k_cache.shape[0]))


def format_of(k_cache: Tensor, dim: int) -> dict[str, Any]:
    """The constants that the functions here need."""
    _, page, width = k_cache.shape
    quantised, fp8 = k_cache.dtype == torch.uint8, width == dim + SCALE_BYTES.value
    width -= SCALE_BYTES.value * quantised
    whole_words = (k_cache.data_ptr() | k_cache.stride(0) | page * width) % 4 == 0
    formats = {"fp8": fp8, "mxfp4": quantised and not fp8}
    return {"dim": dim, "page": page, "code_width": width, "aligned_scales": quantised and whole_words, **formats}


@triton.jit
def key_starts(cache: Cache, page: tl.tensor, row: tl.tensor) -> tl.tensor:
    # Widened without a sign, the indices take half the multiplications.
    page, row = page.to(tl.uint32).to(tl.int64), row.to(tl.uint32).to(tl.int64)
    return cache.base + page * cache.page_stride + row * cache.row_stride


@triton.jit
def scale_starts(cache: Cache, page: tl.tensor, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    page, row = page.to(tl.uint32).to(tl.int64), row.to(tl.uint32).to(tl.int64)
    return cache.base + page * cache.page_stride + (C.page * C.code_width + row * SCALE_BYTES)


@triton.jit
def _scale_words(starts: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.aligned_scales:
        return tl.load(starts.to(tl.pointer_type(tl.int32)), live, 0)
    else:
        byte = tl.arange(0, SCALE_BYTES)[None, :]
        return tl.sum(tl.load(starts[:, None] + byte, live[:, None], 0).to(tl.int32) << (8 * byte), 1)


@triton.jit
def largest_byte(words: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.maximum(words & 255, (words >> 8) & 255), tl.maximum((words >> 16) & 255, (words >> 24) & 255))


@triton.jit
def _mxfp4(codes: tl.tensor, words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp16 lacks the range of the four exponents, so a key's largest one becomes its scale."""
    largest = largest_byte(words)
    # NVFP4's decoder takes a factor for each 16 elements. With 2^12 for the largest, 6 * 2^12 still fits.
    exponents = (words[:, None] >> (tl.arange(0, 8) // 2 * 8)[None, :]) & 255
    factors = (tl.maximum(exponents - largest[:, None] + (127 + 12), 0) << 23).to(tl.float32, bitcast=True)
    scale = (largest << 23).to(tl.float32, bitcast=True) * 2.0**-12
    return nvfp4.decode(codes, factors.to(tl.float16)), nan_if(largest == NAN_EXPONENT, scale)


@triton.jit
def load_keys(
    cache: Cache, page: tl.tensor, row: tl.tensor, live: tl.tensor, dtype: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Keys `[rows, C.padded_dim]` in `dtype`, and the fp32 scale of each. `page` is one for all rows, or one each."""
    WIDTH: tl.constexpr = C.padded_dim // 2 if C.mxfp4 else C.padded_dim
    column = tl.arange(0, WIDTH)[None, :]
    starts, mask = key_starts(cache, page, row)[:, None], live[:, None]
    if C.code_width < WIDTH:
        mask &= column < C.code_width
    if C.mxfp4:
        keys, scale = _mxfp4(
            tl.load(starts + column, mask, 0), _scale_words(scale_starts(cache, page, row, C), live, C)
        )
    elif C.fp8:
        if C.has_e4m3:
            starts = starts.to(tl.pointer_type(tl.float8e4nv))
        keys = tl.load(starts + column, mask, 0.0)
        scale = _scale_words(scale_starts(cache, page, row, C), live, C).to(tl.float32, bitcast=True)
        if HAS_ASSEMBLY and not C.has_e4m3:
            keys = tl.inline_asm_elementwise(_FOUR_E4M3, "=r,=r,r", [keys], tl.float16, is_pure=True, pack=4)
            scale *= 256.0
    else:
        keys, scale = tl.load(starts + column, mask, 0.0), tl.full(row.shape, 1.0, tl.float32)
    return widen(keys, dtype), scale
