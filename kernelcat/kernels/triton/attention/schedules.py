"""The two ways in which requests are dealt to programs. Both read the lengths on the device, so graphs follow them.

An op supplies a tuple `problem` and two device functions among the constants `C`:

    C.sizes(problem, request, live, C) -> (first_row, tokens, key_tiles)
        for one request or a vector of them; where `live` is false, nothing is read and `tokens` is 0.
    C.body(problem, request, rows, first_tile, last_tile, C) -> State
        the attention of `rows` over the request's key tiles `first_tile .. last_tile`.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Heads, rows_of
from kernelcat.kernels.triton.attention.softmax import normalise
from kernelcat.kernels.triton.attention.splits import Scratch, store_partial, store_record

_SCAN = tl.constexpr(256)
# Starting a request (its queries, the first loads, its result) takes about as long as this many tiles of keys.
START_COST = tl.constexpr(2)
# A part shorter than this many tiles would cost more to merge than it saves.
SHORTEST_PART = tl.constexpr(4)

_VARYING = ["lse_row_stride", "lse_head_stride", "batch", "parts", "rows"]


@triton.jit
def _work(tokens: tl.tensor, key_tiles: tl.tensor, BY_KEYS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if BY_KEYS:
        return tl.where(tokens > 0, key_tiles + START_COST, 0)
    else:
        return tl.cdiv(tokens * C.group, C.rows)


@triton.jit
def _locate(
    problem: tl.tuple, batch: tl.tensor, unit: tl.tensor, BY_KEYS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """With all requests' work laid end to end: the request that holds `unit`, where it starts, and the total."""
    request, start, total = 0, 0, 0
    for base in range(0, batch, _SCAN):
        b = base + tl.arange(0, _SCAN)
        _, tokens, key_tiles = C.sizes(problem, b, b < batch, C)
        work = _work(tokens, key_tiles, BY_KEYS, C)
        passed = total + tl.cumsum(work, 0) <= unit
        request += tl.sum(passed.to(tl.int32))
        start += tl.sum(tl.where(passed, work, 0))
        total += tl.sum(work)
    return request, start, total


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["lse"])
def by_queries(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program for each tile of queries and KV head. The grid may be longer than the work."""
    kv_head = tl.program_id(0) % C.kv_heads
    # Backwards, so that under a causal mask a request's longest tiles start first.
    unit = (tl.num_programs(0) - 1 - tl.program_id(0)) // C.kv_heads
    if C.one_token:
        TILES: tl.constexpr = (C.group + C.rows - 1) // C.rows
        request, start = unit // TILES, unit // TILES * TILES
    else:
        request, start, _ = _locate(problem, batch, unit, False, C)
    if request < batch:
        first_row, tokens, key_tiles = C.sizes(problem, request, request < batch, C)
        rows = rows_of(first_row, tokens, kv_head, (unit - start) * C.rows, C.rows, C)
        values, total = normalise(C.body(problem, request, rows, 0, key_tiles, C))
        write(Output(o, sinks, lse, lse_row_stride, lse_head_stride), rows, values, total, C)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["lse"])
def by_keys(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    buffer: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """For requests of at most `rows` rows: all their keys, end to end, are cut into `parts` equal runs.

    Each run has one program for every KV head and tile of rows. Those are neighbours in the grid, so they read the
    heads of a slot at about the same time. A request that lies in several runs is finished by `merge_splits`.
    """
    if C.overlap:
        gdc_launch_dependents()
    lanes = C.kv_heads * tl.cdiv(rows, C.rows)
    part, lane = tl.program_id(0) // lanes, tl.program_id(0) % lanes
    kv_head, row_start = lane % C.kv_heads, lane // C.kv_heads * C.rows
    scratch = Scratch(buffer, parts, rows)
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)

    _, _, work = _locate(problem, batch, 0, True, C)
    used = tl.maximum(tl.minimum(parts, work // SHORTEST_PART), 1).to(tl.int64)
    begin = (tl.minimum(part, used) * work // used).to(tl.int32)
    end = (tl.minimum(part + 1, used) * work // used).to(tl.int32)
    request, start, _ = _locate(problem, batch, begin, True, C)

    # The merge has a record for each request or for each part, whichever are fewer.
    keeps_records = (lane == 0) & (parts > 1)
    if keeps_records & (batch > parts):
        store_record(scratch, part, 0, 0, 0, 0, C)
    if keeps_records & (batch <= parts) & (part < batch):
        _, own_tokens, _ = C.sizes(problem, part, part < batch, C)
        if own_tokens <= 0:
            store_record(scratch, part, 0, 0, 0, 0, C)

    while start < end:
        first_row, tokens, key_tiles = C.sizes(problem, request, request < batch, C)
        stop = start + _work(tokens, key_tiles, True, C)
        opens = start >= begin
        if keeps_records & opens & (tokens > 0):
            count = ((stop * used - 1) // work).to(tl.int32) - part + 1
            store_record(scratch, tl.where(batch > parts, part, request), part, count, first_row, tokens, C)
        if row_start < tokens * C.group:
            tile = rows_of(first_row, tokens, kv_head, row_start, C.rows, C)
            first_tile = tl.maximum(begin - start - START_COST, 0)
            last_tile = tl.maximum(tl.minimum(end, stop) - start - START_COST, 0)
            values, total = normalise(C.body(problem, request, tile, first_tile, last_tile, C))
            if opens & (stop <= end):
                write(output, tile, values, total, C)
            else:
                store_partial(scratch, part, opens, tile, row_start, values, total, C)
        request, start = request + 1, stop
