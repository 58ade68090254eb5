"""An exact top-k, with a program for each row.

Scores are compared by their *ranks*, which are integers in the same order. A program holds `C.chunk` ranks in
registers, bisects for the threshold that the wanted number reach, and lists those in order of position.

A longer row is filtered first. The maxima of its columns, when it is folded into chunks, are `C.chunk` of its scores,
so their k-th highest is a lower bound of the row's. Little more than k scores reach that bound, and only they are
bisected. If they do not fit, as among many ties, each round of the bisection reads the whole row instead.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.scans import cells, read
from kernelcat.kernels.triton.common.tensors import Table, Vector, count_of
from kernelcat.kernels.triton.indexer.batch import Batch, look_up_row
from kernelcat.kernels.triton.indexer.scores import Window

_INFINITY = tl.constexpr(0x7F800000)
# The ranks of NaN, and of the lowest score that can be chosen.
_HIGHEST, _LOWEST = tl.constexpr(0x7F800001), tl.constexpr(-0x7F7FFFFF)
_ROUNDS_BY_VALUE = tl.constexpr(4)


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
    """The scores from `start`, and -inf past the row's length."""
    position = tl.multiple_of(start, C.chunk) + tl.arange(0, C.chunk)
    # A mask that ends on a whole unit keeps the loads wide.
    scores = tl.load(row + position, position < tl.cdiv(length, C.unit) * C.unit, 0.0)
    return tl.where(position < length, scores, float("-inf"))


@triton.jit
def _threshold(
    ranks: tl.tensor, row: tl.tensor, length: tl.tensor, SPARE: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A rank that `C.top_k` to `C.top_k + SPARE` scores reach, or more if they tie, and the room for its equals.

    The scores are `ranks`, or if that is None, those of `row`.
    """
    if ranks is None:
        low, high = length * 0 + _LOWEST, length * 0 + _HIGHEST
    else:
        low, high = tl.min(tl.where(ranks < _LOWEST, _HIGHEST, ranks)), tl.max(ranks)
    # At most `reach` scores have a rank of `low` or more, and `above` have one over `high`.
    reach, above, rounds = length, length * 0, length * 0
    while (reach > C.top_k + SPARE) & (low < high):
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
        if found >= C.top_k:
            low, reach = middle, found
        else:
            high, above = middle - 1, found
        rounds += 1
    return low, C.top_k - above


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
def _filter(row: tl.tensor, length: tl.tensor, candidates: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Count the positions whose scores may be among the best, and list the first `C.chunk` of them in `candidates`."""
    maxima = tl.full([C.chunk], float("-inf"), tl.float32)
    for start in range(0, length, 2 * C.chunk):
        pair = tl.maximum(_chunk(row, start, length, C), _chunk(row, start + C.chunk, length, C), tl.PropagateNan.ALL)
        maxima = tl.maximum(maxima, pair, tl.PropagateNan.ALL)
    ranks = _rank(maxima)
    bound = _threshold(ranks, None, length, C.top_k // 4, C)[0]
    # With fewer than k columns above -inf, the maxima bound nothing.
    bound = _score(tl.where(tl.sum((ranks >= bound).to(tl.int32)) < C.top_k, _LOWEST, bound))
    count = length * 0
    upcoming = _chunk(row, count, length, C)
    for start in range(0, length, C.chunk):
        kept = ~(upcoming < bound)  # NaN is kept
        upcoming = _chunk(row, start + C.chunk, length, C)
        counts, added = _running_count(kept)
        place = count - 1 + counts
        tl.store(candidates + place, start + tl.arange(0, C.chunk), kept & (place < C.chunk))
        count += added
    tl.debug_barrier()  # other threads read the candidates
    return count


@triton.jit
def _choose(row: tl.tensor, length: tl.tensor, candidates: tl.tensor, out: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """List the best of a row's scores in `out`, and return their number."""
    lane, count, listed = tl.arange(0, C.chunk), length, length * 0
    if 2 * C.top_k <= C.chunk:
        if length > C.chunk:
            count = _filter(row, length, candidates, C)
    if count <= C.chunk:
        if length > C.chunk:
            position = tl.load(candidates + lane, lane < tl.cdiv(count, 4) * 4, 0)
            ranks = _rank(tl.load(row + position, lane < count, float("-inf")))
        else:
            position, ranks = lane, _rank(_chunk(row, length * 0, length, C))
        listed = _list(out, ranks, position, _threshold(ranks, None, count, 0, C), listed, C)[1]
    else:
        threshold = _threshold(None, row, length, 0, C)
        for start in range(0, length, C.chunk):
            threshold, listed = _list(out, _rank(_chunk(row, start, length, C)), start + lane, threshold, listed, C)
    return listed


@triton.jit
def _finish(out: tl.tensor, start: tl.tensor, first: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    """From entry `start` of the row on, write the `count` numbers from `first`, and then -1."""
    for done in range(0, C.width - start, C.fill):
        step = done + tl.arange(0, C.fill)
        tl.store(out + start + step, tl.where(step < count, first + step, -1), step < C.width - start)


@triton.jit
def _own_rows(window: Window, candidates: tl.tensor, out: Table, C: tl.constexpr) -> tl.tuple:
    """The program's row of the batch, and the starts of its scores, candidates and results."""
    index = tl.program_id(0).to(tl.int64)
    row = count_of(window.first_code) + tl.program_id(0)
    scores = window.out + index * ((window.stride_code >> 1) - 1) // C.unit * C.unit
    return row, scores, candidates + index * C.chunk, cells(out, row, 0)


@triton.jit(do_not_specialize=["width"])
def top_k_of_rows(
    window: Window,
    width: tl.tensor,
    lengths: Vector,
    candidates: tl.tensor,
    out: Table,
    alarm: tl.tensor,
    C: tl.constexpr,
) -> None:
    wait_for_previous(C.pdl)
    row, scores, candidates, chosen = _own_rows(window, candidates, out, C)
    length = width
    if lengths is not None:
        given = read(lengths, row)
        report_if(alarm, outside(given, width + 1), "lengths")
        length = tl.where(outside(given, width + 1), 0, given).to(tl.int32)
    _finish(chosen, _choose(scores, length, candidates, chosen, C), 0, 0, C)


@triton.jit
def top_k_of_batch(window: Window, batch: Batch, candidates: tl.tensor, out: Table, C: tl.constexpr) -> None:
    wait_for_previous(C.pdl)
    row, scores, candidates, chosen = _own_rows(window, candidates, out, C)
    seen = look_up_row(batch, row, C)[0]
    keys = seen // C.group_size
    tail = seen % C.group_size * C.with_tail
    if keys <= C.unscored:
        _finish(chosen, 0, 0, keys * C.expansion + tail, C)
    else:
        _finish(chosen, _choose(scores, keys, candidates, chosen, C) * C.expansion, seen - tail, tail, C)
