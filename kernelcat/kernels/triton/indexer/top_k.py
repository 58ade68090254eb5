"""An exact top-k, with a program for each row.

Scores are compared by their *ranks*, which are integers in the same order. A program holds `C.chunk` ranks in
registers, bisects for the threshold that the wanted number reach, and lists those in order of position.

A longer row is filtered first. The maxima of its columns, when it is folded into chunks, are `C.chunk` of its scores,
so their k-th highest is a lower bound of the row's. Little more than k scores reach that bound, and only they are
bisected. If they do not fit, as among many ties, each round of the bisection reads the whole row instead.

Where rows are few and long, several programs share the filtering of each, in a launch before. They guess the bound from
a sample, and if too few or too many scores reach it, the row's own program filters it after all.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.scans import cells
from kernelcat.kernels.triton.common.tensors import Table, count_of, stride_of
from kernelcat.kernels.triton.indexer.batch import Batch, look_up_row
from kernelcat.kernels.triton.indexer.scores import Window

_INFINITY = tl.constexpr(0x7F800000)
# The ranks of NaN, and of the lowest score that can be chosen.
_HIGHEST, _LOWEST = tl.constexpr(0x7F800001), tl.constexpr(-0x7F7FFFFF)
_ROUNDS_BY_VALUE = tl.constexpr(4)
_PART_BITS = tl.constexpr(4)
MOST_PARTS = tl.constexpr(1 << _PART_BITS.value)
# A sample reads whole sectors of memory, and a part whole lines.
_RUN, _PART_UNIT = tl.constexpr(8), tl.constexpr(32)


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > _INFINITY, _HIGHEST, tl.where(bits < 0, -size, size))


@triton.jit
def _score(rank: tl.tensor) -> tl.tensor:
    """The inverse of `_rank`, with infinity for NaN."""
    size = tl.minimum(tl.abs(rank), _INFINITY).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@triton.jit
def _chunk(row: tl.tensor, start: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The scores from `start`, a multiple of `_PART_UNIT`, and -inf past the row's length."""
    position = start // _PART_UNIT * _PART_UNIT + tl.arange(0, C.chunk)
    # A mask that ends on a whole unit keeps the loads wide.
    scores = tl.load(row + position, position < tl.cdiv(length, C.unit) * C.unit, 0.0)
    return tl.where(position < length, scores, float("-inf"))


@triton.jit
def _threshold(
    ranks: tl.tensor, row: tl.tensor, length: tl.tensor, wanted: tl.tensor, spare: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A rank that `wanted` to `wanted + spare` scores reach, or more if they tie, and the room for its equals.

    The scores are `ranks`, or if that is None, those of `row`.
    """
    if ranks is None:
        low, high = length * 0 + _LOWEST, length * 0 + _HIGHEST
    else:
        low, high = tl.min(tl.where(ranks < _LOWEST, _HIGHEST, ranks)), tl.max(ranks)
    # At most `reach` scores have a rank of `low` or more, and `above` have one over `high`.
    reach, above, rounds = length, length * 0, length * 0
    while (reach > wanted + spare) & (low < high):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        if rounds < _ROUNDS_BY_VALUE:
            # Half of all ranks belong to numbers near 0, so the first rounds do better to halve the range of values.
            by_value = _rank(0.5 * _score(low) + 0.5 * _score(high))
            middle = tl.where((low < by_value) & (by_value <= high), by_value, middle)
        if ranks is None:
            hits = tl.zeros([C.chunk], tl.int32)
            for start in range(0, length, C.chunk):
                hits += (_rank(_chunk(row, start, length, C)) >= middle).to(tl.int32)
        else:
            hits = (ranks >= middle).to(tl.int32)
        found = tl.sum(hits)
        if found >= wanted:
            low, reach = middle, found
        else:
            high, above = middle - 1, found
        rounds += 1
    return low, wanted - above


@triton.jit
def _running_count(flags: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of a chunk's flags are set up to each one, itself included, and in all.

    A thread holds four neighbours in each quarter of a chunk, and `tl.cumsum` would scan across the threads once for
    each quarter. Here the neighbours share a word and the quarters share a long word, so that one scan does.
    """
    byte, field = 8 * tl.arange(0, 4)[None, None, :], (16 * tl.arange(0, 4)[:, None]).to(tl.int64)
    # Times 0x01010101, each byte becomes the sum of itself and the lower ones.
    neighbours = tl.sum(tl.reshape(flags.to(tl.int32), [4, flags.shape[0] // 16, 4]) << byte, 2) * 0x01010101
    own = tl.sum((neighbours >> 24).to(tl.int64) << field, 0)
    quarters = tl.sum(own)
    quarters_so_far = quarters + (quarters << 16) + (quarters << 32) + (quarters << 48)
    earlier = ((tl.cumsum(own, 0) - own + (quarters_so_far << 16))[None, :] >> field).to(tl.int32) & 0xFFFF
    counts = earlier[:, :, None] + ((neighbours[:, :, None] >> byte) & 0xFF)
    return tl.reshape(counts, flags.shape), (quarters_so_far >> 48).to(tl.int32)


@triton.jit
def _list(
    out: tl.tensor, ranks: tl.tensor, position: tl.tensor, threshold: tl.tuple, listed: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Write a chunk's chosen ones after the `listed` entries. Returns the next chunk's `threshold` and `listed`."""
    low, room = threshold
    ties, all_ties = _running_count(ranks == low)
    chosen = (ranks > low) | ((ranks == low) & (ties <= room))
    counts, added = _running_count(chosen)
    for member in range(C.expansion):
        tl.store(out + ((listed - 1 + counts) * C.expansion + member), position * C.expansion + member, chosen)
    return (low, room - all_ties), listed + added


@triton.jit
def _keep(
    row: tl.tensor, first: tl.tensor, end: tl.tensor, bound: tl.tensor, candidates: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Count the positions in a range whose ranks reach `bound`, and list the first `C.chunk` in `candidates`."""
    least, count = _score(bound), end * 0
    upcoming = _chunk(row, first, end, C)
    for start in range(first, end, C.chunk):
        kept = ~(upcoming < least)  # NaN is kept
        upcoming = _chunk(row, start + C.chunk, end, C)
        counts, added = _running_count(kept)
        place = count - 1 + counts
        tl.store(candidates + place, start + tl.arange(0, C.chunk), kept & (place < C.chunk))
        count += added
    return count


@triton.jit
def _filter(row: tl.tensor, length: tl.tensor, candidates: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`_keep` over the whole row, with a bound that its best `C.top_k` are sure to reach."""
    maxima = tl.full([C.chunk], float("-inf"), tl.float32)
    for start in range(0, length, 2 * C.chunk):
        pair = tl.maximum(_chunk(row, start, length, C), _chunk(row, start + C.chunk, length, C), tl.PropagateNan.ALL)
        maxima = tl.maximum(maxima, pair, tl.PropagateNan.ALL)
    ranks = _rank(maxima)
    bound = _threshold(ranks, None, length, C.top_k, C.top_k // 4, C)[0]
    # With fewer than k columns above -inf, the maxima bound nothing.
    bound = tl.where(tl.sum((ranks >= bound).to(tl.int32)) < C.top_k, _LOWEST, bound)
    count = _keep(row, length * 0, length, bound, candidates, C)
    tl.debug_barrier()  # other threads read the candidates
    return count


@triton.jit
def _places_in_parts(counts: tl.tensor, parts: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the parts' candidates lie, when they are numbered straight through, and their number."""
    part, lane = tl.arange(0, MOST_PARTS), tl.arange(0, C.chunk)
    sizes = tl.load(counts + part, part < parts, 0)
    ends = tl.cumsum(sizes, 0)
    # By bisection, the first part whose candidates end after the lane.
    owner = lane * 0
    for bit in tl.static_range(_PART_BITS - 1, -1, -1):
        owner += tl.where(tl.gather(ends, owner + ((1 << bit) - 1), 0) <= lane, 1 << bit, 0)
    return lane + tl.gather(part * C.chunk - (ends - sizes), owner, 0), tl.sum(sizes)


@triton.jit
def _choose(
    row: tl.tensor,
    length: tl.tensor,
    candidates: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """List the best of a row's scores in `out`, and return their number."""
    lane, count, listed = tl.arange(0, C.chunk), length, length * 0
    place = lane
    if C.filters:
        if (parts > 1) & (length > C.shared_from):
            place, count = _places_in_parts(counts, parts, C)
        if (length > C.chunk) & ((count < C.top_k) | (count > C.chunk)):
            place, count = lane, _filter(row, length, candidates, C)
    if count <= C.chunk:
        if length > C.chunk:
            position = tl.load(candidates + place, lane < count, 0)
            ranks = _rank(tl.load(row + position, lane < count, float("-inf")))
        else:
            position, ranks = lane, _rank(_chunk(row, length * 0, length, C))
        listed = _list(out, ranks, position, _threshold(ranks, None, count, C.top_k, 0, C), listed, C)[1]
    else:
        threshold = _threshold(None, row, length, C.top_k, 0, C)
        for start in range(0, length, C.chunk):
            threshold, listed = _list(out, _rank(_chunk(row, start, length, C)), start + lane, threshold, listed, C)
    return listed


@triton.jit
def _finish(out: tl.tensor, start: tl.tensor, first: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    """From entry `start` of the row on, write the `count` numbers from `first`, and then -1."""
    for done in range(0, C.width - start, C.fill):
        step = done + tl.arange(0, C.fill)
        tl.store(out + start + step, tl.where(step < count, first + step, -1), step < C.width - start)


class Lengths(NamedTuple):
    """For rows that belong to no batch: their `given` lengths, or None for the width of the scores."""

    given: Any
    stride: Any
    width_code: Any
    alarm: Any


@triton.jit
def _own_row(window: Window, batch: Batch, lengths: Lengths, C: tl.constexpr) -> tl.tuple:
    """The program's row, the start of its scores, and the tokens that they stand for."""
    row = count_of(window.first_code) + tl.program_id(0)
    if batch is not None:
        tokens = look_up_row(batch, row, C)[0]
    else:
        tokens = count_of(lengths.width_code)
        if lengths.given is not None:
            given = tl.load(lengths.given + row.to(tl.int64) * lengths.stride)
            report_if(lengths.alarm, outside(given, tokens + 1), "lengths")
            tokens = tl.where(outside(given, tokens + 1), 0, given).to(tl.int32)
    # Rounding the stride to a unit that divides it tells the compiler that the loads are aligned.
    return row, window.out + tl.program_id(0) * (stride_of(window.stride_code) // C.unit * C.unit), tokens


@triton.jit
def filter_parts(
    window: Window, batch: Batch, lengths: Lengths, candidates: tl.tensor, counts: tl.tensor, C: tl.constexpr
) -> None:
    """Filter a part of a long row. Each of its programs takes the same bound from the same sample of the whole row."""
    wait_for_previous(C.pdl)
    _, row, tokens = _own_row(window, batch, lengths, C)
    length, part, parts = tokens // C.group_size, tl.program_id(1), tl.num_programs(1)
    if length > C.shared_from:
        lane = tl.arange(0, C.chunk)
        runs = (lane // _RUN).to(tl.int64) * length // C.chunk * _RUN
        sample = _rank(tl.load(row + runs + lane % _RUN))
        # The sample errs to both sides, so aim between the fewest candidates that do and the most that fit.
        wanted = tl.maximum(tl.cdiv((2 * C.top_k + C.chunk) // 3 * C.chunk, length), 4)
        bound = _threshold(sample, None, length, wanted, wanted // 8, C)[0]
        size = tl.cdiv(length, parts * _PART_UNIT) * _PART_UNIT
        first, end, own = part * size, tl.minimum((part + 1) * size, length), tl.program_id(0) * parts + part
        tl.store(counts + own, _keep(row, first, end, bound, candidates + own * C.chunk, C))


@triton.jit(do_not_specialize=["parts"])
def choose_best(
    window: Window,
    batch: Batch,
    lengths: Lengths,
    candidates: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    out: Table,
    C: tl.constexpr,
) -> None:
    """With more than one of `parts`, `filter_parts` has run."""
    wait_for_previous(C.pdl)
    index, row, tokens = _own_row(window, batch, lengths, C)
    keys, tail, chosen = tokens // C.group_size, tokens % C.group_size * C.with_tail, cells(out, index, 0)
    if keys <= C.unscored:
        _finish(chosen, 0, 0, keys * C.expansion + tail, C)
    else:
        own = tl.program_id(0).to(tl.int64) * parts
        listed = _choose(row, keys, candidates + own * C.chunk, counts + own, parts, chosen, C)
        _finish(chosen, listed * C.expansion, tokens - tail, tail, C)
