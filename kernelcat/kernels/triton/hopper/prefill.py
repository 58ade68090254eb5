"""Prefill on Hopper. One program stays on each SM and takes tiles of queries from a counter until none are left.

One warpgroup loads: it gathers queries and scattered keys row by row, and hands whole tiles to TMA. The others each
hold 64 rows of the tile and share its keys. While they finish one tile, the next one's loads are under way.

Without a narrow window, none of these is faster: taking turns between the warpgroups, a third stage of keys, a third
multiplying warpgroup, queries in registers (7% slower), and gathering all keys instead of using TMA (15% slower).
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.guards import finish_rows
from kernelcat.kernels.triton.attention.output import Output
from kernelcat.kernels.triton.attention.queries import Heads
from kernelcat.kernels.triton.attention.schedules import VARYING
from kernelcat.kernels.triton.attention.shares import Batch, take_run
from kernelcat.kernels.triton.attention.splits import Scratch
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.carriers import carry
from kernelcat.kernels.triton.hopper.dialect import fence_async_shared, gl, jit
from kernelcat.kernels.triton.hopper.pipes import LOADER_THREADS, SCAN, Ring
from kernelcat.kernels.triton.hopper.prefill_load import load_by_keys, load_by_queries
from kernelcat.kernels.triton.hopper.prefill_multiply import multiply
from kernelcat.kernels.triton.hopper.prefill_work import Orders, new_note
from kernelcat.kernels.triton.overlap import follow


@jit
def _new_ring(
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    STAGES: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> Ring:
    main = pipes.new_tiles(TILES, ROWS, MAIN, DTYPE)
    tail = pipes.new_tiles(TILES, ROWS, TAIL, DTYPE) if TAIL > 0 else main
    return Ring(main, tail, pipes.new_pipe(STAGES, LOADER_THREADS + 1, C.rows // 64))


@jit
def _new_rings(DTYPE: tl.constexpr, C: tl.constexpr) -> tuple[Ring, Ring, Ring]:
    STAGES: tl.constexpr = C.ahead + 1
    return (
        _new_ring(C.rows // 64, 64, C.main, C.tail, 1, DTYPE, C),
        _new_ring(STAGES, C.keys, C.main, C.tail, STAGES, DTYPE, C),
        _new_ring(STAGES + C.spare_values, C.keys, C.v_tile, 0, STAGES + C.spare_values, DTYPE, C),
    )


@jit
def reset(counter: tl.tensor) -> None:
    follow(True, leads=True)
    gl.store(counter, 0)


@jit(do_not_specialize=[*VARYING, "queued"], do_not_specialize_on_alignment=["lse"])
def prefill(
    p: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    fewest: tl.tensor,
    counter: tl.tensor,
    queued: tl.tensor,
    k_map: tl.tensor,
    k_tail_map: tl.tensor,
    v_map: tl.tensor,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `by_queries`. The maps describe keys and values to TMA, or are None.

    If there may be more tiles than programs, `queued` is set and `counter` starts at 0.
    """
    p = p  # see `schedules`
    rings, note = _new_rings(p.q.base.dtype.element_ty, C), new_note()
    output, queue = Output(o, sinks, lse, lse_row_stride, lse_head_stride), (counter, queued)
    maps = () if k_map is None else (k_map, k_map if k_tail_map is None else k_tail_map, v_map, steps)
    MAPPED: tl.constexpr = k_map is not None
    CARRIED: tl.constexpr = MAPPED and C.paged and C.box < C.keys
    orders = Orders(new_note(), pipes.new_pipe(1, 1, 2)) if CARRIED else ()
    fence_async_shared()
    follow(C.overlap)
    # Triton cannot build such a list in steps. The first partition has 4 warps, and as many registers as the second.
    if C.rows == 128 and not CARRIED:
        gl.warp_specialize(
            [
                (multiply, (p, output, (), rings, note, 0, MAPPED, C)),
                (multiply, (p, output, (), rings, note, 1, MAPPED, C)),
                (load_by_queries, (p, maps, rings, note, orders, queue, batch, fewest, C)),
            ],
            [4, 4],
            [208, 88],
        )
    elif CARRIED:
        gl.warp_specialize(
            [
                (multiply, (p, output, (), rings, note, 0, MAPPED, C)),
                (multiply, (p, output, (), rings, note, 1, MAPPED, C)),
                (load_by_queries, (p, maps, rings, note, orders, queue, batch, fewest, C)),
                (carry, (p, maps, rings[1], orders, False, C)),
                (carry, (p, maps, rings[2], orders, True, C)),
            ],
            [4, 4, 1, 1],
            [208, 56, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (p, output, (), rings, note, 0, MAPPED, C)),
                (multiply, (p, output, (), rings, note, 1, MAPPED, C)),
                (multiply, (p, output, (), rings, note, 2, MAPPED, C)),
                (load_by_queries, (p, maps, rings, note, orders, queue, batch, fewest, C)),
            ],
            [4, 4, 4],
            [144, 144, 80],
        )
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def prefill_by_keys(
    p: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    fewest: tl.tensor,
    buffer: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `by_keys`, for short turns on a long prefix. It gathers all its keys."""
    p, served = p, Batch(batch, fewest, rows // C.group)
    rings, note = _new_rings(p.q.base.dtype.element_ty, C), new_note()
    scratch, output = Scratch(buffer, parts, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    follow(C.overlap)
    run = take_run(p, served, scratch, gl.arange(0, 256, SCAN), C)
    gl.warp_specialize(
        [
            (multiply, (p, output, scratch, rings, note, 0, False, C)),
            (multiply, (p, output, scratch, rings, note, 1, False, C)),
            (load_by_keys, (p, rings, note, run, scratch, served, C)),
        ],
        [4, 4],
        [208, 88],
    )
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)
