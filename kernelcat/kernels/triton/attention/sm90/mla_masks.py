"""Which keys the MLA kernels' rows see. All see the cached ones, so only the tiles with new tokens are masked."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import QueryRows
from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit, reinterpret, sync_warps
from kernelcat.kernels.triton.attention.gluon.work import EACH_WARP, Request
from kernelcat.kernels.triton.attention.sm90.registers import between, pinned
from kernelcat.kernels.triton.common.checks import fault_if, nan_if, outside, report
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.tensors import count_of

_PREFETCH = tl.constexpr("prefetch.global.L1 [$1]; mov.b32 $0, 0;")
_PIECE = tl.constexpr(512)
_UNSWIZZLED = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def place_rows(p: tl.tuple, r: Request, rows: QueryRows, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows' positions, and their first sums of weights: 0, or NaN if one of the request's offsets is bad."""
    zeros = gl.zeros_like(rows.token).to(gl.float32)
    if C.paged and p.tree is not None:
        words = p.tree + gl.where(rows.live, rows.q_row, r.first_row) * count_of(p.tree_words_code)
        gl.inline_asm_elementwise(_PREFETCH, "=r,l", [words], gl.int32, is_pure=False, pack=1)
    if C.paged and p.offsets is not None:
        offset, faults = gl.load(p.offsets + rows.q_row, rows.live, 0), gl.zeros([32], gl.int32, EACH_WARP)
        for start in range(0, r.tokens, 32):
            token = start + gl.arange(0, 32, EACH_WARP)
            other = gl.load(p.offsets + r.first_row + token, token < r.tokens, 0)
            faults = gl.maximum(faults, fault_if(outside(other, r.tokens), "position_offsets"))
        fault = gl.max(faults)
        report(p.guard.alarm, fault)
        return r.prefix + offset.to(gl.int32), nan_if(fault != 0, zeros)
    else:
        return r.prefix + rows.token, zeros


@jit
def _ancestors(p: tl.tuple, rows: QueryRows, first: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The tree's bits for the 64 tokens from `first`. It hides none that its words do not cover."""
    count = count_of(p.tree_words_code)
    words: tl.tuple = ()
    for i in gl.static_range(3):
        index = (first >> 5) + i
        word = gl.load(p.tree + rows.q_row * count + index, rows.live & ~outside(index, count), -1)
        words += (word.to(gl.uint32).to(gl.int64),)
    low = ((words[1] << 32 | words[0]) >> (first & 31)).to(gl.int32)
    high = ((words[2] << 32 | words[1]) >> (first & 31)).to(gl.int32)
    # As in `between`, bits 1 and 2 of a column are the thread's, and the others are constants.
    own = gl.where((column < 32)[None, :], low[:, None], high[:, None]) >> (column & 6)[None, :]
    return own & (1 << (column & 25))[None, :] != 0


@triton.constexpr_function
def _least_not_finite(dtype: tl.dtype) -> int:
    """The bits of the least magnitude that is infinite or NaN."""
    return {"bf16": 0x7F80, "fp16": 0x7C00, "fp8e4nv": 0x7F, "fp8e5": 0x7C}[dtype.name]


@jit
def _clear_not_finite(tile: tl.tensor, DTYPE: tl.constexpr, found: tl.tensor) -> None:
    """Put 0 for NaN and infinity in a tile of shared memory, a few bytes at a time to spare the registers.

    `found` is 1, but the compiler does not know that, and so does not unroll the loop.
    """
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    PIECES: tl.constexpr = tile.shape[0] * tile.shape[1] * tile.dtype.primitive_bitwidth // BITS // _PIECE
    pieces = reinterpret(tile, gl.int8 if BITS == 8 else gl.int16, [PIECES, _PIECE], _UNSWIZZLED)
    for i in range(found * PIECES):
        codes = pieces.index(i).load(gl.BlockedLayout([4], [32], [4], [0]))
        pieces.index(i).store(gl.where(codes & (2 ** (BITS - 1) - 1) < _least_not_finite(DTYPE), codes, 0))


@jit
def defuse_drafts(
    p: tl.tuple, r: Request, tile: tl.tensor, dots: tl.tensor, values: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """A draft that is hidden may hold anything, and a weight of 0 does not cancel a NaN.

    Such a draft has no finite dot product. These become NaN, and in the tiles of `values` its NaN becomes 0.
    """
    if C.paged and (p.tree is not None or p.offsets is not None):
        if (tile + 1) * C.block_n > r.prefix:
            dots += dots * 0
            found = gl.max(gl.max((dots != dots).to(gl.int32), 1))
            if found != 0:
                for i in gl.static_range(len(values)):
                    _clear_not_finite(values[i], p.k.base.dtype.element_ty, found)
                fence_async_shared()
                sync_warps()
    return dots


@jit
def masked(
    p: tl.tuple, r: Request, rows: QueryRows, q_pos: tl.tensor, tile: tl.tensor, s: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The scores `s` of a tile of keys, with -inf for those that are hidden or past the request's end."""
    last = r.prefix + r.tokens - 1
    if C.paged and (p.tree is not None or p.offsets is not None):
        if (tile + 1) * C.block_n > r.prefix:
            first, column = (
                pinned(tile * C.block_n - r.prefix),
                gl.arange(0, C.block_n, gl.SliceLayout(0, s.type.layout)),
            )
            depth = first + column
            seen = (depth < r.tokens)[None, :]
            if C.causal:
                if p.offsets is not None:
                    depth = gl.load(p.offsets + r.first_row + depth, ~outside(depth, r.tokens), 0).to(gl.int32)
                seen &= depth[None, :] <= (q_pos - r.prefix)[:, None]
            if p.tree is not None:
                seen &= _ancestors(p, rows, first, column)
            s = gl.where(seen, s, NEG_INF)
    elif (tile + 1) * C.block_n > r.prefix + 1:
        newest = gl.minimum(q_pos, last) if C.causal else q_pos * 0 + last
        s = gl.where(between(tile * C.block_n, None, newest, s), s, NEG_INF)
    return s
