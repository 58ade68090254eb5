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


@triton.constexpr_function
def _widening_text(dtype: tl.dtype, order: str) -> str:
    """PTX that takes a word's bytes in `order`, lowest last, and gives a word of two fp16 for each half."""
    convert = "cvt.rn.f16x2." + ("e4m3x2" if dtype.is_fp8e4nv() else "e5m2x2")
    halves = f".reg .b32 word; .reg .b16 low, high; prmt.b32 word, $2, 0, 0x{order}; mov.b32 {{low, high}}, word;"
    return f"{{ {halves} {convert} $0, low; {convert} $1, high; }}"


@jit
def _widened(pairs: tl.tensor, DTYPE: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    TYPES: tl.constexpr = (gl.float16, gl.float16)
    low, high = gl.inline_asm_elementwise(_widening_text(DTYPE, ORDER), "=r,=r,r", [pairs], TYPES, is_pure=True, pack=2)
    return gl.join(low, high)


@jit
def widen_keys(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`[keys, features]`. Of each 16 features, 0 1 4 5 8 9 12 13 come first, and then the others."""
    KEYS: tl.constexpr = pairs.shape[0]
    WIDTH: tl.constexpr = 2 * pairs.shape[1]
    wide = _widened(pairs, DTYPE, "3210").reshape([KEYS, WIDTH // 16, 8, 2]).permute((0, 1, 3, 2))
    return gl.convert_layout(wide.reshape([KEYS, WIDTH]), pairs.type.layout, assert_trivial=True)


@jit
def widen_values(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`[features, keys]`, with the even features first."""
    wide = _widened(pairs, DTYPE, "3120").permute((2, 0, 1)).reshape([2 * pairs.shape[0], pairs.shape[1]])
    return gl.convert_layout(wide, pairs.type.layout, assert_trivial=True)


@jit
def in_order(acc: tl.tensor) -> tl.tensor:
    """Undo the order of `widen_values` in a result `[features, rows]`. No number leaves its thread."""
    return acc.reshape([2, acc.shape[0] // 2, acc.shape[1]]).permute((1, 0, 2)).reshape(acc.shape)


@jit
def match_queries(tiles: tl.tuple, ones: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rewrite tiles of queries in shared memory as fp16, in the order of `widen_keys`. Returns the rows' gain."""
    LAYOUT: tl.constexpr = ones.type.layout.parent
    gain = ones
    if DTYPE.is_bf16():
        largest = ones * 0
        for i in gl.static_range(len(tiles)):
            q = tiles[i].load(LAYOUT).to(DTYPE, bitcast=True)
            largest = gl.maximum(largest, gl.max(gl.abs(q.to(gl.float32)), 1))
        gain = in_fp16(Query(largest[:, None], largest[:, None], ones)).gain
    for i in gl.static_range(len(tiles)):
        q = tiles[i].load(LAYOUT)
        if DTYPE.is_bf16():
            q = (q.to(DTYPE, bitcast=True).to(gl.float32) * (1 / gain)[:, None]).to(gl.float16)
        tiles[i].store(q.reshape([q.shape[0], q.shape[1] // 16, 4, 2, 2]).permute((0, 1, 3, 2, 4)).reshape(q.shape))
    fence_async_shared()
    sync_warps()
    return gain
