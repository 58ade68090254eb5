"""Two single warps that hand a tile's small pages to TMA, one the keys and one the values.

A tile of pages of 16 takes 32 TMA instructions. The loading warpgroup would meet at a barrier for each, and be slower
than gathering the rows, which in turn is 15% slower than TMA. The loader still gathers the tiles that are not whole.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import gl, jit, mbarrier, reinterpret, tma_load
from kernelcat.kernels.triton.hopper.page_source import describe, is_whole, map_place, places
from kernelcat.kernels.triton.hopper.pipes import SWIZZLED, Ring
from kernelcat.kernels.triton.hopper.prefill_work import Orders, element, keys_of, read, within_bounds
from kernelcat.kernels.triton.hopper.registers import pinned
from kernelcat.kernels.triton.paged.problem import Problem


@jit
def _load_box(
    tiles: tl.tensor, stage: tl.tensor, BOX: tl.constexpr, source: tl.tensor, where: tl.tuple, C: tl.constexpr
) -> None:
    """In shared memory a tile is a row of panels, 64 columns wide. A box has a piece in each."""
    row, column, filled = where
    BOXES: tl.constexpr = C.keys // C.box
    PANELS: tl.constexpr = tiles.shape[2] // 64
    pieces = reinterpret(tiles, tiles.dtype, [tiles.shape[0] * PANELS * BOXES, C.box, 64], SWIZZLED)
    for panel in gl.static_range(PANELS):
        tma_load(source, [row, column + 64 * panel], filled, pieces.index((stage * PANELS + panel) * BOXES + BOX))


@jit
def _next_work(orders: Orders, turn: tl.tensor) -> tl.tuple:
    pipes.await_tile(orders.pipe, turn)
    work = read(orders.note, 1)
    pipes.release(orders.pipe, turn)
    return work


@jit
def carry(p: Problem, maps: tl.tuple, ring: Ring, orders: Orders, VALUES: tl.constexpr, C: tl.constexpr) -> None:
    """Arrives once at each tile's barrier, in the loader's place."""
    TAIL: tl.constexpr = 0 if VALUES else C.tail
    BOXES: tl.constexpr = C.keys // C.box
    starts = C.box * gl.arange(0, BOXES, gl.BlockedLayout([BOXES], [32], [1], [0]))
    n, turn = 0, 0
    work = _next_work(orders, turn)
    while work.tiles > 0:
        r = within_bounds(describe(p, work.request), work, C)
        for tile in range(work.tiles):
            first, _end = keys_of(work, tile, C)
            pages, rows, _live, _entries = places(p, r, first + starts, C)
            # Once there is room, every instruction delays the tile. So the boxes' places are worked out before.
            rows, column = map_place(maps, pages, rows, work.kv_head, VALUES)
            rows = pinned(rows)
            stage = pipes.await_room(ring.pipe, n + tile)
            filled = ring.pipe.filled.index(stage)
            if is_whole(r, first, C):
                mbarrier.expect(filled, C.keys * (ring.main.shape[2] + TAIL) * 2)
                for box in gl.static_range(BOXES):
                    row = element(rows, box)
                    _load_box(ring.main, stage, box, maps[2 if VALUES else 0], (row, column, filled), C)
                    if TAIL > 0:
                        _load_box(ring.tail, stage, box, maps[1], (row, column + C.main, filled), C)
            else:
                mbarrier.arrive(filled)
        n, turn = n + work.tiles, turn + 1
        work = _next_work(orders, turn)
