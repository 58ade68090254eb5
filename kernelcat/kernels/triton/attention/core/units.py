"""The work of the kernels that go by tiles of queries, as a queue of units, and the scratch that holds it.

A *unit* is one split of one lane (see `balance`). Programs take units by their tickets, the longest first, from a table
with an entry for each request. For a large batch the kernel `schedule_units` writes the table. That takes 5 us, so for
a batch that fits in a warp each program works the table out for itself, and keeps it in registers.

The scratch holds the partial results, then a counter of tickets, then the table, and then the requests' demands.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.balance import (
    NEVER,
    Demand,
    Load,
    added,
    best_length,
    could_gain,
    demand_of,
    height_of,
    lanes_of,
    lengths_to_try,
    load_of,
    splits_of,
    whole_work,
)
from kernelcat.kernels.triton.attention.core.fixed_splits import chunks_of
from kernelcat.kernels.triton.attention.core.scheduler import ANY_LENGTH, served_requests
from kernelcat.kernels.triton.common.lse import NEG_INF

# A partial result's row is followed by its LSE, and padded so that the next row starts a sector of memory.
_LSE_PAD = tl.constexpr(8)
RECORD = tl.constexpr(8)
"""The counter, an entry and a demand each take so many words."""
SMALL_BATCH = tl.constexpr(32)
"""The most requests for `small_table`."""
FEW_SPLITS = tl.constexpr(8)
_LIGHT_ROWS = tl.constexpr(64)
_FARTHEST_END = tl.constexpr(2**31 - 1)


class Schedule(NamedTuple):
    """The scratch has `capacity` rows for partial results.

    The work is to be divided between so many `programs`. That is 0 once `schedule_units` has done it.
    """

    base: tl.tensor
    capacity: tl.tensor
    batch: tl.tensor
    min_q_len: tl.tensor = None
    programs: tl.tensor = None


class Entry(NamedTuple):
    """A request in the table. The first three numbers are running totals, over this entry and all before it.

    They count *heavy* units, which are bound by arithmetic, *light* ones, which are bound by memory, and the blocks of
    `combine_units`. The upper half of `splits_code` is the first chunk, and the lower half is the number of splits.
    """

    heavy_end: tl.tensor
    light_end: tl.tensor
    block_end: tl.tensor
    request: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor
    splits_code: tl.tensor
    first_slot: tl.tensor


class Unit(NamedTuple):
    """Split number `split` of one of a request's lanes. `closes` says that no heavy request comes after this one."""

    found: tl.tensor
    entry: Entry
    lane: tl.tensor
    split: tl.tensor
    closes: tl.tensor


def partial_words(capacity: int, v_tile: int) -> int:
    return capacity * (v_tile + _LSE_PAD.value)


def scratch_words(capacity: int, v_tile: int, batch: int) -> int:
    return partial_words(capacity, v_tile) + RECORD.value * (1 + 2 * batch)


@triton.jit
def record_at(schedule: Schedule, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Record 0 is the counter. The entries follow, and then the demands."""
    words = schedule.capacity * (C.v_tile + _LSE_PAD) + tl.cast(index, tl.int64) * RECORD
    return (schedule.base + words).to(tl.pointer_type(tl.int32))


@triton.jit
def spare_rows(schedule: Schedule, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A kernel may ask for rows of its own, which come last."""
    return schedule.base + (schedule.capacity + first) * (C.v_tile + _LSE_PAD) + (1 + 2 * schedule.batch) * RECORD


@triton.jit
def store_fields(place: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(place + i, fields[i], live)


@triton.jit
def load_entry(schedule: Schedule, index: tl.tensor, C: tl.constexpr) -> Entry:
    place = record_at(schedule, 1 + index, C)
    return Entry(*[tl.load(place + i) for i in (0, 1, 2, 3, 4, 5, 6, 7)])


@triton.jit
def splits_in(entry: Entry) -> tl.tensor:
    return entry.splits_code & 0xFFFF


@triton.jit
def blocks_of_lane(tokens: tl.tensor, splits: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """With many splits a block has half the rows, and `combine_units` reads twice as many splits at a time."""
    rows = tl.minimum(tokens * C.group, C.block_m)
    return tl.where(splits > FEW_SPLITS, tl.cdiv(rows, C.combine_rows // 2), tl.cdiv(rows, C.combine_rows))


@triton.jit
def _is_light(tokens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tokens * C.group <= _LIGHT_ROWS


@triton.jit
def own_entry(request: tl.tensor, demand: Demand, splits: tl.tensor, C: tl.constexpr) -> Entry:
    """The request's entry if it were the only one."""
    lanes, light = lanes_of(demand.tokens, C), _is_light(demand.tokens, C)
    return Entry(
        tl.where(light, 0, lanes * splits),
        tl.where(light, lanes * splits, 0),
        tl.where(splits > 1, lanes * blocks_of_lane(demand.tokens, splits, C), 0),
        request,
        demand.first_row,
        demand.tokens,
        (demand.first_chunk << 16) + splits,
        request * 0,
    )


@triton.jit
def scratch_rows(own: Entry, C: tl.constexpr) -> tl.tensor:
    return tl.where(splits_in(own) > 1, (own.heavy_end + own.light_end) * height_of(own.tokens, C), 0)


@triton.jit
def precedence(demand: Demand, splits: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Higher for longer units, so that the queue ends with short ones. `place` is below 64, and breaks ties."""
    size = demand.longest.to(tl.float32) / tl.maximum(splits, 1).to(tl.float32)
    return tl.minimum(size, 1e6).to(tl.int32) * 64 - place


@triton.jit
def search(schedule: Schedule, total: tl.tensor, target: tl.tensor, scan: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first entry whose running total number `total` exceeds `target`, or the batch's size. `scan` counts to 32."""
    first, step = target * 0, target * 0 + 1
    while step < tl.cdiv(schedule.batch, 32):
        step *= 32
    while step > 0:
        index = first + (scan + 1) * step - 1
        ends = tl.load(record_at(schedule, 1 + index, C) + total, index < schedule.batch, _FARTHEST_END)
        first, step = first + step * tl.sum((ends <= target).to(tl.int32)), step >> 5
    return first


@triton.jit
def _pick(numbers: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The one of a warp's numbers that is `chosen`, or 0. It takes a single reducing instruction."""
    return tl.sum(tl.where(chosen, numbers, 0))


@triton.jit
def _small_batch_length(
    demand: Demand, work: tl.tensor, schedule: Schedule, scan: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Each thread of the warp tries one length. Two requests at a time hide some latency, and four would spill."""
    lengths, zero = lengths_to_try(work, schedule.programs, scan), scan.to(tl.float32) * 0
    total, longest = Load(zero, zero, zero, zero, zero, zero), tl.max(demand.longest)
    for base in range(0, schedule.batch, 2):
        for i in tl.static_range(2):
            one = Demand(*[_pick(demand[field], scan == base + i) for field in (0, 1, 2, 3, 4, 5)])
            total = added(total, load_of(one, lengths, longest, C))
    return best_length(total, lengths, schedule.programs, schedule.capacity, C)


@triton.jit
def small_table(problem: tl.tuple, schedule: Schedule, scan: tl.tensor, C: tl.constexpr) -> Entry:
    """The entries of a small batch, one in each thread of a warp, in the batch's order. `scan` counts to 32."""
    table = Entry(scan, scan, scan, scan, scan, scan, scan, scan)
    if schedule.programs > 0:
        served = served_requests(problem, schedule.batch, schedule.min_q_len, ANY_LENGTH, scan, C)
        demand = demand_of(problem, served, scan, C)
        work = tl.sum(whole_work(demand, C))
        length = work * 0 + NEVER
        # ptxas knows that an integer's reduction is the same in every thread, but not a float's. After a branch on a
        # float it keeps nothing in uniform registers, and the main loop takes a fifth longer.
        if (schedule.capacity > 0) & (tl.max(could_gain(work, demand.longest, schedule.programs).to(tl.int32)) != 0):
            length = _small_batch_length(demand, work, schedule, scan, C)
        splits = splits_of(demand, length, C)
        own, key = own_entry(scan, demand, splits, C), precedence(demand, splits, scan)
        heavy, light, rows = scan * 0, scan * 0, scratch_rows(own, C)
        for request in range(schedule.batch):
            ahead = _pick(key, scan == request) >= key
            heavy += tl.where(ahead, _pick(own.heavy_end, scan == request), 0)
            light += tl.where(ahead, _pick(own.light_end, scan == request), 0)
        slots = tl.cumsum(rows, 0) - rows
        table = Entry(heavy, light, own.block_end, own.request, own.first_row, own.tokens, own.splits_code, slots)
        if (schedule.capacity > 0) & (tl.program_id(0) == 0):
            # `combine_units` reads only the total of blocks, which must run in the stored order.
            stored = Entry(heavy, light, tl.cumsum(own.block_end, 0), *table[3:])
            store_fields(record_at(schedule, 1 + scan, C), stored, scan < schedule.batch)
    return table


@triton.jit
def find_unit(schedule: Schedule, table: Entry, ticket: tl.tensor, scan: tl.tensor, C: tl.constexpr) -> Unit:
    """Heavy and light units take turns while there are both, so that arithmetic and memory are busy together."""
    if schedule.programs > 0:
        heavy_total, light_total = tl.max(table.heavy_end), tl.max(table.light_end)
    else:
        heavy_total, light_total = load_entry(schedule, schedule.batch - 1, C)[:2]
    pairs = tl.minimum(heavy_total, light_total)
    light = tl.where(ticket < 2 * pairs, ticket & 1, (light_total > pairs).to(tl.int32))
    target = tl.where(ticket < 2 * pairs, ticket >> 1, ticket - pairs)
    if schedule.programs > 0:
        after = tl.where(light != 0, table.light_end, table.heavy_end) - 1 - target
        holds = (after >= 0) & (after < lanes_of(table.tokens, C) * splits_in(table))
        holds &= _is_light(table.tokens, C) == (light != 0)
        entry = Entry(*[_pick(table[field], holds) for field in (0, 1, 2, 3, 4, 5, 6, 7)])
    else:
        entry = load_entry(schedule, tl.minimum(search(schedule, light, target, scan, C), schedule.batch - 1), C)
    left, closes = tl.where(light != 0, entry.light_end, entry.heavy_end) - 1 - target, entry.heavy_end == heavy_total
    # Counting down, a request's last tiles come first, which under a causal mask are its longest.
    splits = splits_in(entry)
    found = (left >= 0) & (left < lanes_of(entry.tokens, C) * splits)
    lane = left
    if splits > 1:
        lane = (left.to(tl.uint32) // splits.to(tl.uint32)).to(tl.int32)
    return Unit(found, entry, lane, left - lane * splits, closes)


@triton.jit
def even_share(tiles: tl.tensor, unit: Unit) -> tuple[tl.tensor, tl.tensor]:
    """Which of its lane's `tiles` fall to the unit."""
    each = tiles
    if splits_in(unit.entry) > 1:
        each = (tiles.to(tl.uint32) // splits_in(unit.entry).to(tl.uint32)).to(tl.int32)
    longer = tiles - each * splits_in(unit.entry)
    first = unit.split * each + tl.minimum(unit.split, longer)
    return first, first + each + (unit.split < longer).to(tl.int32)


@triton.jit
def chunks_in(unit: Unit, first: tl.tensor, last: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """In the batch-invariant mode, which chunks fall to a unit whose lane visits the tiles `first .. last`."""
    begin, end = chunks_of(first, last, C)
    own, whole = (unit.entry.splits_code >> 16) + unit.split, splits_in(unit.entry) == 1
    return tl.where(whole, begin, own), tl.where(whole, end, own + 1)


@triton.jit
def slot_of(entry: Entry, tile: tl.tensor, kv_head: tl.tensor, split: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first row of scratch of a unit's partial result, or -1 if the request is not split."""
    place = (tile * C.kv_heads + kv_head) * splits_in(entry) + split
    return tl.where(splits_in(entry) > 1, entry.first_slot + place * height_of(entry.tokens, C), -1)


@triton.jit
def store_rows(
    base: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    starts = base + row * (C.v_tile + _LSE_PAD)
    tl.store(starts[:, None] + column[None, :], values, live[:, None])
    tl.store(starts + C.v_tile, lse, live)


@triton.jit
def load_rows(
    base: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows that are not `live` come back empty."""
    starts = base + row * (C.v_tile + _LSE_PAD)
    return tl.load(starts[:, None] + column[None, :], live[:, None], 0.0), tl.load(starts + C.v_tile, live, NEG_INF)
