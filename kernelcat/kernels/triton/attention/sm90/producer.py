"""The producer warpgroup of the prefill kernels. It takes the work, and loads its queries, keys and values."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core import units
from kernelcat.kernels.triton.attention.core.balance import lanes_of
from kernelcat.kernels.triton.attention.core.fixed_splits import chunk_start
from kernelcat.kernels.triton.attention.core.layout import query_rows_at
from kernelcat.kernels.triton.attention.core.units import Schedule
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.gluon.work import (
    EACH_WARP,
    PARKED,
    Request,
    Work,
    store_work,
    tiles_from,
    within_bounds,
    work_at,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS, Ring, WorkQueue
from kernelcat.kernels.triton.attention.sm90.registers import pinned
from kernelcat.kernels.triton.common.checks import report

# Each half of Hopper's L2 keeps a copy of what its SMs read.
_L2_BYTES = tl.constexpr(24 << 20)


@jit
def _signal_queries(q_ring: Ring) -> None:
    pipeline.signal_copies(q_ring.pipe.full.index(0))
    pipeline.signal(q_ring.pipe.full.index(0))


@jit
def _load_tile(
    p: tl.tuple, tma_descs: tl.tuple, ring: Ring, n: tl.tensor, what: tl.tuple, VALUES: tl.constexpr, C: tl.constexpr
) -> None:
    stage = pipeline.producer_acquire(ring.pipe, n)
    C.fetch(p, tma_descs, ring, stage, *what, VALUES, C)
    pipeline.signal_copies(ring.pipe.full.index(stage))


@jit
def _load_work(
    p: tl.tuple,
    tma_descs: tl.tuple,
    rings: tl.tuple,
    work_smem: tl.tensor,
    r: Request,
    work: Work,
    counts: tl.tuple,
    tickets: tl.tuple,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load one unit of work. `counts` are those of the tiles of keys and of queries so far.

    Returns a ticket from the `tickets`, and the keys' fault. The ticket is
    drawn a little before the end, when there is time to wait for it.
    """
    q_ring, k_ring, v_ring = rings
    n, n_work = counts
    r = within_bounds(r, work, C)
    ahead, ticket = C.look_up(p, tma_descs, r, work, 0, C), 0
    lane = gl.arange(0, C.block_n, EACH_WARP)
    faults, entries = lane * 0, C.key_entries(p, r, lane + r.prefix + r.tokens, C)
    for tile in range(work.tiles):
        found, ahead = ahead, C.look_up(p, tma_descs, r, work, tile + 1, C)
        _load_tile(p, tma_descs, k_ring, n + tile, (r, work, tile, found), False, C)
        if tile == 0:
            pipeline.producer_acquire(q_ring.pipe, n_work)
            store_work(work_smem, work)
            # Computed ahead, the queries' addresses would crowd out the registers that gather a long tile of keys.
            first = work.start if C.block_n < 64 else pinned(work.start)
            for warpgroup in gl.static_range(C.block_m // 64):
                rows = query_rows_at(
                    r.first_row, r.tokens, work.kv_head, first + 64 * warpgroup, gl.arange(0, 64, COPY_ROWS), C
                )
                pipeline.gather(q_ring, warpgroup, C.query_starts(p, rows), rows.live, C.tail_tile)
            _signal_queries(q_ring)
        _load_tile(p, tma_descs, v_ring, n + tile, (r, work, tile, found), True, C)
        due, j = C.keys_to_check(p, r, work, tile, lane, C)
        if due:
            faults, entries = gl.maximum(faults, C.key_faults(p, entries)), C.key_entries(p, r, j, C)
        if len(tickets) > 0:
            if (tickets[1] != 0) & (tile == gl.maximum(work.tiles - 2, 0)):
                ticket = gl.atomic_add(tickets[0], 1, sem="relaxed")
    fault = n * 0
    if C.keys_to_check(p, r, work, n * 0, lane, C)[0]:
        fault = gl.max(gl.maximum(faults, C.key_faults(p, entries)))
    return ticket, fault


@jit
def _notify(q_ring: Ring, work_smem: tl.tensor, work: Work, n_work: tl.tensor) -> None:
    """Post a work that has no queries to load."""
    pipeline.producer_acquire(q_ring.pipe, n_work)
    store_work(work_smem, work)
    _signal_queries(q_ring)


@jit
def _enqueue(work_queue: WorkQueue, work: Work, n_work: tl.tensor) -> None:
    if len(work_queue) > 0:
        pipeline.producer_acquire(work_queue.pipe, n_work)
        store_work(work_queue.work_smem, work)
        pipeline.signal(work_queue.pipe.full.index(0))


@jit
def _spoil(
    p: tl.tuple,
    rings: tl.tuple,
    work_smem: tl.tensor,
    work_queue: WorkQueue,
    work: Work,
    fault: tl.tensor,
    counts: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """After a fault, have the work's rows written again as NaN, from one tile that may hold anything.

    Takes and returns the `counts` of `_load_work`. A branch of the consumers' own would cost them 3%.
    """
    n, n_work = counts
    if fault != 0:
        report(p.guard.alarm, fault)
        spoiled = Work(n_work * 0 + 1, *work[1:15], n_work * 0 + 1)
        _enqueue(work_queue, spoiled, n_work)
        for ring in gl.static_range(1, 3):
            full = rings[ring].pipe.full.index(pipeline.producer_acquire(rings[ring].pipe, n))
            pipeline.signal_copies(full)
            if len(work_queue) == 0:
                pipeline.signal(full)
        _notify(rings[0], work_smem, spoiled, n_work)
        n, n_work = n + 1, n_work + 1
    return n, n_work


@jit
def _lane_at(
    lane: tl.tensor, lanes: tl.tensor, r: Request, last: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile of queries and the KV head of one of a request's `lanes`.

    A request whose keys would not stay in L2 is done a few heads at a time. Each such section still fills the card, and
    in the `last` request several times over, so that no long tile starts late. Narrow windows reread few keys.
    """
    FITTING_KEYS: tl.constexpr = _L2_BYTES // (2 * C.kv_heads * (C.main_tile + C.tail_tile + C.v_tile))
    keys, least, halvings = r.prefix + r.tokens - r.oldest, gl.num_programs(0) * gl.where(last, 4, 1), lane * 0
    for i in gl.static_range(5):
        if not C.narrow and C.kv_heads % (2 << i) == 0:
            halvings += ((keys >> i > FITTING_KEYS) & (lanes >> (i + 1) >= least)).to(gl.int32)
    section, spread = lane // (lanes >> halvings), (lane % (lanes >> halvings)) << halvings
    return spread // C.kv_heads, (section * C.kv_heads + spread % C.kv_heads) >> halvings


@jit
def _serve(
    p: tl.tuple,
    tma_descs: tl.tuple,
    shared: tl.tuple,
    r: Request,
    work: Work,
    counts: tl.tuple,
    tickets: tl.tuple,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the `counts` of `_load_work` after this work, and its ticket."""
    rings, work_smem, work_queue = shared
    _enqueue(work_queue, work, counts[1])
    ticket, fault = _load_work(p, tma_descs, rings, work_smem, r, work, counts, tickets, C)
    n, n_work = _spoil(p, rings, work_smem, work_queue, work, fault, (counts[0] + work.tiles, counts[1] + 1))
    return n, n_work, ticket


@jit
def producer(
    p: tl.tuple,
    tma_descs: tl.tuple,
    rings: tl.tuple,
    work_smem: tl.tensor,
    work_queue: WorkQueue,
    schedule: Schedule,
    queued: tl.tensor,
    C: tl.constexpr,
) -> None:
    """If `queued`, tickets come from the counter. Otherwise they are dealt to the programs back and forth."""
    n, n_work, ticket = 0, 0, gl.program_id(0)
    shared, counter = (rings, work_smem, work_queue), units.record_at(schedule, 0, C)
    table = units.small_table(p, schedule, gl.arange(0, 32, EACH_WARP), C)
    while ticket >= 0:
        unit = units.find_unit(schedule, table, ticket, gl.arange(0, 32, EACH_WARP), C)
        if unit.found:
            r, lanes, drawn = C.describe(p, unit.entry.request), lanes_of(unit.entry.tokens, C), ticket * 0
            tile, kv_head = _lane_at(unit.lane, lanes, r, unit.closes, C)
            whole = work_at(p, r, tile * C.block_m, kv_head, C)
            slot = units.slot_of(unit.entry, tile, kv_head, unit.split, C)
            if C.invariant:
                origin = whole.new_lo // C.block_n
                begin, end = units.chunks_in(unit, origin, origin + whole.tiles, C)
                for chunk in range(begin, end):
                    first, last = gl.maximum(chunk_start(chunk, C) - origin, 0), chunk_start(chunk + 1, C) - origin
                    work = tiles_from(whole, first, last, gl.where(chunk < end - 1, PARKED, slot), C)
                    tickets = counter, gl.where(chunk < end - 1, 0, queued)
                    n, n_work, drawn = _serve(p, tma_descs, shared, r, work, (n, n_work), tickets, C)
            else:
                work = tiles_from(whole, *units.even_share(whole.tiles, unit), slot, C)
                n, n_work, drawn = _serve(p, tma_descs, shared, r, work, (n, n_work), (counter, queued), C)
            if queued != 0:
                ticket = gl.num_programs(0) + drawn
            else:
                ticket += 2 * (gl.num_programs(0) - ticket % gl.num_programs(0)) - 1
        else:
            ticket = -1
    _enqueue(work_queue, Work(n_work * 0), n_work)
    _notify(rings[0], work_smem, Work(n_work * 0), n_work)
