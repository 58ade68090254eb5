"""Dividing a batch's work between programs, from lengths that only the device knows.

All requests' work is laid end to end. Split by keys, it is cut into runs, one for each part; the stretch of one request
within one run is a piece. Runs are equal, unless giving each request parts of its own is about as even: then no program
pays for starting twice, which is much of a short call.

Starting a request (its queries, the first loads, its result) counts as `C.start_cost` tiles of keys, which may be 0
only if every request has a tile. A part has at least `C.shortest_part` tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Rows
from kernelcat.kernels.triton.attention.splits import Record, Scratch, store_partial, store_record


class Batch(NamedTuple):
    """A launch serves those of the `size` requests that have `fewest` to `most` tokens. `most` may be None."""

    size: tl.tensor
    fewest: tl.tensor
    most: tl.tensor


class Run(NamedTuple):
    """A program's share: the units `begin .. end`, of which its first request starts at `start`.

    The units before `work` are spread over the parts before `used_parts`.
    """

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
def sizes_in(
    batch: Batch, problem: tl.tuple, request: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`C.sizes`, with no tokens for the requests that the launch does not serve, faulty ones included."""
    first_row, tokens, key_tiles, fault, _lost = C.sizes(problem, request, batch.size, C)
    tokens = tl.where(fault == 0, tokens, 0)
    if not C.one_token:
        tokens = tl.where(tokens >= batch.fewest, tokens, 0)
        if batch.most is not None:
            tokens = tl.where(tokens <= batch.most, tokens, 0)
    return first_row, tokens, key_tiles


@triton.jit
def _work(tokens: tl.tensor, key_tiles: tl.tensor, BY_KEYS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if BY_KEYS:
        return tl.where(tokens > 0, key_tiles + C.start_cost, 0)
    else:
        return tl.cdiv(tokens * C.group, C.rows)


@triton.jit
def locate(
    problem: tl.tuple, batch: Batch, unit: tl.tensor, scan: tl.tensor, BY_KEYS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request that holds `unit`, where it starts, and the total. `scan` counts from 0 over a block of requests."""
    request, start, total = 0, 0, 0
    for base in range(0, batch.size, scan.shape[0]):
        _, tokens, key_tiles = sizes_in(batch, problem, base + scan, C)
        work = _work(tokens, key_tiles, BY_KEYS, C)
        passed = total + tl.cumsum(work, 0) <= unit
        request += tl.sum(passed.to(tl.int32))
        start += tl.sum(tl.where(passed, work, 0))
        total += tl.sum(work)
    return request, start, total


@triton.jit
def _parts_for(tokens: tl.tensor, key_tiles: tl.tensor, longest: tl.tensor) -> tl.tensor:
    return tl.where(tokens > 0, tl.maximum(tl.cdiv(key_tiles, longest), 1), 0)


@triton.jit
def _own_parts(
    problem: tl.tuple, batch: Batch, part: tl.tensor, parts: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give each request parts of its own: this part's request, its place among that one's parts, and their most tiles.

    The last is 0 if such runs would be longer than equal ones with their second starts.
    """
    request, place, longest = part * 0, part, part * 0
    if batch.size == 1:
        _row, _tokens, tiles = sizes_in(batch, problem, request, C)
        longest = tl.maximum(tl.cdiv(tiles, parts), C.shortest_part)
    elif batch.size <= scan.shape[0]:
        _rows, tokens, key_tiles = sizes_in(batch, problem, scan, C)
        longest = tl.maximum(tl.cdiv(tl.sum(tl.where(tokens > 0, key_tiles, 0)), parts), C.shortest_part)
        limit, counts = longest + 2 * C.start_cost, _parts_for(tokens, key_tiles, longest)
        needed = tl.sum(counts)
        while (needed > parts) & (needed <= 2 * parts) & (longest < limit):
            longest += 1
            counts = _parts_for(tokens, key_tiles, longest)
            needed = tl.sum(counts)
        if needed <= parts:
            # One sum counts the requests that end before this part, in its low bits, and their parts.
            passed = tl.sum(tl.where(tl.cumsum(counts, 0) <= part, (counts << 10) + 1, 0))
            request, place = passed & 1023, part - (passed >> 10)
        else:
            longest = part * 0
    return request, place, longest


@triton.jit
def take_run(problem: tl.tuple, batch: Batch, scratch: Scratch, scan: tl.tensor, C: tl.constexpr) -> Run:
    """This program's run. Each has one program for every KV head and tile of rows.

    Those are neighbours in the grid, so they read the heads of a slot at about the same time.
    """
    parts, lanes = scratch.parts, C.kv_heads * tl.cdiv(scratch.rows, C.rows)
    part, lane = tl.program_id(0) // lanes, tl.program_id(0) % lanes
    request, place, longest = _own_parts(problem, batch, part, parts, scan, C)
    if longest > 0:
        _first, tokens, key_tiles = sizes_in(batch, problem, request, C)
        count, work = _parts_for(tokens, key_tiles, longest), _work(tokens, key_tiles, True, C)
        # The first `longer` of the request's parts take one tile more than the others.
        each, longer = key_tiles // tl.maximum(count, 1), key_tiles % tl.maximum(count, 1)
        first_tile = place * each + tl.minimum(place, longer)
        begin = tl.where(place > 0, first_tile + C.start_cost, 0)
        end = tl.where(place < count, first_tile + C.start_cost + each + (place < longer).to(tl.int32), 0)
        start, used = part * 0, part - place + count
    else:
        _request, _start, work = locate(problem, batch, 0, scan, True, C)
        used = tl.maximum(tl.minimum(parts, work // C.shortest_part), 1)
        begin = (tl.minimum(part, used).to(tl.int64) * work // used).to(tl.int32)
        end = (tl.minimum(part + 1, used).to(tl.int64) * work // used).to(tl.int32)
        request, start, _total = locate(problem, batch, begin, scan, True, C)

    # The merge has a record for each request or for each part, whichever are fewer. Clear those that no piece fills.
    if (lane == 0) & (parts > 1) & (part < batch.size):
        _row, own_tokens, _tiles = sizes_in(batch, problem, part, C)
        if (batch.size > parts) | (own_tokens <= 0):
            store_record(scratch, part, Record(0, 0, 0, 0), C)
    start = tl.where(begin < end, start, end)
    return Run(part, lane % C.kv_heads, lane // C.kv_heads * C.rows, request, start, begin, end, work, used)


@triton.jit
def piece_of(problem: tl.tuple, batch: Batch, run: Run, request: tl.tensor, start: tl.tensor, C: tl.constexpr) -> Piece:
    first_row, tokens, key_tiles = sizes_in(batch, problem, request, C)
    stop = start + _work(tokens, key_tiles, True, C)
    first_tile = tl.maximum(run.begin - start - C.start_cost, 0)
    last_tile = tl.maximum(tl.minimum(run.end, stop) - start - C.start_cost, 0)
    return Piece(first_row, tokens, first_tile, last_tile, start >= run.begin, stop)


@triton.jit
def record(scratch: Scratch, run: Run, request: tl.tensor, piece: Piece, batch: Batch, C: tl.constexpr) -> None:
    """Tell the merge how many runs hold a request that opens in this one."""
    if (run.kv_head + run.first_row == 0) & (scratch.parts > 1) & piece.opens & (piece.tokens > 0):
        last = run.used_parts - 1
        if piece.stop < run.work:
            last = ((piece.stop.to(tl.int64) * run.used_parts - 1) // run.work).to(tl.int32)
        index = tl.where(batch.size > scratch.parts, run.part, request)
        store_record(scratch, index, Record(run.part, last - run.part + 1, piece.first_row, piece.tokens), C)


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
