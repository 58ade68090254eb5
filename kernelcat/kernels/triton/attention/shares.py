"""Dividing a batch's work between programs, from lengths that only the device knows.

All requests' work is laid end to end. Split by keys, it is cut into equal runs, one for each part; the stretch of one
request within one run is a piece.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Rows
from kernelcat.kernels.triton.attention.splits import Scratch, store_partial, store_record

# The default `C.start_cost`: starting a request (its queries, the first loads, its result) takes about as long as this
# many tiles of keys. It may be 0 only if every request has a tile.
START_COST = tl.constexpr(1)
# The default `C.shortest_part`: a part of fewer tiles would cost more to merge than it saves.
SHORTEST_PART = tl.constexpr(2)


class Run(NamedTuple):
    """A program's share: the units `begin .. end` of `work` in all, of which its first request starts at `start`."""

    part: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor
    request: tl.tensor
    start: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    work: tl.tensor
    used_parts: tl.tensor


class Piece(NamedTuple):
    """`opens` says that the request begins in this run, and `stop` is where the next one starts."""

    first_row: tl.tensor
    tokens: tl.tensor
    first_tile: tl.tensor
    last_tile: tl.tensor
    opens: tl.tensor
    stop: tl.tensor


@triton.jit
def _work(tokens: tl.tensor, key_tiles: tl.tensor, BY_KEYS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if BY_KEYS:
        return tl.where(tokens > 0, key_tiles + C.start_cost, 0)
    else:
        return tl.cdiv(tokens * C.group, C.rows)


@triton.jit
def locate(
    problem: tl.tuple, batch: tl.tensor, unit: tl.tensor, scan: tl.tensor, BY_KEYS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request that holds `unit`, where it starts, and the total. `scan` counts from 0 over a block of requests."""
    request, start, total = 0, 0, 0
    for base in range(0, batch, scan.shape[0]):
        b = base + scan
        _, tokens, key_tiles = C.sizes(problem, b, b < batch, C)
        work = _work(tokens, key_tiles, BY_KEYS, C)
        passed = total + tl.cumsum(work, 0) <= unit
        request += tl.sum(passed.to(tl.int32))
        start += tl.sum(tl.where(passed, work, 0))
        total += tl.sum(work)
    return request, start, total


@triton.jit
def take_run(problem: tl.tuple, batch: tl.tensor, scratch: Scratch, scan: tl.tensor, C: tl.constexpr) -> Run:
    """This program's run. Each has one program for every KV head and tile of rows.

    Those are neighbours in the grid, so they read the heads of a slot at about the same time.
    """
    parts, lanes = scratch.parts, C.kv_heads * tl.cdiv(scratch.rows, C.rows)
    part, lane = tl.program_id(0) // lanes, tl.program_id(0) % lanes
    if batch == 1:
        _first, tokens, key_tiles = C.sizes(problem, part * 0, batch > 0, C)
        work = _work(tokens, key_tiles, True, C)
    else:
        _request, _start, work = locate(problem, batch, 0, scan, True, C)
    used = tl.maximum(tl.minimum(parts, work // C.shortest_part), 1).to(tl.int64)
    begin = (tl.minimum(part, used) * work // used).to(tl.int32)
    end = (tl.minimum(part + 1, used) * work // used).to(tl.int32)
    request, start = part * 0, part * 0
    if batch > 1:
        request, start, _total = locate(problem, batch, begin, scan, True, C)

    # The merge has a record for each request or for each part, whichever are fewer. Clear those that no piece fills.
    if (lane == 0) & (parts > 1) & (part < batch):
        _row, own_tokens, _tiles = C.sizes(problem, part, part < batch, C)
        if (batch > parts) | (own_tokens <= 0):
            store_record(scratch, part, 0, 0, 0, 0, C)
    start = tl.where(begin < end, start, end)
    return Run(part, lane % C.kv_heads, lane // C.kv_heads * C.rows, request, start, begin, end, work, used)


@triton.jit
def piece_of(problem: tl.tuple, run: Run, request: tl.tensor, start: tl.tensor, C: tl.constexpr) -> Piece:
    first_row, tokens, key_tiles = C.sizes(problem, request, request >= 0, C)
    stop = start + _work(tokens, key_tiles, True, C)
    first_tile = tl.maximum(run.begin - start - C.start_cost, 0)
    last_tile = tl.maximum(tl.minimum(run.end, stop) - start - C.start_cost, 0)
    return Piece(first_row, tokens, first_tile, last_tile, start >= run.begin, stop)


@triton.jit
def record(scratch: Scratch, run: Run, request: tl.tensor, piece: Piece, batch: tl.tensor, C: tl.constexpr) -> None:
    """Tell the merge how many runs hold a request that opens in this one."""
    if (run.kv_head + run.first_row == 0) & (scratch.parts > 1) & piece.opens & (piece.tokens > 0):
        count = ((piece.stop * run.used_parts - 1) // run.work).to(tl.int32) - run.part + 1
        index = tl.where(batch > scratch.parts, run.part, request)
        store_record(scratch, index, run.part, count, piece.first_row, piece.tokens, C)


@triton.jit
def deliver(
    output: Output,
    scratch: Scratch,
    run: Run,
    piece: Piece,
    rows: Rows,
    column: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write a whole request's result, or leave a partial one for the merge."""
    if piece.opens & (piece.stop <= run.end):
        write(output, rows, column, values, lse, C)
    else:
        store_partial(scratch, run.part, piece.opens, rows, column, values, lse, C)
