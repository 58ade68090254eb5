"""Turning FlashMLA's fp8 rows into the bf16 tiles of the sm90 MLA kernel.

Shared memory has no room for the codes, so they are copied into the first columns of the tile that they will become.
Keeping them in registers instead is slower, and makes the consumers spill.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import commit_copies, gl, jit, sync_warps
from kernelcat.kernels.triton.attention.sm90.pipeline import copy_rows
from kernelcat.kernels.triton.common.tensors import View, starts
from kernelcat.kernels.triton.sparse import fp8_rows

# A thread has one key, so it needs few scales, and a warp meets no conflicts in shared memory.
_CODES = tl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [2, 2], [1, 0]))
KEYS = tl.constexpr(gl.SliceLayout(1, _CODES.value))
# The columns of a tile that lie together in shared memory. They hold twice as many codes.
_BLOCK = tl.constexpr(64)

# A word of e4m3 codes times a scale, as two words of bf16. The product is in fp32, and so is rounded only once.
_DECODE = tl.constexpr("""{
    .reg .b16 low, high, h<4>;
    .reg .b32 first, second;
    .reg .f32 x<4>;
    mov.b32 {low, high}, $2;
    cvt.rn.f16x2.e4m3x2 first, low;
    cvt.rn.f16x2.e4m3x2 second, high;
    mov.b32 {h0, h1}, first;
    mov.b32 {h2, h3}, second;
    cvt.f32.f16 x0, h0; cvt.f32.f16 x1, h1; cvt.f32.f16 x2, h2; cvt.f32.f16 x3, h3;
    mul.f32 x0, x0, $3; mul.f32 x1, x1, $3; mul.f32 x2, x2, $3; mul.f32 x3, x3, $3;
    cvt.rn.bf16x2.f32 $0, x1, x0;
    cvt.rn.bf16x2.f32 $1, x3, x2;
}""")
# With a predicate, the assembler gives up the uniform registers that the consumers' products need.
_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")
_LINE_BYTES = tl.constexpr(128)
_LINES = tl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [2, 2], [1, 0]))


@jit
def _places(cache: View, slot: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows and their scales lie."""
    page, row = slot.to(gl.uint32) // C.rows_per_page, (slot.to(gl.uint32) % C.rows_per_page).to(gl.int32)
    if C.row_bytes == 584:
        return fp8_rows.places_584(starts(cache, page, row * 0, row * 0), row, C.rows_per_page)
    else:
        if C.gapless_pages:
            first = cache.base + slot.to(gl.uint32).to(gl.int64) * C.row_bytes
        else:
            first = starts(cache, page, row * 0, row * 0) + row * C.row_bytes
        return first, first + C.v_tile


@jit
def load_scales(cache: View, slot: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of the scales for each half of a tile. Also has L2 fetch the rows, which are not copied until later."""
    rows, scales = _places(cache, gl.maximum(slot, 0), C)
    scales = scales.to(gl.pointer_type(gl.uint32 if C.row_bytes == 584 else gl.uint64))
    found = gl.load(scales, slot >= 0, 0), gl.load(scales + 1, slot >= 0, 0)
    first = gl.convert_layout(rows, gl.SliceLayout(1, _LINES), assert_trivial=True)[:, None]
    LAST: tl.constexpr = (576 if C.row_bytes == 584 else C.row_bytes) - 1
    for start in gl.static_range(0, LAST, 2 * _LINE_BYTES):
        offset = gl.minimum(start + _LINE_BYTES * gl.arange(0, 2, gl.SliceLayout(0, _LINES)), LAST)[None, :]
        gl.inline_asm_elementwise(_PREFETCH, "=r,l", [first + offset], gl.int32, is_pure=False, pack=1)
    return found


@jit
def copy_codes(
    cache: View, slot: tl.tensor, ring: tl.tuple, stage: tl.tensor, SIDE: tl.constexpr, C: tl.constexpr
) -> None:
    """Start one group of copies for half a tile. The right half's has the features that the rows hold in bf16."""
    rows, tile = _places(cache, slot, C)[0].to(gl.pointer_type(gl.bfloat16)), ring[SIDE].index(stage)
    copy_rows(tile.slice(0, 2 * _BLOCK, dim=1), rows + SIDE * 2 * _BLOCK, slot >= 0)
    if SIDE == 1 and C.row_bytes == 656:
        copy_rows(ring.tail.index(stage), rows + (656 // 2 - _BLOCK), slot >= 0)
    if SIDE == 1 and C.row_bytes == 584:
        copy_rows(tile.slice(3 * _BLOCK, _BLOCK, dim=1), rows + (576 // 2 - _BLOCK), slot >= 0)
    commit_copies()


@jit
def decode(tile: tl.tensor, scales: tl.tensor, SIDE: tl.constexpr, C: tl.constexpr) -> None:
    """Rewrite half a tile, once this thread's copies have landed."""
    sync_warps()
    codes = tile.slice(0, _BLOCK, dim=1).load(_CODES), tile.slice(_BLOCK, _BLOCK, dim=1).load(_CODES)
    sync_warps()
    for block in gl.static_range(2):
        # The mask drops the bits that tell the threads apart, so that the compiler sees constants.
        feature = 2 * (block * _BLOCK + (gl.arange(0, _BLOCK, gl.SliceLayout(0, _CODES)) & ~15))[None, :]
        if C.row_bytes == 656:
            scale = (scales >> (32 * block)).to(gl.int32).to(gl.float32, bitcast=True)[:, None]
        else:
            scale = fp8_rows.power(scales[:, None], feature // (64 if C.row_bytes == 584 else 32))
        pairs = gl.inline_asm_elementwise(_DECODE, "=r,=r,r,r,r", [codes[block], scale], gl.int32, is_pure=True, pack=2)
        features = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(gl.bfloat16, bitcast=True)
        if C.row_bytes == 584 and SIDE + block == 2:
            tile.slice(2 * _BLOCK, _BLOCK, dim=1).store(
                features.reshape([C.block_n, 2, _BLOCK]).permute((0, 2, 1)).split()[0]
            )
        else:
            tile.slice(2 * block * _BLOCK, 2 * _BLOCK, dim=1).store(features.reshape([C.block_n, 2 * _BLOCK]))
