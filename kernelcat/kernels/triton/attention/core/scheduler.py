"""Dividing the keys of decodes and drafts between programs, from lengths that only the device knows.

All requests' tiles of keys are laid end to end, and that line is cut into one `WorkRange` for each split. What one
request has within one range is a `Segment`. Ranges are equally long, unless giving each request splits of its own is
about as even. Then no program pays for starting twice, which is much of a short call.

Starting a request (its queries, the first loads, its result) counts as `C.start_cost` tiles of keys. A split has at
least `C.min_split_tiles` tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch, SplitRecord, store_partial, store_record
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.faults import checked_sizes, count_rivals, tangled_from
from kernelcat.kernels.triton.attention.core.layout import QueryRows

ANY_LENGTH = tl.constexpr(2**31 - 1)


class Served(NamedTuple):
    """Of the batch's `size` requests, a launch serves those with `min_q_len` to `max_q_len` tokens.

    Where requests that could share a row must be left out, `served_requests` fills in `tangled` and `rivals`.
    """

    size: tl.tensor
    min_q_len: tl.tensor
    max_q_len: tl.tensor
    tangled: tl.tensor = None
    rivals: tl.tensor = None


class WorkRange(NamedTuple):
    """A program's share: the units `begin .. end`, of which its first request starts at `start`.

    The units before `work` are spread over the splits before `used_splits`.
    """

    split: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor
    request: tl.tensor
    start: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    work: tl.tensor
    used_splits: tl.tensor


class Segment(NamedTuple):
    """`opens` says that the request begins in this range, and `stop` is where the next one starts."""

    first_row: tl.tensor
    tokens: tl.tensor
    first_tile: tl.tensor
    last_tile: tl.tensor
    opens: tl.tensor
    stop: tl.tensor


@triton.jit
def served_requests(
    problem: tl.tuple, batch: tl.tensor, min_q_len: tl.tensor, max_q_len: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> Served:
    tangled, rivals = tangled_from(problem, batch, scan, C), count_rivals(problem, batch, scan, C)
    return Served(batch, min_q_len, max_q_len, tangled, rivals)


@triton.jit
def served_sizes(
    batch: Served, problem: tl.tuple, request: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`C.sizes`, with no tokens for the requests that the launch does not serve, faulty ones included."""
    first_row, tokens, key_tiles, fault, _lost = checked_sizes(
        problem, request, batch.size, batch.rivals, batch.tangled, C
    )
    tokens = tl.where(fault == 0, tokens, 0)
    if not C.one_token:
        tokens = tl.where((tokens >= batch.min_q_len) & (tokens <= batch.max_q_len), tokens, 0)
    return first_row, tokens, key_tiles


@triton.jit
def _work(tokens: tl.tensor, key_tiles: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.where(tokens > 0, key_tiles + C.start_cost, 0)


@triton.jit
def _find_request(
    problem: tl.tuple, batch: Served, unit: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request that holds `unit`, where it starts, and the total. `scan` counts from 0 over a block of requests."""
    request, start, total = 0, 0, 0
    for base in range(0, batch.size, scan.shape[0]):
        _, tokens, key_tiles = served_sizes(batch, problem, base + scan, C)
        work = _work(tokens, key_tiles, C)
        passed = total + tl.cumsum(work, 0) <= unit
        request += tl.sum(passed.to(tl.int32))
        start += tl.sum(tl.where(passed, work, 0))
        total += tl.sum(work)
    return request, start, total


@triton.jit
def _splits_for(tokens: tl.tensor, key_tiles: tl.tensor, longest: tl.tensor) -> tl.tensor:
    return tl.where(tokens > 0, tl.maximum(tl.cdiv(key_tiles, longest), 1), 0)


@triton.jit
def _own_splits(
    problem: tl.tuple, batch: Served, split: tl.tensor, splits: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give each request splits of its own. Returns this split's request, its place in it, and a split's most tiles.

    The last is 0 if such splits would take longer than equal ranges do with their second starts.
    """
    request, place, longest = split * 0, split, split * 0
    if batch.size == 1:
        _row, _tokens, tiles = served_sizes(batch, problem, request, C)
        longest = tl.maximum(tl.cdiv(tiles, splits), C.min_split_tiles)
    elif batch.size <= scan.shape[0]:
        _rows, tokens, key_tiles = served_sizes(batch, problem, scan, C)
        longest = tl.maximum(tl.cdiv(tl.sum(tl.where(tokens > 0, key_tiles, 0)), splits), C.min_split_tiles)
        limit, counts = longest + 2 * C.start_cost, _splits_for(tokens, key_tiles, longest)
        needed = tl.sum(counts)
        while (needed > splits) & (needed <= 2 * splits) & (longest < limit):
            longest += 1
            counts = _splits_for(tokens, key_tiles, longest)
            needed = tl.sum(counts)
        if needed <= splits:
            # One sum counts the requests that end before this split, in its low bits, and their splits.
            passed = tl.sum(tl.where(tl.cumsum(counts, 0) <= split, (counts << 10) + 1, 0))
            request, place = passed & 1023, split - (passed >> 10)
        else:
            longest = split * 0
    return request, place, longest


@triton.jit
def take_range(problem: tl.tuple, batch: Served, scratch: Scratch, scan: tl.tensor, C: tl.constexpr) -> WorkRange:
    """This program's range. Each split has one program for every KV head and tile of rows.

    Those are neighbours in the grid, so they read the heads of a slot at about the same time.
    Tangled requests come last and get no part of the line, so `segment_of` never meets one.
    """
    sound = served_requests(problem, batch.size, batch.min_q_len, batch.max_q_len, scan, C)
    splits, lanes = scratch.splits, C.kv_heads * tl.cdiv(scratch.rows, C.block_m)
    split, lane = tl.program_id(0) // lanes, tl.program_id(0) % lanes
    request, place, longest = _own_splits(problem, sound, split, splits, scan, C)
    if longest > 0:
        _first, tokens, key_tiles = served_sizes(sound, problem, request, C)
        count, work = _splits_for(tokens, key_tiles, longest), _work(tokens, key_tiles, C)
        # The first `longer` of the request's splits take one tile more than the others.
        each, longer = key_tiles // tl.maximum(count, 1), key_tiles % tl.maximum(count, 1)
        first_tile = place * each + tl.minimum(place, longer)
        begin = tl.where(place > 0, first_tile + C.start_cost, 0)
        end = tl.where(place < count, first_tile + C.start_cost + each + (place < longer).to(tl.int32), 0)
        start, used = split * 0, split - place + count
    else:
        _request, _start, work = _find_request(problem, sound, 0, scan, C)
        used = tl.maximum(tl.minimum(splits, work // C.min_split_tiles), 1)
        begin = (tl.minimum(split, used).to(tl.int64) * work // used).to(tl.int32)
        end = (tl.minimum(split + 1, used).to(tl.int64) * work // used).to(tl.int32)
        request, start, _total = _find_request(problem, sound, begin, scan, C)

    # There is a record for each request or for each split, whichever are fewer. Clear those that no segment fills.
    if (lane == 0) & (splits > 1) & (split < batch.size):
        _row, own_tokens, _tiles = served_sizes(sound, problem, split, C)
        if (batch.size > splits) | (own_tokens <= 0):
            store_record(scratch, split, SplitRecord(0, 0, 0, 0), C)
    start = tl.where(begin < end, start, end)
    return WorkRange(split, lane % C.kv_heads, lane // C.kv_heads * C.block_m, request, start, begin, end, work, used)


@triton.jit
def segment_of(
    problem: tl.tuple, batch: Served, work_range: WorkRange, request: tl.tensor, start: tl.tensor, C: tl.constexpr
) -> Segment:
    first_row, tokens, key_tiles = served_sizes(batch, problem, request, C)
    stop = start + _work(tokens, key_tiles, C)
    first_tile = tl.maximum(work_range.begin - start - C.start_cost, 0)
    last_tile = tl.maximum(tl.minimum(work_range.end, stop) - start - C.start_cost, 0)
    return Segment(first_row, tokens, first_tile, last_tile, start >= work_range.begin, stop)


@triton.jit
def record_splits(
    scratch: Scratch, work_range: WorkRange, request: tl.tensor, segment: Segment, batch: Served, C: tl.constexpr
) -> None:
    """Tell `combine_splits` how many splits hold a request that opens in this one."""
    if (work_range.kv_head + work_range.first_row == 0) & (scratch.splits > 1) & segment.opens & (segment.tokens > 0):
        last = work_range.used_splits - 1
        if segment.stop < work_range.work:
            last = ((segment.stop.to(tl.int64) * work_range.used_splits - 1) // work_range.work).to(tl.int32)
        index = tl.where(batch.size > scratch.splits, work_range.split, request)
        record = SplitRecord(work_range.split, last - work_range.split + 1, segment.first_row, segment.tokens)
        store_record(scratch, index, record, C)


@triton.jit
def store_result(
    output: Output,
    scratch: Scratch,
    work_range: WorkRange,
    segment: Segment,
    rows: QueryRows,
    column: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write a whole request's result, or leave a partial one for `combine_splits`."""
    if segment.opens & (segment.stop <= work_range.end):
        write(output, rows, column, values, lse, C)
    else:
        store_partial(scratch, work_range.split, segment.opens, rows, column, values, lse, C)
