"""Addressing and reading a cache of index keys, in any of the formats of `write_index_keys`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common import nvfp4
from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.tensors import pack_count

SCALE_BYTES = tl.constexpr(4)
NAN_EXPONENT = tl.constexpr(255)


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
    return cache.base + page.to(tl.int64) * cache.page_stride + row.to(tl.int64) * cache.row_stride


@triton.jit
def scale_starts(cache: Cache, page: tl.tensor, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return cache.base + page.to(tl.int64) * cache.page_stride + (C.page * C.code_width + row.to(tl.int64) * SCALE_BYTES)


@triton.jit
def _scale_words(starts: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.aligned_scales:
        return tl.load(starts.to(tl.pointer_type(tl.int32)), live, 0)
    else:
        byte = tl.arange(0, SCALE_BYTES)[None, :]
        return tl.sum(tl.load(starts[:, None] + byte, live[:, None], 0).to(tl.int32) << (8 * byte), 1)


@triton.jit
def _mxfp4(codes: tl.tensor, words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp16 lacks the range of the four exponents, so a key's largest one becomes its scale."""
    largest = tl.maximum(
        tl.maximum(words & 255, (words >> 8) & 255), tl.maximum((words >> 16) & 255, (words >> 24) & 255)
    )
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
    else:
        keys, scale = tl.load(starts + column, mask, 0.0), tl.full(row.shape, 1.0, tl.float32)
    return widen(keys, dtype), scale
