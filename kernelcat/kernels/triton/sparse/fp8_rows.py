"""Reading FlashMLA's fp8 rows of 656, 584 and 528 bytes as bf16. `write_fp8_rows` describes them.

`IN_WORDS` says that all pages begin at multiples of 8 bytes. Scales are loaded as one or two words for each key, which
leaves the tile's layout to the wide loads of the codes.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.plan.tiles import Widths
from kernelcat.kernels.triton.common.assembly import untraced
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.runtime.hardware import Gpu
from kernelcat.kernels.triton.sparse.common import latent_tile

_WIDTH, _PLAIN, _SCALE_BYTES = tl.constexpr(512), tl.constexpr(64), tl.constexpr(16)
# A row of 584 bytes is eight groups. All but the last are e4m3, with an exponent each; the last is bf16.
_GROUPS, _QUANTISED, _ROW_BYTES = tl.constexpr(8), tl.constexpr(448), tl.constexpr(576)


def fp8_rows_tile(gpu: Gpu, widths: Widths, heads: int) -> Tile:
    """Rows lie in shared memory both packed and decoded, but those in flight only packed."""
    tile = latent_tile(gpu, widths, heads)
    if tile.block_m < 64:
        return tile._replace(block_n=32)
    # A second tile of 656-byte rows misses Hopper's shared memory by 512 bytes.
    return tile._replace(prefetch=2 if widths.keys == 512 else 1)


@triton.jit
def _load_as(
    starts: tl.tensor, index: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr, IN_WORDS: tl.constexpr
) -> tl.tensor:
    """Element `index` of the unsigned integers at `starts`."""
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    if IN_WORDS:
        return tl.load(starts.to(tl.pointer_type(DTYPE)) + index, live, 0)
    else:
        first = starts + SIZE * index
        value = tl.zeros(first.shape, DTYPE)
        for byte in tl.static_range(SIZE):
            value |= tl.load(first + byte, live, 0).to(DTYPE) << (8 * byte)
        return value


@triton.jit
def power(word: tl.tensor, byte: tl.tensor) -> tl.tensor:
    """The scale whose exponent is that byte of the word. The exponent 0 stands for 2^-127, which is subnormal."""
    bits = ((word >> (8 * byte).to(tl.uint64)).to(tl.int32) & 0xFF) << 23
    return tl.maximum(bits, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(codes: tl.tensor, scales: tl.tensor, HAS_E4M3: tl.constexpr) -> tl.tensor:
    """An e4m3 value times a power of two is exact in bf16."""
    if HAS_E4M3:
        codes = codes.to(tl.float8e4nv, bitcast=True)
    return (widen(codes, tl.float32) * scales).to(tl.bfloat16)


@triton.jit
def places_584(page: tl.tensor, row: tl.tensor, PAGE_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows and their exponents lie, from pointers to their pages."""
    return page + row * _ROW_BYTES, page + (PAGE_SIZE * _ROW_BYTES + row * _GROUPS)


@triton.jit
def load_584(
    row: tl.tensor, exponents: tl.tensor, present: tl.tensor, IN_WORDS: tl.constexpr, HAS_E4M3: tl.constexpr
) -> tl.tensor:
    """The rows `[keys, 512]`."""
    word = _load_as(exponents, 0, present, tl.uint64, IN_WORDS)
    row, word, present = row[:, None, None], word[:, None, None], present[:, None, None]
    group, column = tl.arange(0, _GROUPS)[None, :, None], tl.arange(0, _PLAIN)[None, None, :]
    codes = tl.load(row + (group * _PLAIN + column), present & (group < _GROUPS - 1), 0)
    scaled = _scaled(codes, power(word, group), HAS_E4M3)
    plain = _load_as(row + _QUANTISED, column, present, tl.uint16, IN_WORDS).to(tl.bfloat16, bitcast=True)
    return tl.reshape(untraced(tl.where(group < _GROUPS - 1, scaled, plain)), [row.shape[0], _WIDTH])


@triton.jit
def load_interleaved(
    row: tl.tensor, present: tl.tensor, BYTES: tl.constexpr, IN_WORDS: tl.constexpr, HAS_E4M3: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of rows of 656 or 528 bytes, the quantised features `[keys, 512]`, and the 64 others or else the former again."""
    GROUPS: tl.constexpr = 4 if BYTES == 656 else 16
    low = _load_as(row + _WIDTH, 0, present, tl.uint64, IN_WORDS)[:, None, None]
    high = _load_as(row + _WIDTH, 1, present, tl.uint64, IN_WORDS)[:, None, None]
    group, column = tl.arange(0, GROUPS)[None, :, None], tl.arange(0, _WIDTH // GROUPS)[None, None, :]
    word = tl.where(group < GROUPS // 2, low, high)
    if BYTES == 656:
        scales = (word >> (group % 2 * 32).to(tl.uint64)).to(tl.int32).to(tl.float32, bitcast=True)
    else:
        scales = power(word, group % 8)
    codes = tl.load(row[:, None, None] + (group * (_WIDTH // GROUPS) + column), present[:, None, None], 0)
    latent = tl.reshape(untraced(_scaled(codes, scales, HAS_E4M3)), [row.shape[0], _WIDTH])
    if BYTES == 656:
        starts = (row + (_WIDTH + _SCALE_BYTES))[:, None]
        plain = _load_as(starts, tl.arange(0, _PLAIN)[None, :], present[:, None], tl.uint16, IN_WORDS)
        return latent, plain.to(tl.bfloat16, bitcast=True)
    else:
        return latent, latent
