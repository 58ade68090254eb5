"""Two single warps that hand a paged problem's tiles to TMA, one the keys and one the values.

A tile goes in boxes of `C.box` rows, each within one page, so with pages of 16 it takes 32 instructions. A warpgroup
would meet at a barrier for each, and be slower than gathering the rows, which in turn is 15% slower than TMA.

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
    ring: Ring, stage: tl.tensor, tma_descs: tl.tuple, where: tl.tuple, VALUES: tl.constexpr, C: tl.constexpr
) -> None:
    """`where` has each box's row, their column, and the barrier that gets one arrival and waits for them."""
    rows, column, barrier = where
    pipeline.expect_tile(ring, barrier, VALUES, C)
    for box in gl.static_range(C.block_n // C.box):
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
def _clear_others(ring: Ring, stage: tl.tensor, r: Request, first: tl.tensor, C: tl.constexpr) -> None:
    """Clear the values that are not the request's, in the boxes that have some of both."""
    lo, hi = gl.maximum(r.oldest - first, 0), gl.minimum(r.end - first, C.block_n)
    PIECES: tl.constexpr = C.box // _CLEARED_ROWS
    for number in range(lo // C.box * PIECES, gl.cdiv(hi, C.box) * PIECES):
        start = number * _CLEARED_ROWS
        if (start < lo) | (start + _CLEARED_ROWS > hi):
            _clear_rows(ring.main, stage, number, lo - start, hi - start)
            if C.v_tail > 0:
                _clear_rows(ring.tail, stage, number, lo - start, hi - start)
    fence_async_shared()


@jit
def issue_tma(p: PagedProblem, tma_descs: tl.tuple, buffers: Buffers, VALUES: tl.constexpr, C: tl.constexpr) -> None:
    """Arrives once at each tile's barrier."""
    ring, queue, landed = buffers.loaded[1 if VALUES else 0], buffers.queue, buffers.landed.index(0)
    # Each lane looks up one box's page. With all of them in every lane, a prefill takes up to 4% longer.
    starts = C.box * (spread(32) % (C.block_n // C.box))
    PARTS: tl.constexpr = pipeline.stages_of_tile(VALUES, C)
    n, n_work, phase = 0, 0, 0
    work = take(queue, n_work)
    while work.tiles > 0:
        r, steps = within_bounds(describe(p, work.request), work, C), work.tiles * C.passes
        for step in range(steps):
            if not VALUES and step == gl.maximum(steps - C.lead, 0):
                mbarrier.arrive(queue.ending.full.index(pipeline.stage_of(queue.ending, n_work)))
            tile, shift = tile_at(work, step, C)
            first, _end = keys_of(work, tile, C)
            end = gl.where(r.oldest < r.end, r.end, 0)
            touched = Request(r.number, r.first_row, r.tokens, r.prefix, r.oldest - (C.box - 1), r.origin, end)
            pages, rows, live, _entries = places(p, touched, first + starts, C)
            # Once there is room, every instruction delays the tile. So the boxes' places are worked out before.
            rows, column = tma_coordinates(tma_descs, pages, rows, work.kv_head, VALUES)
            # Before the descriptor's first row, TMA reads zeros.
            rows, column = pinned(gl.where(live & (first < r.end), rows, -C.box)), column + shift if VALUES else column
            for part in gl.static_range(PARTS):
                stage = pipeline.producer_acquire(ring.pipe, (n + step) * PARTS + part)
                full = ring.pipe.full.index(stage)
                if VALUES and (first < r.oldest) | (first + C.block_n > r.end):
                    _load_boxes(ring, stage, tma_descs, (rows, column, landed), VALUES, C)
                    mbarrier.wait(landed, phase)
                    _clear_others(ring, stage, r, first, C)
                    pipeline.signal(full)
                    phase ^= 1
                else:
                    _load_boxes(ring, stage, tma_descs, (rows, column + part * ring.main.shape[2], full), VALUES, C)
        n, n_work = n + steps, n_work + 1
        work = take(queue, n_work)
