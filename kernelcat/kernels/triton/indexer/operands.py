"""Quantised keys as the fp16 left side of a product, in the order of features that is cheapest to decode.

A matrix instruction deals a key's features out to four threads, two at a time. Here each of them instead loads 16
consecutive bytes and keeps what they decode to, and `in_key_order` moves the queries' features to match. Any layout
that Triton chooses gives the same result.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY
from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.indexer.cache import NAN_EXPONENT, Cache, key_starts, largest_byte, scale_starts

_TIMES = tl.constexpr("mul.f16x2 $0, $1, $2;")
# The top bit of each byte from the first word, and the others from the second. The compiler would make two of this.
_SIGNS_AND_SIZES = tl.constexpr("lop3.b32 $0, $1, $2, 0x80808080, 0xE4;")


@triton.jit
def in_key_order(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Rows of 128 features, in the order `step, thread, half` of a product's."""
    if C.mxfp4:  # from `thread, word, half, nibble`
        return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], 4, 4, 2, 4]), (0, 2, 4, 1, 3)), x.shape)
    else:  # from `side, thread, pair, half`
        return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], 2, 4, 8, 2]), (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _swap_warps(x: tl.tensor) -> tl.tensor:
    """Of 64 rows, a warp loads 8 and those 32 further on, but multiplies 16 in a row."""
    return tl.reshape(tl.permute(tl.reshape(x, [2, 4, 8, x.shape[1]]), (1, 0, 2, 3)), x.shape)


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def _as_bytes(signs: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    if HAS_ASSEMBLY:
        return tl.inline_asm_elementwise(_SIGNS_AND_SIZES, "=r,r,r", [signs, sizes], tl.int32, is_pure=True, pack=1)
    else:
        return signs & -0x7F7F7F80 | sizes & 0x7F7F7F7F


@triton.jit
def _scaled(codes: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """The high byte of both halves of each word, times the factors. In an fp16's bits, e2m1 is 2^-14 of its value."""
    pairs = codes & -0x71FF7200
    if HAS_ASSEMBLY:
        return _halves(tl.inline_asm_elementwise(_TIMES, "=r,r,r", [pairs, factors], tl.int32, is_pure=True, pack=1))
    else:
        return _halves(pairs) * _halves(factors)


@triton.jit
def _mxfp4(words: tl.tensor, exponents: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # fp16 lacks the range of the four exponents, so the largest becomes the key's scale, and gets the factor 2^15.
    largest = largest_byte(exponents)
    own = (exponents[:, None] >> (tl.arange(0, 16) // 4 * 8)[None, :]) & 255
    factor = (tl.maximum(own - largest[:, None] + (127 + 15), 0) << 23).to(tl.float32, bitcast=True).to(tl.float16)
    factors = factor.to(tl.int16, bitcast=True).to(tl.int32) * 0x10001
    even, odd = _as_bytes(words << 4, words << 1), _as_bytes(words, words >> 3)
    firsts = tl.join(_scaled(even << 8, factors), _scaled(even, factors))
    keys = tl.join(firsts, tl.join(_scaled(odd << 8, factors), _scaled(odd, factors)))
    scale = nan_if(largest == NAN_EXPONENT, (largest << 23).to(tl.float32, bitcast=True) * 0.5)
    return tl.reshape(keys, [64, 128]), scale


@triton.jit
def load_operand(cache: Cache, page: tl.tensor, first_row: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """As `load_keys`, for 64 keys of 128 features, in one page that begins at a multiple of 4 bytes."""
    row = tl.arange(0, 64)
    starts = key_starts(cache, page, first_row + (row & 7 | (row & 24) << 1 | (row & 32) >> 2))[:, None]
    scale = tl.load(scale_starts(cache, page, first_row + row, C).to(tl.pointer_type(tl.int32)), live, 0)
    if C.mxfp4:
        words = tl.load(starts.to(tl.pointer_type(tl.int32)) + tl.arange(0, 16)[None, :], live, 0)
        keys, scale = _mxfp4(_swap_warps(words), scale)
    else:
        codes = starts.to(tl.pointer_type(tl.float8e4nv)) + tl.arange(0, 64)[None, :]
        sides = tl.join(widen(tl.load(codes, live, 0.0), tl.float16), widen(tl.load(codes + 64, live, 0.0), tl.float16))
        keys = _swap_warps(tl.reshape(tl.permute(sides, (0, 2, 1)), [64, 128]))
        scale = scale.to(tl.float32, bitcast=True)
    return in_key_order(keys, C), scale
