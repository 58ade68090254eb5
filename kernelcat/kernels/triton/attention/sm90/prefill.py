"""Prefill on Hopper. One program stays on each SM and takes units (see `core.units`) until none are left.

One warpgroup loads: it gathers queries and scattered keys row by row, and hands whole tiles to TMA. The others each
hold 64 rows of the tile and share its keys. While they finish one tile, the next one's loads are under way.

At head dim 128 none of these is faster: taking turns between the warpgroups, a third stage of keys, a second of
queries, a third consumer, queries in registers (7% slower), and gathering all keys instead of using TMA (15% slower).
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import finish_rows
from kernelcat.kernels.triton.attention.core.kernels import UNITS_VARYING
from kernelcat.kernels.triton.attention.core.units import Schedule, spare_rows
from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit
from kernelcat.kernels.triton.attention.gluon.work import new_work_smem
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.consumer import consumer
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, SCAN, Pipeline, Ring, WorkQueue
from kernelcat.kernels.triton.attention.sm90.producer import producer
from kernelcat.kernels.triton.attention.sm90.relay import relay
from kernelcat.kernels.triton.attention.sm90.tma_warps import issue_tma
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads


@jit
def _new_ring(
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    DTYPE: tl.constexpr,
    pipe: Pipeline,
) -> Ring:
    main = pipeline.new_tiles(TILES, ROWS, MAIN, DTYPE)
    return Ring(main, pipeline.new_tiles(TILES, ROWS, TAIL, DTYPE) if TAIL > 0 else main, pipe)


@jit
def _new_key_rings(
    STAGES: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    STORED: tl.constexpr,
    WIDENED: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Ring, Ring]:
    """Of keys or of values: the ring that is loaded, and the one that the consumers read. The relay stands between."""
    CONSUMERS: tl.constexpr = C.block_m // 64
    if WIDENED:
        pipe = pipeline.new_pipeline(C.fp8_stages, PRODUCER_THREADS + 1, 1)
        loaded = _new_ring(C.fp8_stages, C.block_n, MAIN, TAIL, STORED, pipe)
        return loaded, _new_ring(STAGES, C.block_n, MAIN, TAIL, gl.float16, pipeline.new_pipeline(STAGES, 1, CONSUMERS))
    else:
        pipe = pipeline.new_pipeline(STAGES, PRODUCER_THREADS + 1, CONSUMERS)
        loaded = _new_ring(STAGES, C.block_n, MAIN, TAIL, STORED, pipe)
        passed_on = Pipeline(pipeline.new_barriers(STAGES, 1), pipe.empty) if C.relayed else pipe
        return loaded, Ring(loaded.main, loaded.tail, passed_on)


@jit
def _new_rings(p: tl.tuple, C: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """The producer's rings of queries, keys and values, and the consumers'."""
    QUERIES: tl.constexpr = p.q.base.dtype.element_ty
    STORED: tl.constexpr = p.k.base.dtype.element_ty if C.paged else QUERIES
    pipe = pipeline.new_pipeline(1, PRODUCER_THREADS + 1, C.block_m // 64)
    q = _new_ring(C.block_m // 64, 64, C.main_tile, C.tail_tile, QUERIES, pipe)
    k = _new_key_rings(C.prefetch + 1, C.main_tile, C.tail_tile, STORED, STORED != QUERIES, C)
    v = _new_key_rings(C.prefetch + 1 + C.spare_values, C.v_main, C.v_tail, STORED, STORED.is_fp8(), C)
    return (q, k[0], v[0]), (q, k[1], v[1])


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
    v_tail_desc: tl.tensor,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `attention_fwd`. The descriptors describe keys and values to TMA, or are None."""
    p = p  # see `core.kernels`
    rings, ready = _new_rings(p, C)
    work_smem = new_work_smem()
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    schedule = Schedule(buffer, capacity, batch, min_q_len, programs)
    scratch = (buffer, spare_rows(schedule, gl.program_id(0) * C.block_m, C) if C.invariant else buffer)
    k_tails, v_tails = k_desc if k_tail_desc is None else k_tail_desc, v_desc if v_tail_desc is None else v_tail_desc
    tma_descs = () if k_desc is None else (k_desc, k_tails, v_desc, v_tails, steps)
    HAS_TMA: tl.constexpr = k_desc is not None
    TMA_WARPS: tl.constexpr = HAS_TMA and C.tma_warps
    READERS: tl.constexpr = (2 if TMA_WARPS else 0) + (1 if C.relayed else 0)
    work_queue = WorkQueue(new_work_smem(), pipeline.new_pipeline(1, 1, READERS)) if READERS > 0 else ()
    fence_async_shared()
    wait_for_previous(C.pdl)
    # Triton cannot build such a list in steps. The first partition has 4 warps, and as many registers as the second.
    if C.relayed and TMA_WARPS:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, ready, work_smem, 0, HAS_TMA, C)),
                (consumer, (p, output, scratch, ready, work_smem, 1, HAS_TMA, C)),
                (producer, (p, tma_descs, rings, work_smem, work_queue, schedule, queued, C)),
                (relay, (rings, ready, work_queue, 2, C)),
                (issue_tma, (p, tma_descs, rings[1], work_queue, False, C)),
                (issue_tma, (p, tma_descs, rings[2], work_queue, True, C)),
            ],
            [4, 4, 2, 1, 1],
            [208, 56, 40, 40, 40],
        )
    elif C.relayed:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, ready, work_smem, 0, HAS_TMA, C)),
                (consumer, (p, output, scratch, ready, work_smem, 1, HAS_TMA, C)),
                (producer, (p, tma_descs, rings, work_smem, work_queue, schedule, queued, C)),
                (relay, (rings, ready, work_queue, 4, C)),
            ],
            [4, 4, 4],
            [208, 56, 40],
        )
    elif C.block_m == 128 and not TMA_WARPS:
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
            # Consumers of narrow heads can spare some registers, without which the producer spills.
            [192, 88, 40, 40] if C.main_tile <= 64 else [208, 56, 40, 40],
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
            [144, 144, 80] if C.narrow else [152, 152, 56],
        )
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)
