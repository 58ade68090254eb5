"""DeepSeek-V4's packed KV page: n tokens of 576 bytes (448 e4m3 codes, 64 bf16 values), then 8 scale bytes each."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.fp8 import narrow
from kernelcat.kernels.triton.common.rows import store_columns

_CODES = tl.constexpr(448)
_TOKEN_BYTES = tl.constexpr(576)
_GROUP = tl.constexpr(64)
_SCALE_BYTES = tl.constexpr(8)


@triton.jit
def _scale_bytes(largest: tl.tensor) -> tl.tensor:
    """127 + ceil(log2(largest / 448)), exactly: 448 is 1.75 · 2^8, and a mantissa above 1.75 carries."""
    return ((tl.maximum(largest, 1e-8).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8


@triton.jit
def quantise_groups(whole: tl.tensor, GROUP: tl.constexpr, E4M3: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of an fp32 tile's e4m3 codes, and the biased exponent of the scale of every `GROUP` columns."""
    groups = tl.reshape(whole, (whole.shape[0], whole.shape[1] // GROUP, GROUP))
    scales = _scale_bytes(tl.max(tl.abs(groups), 2))
    inverse = ((254 - scales) << 23).to(tl.float32, bitcast=True)
    return narrow(tl.reshape(groups * inverse[:, :, None], whole.shape), E4M3).to(tl.uint8, bitcast=True), scales


@triton.jit
def little_endian(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Adjacent pairs as the bytes of their bf16 values. Bytes, because a page may start at any address."""
    bits = tl.join(a, b).to(tl.bfloat16).to(tl.uint16, bitcast=True)
    return tl.reshape(tl.join((bits & 0xFF).to(tl.uint8), (bits >> 8).to(tl.uint8)), (a.shape[0], 4 * a.shape[1]))


@triton.jit
def store_packed(
    cache: tl.tuple, slot: tl.tensor, live: tl.tensor, head: tl.tuple, PAGE_SIZE: tl.constexpr, E4M3: tl.constexpr
) -> None:
    """Write `head`, an fp32 `[rows, 512]` tile and its rotated pairs, to `slot [rows]` of `cache`.

    `cache` is `(base, page stride, byte stride)`, and `E4M3` this card's dtype for e4m3.
    """
    base, page_stride, byte_stride = cache
    whole, a, b = head
    codes, scales = quantise_groups(whole, _GROUP, E4M3)

    page, place = base + (slot // PAGE_SIZE * page_stride)[:, None], (slot % PAGE_SIZE)[:, None]
    token = (page + place * _TOKEN_BYTES * byte_stride, byte_stride, live[:, None])
    store_columns(token, 0, _CODES, codes)
    store_columns(token, _CODES, _TOKEN_BYTES, little_endian(a, b))
    trailer = page + (PAGE_SIZE * _TOKEN_BYTES + place * _SCALE_BYTES) * byte_stride
    store_columns((trailer, byte_stride, live[:, None]), 0, _CODES // _GROUP, scales.to(tl.uint8))
