"""The producer warpgroup of the prefill kernels. It takes the work, and loads its queries, keys and values."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.layout import query_rows_at
from kernelcat.kernels.triton.attention.core.scheduler import Served, WorkRange, record_splits, segment_of, served_sizes
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.gluon.drafts import offset_fault
from kernelcat.kernels.triton.attention.gluon.work import (
    EACH_WARP,
    Request,
    Work,
    store_work,
    tile_at,
    within_bounds,
    work_at,
    work_in,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import Ring, WorkQueue, copied_rows
from kernelcat.kernels.triton.attention.sm90.registers import pinned
from kernelcat.kernels.triton.common.checks import report

# Each half of Hopper's L2 keeps a copy of what its SMs read.
_L2_BYTES = tl.constexpr(24 << 20)


@jit
def _signal_queries(q_ring: Ring, stage: tl.tensor) -> None:
    pipeline.signal_copies(q_ring.pipe.full.index(stage))
    pipeline.signal(q_ring.pipe.full.index(stage))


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
    for step in range(work.tiles * C.passes):
        tile, column = tile_at(work, step, C)
        found, ahead = ahead, C.look_up(p, tma_descs, r, work, tile_at(work, step + 1, C)[0], C)
        _load_tile(p, tma_descs, k_ring, n * C.passes + step, (r, work, tile, found, 0), False, C)
        if step == 0:
            stage = pipeline.producer_acquire(q_ring.pipe, n_work)
            store_work(work_smem.index(stage), work)
            # Computed ahead, the queries' addresses would crowd out the registers that gather a long tile of keys.
            first = work.start if C.block_n < 64 else pinned(work.start)
            for warpgroup in gl.static_range(C.block_m // 64):
                place = gl.arange(0, 64, copied_rows(q_ring.main.dtype))
                rows = query_rows_at(r.first_row, r.tokens, work.kv_head, first + 64 * warpgroup, place, C)
                pipeline.gather_queries(q_ring, stage * (C.block_m // 64) + warpgroup, C.query_starts(p, rows), rows.live, C)
            _signal_queries(q_ring, stage)
        _load_tile(p, tma_descs, v_ring, n * C.passes + step, (r, work, tile, found, column), True, C)
        due, j = C.keys_to_check(p, r, work, tile, lane, C)
        if due:
            faults, entries = gl.maximum(faults, C.key_faults(p, entries)), C.key_entries(p, r, j, C)
        if len(tickets) > 0:
            if (tickets[1] != 0) & (step == gl.maximum(work.tiles * C.passes - 2, 0)):
                ticket = gl.atomic_add(tickets[0], 1, sem="relaxed")
    fault = n * 0
    if C.keys_to_check(p, r, work, n * 0, lane, C)[0]:
        fault = gl.max(gl.maximum(faults, C.key_faults(p, entries)))
    if C.placed:
        fault = gl.maximum(fault, offset_fault(p, r))
    return ticket, fault


@jit
def _notify(q_ring: Ring, work_smem: tl.tensor, work: Work, n_work: tl.tensor) -> None:
    """Post a work that has no queries to load."""
    stage = pipeline.producer_acquire(q_ring.pipe, n_work)
    store_work(work_smem.index(stage), work)
    _signal_queries(q_ring, stage)


@jit
def _enqueue(work_queue: WorkQueue, work: Work, n_work: tl.tensor) -> None:
    if len(work_queue) > 0:
        pipeline.producer_acquire(work_queue.pipe, n_work)
        store_work(work_queue.work_smem.index(0), work)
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
    HAS_TMA: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """After a fault, have the work's rows written again as NaN, from one tile that may hold anything.

    Takes and returns the `counts` of `_load_work`. A branch of the consumers' own would cost them 3%.
    """
    n, n_work = counts
    if fault != 0:
        report(p.guard.alarm, fault)
        spoiled = Work(n_work * 0 + 1, *work[1:15], n_work * 0 + 1)
        _enqueue(work_queue, spoiled, n_work)
        _notify(rings[0], work_smem, spoiled, n_work)
        for step in gl.static_range(C.passes):
            for ring in gl.static_range(1, 3):
                full = rings[ring].pipe.full.index(pipeline.producer_acquire(rings[ring].pipe, n * C.passes + step))
                pipeline.signal_copies(full)
                if not (HAS_TMA and C.tma_warps):
                    pipeline.signal(full)
        n, n_work = n + 1, n_work + 1
    return n, n_work


@jit
def _units(p: tl.tuple, batch: Served, request: tl.tensor, C: tl.constexpr) -> tl.tensor:
    _row, tokens, _tiles = served_sizes(batch, p, request, C)
    return gl.cdiv(tokens * C.group, C.block_m) * C.kv_heads


@jit
def _unit_at(
    unit: tl.tensor, units: tl.tensor, r: Request, last: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile of queries and the KV head of one of a request's `units`.

    A request whose keys would not stay in L2 is done a few heads at a time. Each such section still fills the card, and
    in the `last` request several times over, so that no long tile starts late. Narrow windows reread few keys.
    """
    FITTING_KEYS: tl.constexpr = _L2_BYTES // (2 * C.kv_heads * (C.main_tile + C.tail_tile + C.v_tile))
    keys, least, halvings = r.prefix + r.tokens - r.oldest, gl.num_programs(0) * gl.where(last, 4, 1), unit * 0
    for i in gl.static_range(5):
        if not C.narrow and C.kv_heads % (2 << i) == 0:
            halvings += ((keys >> i > FITTING_KEYS) & (units >> (i + 1) >= least)).to(gl.int32)
    section, spread = unit // (units >> halvings), (unit % (units >> halvings)) << halvings
    return spread // C.kv_heads, (section * C.kv_heads + spread % C.kv_heads) >> halvings


@jit
def producer(
    p: tl.tuple,
    tma_descs: tl.tuple,
    rings: tl.tuple,
    work_smem: tl.tensor,
    work_queue: WorkQueue,
    tickets: tl.tuple,
    size: tl.tensor,
    min_q_len: tl.tensor,
    C: tl.constexpr,
) -> None:
    n, n_work, before, unit = 0, 0, 0, gl.program_id(0)
    request = unit * 0
    after = _units(p, Served(size, min_q_len, None), request, C)
    while request < size:
        if unit >= after:
            # Each warp passes up to 32 requests in one step, without a barrier.
            units = _units(p, Served(size, min_q_len, None), request + gl.arange(0, 32, EACH_WARP), C)
            passed = before + tl.cumsum(units, 0) <= unit
            request, before = request + gl.sum(passed.to(gl.int32)), before + gl.sum(gl.where(passed, units, 0))
            after = before + _units(p, Served(size, min_q_len, None), request, C)
        else:
            r = C.describe(p, request)
            # Backwards, so that under a causal mask the longest tiles start first.
            tile, kv_head = _unit_at(after - 1 - unit, after - before, r, request == size - 1, C)
            work = work_at(p, r, tile * C.block_m, kv_head, C)
            _enqueue(work_queue, work, n_work)
            ticket, fault = _load_work(p, tma_descs, rings, work_smem, r, work, (n, n_work), tickets, C)
            n, n_work = _spoil(p, rings, work_smem, work_queue, work, fault, (n + work.tiles, n_work + 1), len(tma_descs) > 0, C)
            unit, request = gl.num_programs(0) + ticket, gl.where(tickets[1] != 0, request, size)
    _enqueue(work_queue, Work(n_work * 0), n_work)
    _notify(rings[0], work_smem, Work(n_work * 0), n_work)


@jit
def producer_split_kv(
    p: tl.tuple,
    rings: tl.tuple,
    work_smem: tl.tensor,
    work_range: WorkRange,
    scratch: Scratch,
    batch: Served,
    C: tl.constexpr,
) -> None:
    n, n_work, request, start = 0, 0, work_range.request, work_range.start
    while start < work_range.end:
        segment = segment_of(p, batch, work_range, request, start, C)
        if work_range.first_row < segment.tokens * C.group:
            r = C.describe(p, request)
            work = work_in(p, r, work_range, segment, C)
            _ticket, fault = _load_work(p, (), rings, work_smem, r, work, (n, n_work), (), C)
            n, n_work = _spoil(p, rings, work_smem, (), work, fault, (n + work.tiles, n_work + 1), False, C)
        record_splits(scratch, work_range, request, segment, batch, C)
        request, start = request + 1, segment.stop
    _notify(rings[0], work_smem, Work(n_work * 0), n_work)
