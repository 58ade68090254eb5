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
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.consumer import consumer
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, SCAN, Pipeline, Ring
from kernelcat.kernels.triton.attention.sm90.producer import producer
from kernelcat.kernels.triton.attention.sm90.queries import query_warp
from kernelcat.kernels.triton.attention.sm90.relay import relay
from kernelcat.kernels.triton.attention.sm90.tma_warps import issue_tma
from kernelcat.kernels.triton.attention.sm90.work_queue import new_work_queue
from kernelcat.kernels.triton.attention.sm90.registers import stamp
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
    LOADERS: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Ring, Ring]:
    """Of keys or of values: the ring that is loaded, and the one that the consumers read. The relay stands between."""
    CONSUMERS: tl.constexpr = C.block_m // 64
    if WIDENED:
        pipe = pipeline.new_pipeline(C.fp8_stages, LOADERS, 1)
        loaded = _new_ring(C.fp8_stages, C.block_n, MAIN, TAIL, STORED, pipe)
        return loaded, _new_ring(STAGES, C.block_n, MAIN, TAIL, gl.float16, pipeline.new_pipeline(STAGES, 1, CONSUMERS))
    else:
        pipe = pipeline.new_pipeline(STAGES, LOADERS, CONSUMERS)
        loaded = _new_ring(STAGES, C.block_n, MAIN, TAIL, STORED, pipe)
        passed_on = Pipeline(pipeline.new_barriers(STAGES, 1), pipe.empty) if C.relayed else pipe
        return loaded, Ring(loaded.main, loaded.tail, passed_on)


@jit
def _new_rings(p: tl.tuple, LOADERS: tl.constexpr, C: tl.constexpr) -> tuple[Ring, tl.tuple, tl.tuple]:
    """The queries, the rings of keys and values that are loaded, and those that the consumers read."""
    QUERIES: tl.constexpr = p.q.base.dtype.element_ty
    STORED: tl.constexpr = p.k.base.dtype.element_ty if C.paged else QUERIES
    queries = _new_ring(C.block_m // 64, 64, C.main_tile, C.tail_tile, QUERIES, pipeline.new_pipeline(C.block_m // 64, max(LOADERS - 1, 1), 1) if C.qwarp else ())
    k = _new_key_rings(C.prefetch + 1, C.main_tile, C.tail_tile, STORED, STORED != QUERIES, LOADERS, C)
    v = _new_key_rings(C.prefetch + 1 + C.spare_values, C.v_main, C.v_tail, STORED, STORED.is_fp8(), LOADERS, C)
    return queries, (k[0], v[0]), (k[1], v[1])


@jit
def _idle(p, queries, queue, C):
    pass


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
    stamp(C, 6, 0, 0)
    stamp(C, 6, 1, 0, 1)
    TMA_WARPS: tl.constexpr = k_desc is not None and C.paged
    CONSUMERS: tl.constexpr = C.block_m // 64
    COPIED: tl.constexpr = "none" if TMA_WARPS else "queries" if C.relayed else "all" if k_desc is None else "some"
    queries, rings, ready = _new_rings(p, 1 if TMA_WARPS else PRODUCER_THREADS + 1, C)
    queue = new_work_queue(CONSUMERS + (2 + C.qwarp) * TMA_WARPS + C.relayed)
    landed = pipeline.new_barriers(2, 1)
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    schedule = Schedule(buffer, capacity, batch, min_q_len, programs)
    scratch = (buffer, spare_rows(schedule, gl.program_id(0) * C.block_m, C) if C.invariant else buffer)
    k_tails, v_tails = k_desc if k_tail_desc is None else k_tail_desc, v_desc if v_tail_desc is None else v_tail_desc
    tma_descs = () if k_desc is None else (k_desc, k_tails, v_desc, v_tails, steps)
    shared = queries, (ready[0], ready[1], queries), queue
    fence_async_shared()
    wait_for_previous(C.pdl)
    # Triton cannot build such a list in steps. The first partition has 4 warps, and as many registers as the second.
    if TMA_WARPS and C.relayed:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, shared, 0, COPIED, C)),
                (consumer, (p, output, scratch, shared, 1, COPIED, C)),
                (relay, (rings, ready, queue, C)),
                (producer, (p, (), (), queue, schedule, queued, C)),
                (issue_tma, (p, tma_descs, rings[0], queue, landed.index(0), False, C)),
                (issue_tma, (p, tma_descs, rings[1], queue, landed.index(1), True, C)),
                (query_warp if C.qwarp else _idle, (p, queries, queue, C)),
            ],
            [4, 4, 1, 1, 1, 1],
            [C.rregs, 40, 472 - 2 * C.rregs, 472 - 2 * C.rregs, 472 - 2 * C.rregs, 472 - 2 * C.rregs],
        )
    elif TMA_WARPS and CONSUMERS == 2:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, shared, 0, COPIED, C)),
                (consumer, (p, output, scratch, shared, 1, COPIED, C)),
                (producer, (p, (), (), queue, schedule, queued, C)),
                (issue_tma, (p, tma_descs, rings[0], queue, landed.index(0), False, C)),
                (issue_tma, (p, tma_descs, rings[1], queue, landed.index(1), True, C)),
                (query_warp if C.qwarp else _idle, (p, queries, queue, C)),
            ],
            [4, 1, 1, 1, 1],
            [C.regs, 504 - 2 * C.regs, 504 - 2 * C.regs, 504 - 2 * C.regs, 504 - 2 * C.regs],
        )
    elif TMA_WARPS:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, shared, 0, COPIED, C)),
                (consumer, (p, output, scratch, shared, 1, COPIED, C)),
                (consumer, (p, output, scratch, shared, 2, COPIED, C)),
                (producer, (p, (), (), queue, schedule, queued, C)),
                (issue_tma, (p, tma_descs, rings[0], queue, landed.index(0), False, C)),
                (issue_tma, (p, tma_descs, rings[1], queue, landed.index(1), True, C)),
                (query_warp if C.qwarp else _idle, (p, queries, queue, C)),
            ],
            [4, 4, 1, 1, 1, 1],
            [160, 160, 32, 32, 32, 32] if C.regs == 160 else [152, 152, 56, 56, 56, 56],
        )
    elif C.relayed:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, shared, 0, COPIED, C)),
                (consumer, (p, output, scratch, shared, 1, COPIED, C)),
                (producer, (p, tma_descs, (rings[0], rings[1], queries), queue, schedule, queued, C)),
                (relay, (rings, ready, queue, C)),
            ],
            [4, 4, 4],
            [208, 56, 40],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, shared, 0, COPIED, C)),
                (consumer, (p, output, scratch, shared, 1, COPIED, C)),
                (producer, (p, tma_descs, (rings[0], rings[1], queries), queue, schedule, queued, C)),
            ],
            [4, 4],
            [208, 88],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (p, output, scratch, shared, 0, COPIED, C)),
                (consumer, (p, output, scratch, shared, 1, COPIED, C)),
                (consumer, (p, output, scratch, shared, 2, COPIED, C)),
                (producer, (p, tma_descs, (rings[0], rings[1], queries), queue, schedule, queued, C)),
            ],
            [4, 4, 4],
            [144, 144, 80] if C.narrow else [152, 152, 56],
        )
    stamp(C, 6, 0, 2)
    stamp(C, 6, 1, 2, 1)
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)
