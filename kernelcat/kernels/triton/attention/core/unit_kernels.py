"""The kernels before and after one that takes units: the first writes their table, and the second ends split lanes."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core import balance, units
from kernelcat.kernels.triton.attention.core.balance import Demand, Load
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.fixed_splits import fold
from kernelcat.kernels.triton.attention.core.layout import query_rows
from kernelcat.kernels.triton.attention.core.scheduler import ANY_LENGTH, served_requests
from kernelcat.kernels.triton.attention.core.units import FEW_SPLITS, Entry, Schedule, record_at, store_fields
from kernelcat.kernels.triton.common.lse import NEG_INF, merge_tiles
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads

SCHEDULE_WARPS = 16
# Requests are put in order within windows of so many.
_WINDOW = tl.constexpr(64)


@triton.jit
def _demands(schedule: Schedule, request: tl.tensor, C: tl.constexpr) -> Demand:
    place = record_at(schedule, 1 + schedule.batch + request, C)
    return Demand(*[tl.load(place + i, request < schedule.batch, 0) for i in (0, 1, 2, 3, 4, 5)])


@triton.jit
def _note_demands(problem: tl.tuple, schedule: Schedule, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the work without splits, and the longest lane."""
    work, longest = tl.zeros([256], tl.float32), tl.zeros([256], tl.int32)
    served = served_requests(problem, schedule.batch, schedule.min_q_len, ANY_LENGTH, tl.arange(0, 256), C)
    for base in range(0, schedule.batch, 256):
        request = base + tl.arange(0, 256)
        demand = balance.demand_of(problem, served, request, C)
        store_fields(record_at(schedule, 1 + schedule.batch + request, C), demand, request < schedule.batch)
        work, longest = work + balance.whole_work(demand, C), tl.maximum(longest, demand.longest)
    tl.debug_barrier()
    return tl.sum(work), tl.max(longest)


@triton.jit
def _choose_length(schedule: Schedule, work: tl.tensor, longest: tl.tensor, C: tl.constexpr) -> tl.tensor:
    lengths, zero = (
        balance.lengths_to_try(work, schedule.programs, tl.arange(0, 32)),
        tl.zeros([_WINDOW, 32], tl.float32),
    )
    total = Load(zero, zero, zero, zero, zero, zero)
    for base in range(0, schedule.batch, _WINDOW):
        demand = _demands(schedule, base + tl.arange(0, _WINDOW)[:, None], C)
        total = balance.added(total, balance.load_of(demand, lengths[None, :], longest, C))
    work, large, large_work, rows = [tl.sum(total[i], 0) for i in (0, 1, 2, 3)]
    total = Load(work, large, large_work, rows, tl.max(total.unit_time, 0), tl.max(total.splits, 0))
    return balance.best_length(total, lengths, schedule.programs, schedule.capacity, C)


@triton.jit
def _write_table(schedule: Schedule, length: tl.tensor, C: tl.constexpr) -> None:
    heavy, light, blocks, slots = 0, 0, 0, 0
    place = tl.arange(0, _WINDOW)
    for base in range(0, schedule.batch, _WINDOW):
        demand = _demands(schedule, base + place, C)
        splits = balance.splits_of(demand, length, C)
        own = units.own_entry(base + place, demand, splits, C)
        rows, key = units.scratch_rows(own, C), units.precedence(demand, splits, place)
        ahead = key[:, None] >= key[None, :]
        entry = Entry(
            heavy + tl.sum(tl.where(ahead, own.heavy_end[:, None], 0), 0),
            light + tl.sum(tl.where(ahead, own.light_end[:, None], 0), 0),
            blocks + tl.sum(tl.where(ahead, own.block_end[:, None], 0), 0),
            own.request,
            own.first_row,
            own.tokens,
            own.splits_code,
            slots + tl.cumsum(rows, 0) - rows,
        )
        rank = base + tl.sum(ahead.to(tl.int32), 0)
        store_fields(record_at(schedule, rank, C), entry, base + place < schedule.batch)
        if base + _WINDOW < schedule.batch:
            heavy, light = heavy + tl.sum(own.heavy_end), light + tl.sum(own.light_end)
            blocks, slots = blocks + tl.sum(own.block_end), slots + tl.sum(rows)


@triton.jit(do_not_specialize=["batch", "min_q_len", "capacity", "programs"])
def schedule_units(
    problem: tl.tuple,
    batch: tl.tensor,
    min_q_len: tl.tensor,
    buffer: tl.tensor,
    capacity: tl.tensor,
    programs: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program writes the table for the requests of `min_q_len` tokens or more, and clears the counter."""
    wait_for_previous(C.pdl, triggers_next=True)
    problem, schedule = problem, Schedule(buffer, capacity, batch, min_q_len, programs)  # see `kernels`
    tl.store(record_at(schedule, 0, C), 0)
    work, longest = _note_demands(problem, schedule, C)
    length = work * 0 + balance.NEVER
    if (capacity > 0) & balance.could_gain(work, longest, programs):
        length = _choose_length(schedule, work, longest, C)
    _write_table(schedule, length, C)


@triton.jit(do_not_specialize=["word"])
def clear_counter(buffer: tl.tensor, word: tl.tensor) -> None:
    """All that a small batch needs of `schedule_units`."""
    wait_for_previous(True, triggers_next=True)
    tl.store(buffer + word, 0.0)


@triton.jit
def _combine_block(
    output: Output,
    buffer: tl.tensor,
    entry: Entry,
    block: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One of the request's blocks of `ROWS` rows, from `STEP` splits at a time."""
    splits, column = units.splits_in(entry), tl.arange(0, C.v_tile)
    each = units.blocks_of_lane(entry.tokens, splits, C)
    tile, kv_head, first = block // each // C.kv_heads, block // each % C.kv_heads, block % each * ROWS
    rows = query_rows(entry.first_row, entry.tokens, kv_head, tile * C.block_m + first, ROWS, C)
    values, total = tl.zeros([ROWS, C.v_tile], tl.float32), tl.full([ROWS], NEG_INF, tl.float32)
    for start in range(0, splits, STEP):
        partials = [(values, total)]
        for i in tl.static_range(STEP):
            row = units.slot_of(entry, tile, kv_head, start + i, C) + first + tl.arange(0, ROWS)
            partials += [units.load_rows(buffer, row, rows.live & (start + i < splits), column, C)]
        if C.invariant:
            for i in tl.static_range(1, STEP + 1):
                values, total = fold(values, total, *partials[i])
        else:
            values, total = merge_tiles(partials)
    write(output, rows, column, values, total, C)


@triton.jit(
    do_not_specialize=["lse_row_stride", "lse_head_stride", "batch", "capacity"], do_not_specialize_on_alignment=["lse"]
)
def combine_units(
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    buffer: tl.tensor,
    capacity: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Blocks of `C.combine_rows` rows are dealt round the programs. With no split request, each ends at once."""
    schedule, output = Schedule(buffer, capacity, batch), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    wait_for_previous(C.pdl, triggers_next=True)
    block = tl.program_id(0)
    index = units.search(schedule, 2, block, tl.arange(0, 32), C)
    while index < batch:
        entry = units.load_entry(schedule, index, C)
        if units.splits_in(entry) > FEW_SPLITS:
            _combine_block(output, buffer, entry, entry.block_end - 1 - block, C.combine_rows // 2, 2 * FEW_SPLITS, C)
        else:
            _combine_block(output, buffer, entry, entry.block_end - 1 - block, C.combine_rows, FEW_SPLITS, C)
        block += tl.num_programs(0)
        index = units.search(schedule, 2, block, tl.arange(0, 32), C)
