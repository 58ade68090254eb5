"""The producer of the prefill kernel. It takes units, posts them as works, and checks their slots or pages.

Beside `tma_warps` it is a single warp, and chooses the next work while they load this one. Otherwise it is a warpgroup,
and loads the keys and values too.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core import units
from kernelcat.kernels.triton.attention.core.balance import lanes_of
from kernelcat.kernels.triton.attention.core.fixed_splits import chunk_start
from kernelcat.kernels.triton.attention.core.units import Schedule
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, spread
from kernelcat.kernels.triton.attention.gluon.drafts import offset_fault
from kernelcat.kernels.triton.attention.gluon.work import (
    PARKED,
    SPOILED,
    Request,
    Work,
    tile_at,
    tiles_from,
    within_bounds,
    work_at,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.buffers import Buffers
from kernelcat.kernels.triton.attention.sm90.pipeline import Ring
from kernelcat.kernels.triton.attention.sm90.queries import gather_queries
from kernelcat.kernels.triton.attention.sm90.registers import pinned
from kernelcat.kernels.triton.attention.sm90.work_queue import post
from kernelcat.kernels.triton.common.checks import report

# Each half of Hopper's L2 keeps a copy of what its SMs read.
_L2_BYTES = tl.constexpr(24 << 20)
# Choosing splits and combining them takes as long as 4 tiles of keys, so a lane of so few more cannot gain.
_FEW_TILES = tl.constexpr(6)


@jit
def _load_tile(
    p: tl.tuple, tma_descs: tl.tuple, ring: Ring, n: tl.tensor, what: tl.tuple, VALUES: tl.constexpr, C: tl.constexpr
) -> None:
    """`what` ends with the first column."""
    PARTS: tl.constexpr = pipeline.stages_of_tile(VALUES, C)
    for part in gl.static_range(PARTS):
        stage = pipeline.producer_acquire(ring.pipe, n * PARTS + part)
        C.fetch(p, tma_descs, ring, stage, *what[:4], what[4] + part * ring.main.shape[2], VALUES, C)
        pipeline.signal_copies(ring.pipe.full.index(stage))


@jit
def _load_work(
    p: tl.tuple,
    tma_descs: tl.tuple,
    buffers: Buffers,
    r: Request,
    work: Work,
    counts: tl.tuple,
    tickets: tl.tuple,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load a work's queries, keys and values. Returns a ticket from the `tickets`, and the keys' fault.

    The ticket is drawn a little before the end, when there is time to wait for it.
    """
    n, n_work = counts
    ahead, ticket = C.look_up(p, tma_descs, r, work, 0, C), 0
    lane = spread(C.block_n)
    faults, entries = lane * 0, C.key_entries(p, r, lane + r.prefix + r.tokens, C)
    for step in range(work.tiles * C.passes):
        tile, column = tile_at(work, step, C)
        found, ahead = ahead, C.look_up(p, tma_descs, r, work, tile_at(work, step + 1, C)[0], C)
        _load_tile(p, tma_descs, buffers.loaded[0], n * C.passes + step, (r, work, tile, found, 0), False, C)
        if step == 0:
            gather_queries(p, buffers.queries, work, n_work, C)
        _load_tile(p, tma_descs, buffers.loaded[1], n * C.passes + step, (r, work, tile, found, column), True, C)
        due, j = C.keys_to_check(p, r, work, tile, lane, C)
        if due:
            faults, entries = gl.maximum(faults, C.key_faults(p, entries)), C.key_entries(p, r, j, C)
        if (tickets[1] != 0) & (step == gl.maximum(work.tiles * C.passes - 2, 0)):
            ticket = gl.atomic_add(tickets[0], 1, sem="relaxed")
    # Triton 3.6 crashes on the copies in a branch that it knows to be dead, as it would where nothing is checked.
    fault = pinned(n * 0)
    if C.keys_to_check(p, r, work, n * 0, lane, C)[0]:
        fault = gl.max(gl.maximum(faults, C.key_faults(p, entries)))
    return ticket, fault


@jit
def _check_pages(p: tl.tuple, r: Request, work: Work, C: tl.constexpr) -> tl.tensor:
    """The fault of the pages that `tma_warps` read for the work. One key stands for each box."""
    lane = spread(128) * C.box
    faults, end = lane * 0, work.new_lo + work.tiles * C.block_n
    if p.paging.tables is not None:
        for first in range(work.new_lo, gl.minimum(end, r.end), 128 * C.box):
            j = gl.maximum(gl.minimum(first + lane, end - 1), r.oldest)
            faults = gl.maximum(faults, C.key_faults(p, C.key_entries(p, r, j, C)))
    return gl.max(faults)


@jit
def _skip_tile(rings: tl.tuple, n: tl.tensor, C: tl.constexpr) -> None:
    for step in gl.static_range(C.passes):
        for ring in gl.static_range(2):
            for part in gl.static_range(pipeline.stages_of_tile(ring, C)):
                number = (n * C.passes + step) * pipeline.stages_of_tile(ring, C) + part
                full = rings[ring].pipe.full.index(pipeline.producer_acquire(rings[ring].pipe, number))
                pipeline.signal_copies(full)
                pipeline.signal(full)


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
    section, place = lane // (lanes >> halvings), (lane % (lanes >> halvings)) << halvings
    return place // C.kv_heads, (section * C.kv_heads + place % C.kv_heads) >> halvings


@jit
def _serve(
    p: tl.tuple, shared: tl.tuple, r: Request, work: Work, counts: tl.tuple, tickets: tl.tuple, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`counts` are those of the tiles of keys and of the works so far. Returns them after this work, and a ticket.

    `tickets` are the counter, and whether to draw from it.
    """
    LOADS: tl.constexpr = gl.num_warps() > 1
    tma_descs, buffers = shared
    queue = buffers.queue
    n, n_work = counts
    r = within_bounds(r, work, C)
    post(queue, work, n_work)
    if LOADS:
        ticket, fault = _load_work(p, tma_descs, buffers, r, work, counts, tickets, C)
    else:
        ticket, fault = n * 0, _check_pages(p, r, work, C)
    if C.placed:
        fault = gl.maximum(fault, offset_fault(p, r))
    n, n_work = n + work.tiles, n_work + 1
    if fault != 0:
        # The rows are written again as NaN, from one tile that may hold anything. A branch in the consumers costs 3%.
        report(p.guard.alarm, fault)
        post(queue, Work(n_work * 0 + 1, *work[1:15], n_work * 0 + SPOILED), n_work)
        if LOADS:
            gather_queries(p, buffers.queries, work, n_work, C)
            _skip_tile(buffers.loaded, n, C)
        n, n_work = n + 1, n_work + 1
    if not LOADS and tickets[1] != 0:
        # Drawn any sooner, a ticket would bind work to an SM that may be the last to be free.
        if C.invariant:  # a unit then has several works, and the wait cannot tell the last from the last but two
            pipeline.consumer_wait(queue.ending, n_work - 2)
        pipeline.consumer_wait(queue.ending, n_work - 1)
        ticket = gl.atomic_add(tickets[0], 1, sem="relaxed")
    return n, n_work, ticket


@jit
def _unless_short(p: tl.tuple, schedule: Schedule, C: tl.constexpr) -> Schedule:
    """A batch of short requests is scheduled as if for one program, which splits none of them."""
    most = gl.max(C.sizes(p, spread(32), schedule.batch, C).key_tiles)
    return Schedule(*schedule[:4], gl.where(most > _FEW_TILES, schedule.programs, gl.minimum(schedule.programs, 1)))


@jit
def producer(
    p: tl.tuple, tma_descs: tl.tuple, buffers: Buffers, schedule: Schedule, queued: tl.tensor, C: tl.constexpr
) -> None:
    """If `queued`, tickets come from the counter. Otherwise they are dealt to the programs back and forth."""
    n, n_work, ticket = 0, 0, gl.program_id(0)
    shared, counter = (tma_descs, buffers), units.record_at(schedule, 0, C)
    table = units.small_table(p, _unless_short(p, schedule, C), spread(32), C)
    while ticket >= 0:
        unit = units.find_unit(schedule, table, ticket, spread(32), C)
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
                    n, n_work, drawn = _serve(p, shared, r, work, (n, n_work), tickets, C)
            else:
                work = tiles_from(whole, *units.even_share(whole.tiles, unit), slot, C)
                n, n_work, drawn = _serve(p, shared, r, work, (n, n_work), (counter, queued), C)
            if queued != 0:
                ticket = gl.num_programs(0) + drawn
            else:
                ticket += 2 * (gl.num_programs(0) - ticket % gl.num_programs(0)) - 1
        else:
            ticket = -1
    post(buffers.queue, Work(n_work * 0), n_work)
