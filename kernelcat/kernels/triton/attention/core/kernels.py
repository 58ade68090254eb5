"""The two portable kernels. Both read the lengths on the device, so a captured graph follows them.

`attention_fwd` gives each program a tile of queries, with all its keys or some. `attention_split_kv` gives each an even
share of the batch's keys. They read their `problem` through the functions of its `Source`, and end with `finish_rows`,
which writes the rows of padding and of faulty requests.

Each kernel begins by assigning `problem` to itself. Triton 3.6 loses the value of an integer 1 in a nested tuple
argument, and an assignment rebuilds the tuple with it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core import units
from kernelcat.kernels.triton.attention.core.balance import visited
from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.faults import finish_rows
from kernelcat.kernels.triton.attention.core.fixed_splits import chunk_start, fold, rounded
from kernelcat.kernels.triton.attention.core.layout import QueryRows, query_rows
from kernelcat.kernels.triton.attention.core.scheduler import (
    ANY_LENGTH,
    Served,
    record_splits,
    segment_of,
    served_requests,
    served_sizes,
    store_result,
    take_range,
)
from kernelcat.kernels.triton.attention.core.softmax import normalise
from kernelcat.kernels.triton.attention.core.units import Schedule, Unit
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads

_SCAN = tl.constexpr(256)

_SHARED = ["lse_row_stride", "lse_head_stride", "batch"]
VARYING, UNITS_VARYING = [*_SHARED, "splits", "rows"], [*_SHARED, "min_q_len", "capacity", "programs"]


@triton.jit
def _serve_in_order(problem: tl.tuple, output: Output, batch: tl.tensor, C: tl.constexpr) -> None:
    """For requests of one token that are never split, where the grid says which request a program has."""
    TILES: tl.constexpr = (C.group + C.block_m - 1) // C.block_m
    kv_head, tile = tl.program_id(0) % C.kv_heads, (tl.num_programs(0) - 1 - tl.program_id(0)) // C.kv_heads
    if C.head_by_head:
        tiles = tl.num_programs(0) // C.kv_heads
        kv_head, tile = tl.program_id(0) // tiles, tiles - 1 - tl.program_id(0) % tiles
    served = served_requests(problem, batch, 1, ANY_LENGTH, tl.arange(0, _SCAN), C)
    first_row, tokens, key_tiles = served_sizes(served, problem, tile // TILES, C)
    if tokens > 0:
        rows = query_rows(first_row, tokens, kv_head, tile % TILES * C.block_m, C.block_m, C)
        values, total = normalise(C.body(problem, tile // TILES, rows, 0, key_tiles, C))
        write(output, rows, tl.arange(0, C.v_tile), values, total, C)


@triton.jit
def _attend_unit(
    problem: tl.tuple, unit: Unit, rows: QueryRows, first: tl.tensor, last: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The unit's share of the tiles of keys `first .. last`."""
    if C.invariant:
        begin, end = units.chunks_in(unit, first, last, C)
        values, total = tl.zeros([C.block_m, C.v_tile], tl.float32), tl.full([C.block_m], NEG_INF, tl.float32)
        for chunk in range(begin, end):
            state = C.body(problem, unit.entry.request, rows, chunk_start(chunk, C), chunk_start(chunk + 1, C), C)
            more, more_lse = normalise(state)
            values, total = fold(values, total, more, rounded(more_lse))
        return values, total
    else:
        begin, end = units.even_share(last - first, unit)
        return normalise(C.body(problem, unit.entry.request, rows, first + begin, first + end, C))


@triton.jit
def _serve_unit(problem: tl.tuple, output: Output, schedule: Schedule, C: tl.constexpr) -> None:
    scan = tl.arange(0, 32)
    unit = units.find_unit(schedule, units.small_table(problem, schedule, scan, C), tl.program_id(0), scan, C)
    if unit.found:
        entry, tile, kv_head = unit.entry, unit.lane // C.kv_heads, unit.lane % C.kv_heads
        rows = query_rows(entry.first_row, entry.tokens, kv_head, tile * C.block_m, C.block_m, C)
        first, last = visited(problem, entry.request, schedule.batch, rows.first_token, rows.last_token, C)
        values, total = _attend_unit(problem, unit, rows, first, last, C)
        slot, column = units.slot_of(entry, tile, kv_head, unit.split, C), tl.arange(0, C.v_tile)
        if slot < 0:
            write(output, rows, column, values, total, C)
        else:
            units.store_rows(schedule.base, slot + tl.arange(0, C.block_m), rows.live, column, values, total, C)


@triton.jit(do_not_specialize=UNITS_VARYING, do_not_specialize_on_alignment=["lse"])
def attention_fwd(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    min_q_len: tl.tensor,
    buffer: tl.tensor,
    capacity: tl.tensor,
    programs: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program for each unit (see `units`) of the requests with `min_q_len` tokens or more.

    The grid may be longer than the work. Shorter requests fall to a launch of `attention_split_kv`. Requests of one
    token that are not to be split need no `buffer`.
    """
    wait_for_previous(C.pdl)
    problem, output = problem, Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    if buffer is None:
        _serve_in_order(problem, output, batch, C)
    else:
        _serve_unit(problem, output, Schedule(buffer, capacity, batch, min_q_len, programs), C)
    finish_rows(problem, output, batch, tl.program_id(0) == 0, tl.arange(0, _SCAN), C)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def attention_split_kv(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    buffer: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """For requests of at most `rows` rows. Their keys are dealt to `splits` splits.

    A request that lies in several splits is finished by `combine_splits`.
    """
    wait_for_previous(C.pdl)
    problem, served = problem, Served(batch, 1, rows // C.group)
    scratch, output = Scratch(buffer, splits, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    work_range = take_range(problem, served, scratch, tl.arange(0, _SCAN), C)
    request, start = work_range.request, work_range.start
    while start < work_range.end:
        segment = segment_of(problem, served, work_range, request, start, C)
        if work_range.first_row < segment.tokens * C.group:
            tile = query_rows(segment.first_row, segment.tokens, work_range.kv_head, work_range.first_row, C.block_m, C)
            values, total = normalise(C.body(problem, request, tile, segment.first_tile, segment.last_tile, C))
            store_result(output, scratch, work_range, segment, tile, tl.arange(0, C.v_tile), values, total, C)
        record_splits(scratch, work_range, request, segment, served, C)
        request, start = request + 1, segment.stop
    # The last split never has more tiles than the others, so it has time to audit.
    finish_rows(problem, output, batch, tl.program_id(0) == tl.num_programs(0) - 1, tl.arange(0, _SCAN), C)
