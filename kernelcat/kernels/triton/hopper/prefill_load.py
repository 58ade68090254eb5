"""The loading warpgroup of the prefill kernel. It takes the work, and fills the rings of queries, keys and values."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.queries import Heads, row_starts, rows_at
from kernelcat.kernels.triton.attention.ragged import Ragged, prefix_of, queries_of
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import (
    gl,
    jit,
    mbarrier,
    tma_load,
)
from kernelcat.kernels.triton.hopper.pipes import COPY_ROWS, Ring
from kernelcat.kernels.triton.hopper.prefill_work import Work, keys_of, post, work_at


@jit
def _gather(ring: Ring, place: tl.tensor, starts: tl.tensor, live: tl.tensor, TAIL: tl.constexpr) -> None:
    pipes.copy_rows(ring.main.index(place), starts, live)
    if TAIL > 0:
        pipes.copy_rows(ring.tail.index(place), starts + ring.main.shape[2], live)


@jit
def _load_tile(
    ring: Ring,
    n: tl.tensor,
    cached: Heads,
    fresh: Heads,
    maps: tl.tuple,
    where: tl.tuple,
    TAIL: tl.constexpr,
    C: tl.constexpr,
) -> None:
    kv_head, is_cached, whole, first_row, rows, live = where
    stage = pipes.await_room(ring.pipe, n)
    filled = ring.pipe.filled.index(stage)
    if whole:
        mbarrier.expect(filled, C.keys * (ring.main.shape[2] + TAIL) * 2)
        tma_load(maps[0], [first_row, kv_head * fresh.head_stride], filled, ring.main.index(stage))
        if TAIL > 0:
            tma_load(maps[1], [first_row, kv_head * fresh.head_stride + C.main], filled, ring.tail.index(stage))
    else:
        source = Heads(
            gl.where(is_cached, cached.base, fresh.base),
            gl.where(is_cached, cached.row_stride, fresh.row_stride),
            gl.where(is_cached, cached.head_stride, fresh.head_stride),
        )
        _gather(ring, stage, row_starts(source, rows, kv_head), live, TAIL)
        mbarrier.arrive(filled)
    pipes.signal_copies(filled)


@jit
def _slots(p: Ragged, origin: tl.tensor, work: Work, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    j = work.cached_lo + tile * C.keys + gl.arange(0, C.keys, COPY_ROWS)
    if p.cached_scale is None:
        return j
    else:
        # The low half is enough, and saves registers.
        WORDS: tl.constexpr = p.cached.slots.dtype.element_ty.primitive_bitwidth // 32
        return gl.load((p.cached.slots + origin).to(gl.pointer_type(gl.int32)) + j * WORDS, j < work.prefix, 0)


@jit
def load(
    p: Ragged, maps: tl.tuple, rings: tl.tuple, note: tl.tensor, queue: tl.tuple, batch: tl.tensor, C: tl.constexpr
) -> None:
    q_ring, k_ring, v_ring = rings
    counter, queued = queue
    cached = p.fresh if p.cached_scale is None else p.cached
    n, turn, request, before, unit = 0, 0, 0, 0, gl.program_id(0)
    while request < batch:
        first_row, tokens = queries_of(p, request, request < batch)
        after = before + gl.cdiv(tokens * C.group, C.rows) * C.kv_heads
        if unit >= after:
            request, before = request + 1, after
        else:
            origin, prefix, oldest = prefix_of(p, request, request < batch)
            # Backwards, so that under a causal mask a request's longest tiles start first.
            start, kv_head = (after - 1 - unit) // C.kv_heads * C.rows, unit % C.kv_heads
            work = work_at(p, first_row, tokens, start, prefix, oldest, C)
            slots = _slots(p, origin, work, 0, C)
            for tile in range(work.tiles):
                first, end = keys_of(work, tile, C)
                is_cached, row = tile < work.cached_tiles, first_row + first - prefix
                lane = gl.arange(0, C.keys, COPY_ROWS)
                # TMA would read on into the next request, whose NaN a weight of 0 does not cancel.
                whole = ~is_cached & (first + C.keys <= end)
                where = (kv_head, is_cached, whole, row, gl.where(is_cached, slots, row + lane), lane < end - first)
                slots = _slots(p, origin, work, tile + 1, C)
                _load_tile(k_ring, n, cached.k, p.fresh.k, (maps[0], maps[1]), where, C.tail, C)
                if tile == 0:
                    pipes.await_room(q_ring.pipe, turn)
                    post(note, work, kv_head, C)
                    for part in gl.static_range(C.rows // 64):
                        rows = rows_at(first_row, tokens, kv_head, start + 64 * part, gl.arange(0, 64, COPY_ROWS), C)
                        _gather(q_ring, part, row_starts(p.q, rows.q_row, rows.head), rows.live, C.tail)
                    pipes.signal_copies(q_ring.pipe.filled.index(0))
                    pipes.signal(q_ring.pipe.filled.index(0))
                _load_tile(v_ring, n, cached.v, p.fresh.v, (maps[2],), where, 0, C)
                n += 1
            turn += 1
            if queued != 0:
                unit = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
            else:
                request = batch
    pipes.await_room(q_ring.pipe, turn)
    post(note, Work(0, 0, n * 0, 0, 0, 0, 0, 0), 0, C)
    pipes.signal_copies(q_ring.pipe.filled.index(0))
    pipes.signal(q_ring.pipe.filled.index(0))
