"""Prefill on Hopper. One program stays on each SM and takes tiles of queries from a counter until none are left.

One warpgroup loads: it gathers queries and cached keys row by row, and hands whole tiles of new keys to TMA. The
others each hold 64 rows of the tile and share its keys. While they finish one tile, the next one's loads are under way.

At head dim 128 the matrix units are busy two thirds of the time, and the card is already lowering its clock for power.
None of these is faster: taking turns between the warpgroups, a third stage, a third multiplying warpgroup, queries in
registers (7% slower), and gathering new keys instead of using TMA (15% slower).
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.output import Output
from kernelcat.kernels.triton.attention.queries import Heads
from kernelcat.kernels.triton.attention.ragged import Ragged
from kernelcat.kernels.triton.attention.schedules import VARYING
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import (
    fence_async_shared,
    gl,
    jit,
)
from kernelcat.kernels.triton.hopper.pipes import LOADER_THREADS, Ring
from kernelcat.kernels.triton.hopper.prefill_load import load
from kernelcat.kernels.triton.hopper.prefill_multiply import multiply
from kernelcat.kernels.triton.hopper.prefill_work import new_note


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


@jit(do_not_specialize=[*VARYING, "queued"], do_not_specialize_on_alignment=["lse"])
def prefill(
    p: Ragged,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    counter: tl.tensor,
    queued: tl.tensor,
    k_map: tl.tensor,
    k_tail_map: tl.tensor,
    v_map: tl.tensor,
    C: tl.constexpr,
) -> None:
    """If there may be more tiles than programs, `queued` is set and `counter` starts at 0.

    The maps describe the new keys and values to TMA, with all heads in one row."""
    p = p  # see `schedules`
    DTYPE: tl.constexpr = p.q.base.dtype.element_ty
    rings = (
        _new_ring(C.rows // 64, 64, C.main, C.tail, 1, DTYPE, C),
        _new_ring(C.stages, C.keys, C.main, C.tail, C.stages, DTYPE, C),
        _new_ring(C.stages, C.keys, C.v_tile, 0, C.stages, DTYPE, C),
    )
    note, output = new_note(), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    fence_async_shared()
    maps = (k_map, k_tail_map, v_map)
    if C.rows == 128:
        gl.warp_specialize(
            [
                (multiply, (p, output, rings, note, 0, C)),
                (multiply, (p, output, rings, note, 1, C)),
                (load, (p, maps, rings, note, (counter, queued), batch, C)),
            ],
            [4, 4],
            [216, 72],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (p, output, rings, note, 0, C)),
                (multiply, (p, output, rings, note, 1, C)),
                (multiply, (p, output, rings, note, 2, C)),
                (load, (p, maps, rings, note, (counter, queued), batch, C)),
            ],
            [4, 4, 4],
            [152, 152, 56],
        )
