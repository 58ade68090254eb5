"""Two single warps that hand a tile's small pages to TMA, one the keys and one the values.

A tile of pages of 16 takes 32 TMA instructions. The producer would meet at a barrier for each, and be slower
than gathering the rows, which in turn is 15% slower than TMA. The producer still gathers the tiles that are not whole.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier, tma_load
from kernelcat.kernels.triton.attention.gluon.work import keys_of, tile_at, within_bounds
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.page_loader import describe, goes_to_tma, places, tma_coordinates
from kernelcat.kernels.triton.attention.sm90.pipeline import Ring, WorkQueue, next_work, piece, tail_start
from kernelcat.kernels.triton.attention.sm90.registers import pinned


@jit
def _load_box(
    tiles: tl.tensor, stage: tl.tensor, BOX: tl.constexpr, source: tl.tensor, where: tl.tuple, C: tl.constexpr
) -> None:
    row, column, full = where
    WIDTH: tl.constexpr = source.block_shape[1]
    for panel in gl.static_range(tiles.shape[2] // WIDTH):
        tma_load(source, [row, column + WIDTH * panel], full, piece(tiles, stage, panel, BOX, C.box))


@jit
def issue_tma(
    p: PagedProblem, tma_descs: tl.tuple, ring: Ring, work_queue: WorkQueue, VALUES: tl.constexpr, C: tl.constexpr
) -> None:
    """Arrives once at each tile's barrier, in the producer's place."""
    BOXES: tl.constexpr = C.block_n // C.box
    # Each lane looks up one box's page. With all of them in every lane, a prefill takes up to 4% longer.
    starts = C.box * gl.arange(0, BOXES, gl.BlockedLayout([1], [32], [1], [0]))
    n, n_work = 0, 0
    work = next_work(work_queue, n_work, 1)
    while work.tiles > 0:
        r = within_bounds(describe(p, work.request), work, C)
        for step in range(work.tiles * C.passes):
            tile, shift = tile_at(work, step, C)
            first, _end = keys_of(work, tile, C)
            pages, rows, _live, _entries = places(p, r, first + starts, C)
            # Once there is room, every instruction delays the tile. So the boxes' places are worked out before.
            rows, column = tma_coordinates(tma_descs, pages, rows, work.kv_head, VALUES)
            rows, column = pinned(rows), column + shift if VALUES else column
            stage = pipeline.producer_acquire(ring.pipe, n + step)
            full = ring.pipe.full.index(stage)
            if goes_to_tma(r, first, n + step == 0, C):
                pipeline.expect_tile(ring, stage, VALUES, C)
                for box in gl.static_range(BOXES):
                    row = gl.max(gl.where(starts == box * C.box, rows, -(2**31)))
                    _load_box(ring.main, stage, box, tma_descs[2 if VALUES else 0], (row, column, full), C)
                    if (C.v_tail if VALUES else C.tail_tile) > 0:
                        where = row, column + tail_start(VALUES, C), full
                        _load_box(ring.tail, stage, box, tma_descs[3 if VALUES else 1], where, C)
            else:
                mbarrier.arrive(full)
        n, n_work = n + work.tiles * C.passes, n_work + 1
        work = next_work(work_queue, n_work, 1)
