"""A tree or key bounds may hide a key that holds anything, and a weight of 0 does not cancel a NaN.

So in shared memory, a NaN moves from a value to its key. There it reaches just the queries that see the key.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit
from kernelcat.kernels.triton.attention.gluon.drafts import meets_tree
from kernelcat.kernels.triton.attention.gluon.work import HAS_GAPS, Work, keys_of
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, COPY_ROWS, piece

_ROWS = tl.constexpr(32)
# Triton numbers its own barriers from 0, one for each partition.
_MEET = tl.constexpr("bar.sync 11, $1;")


@jit
def _make_finite(tiles: tl.tensor, stage: tl.tensor, number: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Put 0 for NaN and infinity in one piece's rows of values. Returns which had any within `WIDTH` columns."""
    found = gl.zeros([_ROWS], gl.int32, COPY_ROWS)
    for panel in gl.static_range((tiles.shape[2] + 63) // 64):
        part = piece(tiles, stage, panel, number, _ROWS)
        values = part.load(COPY)
        finite = gl.abs(values) < float("inf")
        part.store(gl.where(finite, values, gl.zeros_like(values)))
        own = 64 * panel + gl.arange(0, part.shape[1], gl.SliceLayout(0, COPY)) < WIDTH
        found |= gl.max((own[None, :] & ~finite).to(gl.int32), 1)
    return found != 0


@jit
def _spoil_keys(part: tl.tensor, bad: tl.tensor) -> None:
    """With every bit set, a number of any of the formats is NaN."""
    BITS: tl.constexpr = gl.int8 if part.dtype.is_fp8() else gl.int16
    bits = part.load(COPY).to(BITS, bitcast=True)
    part.store(gl.where(bad[:, None], -1, bits).to(BITS).to(part.dtype, bitcast=True))


@jit
def _may_hide(p: tl.tuple, work: Work, first: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Whether any of so many keys from `first` on may be loaded although no query sees it."""
    hides = work.flags & HAS_GAPS != 0 if C.bounded else first < first
    return hides | meets_tree(p, work, first, COUNT) if C.tree else hides


@jit
def move_nans(
    p: tl.tuple, rings: tl.tuple, work: Work, tile: tl.tensor, n: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr
) -> None:
    """Every consumer calls this before it reads the program's `n`-th tile, and the first of them does the work."""
    if C.tree or C.bounded:
        first, _end = keys_of(work, tile, C)
        if _may_hide(p, work, first, C.block_n, C):
            if WARPGROUP == 0:
                k_ring, v_ring = rings
                k_stage, v_stage = pipeline.consumer_wait(k_ring.pipe, n), pipeline.consumer_wait(v_ring.pipe, n)
                for number in range(C.block_n // _ROWS):
                    if _may_hide(p, work, first + number * _ROWS, _ROWS, C):
                        bad = _make_finite(v_ring.main, v_stage, number, C.v_main)
                        if C.v_tail > 0:
                            bad |= _make_finite(v_ring.tail, v_stage, number, C.v_width - C.v_main)
                        _spoil_keys(piece(k_ring.main, k_stage, 0, number, _ROWS), bad)
                fence_async_shared()
            gl.inline_asm_elementwise(_MEET, "=r,r", [n * 0 + 2 * C.block_m], gl.int32, is_pure=False, pack=1)
