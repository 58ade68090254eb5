"""Two single warps that hand a tile's small pages to TMA, one the keys and one the values.

A tile of pages of 16 takes 32 TMA instructions. The producer would meet at a barrier for each, and be slower
than gathering the rows, which in turn is 15% slower than TMA. The producer still gathers the tiles that are not whole.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier, reinterpret, tma_load
from kernelcat.kernels.triton.attention.gluon.work import keys_of, load_work, within_bounds
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.page_loader import describe, is_whole, places, tma_coordinates
from kernelcat.kernels.triton.attention.sm90.pipeline import SWIZZLED, Ring, WorkQueue
from kernelcat.kernels.triton.attention.sm90.registers import pinned


@jit
def _load_box(
    tiles: tl.tensor, stage: tl.tensor, BOX: tl.constexpr, source: tl.tensor, where: tl.tuple, C: tl.constexpr
) -> None:
    """In shared memory a tile is a row of panels, 64 columns wide. A box has a piece in each."""
    row, column, full = where
    BOXES: tl.constexpr = C.block_n // C.box
    PANELS: tl.constexpr = tiles.shape[2] // 64
    pieces = reinterpret(tiles, tiles.dtype, [tiles.shape[0] * PANELS * BOXES, C.box, 64], SWIZZLED)
    for panel in gl.static_range(PANELS):
        tma_load(source, [row, column + 64 * panel], full, pieces.index((stage * PANELS + panel) * BOXES + BOX))


@jit
def _next_work(work_queue: WorkQueue, n_work: tl.tensor) -> tl.tuple:
    pipeline.consumer_wait(work_queue.pipe, n_work)
    work = load_work(work_queue.work_smem, 1)
    pipeline.consumer_release(work_queue.pipe, n_work)
    return work


@jit
def issue_tma(
    p: PagedProblem, tma_descs: tl.tuple, ring: Ring, work_queue: WorkQueue, VALUES: tl.constexpr, C: tl.constexpr
) -> None:
    """Arrives once at each tile's barrier, in the producer's place."""
    TAIL: tl.constexpr = 0 if VALUES else C.tail_tile
    BOXES: tl.constexpr = C.block_n // C.box
    # Each lane looks up one box's page. With all of them in every lane, a prefill takes up to 4% longer.
    starts = C.box * gl.arange(0, BOXES, gl.BlockedLayout([1], [32], [1], [0]))
    n, n_work = 0, 0
    work = _next_work(work_queue, n_work)
    while work.tiles > 0:
        r = within_bounds(describe(p, work.request), work, C)
        for tile in range(work.tiles):
            first, _end = keys_of(work, tile, C)
            pages, rows, _live, _entries = places(p, r, first + starts, C)
            # Once there is room, every instruction delays the tile. So the boxes' places are worked out before.
            rows, column = tma_coordinates(tma_descs, pages, rows, work.kv_head, VALUES)
            rows = pinned(rows)
            stage = pipeline.producer_acquire(ring.pipe, n + tile)
            full = ring.pipe.full.index(stage)
            if is_whole(r, first, C):
                mbarrier.expect(full, C.block_n * (ring.main.shape[2] + TAIL) * 2)
                for box in gl.static_range(BOXES):
                    row = gl.max(gl.where(starts == box * C.box, rows, -(2**31)))
                    _load_box(ring.main, stage, box, tma_descs[2 if VALUES else 0], (row, column, full), C)
                    if TAIL > 0:
                        _load_box(ring.tail, stage, box, tma_descs[1], (row, column + C.main_tile, full), C)
            else:
                mbarrier.arrive(full)
        n, n_work = n + work.tiles, n_work + 1
        work = _next_work(work_queue, n_work)
