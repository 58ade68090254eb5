"""Single warps that hand a paged problem's tiles to TMA, `C.tma_warps` of them the keys and as many the values.

A tile goes in boxes of `C.box` rows, each within one page, so with pages of 16 its keys take 16 instructions.
A warp needs about 150 cycles for each, which at 16 is longer than the tile's products. A warpgroup would meet at a
barrier for each, and be slower than gathering the rows, which in turn is 15% slower than TMA.

A box at either end of a request may bring rows that are not the request's, and those may hold NaN. The mask hides such
keys. But a weight of 0 does not cancel a NaN, so such values are cleared before the consumers get the tile.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit, mbarrier, spread, tma_load
from kernelcat.kernels.triton.attention.gluon.work import Request, keys_of, tile_at, within_bounds
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.buffers import Buffers
from kernelcat.kernels.triton.attention.sm90.page_loader import describe, places, tma_coordinates
from kernelcat.kernels.triton.attention.sm90.pipeline import Ring, piece, tail_start
from kernelcat.kernels.triton.attention.sm90.registers import pinned
from kernelcat.kernels.triton.attention.sm90.work_queue import take

_CLEARED_ROWS = tl.constexpr(16)


@jit
def _load_box(
    tiles: tl.tensor, stage: tl.tensor, box: tl.tensor, source: tl.tensor, where: tl.tuple, C: tl.constexpr
) -> None:
    row, column, barrier = where
    WIDTH: tl.constexpr = source.block_shape[1]
    for panel in gl.static_range(tiles.shape[2] // WIDTH):
        tma_load(source, [row, column + WIDTH * panel], barrier, piece(tiles, stage, panel, box, C.box))


@jit
def _load_boxes(
    ring: Ring,
    stage: tl.tensor,
    tma_descs: tl.tuple,
    where: tl.tuple,
    VALUES: tl.constexpr,
    SHARE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`where` has each box's row, their column, and the barrier that gets one arrival and waits for them."""
    rows, column, barrier = where
    BOXES: tl.constexpr = C.block_n // C.box // C.tma_warps
    pipeline.expect_rows(ring, barrier, BOXES * C.box, VALUES, C)
    for box in gl.static_range(SHARE * BOXES, (SHARE + 1) * BOXES):
        row = gl.sum(gl.where(spread(32) == box, rows, 0))
        _load_box(ring.main, stage, box, tma_descs[2 if VALUES else 0], (row, column, barrier), C)
        if (C.v_tail if VALUES else C.tail_tile) > 0:
            tail = row, column + tail_start(VALUES, C), barrier
            _load_box(ring.tail, stage, box, tma_descs[3 if VALUES else 1], tail, C)


@jit
def _clear_rows(tiles: tl.tensor, stage: tl.tensor, number: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> None:
    """Put 0 in the rows of one piece that are outside `lo .. hi`."""
    BITS: tl.constexpr = tiles.dtype.primitive_bitwidth
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 128 // BITS], [8, 4], [1, 1], [1, 0])
    row = gl.arange(0, _CLEARED_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    for panel in gl.static_range((tiles.shape[2] * BITS + 1023) // 1024):
        part = piece(tiles, stage, panel, number, _CLEARED_ROWS)
        bits = part.load(LAYOUT).to(gl.int8 if BITS == 8 else gl.int16, bitcast=True)
        part.store(gl.where((row >= lo) & (row < hi), bits, gl.zeros_like(bits)).to(tiles.dtype, bitcast=True))


@jit
def _clear_others(
    ring: Ring, stage: tl.tensor, r: Request, first: tl.tensor, SHARE: tl.constexpr, C: tl.constexpr
) -> None:
    """Clear the values that are not the request's, in the boxes that have some of both."""
    ROWS: tl.constexpr = C.block_n // C.tma_warps
    lo, hi = gl.maximum(r.oldest - first, SHARE * ROWS), gl.minimum(r.end - first, (SHARE + 1) * ROWS)
    PIECES: tl.constexpr = C.box // _CLEARED_ROWS
    for number in range(lo // C.box * PIECES, gl.cdiv(hi, C.box) * PIECES):
        start = number * _CLEARED_ROWS
        if (start < lo) | (start + _CLEARED_ROWS > hi):
            _clear_rows(ring.main, stage, number, lo - start, hi - start)
            if C.v_tail > 0:
                _clear_rows(ring.tail, stage, number, lo - start, hi - start)
    fence_async_shared()


@jit
def issue_tma(
    p: PagedProblem, tma_descs: tl.tuple, buffers: Buffers, VALUES: tl.constexpr, SHARE: tl.constexpr, C: tl.constexpr
) -> None:
    """Loads its `SHARE` of each tile, and arrives once at the tile's barrier."""
    ring, queue, landed = buffers.loaded[1 if VALUES else 0], buffers.queue, buffers.landed.index(SHARE)
    # Each lane looks up one box's page. With all of them in every lane, a prefill takes up to 4% longer.
    starts = C.box * (spread(32) % (C.block_n // C.box))
    n, n_work, phase = 0, 0, 0
    work = take(queue, n_work)
    while work.tiles > 0:
        r, steps = within_bounds(describe(p, work.request), work, C), work.tiles * C.passes
        for step in range(steps):
            if not VALUES and SHARE == 0 and step == gl.maximum(steps - C.lead, 0):
                mbarrier.arrive(queue.ending.full.index(pipeline.stage_of(queue.ending, n_work)))
            tile, shift = tile_at(work, step, C)
            first, _end = keys_of(work, tile, C)
            touched = Request(*r[:4], r.oldest - (C.box - 1), r.origin, gl.where(r.oldest < r.end, r.end, 0))
            pages, rows, live, _entries = places(p, touched, first + starts, C)
            # Once there is room, every instruction delays the tile. So the boxes' places are worked out before.
            rows, column = tma_coordinates(tma_descs, pages, rows, work.kv_head, VALUES)
            # Before the descriptor's first row, TMA reads zeros.
            rows, column = pinned(gl.where(live & (first < r.end), rows, -C.box)), column + shift if VALUES else column
            stage = pipeline.producer_acquire(ring.pipe, n + step)
            full = ring.pipe.full.index(stage)
            if VALUES and (first < r.oldest) | (first + C.block_n > r.end):
                _load_boxes(ring, stage, tma_descs, (rows, column, landed), VALUES, SHARE, C)
                mbarrier.wait(landed, phase)
                _clear_others(ring, stage, r, first, SHARE, C)
                pipeline.signal(full)
                phase ^= 1
            else:
                _load_boxes(ring, stage, tma_descs, (rows, column, full), VALUES, SHARE, C)
        n, n_work = n + steps, n_work + 1
        work = take(queue, n_work)
