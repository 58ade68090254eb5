"""Widening an fp8 latent to fp16 on its way from shared memory into the left side of a product.

The tiles hold two features in each 16-bit element, since `ldmatrix` can transpose nothing smaller. Features reach the
threads in another order than a product takes them in. Exchanging them would cost more than the product, so they stay:
the queries' features are put in the same order once, and the result's are put back when it is stored.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import Query, in_fp16
from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit, sync_warps

_LARGER = tl.constexpr("max.xorsign.abs.bf16x2 $0, $1, $2;")


@triton.constexpr_function
def _widening_text(dtype: tl.dtype, regroup: bool, half: str) -> str:
    """PTX that gives a word's `low` or `high` half as two fp16. To `regroup` is to swap its middle bytes first."""
    word = "prmt.b32 word, $1, 0, 0x3120;" if regroup else "mov.b32 word, $1;"
    convert = f"cvt.rn.f16x2.{'e4m3' if dtype.is_fp8e4nv() else 'e5m2'}x2 $0, {half};"
    return f"{{ .reg .b32 word; .reg .b16 low, high; {word} mov.b32 {{low, high}}, word; {convert} }}"


@jit
def _widened(pairs: tl.tensor, DTYPE: tl.constexpr, REGROUP: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    TEXT: tl.constexpr = _widening_text(DTYPE, REGROUP, HALF)
    return gl.inline_asm_elementwise(TEXT, "=r,r", [pairs], gl.float16, is_pure=True, pack=2)


@jit
def halves(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right columns of a product's left side."""
    left, right = pairs.reshape([pairs.shape[0], 2, pairs.shape[1] // 2]).permute((0, 2, 1)).split()
    LAYOUT: tl.constexpr = pairs.type.layout
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@jit
def widen_keys(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`[keys, features]`. Of each 16 features, 0 1 4 5 8 9 12 13 come first, and then the others."""
    KEYS: tl.constexpr = pairs.shape[0]
    WIDTH: tl.constexpr = 2 * pairs.shape[1]
    wide = gl.join(_widened(pairs, DTYPE, False, "low"), _widened(pairs, DTYPE, False, "high"))
    wide = wide.reshape([KEYS, WIDTH // 16, 8, 2]).permute((0, 1, 3, 2)).reshape([KEYS, WIDTH])
    return gl.convert_layout(wide, pairs.type.layout, assert_trivial=True)


@jit
def widen_values(pairs: tl.tensor, ODD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """`[features, keys]`, for the even features or the `ODD` ones."""
    return _widened(pairs, DTYPE, True, "high" if ODD else "low")


@jit
def interleaved(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Two results `[features, rows]` as one. No number leaves its thread."""
    return gl.join(even, odd).permute((0, 2, 1)).reshape([2 * even.shape[0], even.shape[1]])


@jit
def match_queries(tiles: tl.tuple, ones: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rewrite tiles of queries in shared memory as fp16, in the order of `widen_keys`. Returns the rows' gain."""
    LAYOUT: tl.constexpr = ones.type.layout.parent
    gain = ones
    if DTYPE.is_bf16():
        largest = tiles[0].load(LAYOUT)
        for i in gl.static_range(1, len(tiles)):
            pair = [largest, tiles[i].load(LAYOUT)]
            largest = gl.inline_asm_elementwise(_LARGER, "=r,r,r", pair, gl.float16, is_pure=True, pack=2)
        largest = largest.to(DTYPE, bitcast=True)
        gain = in_fp16(Query(largest, largest, ones)).gain
    for i in gl.static_range(len(tiles)):
        q = tiles[i].load(LAYOUT)
        if DTYPE.is_bf16():
            q = (q.to(DTYPE, bitcast=True).to(gl.float32) * (1 / gain)[:, None]).to(gl.float16)
        tiles[i].store(q.reshape([q.shape[0], q.shape[1] // 16, 4, 2, 2]).permute((0, 1, 3, 2, 4)).reshape(q.shape))
    fence_async_shared()
    sync_warps()
    return gain
