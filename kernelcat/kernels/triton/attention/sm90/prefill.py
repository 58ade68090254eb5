"""Prefill on Hopper. One program stays on each SM and takes units (see `core.units`) until none are left.

One warpgroup loads: it gathers queries and scattered keys row by row, and hands whole tiles to TMA. The others each
hold 64 rows of the tile and share its keys. While they finish one tile, the next one's loads are under way.

Without a narrow window, none of these is faster: taking turns between the warpgroups, a third stage of keys, a third
consumer, queries in registers (7% slower), and gathering all keys instead of using TMA (15% slower).
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import finish_rows
from kernelcat.kernels.triton.attention.core.kernels import UNITS_VARYING
from kernelcat.kernels.triton.attention.core.units import Schedule, spare_rows
from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit
from kernelcat.kernels.triton.attention.gluon.work import new_work_smem
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.consumer import consumer
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, SCAN, Ring, WorkQueue
from kernelcat.kernels.triton.attention.sm90.producer import producer
from kernelcat.kernels.triton.attention.sm90.tma_warps import issue_tma
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads


class Buffering(NamedTuple):
    """How tiles of keys reach shared memory. It is part of `C`."""

    box: int = 0  # the rows of a page that TMA moves at once, or 0 if pages are gathered
    key_step: int = 1  # tiles begin at multiples of this, which keeps each box within a page
    spare_values: int = 0  # stages of values beyond those of the keys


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
    main = pipeline.new_tiles(TILES, ROWS, MAIN, DTYPE)
    tail = pipeline.new_tiles(TILES, ROWS, TAIL, DTYPE) if TAIL > 0 else main
    return Ring(main, tail, pipeline.new_pipeline(STAGES, PRODUCER_THREADS + 1, C.block_m // 64))


@jit
def _new_rings(DTYPE: tl.constexpr, C: tl.constexpr) -> tuple[Ring, Ring, Ring]:
    STAGES: tl.constexpr = C.prefetch + 1
    return (
        _new_ring(C.block_m // 64, 64, C.main_tile, C.tail_tile, 1, DTYPE, C),
        _new_ring(STAGES, C.block_n, C.main_tile, C.tail_tile, STAGES, DTYPE, C),
        _new_ring(STAGES + C.spare_values, C.block_n, C.v_tile, 0, STAGES + C.spare_values, DTYPE, C),
    )


@jit(do_not_specialize=[*UNITS_VARYING, "queued"], do_not_specialize_on_alignment=["lse"])
def prefill_sm90(
    p: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    min_q_len: tl.tensor,
    buffer: tl.tensor,
    capacity: tl.tensor,
    programs: tl.tensor,
    queued: tl.tensor,
    k_desc: tl.tensor,
    k_tail_desc: tl.tensor,
    v_desc: tl.tensor,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `attention_fwd`. The descriptors describe keys and values to TMA, or are None."""
    p = p  # see `core.kernels`
    rings, work_smem = _new_rings(p.q.base.dtype.element_ty, C), new_work_smem()
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    schedule = Schedule(buffer, capacity, batch, min_q_len, programs)
    scratch = (buffer, spare_rows(schedule, gl.program_id(0) * C.block_m, C) if C.invariant else buffer)
    tma_descs = () if k_desc is None else (k_desc, k_desc if k_tail_desc is None else k_tail_desc, v_desc, steps)
    HAS_TMA: tl.constexpr = k_desc is not None
    TMA_WARPS: tl.constexpr = HAS_TMA and C.paged and C.box < C.block_n
    work_queue = WorkQueue(new_work_smem(), pipeline.new_pipeline(1, 1, 2)) if TMA_WARPS else ()
    fence_async_shared()
    wait_for_previous(C.pdl)
    # Triton cannot build such a list in steps. The first partition has 4 warps, and as many registers as the second.
    if C.block_m == 128 and not TMA_WARPS:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, rings, work_smem, 0, HAS_TMA, C)),
                (consumer, (p, output, scratch, rings, work_smem, 1, HAS_TMA, C)),
                (producer, (p, tma_descs, rings, work_smem, work_queue, schedule, queued, C)),
            ],
            [4, 4],
            [208, 88],
        )
    elif TMA_WARPS:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, rings, work_smem, 0, HAS_TMA, C)),
                (consumer, (p, output, scratch, rings, work_smem, 1, HAS_TMA, C)),
                (producer, (p, tma_descs, rings, work_smem, work_queue, schedule, queued, C)),
                (issue_tma, (p, tma_descs, rings[1], work_queue, False, C)),
                (issue_tma, (p, tma_descs, rings[2], work_queue, True, C)),
            ],
            [4, 4, 1, 1],
            [208, 56, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, rings, work_smem, 0, HAS_TMA, C)),
                (consumer, (p, output, scratch, rings, work_smem, 1, HAS_TMA, C)),
                (consumer, (p, output, scratch, rings, work_smem, 2, HAS_TMA, C)),
                (producer, (p, tma_descs, rings, work_smem, work_queue, schedule, queued, C)),
            ],
            [4, 4, 4],
            [144, 144, 80],
        )
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)
