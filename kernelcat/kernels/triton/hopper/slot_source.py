"""Both kernels' keys, from a `Ragged`: cached ones are gathered row by row, and new ones go to TMA."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.guards import confined, stray
from kernelcat.kernels.triton.attention.keys import key_starts
from kernelcat.kernels.triton.attention.queries import Heads, Rows, row_starts
from kernelcat.kernels.triton.attention.ragged import Ragged, prefix_of, queries_of
from kernelcat.kernels.triton.attention.variants.scalars import count_of
from kernelcat.kernels.triton.checks import outside
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import gl, jit, mbarrier
from kernelcat.kernels.triton.hopper.pipes import COPY_ROWS, Ring
from kernelcat.kernels.triton.hopper.prefill_work import Request, Work, keys_of


@jit
def describe(p: Ragged, request: tl.tensor) -> Request:
    first_row, tokens = queries_of(p, request, request >= 0)
    origin, prefix, oldest = prefix_of(p, request, request >= 0)
    return Request(request, first_row, tokens, prefix - 1 if p.q_offsets is None else prefix, oldest, origin)


@jit
def query_starts(p: Ragged, rows: Rows) -> tl.tensor:
    return row_starts(p.q, rows.q_row, rows.head)


@jit
def scales(p: Ragged, rows: Rows, request: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of decode, or of an extend call whose cache has the scales 1."""
    return p.cached_scale if p.fresh_scale is None else p.fresh_scale, 1.0 if p.v_scale is None else p.v_scale


@jit
def keys_to_check(p: Ragged, r: Request, work: Work, tile: tl.tensor, lane: tl.tensor, C: tl.constexpr) -> tl.tuple:
    return (tile < 0 if p.cached_scale is None else tile < work.cached_tiles), work.cached_lo + tile * C.keys + lane


@jit
def key_entries(p: Ragged, r: Request, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if p.cached_scale is None:
        return j
    else:
        return gl.load(p.cached.slots + r.origin + j, j < (r.prefix + 1 if p.q_offsets is None else r.prefix), 0)


@jit
def key_faults(p: Ragged, slots: tl.tensor) -> tl.tensor:
    """An empty cache has no slot 0, which stands for the keys that are not listed."""
    return slots * 0 if p.cached_scale is None else gl.where(slots != 0, stray(slots, p.cached.rows_code, "slots"), 0)


@jit
def look_up(p: Ragged, maps: tl.tuple, r: Request, work: Work, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    j = work.cached_lo + tile * C.keys + gl.arange(0, C.keys, COPY_ROWS)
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
    p: Ragged,
    maps: tl.tuple,
    ring: Ring,
    stage: tl.tensor,
    r: Request,
    work: Work,
    tile: tl.tensor,
    slots: tl.tensor,
    VALUES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The `maps` have all heads in one row. There may be none."""
    TAIL: tl.constexpr = 0 if VALUES else C.tail
    fresh = p.fresh.v if VALUES else p.fresh.k
    cached = fresh if p.cached_scale is None else p.cached.v if VALUES else p.cached.k
    first, end = keys_of(work, tile, C)
    is_cached, row = tile < work.cached_tiles, work.first_row + first - work.prefix
    # TMA would read on into the next request, whose NaN a weight of 0 does not cancel.
    if len(maps) > 0 and ~is_cached & (first + C.keys <= end):
        pipes.map_tile(ring, stage, maps, row, work.kv_head * fresh.head_stride, VALUES, TAIL)
    else:
        source = Heads(
            gl.where(is_cached, cached.base, fresh.base),
            gl.where(is_cached, cached.row_stride, fresh.row_stride),
            gl.where(is_cached, cached.head_stride, fresh.head_stride),
        )
        lane = gl.arange(0, C.keys, COPY_ROWS)
        safe = slots if p.cached_scale is None else confined(slots, p.cached.rows_code)
        starts = key_starts(source, gl.where(is_cached, safe, row + lane), work.kv_head)
        pipes.gather(ring, stage, starts, lane < end - first, TAIL)
        mbarrier.arrive(ring.pipe.filled.index(stage))


@jit
def list_keys(p: Ragged, r: Request, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gl.load(p.cached.slots + r.origin + j, j < r.prefix + r.tokens, -1)


@jit
def key_rows(
    p: Ragged, r: Request, j: tl.tensor, slots: tl.tensor, kv_head: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    latents = key_starts(p.cached.k, slots.to(gl.int32), kv_head)
    return latents, latents + C.main, ~outside(slots, count_of(p.cached.rows_code))
