"""Both kernels' keys, from a `SlotProblem`: cached ones are gathered row by row, and new ones go to TMA."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.faults import confined, stray
from kernelcat.kernels.triton.attention.core.layout import QueryRows, key_starts, row_starts
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.gluon.work import Request, Work, keys_of
from kernelcat.kernels.triton.attention.slots.problem import SlotProblem, prefix_of, queries_of
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS, Ring
from kernelcat.kernels.triton.common.checks import outside
from kernelcat.kernels.triton.common.tensors import Heads, count_of


@jit
def describe(p: SlotProblem, request: tl.tensor) -> Request:
    first_row, tokens = queries_of(p, request, request >= 0)
    origin, prefix, oldest = prefix_of(p, request, request >= 0)
    return Request(request, first_row, tokens, prefix - 1 if p.q_offsets is None else prefix, oldest, origin)


@jit
def query_starts(p: SlotProblem, rows: QueryRows) -> tl.tensor:
    return row_starts(p.q, rows.q_row, rows.head)


@jit
def scales(p: SlotProblem, rows: QueryRows, request: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of decode, or of an extend call whose cache has the scales 1."""
    return p.cached_scale if p.new_scale is None else p.new_scale, 1.0 if p.v_scale is None else p.v_scale


@jit
def keys_to_check(
    p: SlotProblem, r: Request, work: Work, tile: tl.tensor, lane: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    return (tile < 0 if p.cached_scale is None else tile < work.cached_tiles), work.cached_lo + tile * C.block_n + lane


@jit
def key_entries(p: SlotProblem, r: Request, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if p.cached_scale is None:
        return j
    else:
        return gl.load(p.cached.slots + r.origin + j, j < (r.prefix + 1 if p.q_offsets is None else r.prefix), 0)


@jit
def key_faults(p: SlotProblem, slots: tl.tensor) -> tl.tensor:
    """An empty cache has no slot 0, which stands for the keys that are not listed."""
    return slots * 0 if p.cached_scale is None else gl.where(slots != 0, stray(slots, p.cached.rows_code, "slots"), 0)


@jit
def look_up(p: SlotProblem, tma_descs: tl.tuple, r: Request, work: Work, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    j = work.cached_lo + tile * C.block_n + gl.arange(0, C.block_n, COPY_ROWS)
    if p.cached_scale is None:
        return j
    else:
        # The low half is enough, and saves registers.
        WORDS: tl.constexpr = p.cached.slots.dtype.element_ty.primitive_bitwidth // 32
        slots = j * 0
        if tile < work.cached_tiles:
            slots = gl.load((p.cached.slots + r.origin).to(gl.pointer_type(gl.int32)) + j * WORDS, j < work.prefix, 0)
        return slots


@jit
def fetch(
    p: SlotProblem,
    tma_descs: tl.tuple,
    ring: Ring,
    stage: tl.tensor,
    r: Request,
    work: Work,
    tile: tl.tensor,
    slots: tl.tensor,
    column: tl.tensor,
    VALUES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The `tma_descs` have all heads in one row. There may be none."""
    new_kv = p.new_kv.v if VALUES else p.new_kv.k
    cached = new_kv if p.cached_scale is None else p.cached.v if VALUES else p.cached.k
    first, end = keys_of(work, tile, C)
    is_cached, row = tile < work.cached_tiles, work.first_row + first - work.prefix
    # TMA would read on into the next request, whose NaN a weight of 0 does not cancel.
    if len(tma_descs) > 0 and ~is_cached & (first + C.block_n <= end):
        pipeline.tma_load_tile(ring, stage, tma_descs, row, work.kv_head * new_kv.head_stride + column, VALUES, C)
    else:
        source = Heads(
            gl.where(is_cached, cached.base, new_kv.base),
            gl.where(is_cached, cached.row_stride, new_kv.row_stride),
            gl.where(is_cached, cached.head_stride, new_kv.head_stride),
        )
        lane = gl.arange(0, C.block_n, COPY_ROWS)
        safe = slots if p.cached_scale is None else confined(slots, p.cached.rows_code)
        starts = key_starts(source, gl.where(is_cached, safe, row + lane), work.kv_head)
        pipeline.gather(ring, stage, starts + column, lane < end - first, VALUES, C)
        mbarrier.arrive(ring.pipe.full.index(stage))


@jit
def list_keys(p: SlotProblem, r: Request, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gl.load(p.cached.slots + r.origin + j, j < r.prefix + r.tokens, -1)


@jit
def key_rows(
    p: SlotProblem, r: Request, j: tl.tensor, slots: tl.tensor, kv_head: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    latents = key_starts(p.cached.k, slots.to(gl.int32), kv_head)
    return latents, latents + C.main_tile, ~outside(slots, count_of(p.cached.rows_code))


SLOT_LOADER = Loader(
    describe,
    query_starts,
    scales,
    key_entries,
    key_faults,
    list_keys,
    key_rows,
    keys_to_check=keys_to_check,
    look_up=look_up,
    fetch=fetch,
)
