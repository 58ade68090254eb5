"""The shared memory between the two warpgroups of `decode_sm90`."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, Pipeline

FLAT = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """The tiles have 16-bit elements. For fp8, each of those holds two features."""

    tiles: tl.tensor
    pipe: Pipeline


class Rings(NamedTuple):
    """A segment takes one stage of `q`, of `work` and of `faults`. The last is filled once it has been `checked`.

    No other barrier may be used before the one named `ready` has opened.
    """

    q: Ring
    k: Ring
    v: Ring
    work: tl.tensor
    faults: tl.tensor
    checked: Pipeline
    ready: tl.tensor


@jit
def _new_ring(STAGES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr) -> Ring:
    STORED: tl.constexpr = gl.float16 if DTYPE.is_fp8() else DTYPE
    tiles = pipeline.new_tiles(STAGES, ROWS, WIDTH * DTYPE.primitive_bitwidth // 16, STORED)
    return Ring(tiles, Pipeline(pipeline.blank_barriers(STAGES), pipeline.blank_barriers(STAGES)))


@jit
def new_rings(p: PagedProblem, C: tl.constexpr) -> Rings:
    KEY_TYPE: tl.constexpr = p.k.base.dtype.element_ty
    q = _new_ring(C.work_stages, C.team_rows, C.key_tile, p.q.base.dtype.element_ty)
    return Rings(
        q,
        _new_ring(C.prefetch + 1, C.block_n, C.key_tile, KEY_TYPE),
        _new_ring(C.prefetch + 1, C.block_n, C.v_tile, KEY_TYPE),
        gl.allocate_shared_memory(gl.int32, [C.work_stages, 16], FLAT),
        gl.allocate_shared_memory(gl.int32, [C.work_stages, C.block_n], FLAT),
        Pipeline(pipeline.blank_barriers(C.work_stages), q.pipe.empty),
        pipeline.new_barriers(1, 1).index(0),
    )


@jit
def _initialise(barriers: tl.tensor, ARRIVALS: tl.constexpr) -> None:
    STAGES: tl.constexpr = barriers.shape[0]
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)


@jit
def _initialise_pipeline(pipe: Pipeline, PRODUCERS: tl.constexpr) -> None:
    _initialise(pipe.full, PRODUCERS)
    _initialise(pipe.empty, 1)


@jit
def make_ready(rings: Rings) -> None:
    """Each barrier takes several instructions, so the consumer does this while the producer looks for its work."""
    # The queries come with their work, for which the producer arrives once more.
    _initialise_pipeline(rings.q.pipe, PRODUCER_THREADS + 1)
    _initialise_pipeline(rings.k.pipe, PRODUCER_THREADS)
    _initialise_pipeline(rings.v.pipe, PRODUCER_THREADS)
    _initialise(rings.checked.full, 1)
    pipeline.signal(rings.ready)
