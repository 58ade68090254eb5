"""The prefill kernel's shared memory, and how many arrivals open each of its barriers."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier
from kernelcat.kernels.triton.attention.gluon.work import new_work_smem
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, Pipeline, Ring, blank_barriers, new_tiles
from kernelcat.kernels.triton.attention.sm90.work_queue import WorkQueue

_QUEUED_WORKS = tl.constexpr(2)


class Buffers(NamedTuple):
    """Keys and values are `loaded` into two rings, and read from those that are `ready`. The relay stands between.

    Each consumer has one stage of the `queries`. `landed` is a barrier for the warp that loads the values.
    """

    queries: Ring
    loaded: tl.tuple
    ready: tl.tuple
    queue: WorkQueue
    landed: tl.tensor


@jit
def _new_pipeline(STAGES: tl.constexpr) -> Pipeline:
    return Pipeline(blank_barriers(STAGES), blank_barriers(STAGES))


@jit
def _new_ring(
    STAGES: tl.constexpr, ROWS: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr, DTYPE: tl.constexpr
) -> Ring:
    main = new_tiles(STAGES, ROWS, MAIN, DTYPE)
    return Ring(main, new_tiles(STAGES, ROWS, TAIL, DTYPE) if TAIL > 0 else main, _new_pipeline(STAGES))


@jit
def _new_key_rings(
    STAGES: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    STORED: tl.constexpr,
    WIDENED: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Ring, Ring]:
    """Of keys or of values: the ring that is loaded, and the one that the consumers read."""
    if WIDENED:
        loaded = _new_ring(C.fp8_stages, C.block_n, MAIN, TAIL, STORED)
        return loaded, _new_ring(STAGES, C.block_n, MAIN, TAIL, gl.float16)
    else:
        loaded = _new_ring(STAGES, C.block_n, MAIN, TAIL, STORED)
        passed_on = Pipeline(blank_barriers(STAGES), loaded.pipe.empty) if C.relayed else loaded.pipe
        return loaded, Ring(loaded.main, loaded.tail, passed_on)


@jit
def _initialise(barriers: tl.tensor, STAGE: tl.constexpr, ARRIVALS: tl.constexpr) -> None:
    if barriers.shape[0] > STAGE:
        mbarrier.init(barriers.index(STAGE), ARRIVALS)


@jit
def _initialise_stage(buffers: Buffers, STAGE: tl.constexpr, TMA_WARPS: tl.constexpr, C: tl.constexpr) -> None:
    CONSUMERS: tl.constexpr = C.block_m // 64
    for side in gl.static_range(2):
        _initialise(buffers.loaded[side].pipe.full, STAGE, 1 if TMA_WARPS else PRODUCER_THREADS + 1)
        _initialise(buffers.ready[side].pipe.empty, STAGE, CONSUMERS)
        if C.relayed:
            _initialise(buffers.ready[side].pipe.full, STAGE, 1)
        if buffers.loaded[side].main.dtype != buffers.ready[side].main.dtype:
            _initialise(buffers.loaded[side].pipe.empty, STAGE, 1)
    _initialise(buffers.queries.pipe.full, STAGE, 1 if TMA_WARPS else PRODUCER_THREADS)
    _initialise(buffers.queries.pipe.empty, STAGE, 1)
    _initialise(buffers.queue.pipe.full, STAGE, 1)
    _initialise(buffers.queue.pipe.empty, STAGE, CONSUMERS + (3 if TMA_WARPS else 0) + C.relayed)
    if TMA_WARPS:
        _initialise(buffers.queue.ending.full, STAGE, 1)
        _initialise(buffers.landed, STAGE, 1)


@jit
def new_buffers(p: tl.tuple, TMA_WARPS: tl.constexpr, C: tl.constexpr) -> Buffers:
    CONSUMERS: tl.constexpr = C.block_m // 64
    QUERIES: tl.constexpr = p.q.base.dtype.element_ty
    STORED: tl.constexpr = p.k.base.dtype.element_ty if C.paged else QUERIES
    VALUE_STAGES: tl.constexpr = C.prefetch + 1 + C.spare_values
    queries = _new_ring(CONSUMERS, 64, C.main_tile, C.tail_tile, QUERIES)
    k = _new_key_rings(C.prefetch + 1, C.main_tile // C.key_parts, C.tail_tile, STORED, STORED != QUERIES, C)
    v = _new_key_rings(VALUE_STAGES, C.v_main, C.v_tail, STORED, STORED.is_fp8(), C)
    pipe = _new_pipeline(_QUEUED_WORKS)
    queue = WorkQueue(new_work_smem(_QUEUED_WORKS), pipe, Pipeline(blank_barriers(_QUEUED_WORKS), pipe.empty))
    buffers = Buffers(queries, (k[0], v[0]), (k[1], v[1]), queue, blank_barriers(1))
    # Between two stages of one array Triton makes the warps meet. So the arrays go side by side, stage by stage.
    for stage in gl.static_range(max(VALUE_STAGES, C.prefetch + 1, CONSUMERS)):
        _initialise_stage(buffers, stage, TMA_WARPS, C)
    return buffers
