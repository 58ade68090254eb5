"""The loading warpgroup of the prefill kernel. It takes the work, and fills the rings of queries, keys and values.

A source of keys (`slot_source`, `page_source`) supplies these device functions among the constants:

    C.describe(p, request) -> Request
    C.query_starts(p, rows) -> pointers
    C.keys_to_check(p, request, work, tile, lane, C) -> (whether any are due at this tile, their positions `j`)
    C.key_entries(p, request, j, C) -> the slots or pages of the keys `j`, which are judged at the next such tile
    C.key_faults(p, entries) -> their faults
    C.scales(p, rows, request, C) -> (what multiplies the dot products, what multiplies the values)
    C.look_up(p, maps, request, work, tile, C) -> whatever `fetch` needs from memory, which is read one tile ahead
    C.fetch(p, maps, ring, stage, request, work, tile, found, VALUES, C), which arrives once, unless `carriers` do
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.queries import rows_at
from kernelcat.kernels.triton.attention.shares import Batch, Run, piece_of, record, sizes_in
from kernelcat.kernels.triton.attention.splits import Scratch
from kernelcat.kernels.triton.checks import report
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import gl, jit
from kernelcat.kernels.triton.hopper.pipes import COPY_ROWS, Ring
from kernelcat.kernels.triton.hopper.prefill_work import (
    EACH_WARP,
    Orders,
    Request,
    Work,
    post,
    within_bounds,
    work_at,
    work_in,
)
from kernelcat.kernels.triton.hopper.registers import pinned

# Each half of Hopper's L2 keeps a copy of what its SMs read.
_L2_BYTES = tl.constexpr(24 << 20)


@jit
def _announce(q_ring: Ring) -> None:
    pipes.signal_copies(q_ring.pipe.filled.index(0))
    pipes.signal(q_ring.pipe.filled.index(0))


@jit
def _fill(
    p: tl.tuple, maps: tl.tuple, ring: Ring, n: tl.tensor, what: tl.tuple, VALUES: tl.constexpr, C: tl.constexpr
) -> None:
    stage = pipes.await_room(ring.pipe, n)
    C.fetch(p, maps, ring, stage, *what, VALUES, C)
    pipes.signal_copies(ring.pipe.filled.index(stage))


@jit
def _feed(
    p: tl.tuple,
    maps: tl.tuple,
    rings: tl.tuple,
    note: tl.tensor,
    r: Request,
    work: Work,
    counts: tl.tuple,
    queue: tl.tuple,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load one unit of work. `counts` are those of the tiles of keys and of queries so far.

    Returns a ticket from the `queue`, and the keys' fault. The ticket is
    drawn a little before the end, when there is time to wait for it.
    """
    q_ring, k_ring, v_ring = rings
    n, turn = counts
    r = within_bounds(r, work, C)
    ahead, ticket = C.look_up(p, maps, r, work, 0, C), 0
    lane = gl.arange(0, C.keys, EACH_WARP)
    faults, entries = lane * 0, C.key_entries(p, r, lane + r.prefix + r.tokens, C)
    for tile in range(work.tiles):
        found, ahead = ahead, C.look_up(p, maps, r, work, tile + 1, C)
        _fill(p, maps, k_ring, n + tile, (r, work, tile, found), False, C)
        if tile == 0:
            pipes.await_room(q_ring.pipe, turn)
            post(note, work)
            # Computed ahead, the queries' addresses would crowd out the registers that gather a long tile of keys.
            first = work.start if C.keys < 64 else pinned(work.start)
            for part in gl.static_range(C.rows // 64):
                rows = rows_at(r.first_row, r.tokens, work.kv_head, first + 64 * part, gl.arange(0, 64, COPY_ROWS), C)
                pipes.gather(q_ring, part, C.query_starts(p, rows), rows.live, C.tail)
            _announce(q_ring)
        _fill(p, maps, v_ring, n + tile, (r, work, tile, found), True, C)
        due, j = C.keys_to_check(p, r, work, tile, lane, C)
        if due:
            faults, entries = gl.maximum(faults, C.key_faults(p, entries)), C.key_entries(p, r, j, C)
        if len(queue) > 0:
            if (queue[1] != 0) & (tile == gl.maximum(work.tiles - 2, 0)):
                ticket = gl.atomic_add(queue[0], 1, sem="relaxed")
    fault = n * 0
    if C.keys_to_check(p, r, work, n * 0, lane, C)[0]:
        fault = gl.max(gl.maximum(faults, C.key_faults(p, entries)))
    return ticket, fault


@jit
def _notify(q_ring: Ring, note: tl.tensor, work: Work, turn: tl.tensor) -> None:
    """Post a work that has no queries to load."""
    pipes.await_room(q_ring.pipe, turn)
    post(note, work)
    _announce(q_ring)


@jit
def _order(orders: Orders, work: Work, turn: tl.tensor) -> None:
    if len(orders) > 0:
        pipes.await_room(orders.pipe, turn)
        post(orders.note, work)
        pipes.signal(orders.pipe.filled.index(0))


@jit
def _spoil(
    p: tl.tuple, rings: tl.tuple, note: tl.tensor, orders: Orders, work: Work, fault: tl.tensor, counts: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """After a fault, have the work's rows written again as NaN, from one tile that may hold anything.

    Takes and returns the `counts` of `_feed`. A branch of the multiplying warpgroups' own would cost them 3%.
    """
    n, turn = counts
    if fault != 0:
        report(p.guard.alarm, fault)
        spoiled = Work(turn * 0 + 1, *work[1:15], turn * 0 + 1)
        _order(orders, spoiled, turn)
        for ring in gl.static_range(1, 3):
            filled = rings[ring].pipe.filled.index(pipes.await_room(rings[ring].pipe, n))
            pipes.signal_copies(filled)
            if len(orders) == 0:
                pipes.signal(filled)
        _notify(rings[0], note, spoiled, turn)
        n, turn = n + 1, turn + 1
    return n, turn


@jit
def _units(p: tl.tuple, batch: Batch, request: tl.tensor, C: tl.constexpr) -> tl.tensor:
    _row, tokens, _tiles = sizes_in(batch, p, request, C)
    return gl.cdiv(tokens * C.group, C.rows) * C.kv_heads


@jit
def _unit_at(
    unit: tl.tensor, units: tl.tensor, r: Request, last: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile of queries and the KV head of one of a request's `units`.

    A request whose keys would not stay in L2 is done a few heads at a time. Each such section still fills the card, and
    in the `last` request several times over, so that no long tile starts late. Narrow windows reread few keys.
    """
    FITTING_KEYS: tl.constexpr = _L2_BYTES // (2 * C.kv_heads * (C.main + C.tail + C.v_tile))
    keys, least, halvings = r.prefix + r.tokens - r.oldest, gl.num_programs(0) * gl.where(last, 4, 1), unit * 0
    for i in gl.static_range(5):
        if not C.narrow and C.kv_heads % (2 << i) == 0:
            halvings += ((keys >> i > FITTING_KEYS) & (units >> (i + 1) >= least)).to(gl.int32)
    section, spread = unit // (units >> halvings), (unit % (units >> halvings)) << halvings
    return spread // C.kv_heads, (section * C.kv_heads + spread % C.kv_heads) >> halvings


@jit
def load_by_queries(
    p: tl.tuple,
    maps: tl.tuple,
    rings: tl.tuple,
    note: tl.tensor,
    orders: Orders,
    queue: tl.tuple,
    size: tl.tensor,
    fewest: tl.tensor,
    C: tl.constexpr,
) -> None:
    n, turn, before, unit = 0, 0, 0, gl.program_id(0)
    request = unit * 0
    after = _units(p, Batch(size, fewest, None), request, C)
    while request < size:
        if unit >= after:
            # Each warp passes up to 32 requests in one step, without a barrier.
            units = _units(p, Batch(size, fewest, None), request + gl.arange(0, 32, EACH_WARP), C)
            passed = before + tl.cumsum(units, 0) <= unit
            request, before = request + gl.sum(passed.to(gl.int32)), before + gl.sum(gl.where(passed, units, 0))
            after = before + _units(p, Batch(size, fewest, None), request, C)
        else:
            r = C.describe(p, request)
            # Backwards, so that under a causal mask the longest tiles start first.
            tile, kv_head = _unit_at(after - 1 - unit, after - before, r, request == size - 1, C)
            work = work_at(p, r, tile * C.rows, kv_head, C)
            _order(orders, work, turn)
            ticket, fault = _feed(p, maps, rings, note, r, work, (n, turn), queue, C)
            n, turn = _spoil(p, rings, note, orders, work, fault, (n + work.tiles, turn + 1))
            unit, request = gl.num_programs(0) + ticket, gl.where(queue[1] != 0, request, size)
    _order(orders, Work(turn * 0), turn)
    _notify(rings[0], note, Work(turn * 0), turn)


@jit
def load_by_keys(
    p: tl.tuple, rings: tl.tuple, note: tl.tensor, run: Run, scratch: Scratch, batch: Batch, C: tl.constexpr
) -> None:
    n, turn, request, start = 0, 0, run.request, run.start
    while start < run.end:
        piece = piece_of(p, batch, run, request, start, C)
        if run.first_row < piece.tokens * C.group:
            r = C.describe(p, request)
            work = work_in(p, r, run, piece, C)
            _ticket, fault = _feed(p, (), rings, note, r, work, (n, turn), (), C)
            n, turn = _spoil(p, rings, note, (), work, fault, (n + work.tiles, turn + 1))
        record(scratch, run, request, piece, batch, C)
        request, start = request + 1, piece.stop
    _notify(rings[0], note, Work(turn * 0), turn)
