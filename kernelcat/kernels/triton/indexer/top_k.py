"""An exact top-k, with a program for each row.

Scores are compared by their *keys*, which are unsigned integers that are lower for better scores. Histograms of their
digits find the limit that the wanted number of keys stay within. A bitmap then puts the chosen positions in order.

A long row is read only once. A sample of it gives a bound that somewhat more than k scores reach, and only those
*candidates* go on. If too few or too many reach the bound, it is corrected once. If that fails too, as among many ties,
each histogram reads the whole row.

Where rows are few and very long, several programs share the search for each one's candidates, in a launch before.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.common import shared_memory as shared
from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY
from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.scans import cells
from kernelcat.kernels.triton.common.tensors import Table, count_of, stride_of
from kernelcat.kernels.triton.indexer.batch import Batch, look_up_row
from kernelcat.kernels.triton.indexer.scores import Window

THREADS, MOST_PARTS = tl.constexpr(512), tl.constexpr(16)
CAPACITY = tl.constexpr(16 * THREADS.value)
"""The most candidates of a row, and the scores that a program reads in one step."""
SHARED_FROM = tl.constexpr(6 * CAPACITY.value)
"""Up to this length, a second launch costs more than sharing a row saves."""
MOST_FILTERED = tl.constexpr(4 * THREADS.value)
"""With a larger k, each histogram reads the whole row."""
_QUADS, _SAMPLE = tl.constexpr(4 * THREADS.value), tl.constexpr(8 * THREADS.value)

# The keys of infinity, and of the lowest score that can be chosen. That of -inf is the next.
_INFINITY, _LAST = tl.constexpr(0x007FFFFF), tl.constexpr(0xFF7FFFFF)
# The sum turns -0 into 0, and the maximum turns any NaN into the canonical one, which is 0x7FFFFFFF. Then `_mirrored`.
_KEY = tl.constexpr("""{
    .reg .b32 x, sign;
    add.rn.f32 x, $1, 0f00000000;
    max.NaN.f32 x, x, 0fFF800000;
    shr.s32 sign, x, 31;
    lop3.b32 $0, x, sign, 0x7FFFFFFF, 0xD2;
}""")
_DIGIT_BITS = tl.constexpr(11)

# Shared memory. Each lane of a warp has a list of candidates, so that their counters never conflict. Entry `i` of lane
# `l` is word `32 * i + l`, and a full list overflows into spare words. Its counter is the word after its last entry.
# Later the bitmap and its running counts take the place of the lists, and the result that of the bins.
_BINS = tl.constexpr(CAPACITY.value + 16 * 32)
_COUNTERS = tl.constexpr(_BINS.value + _QUADS.value + 32)
_FOUND = tl.constexpr(_COUNTERS.value + 32)
_WARP_WORDS = tl.constexpr(_FOUND.value + 8)
WORDS = tl.constexpr(_WARP_WORDS.value + 32)
_BITMAP = tl.constexpr(CAPACITY.value // 2)


@triton.jit
def _mirrored(bits: tl.tensor) -> tl.tensor:
    """Reverses the order of the words that are not negative."""
    return bits ^ (~(bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(score: tl.tensor) -> tl.tensor:
    """NaN has the key 0, and the two zeros have the same."""
    if HAS_ASSEMBLY:
        return tl.inline_asm_elementwise(_KEY, "=r,r", [score], tl.uint32, is_pure=True, pack=1)
    else:
        bits = tl.where(score != score, 0x7FFFFFFF, tl.where(score == 0, 0, score.to(tl.int32, bitcast=True)))
        return _mirrored(bits).to(tl.uint32, bitcast=True)


@triton.jit
def _score(key: tl.tensor) -> tl.tensor:
    """The inverse of `_key`, with infinity for NaN."""
    return _mirrored(tl.maximum(key, _INFINITY).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    if HAS_ASSEMBLY:
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], tl.int32, is_pure=True, pack=1)
    else:
        return tl.sum((tl.expand_dims(word, -1) >> tl.arange(0, 32)) & 1, -1)


@triton.jit
def _quads(row: tl.tensor, first: tl.tensor, APART: tl.constexpr, end: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Four runs of four scores for each thread, from its `first`.

    They are -inf from `end` on, which is first rounded up to a whole `C.unit` to keep the loads wide.
    """
    found: tl.tuple = ()
    end = tl.cdiv(end, C.unit) * C.unit
    for run in tl.static_range(4):
        if C.unit == 4:
            position = (first // 4 * 4 + run * APART)[:, None] + tl.arange(0, 4)[None, :]
            even, odd = tl.split(tl.reshape(tl.load(row + position, position < end, NEG_INF), [THREADS, 2, 2]))
            evens, odds = tl.split(even), tl.split(odd)
            found += (evens[0], odds[0], evens[1], odds[1])
        else:
            for i in tl.static_range(run * APART, run * APART + 4):
                found += (tl.load(row + first + i, first + i < end, NEG_INF),)
    return found


@triton.jit
def _keys_in_order(row: tl.tensor, start: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """16 consecutive keys for each thread."""
    first = start + 16 * tl.arange(0, THREADS)
    scores = _quads(row, first, 4, length, C)
    if length % C.unit != 0:
        within: tl.tuple = ()
        for i in tl.static_range(16):
            within += (tl.where(i < length - first, scores[i], NEG_INF),)
        scores = within
    keys: tl.tuple = ()
    for i in tl.static_range(16):
        keys += (_key(scores[i]),)
    return keys


@triton.jit
def _clear(memory: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> None:
    thread = tl.arange(0, THREADS)
    for start in tl.static_range(FIRST, FIRST + COUNT, _QUADS):
        shared.store_four(memory, start + 4 * thread, (thread * 0, thread * 0, thread * 0, thread * 0))


@triton.jit
def _by_warp(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, [THREADS // 32, 32])


@triton.jit
def _sum_before(memory: tl.tensor, own: tl.tensor) -> tl.tensor:
    """For each thread, the sum of the earlier threads' `own`. A barrier must lie between two calls.

    Across 16 warps, Triton's own scan takes three times the instructions.
    """
    thread, within = _by_warp(tl.arange(0, THREADS)), tl.cumsum(_by_warp(own), 1)
    warp, lane = thread // 32, thread % 32
    shared.store(memory, _WARP_WORDS + warp, within, lane == 31)
    tl.debug_barrier()
    sums = shared.load(memory, _WARP_WORDS + lane)
    before = within + tl.sum(tl.where(lane < warp, sums, 0), 1)[:, None]
    return tl.reshape(before, [THREADS]) - own


@triton.jit
def _least(memory: tl.tensor, own: tl.tensor) -> tl.tensor:
    """Of one key for each thread, with one barrier instead of Triton's two. It shares the words of `_sum_before`."""
    thread, within = _by_warp(tl.arange(0, THREADS)), tl.min(_by_warp(own), 1)[:, None].to(tl.int32, bitcast=True)
    shared.store(memory, _WARP_WORDS + thread // 32, within + thread * 0, thread % 32 == 0)
    tl.debug_barrier()
    found = shared.load(memory, _WARP_WORDS + tl.arange(0, 32) % (THREADS // 32))
    return tl.min(found.to(tl.uint32, bitcast=True))


@triton.jit
def _tally(memory: tl.tensor, keys: tl.tuple, first: tl.tensor, shift: tl.tensor) -> None:
    """Count the keys in bins of `1 << shift` from `first`. The others land in one more bin, which nobody reads."""
    # A subtraction and a minimum are one instruction from sm90 on. Wider bins leave no key out.
    beyond = tl.where(shift + _DIGIT_BITS < 32, _QUADS << tl.minimum(shift, 20), -1).to(tl.uint32, bitcast=True)
    for i in tl.static_range(len(keys)):
        shared.increment(memory, _BINS + (tl.minimum(keys[i] - first, beyond) >> shift.to(tl.uint32)).to(tl.int32))


@triton.jit
def _bin_of(memory: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bin of the `number`-th key, how many keys come before that bin, and how many it has. Clears the bins.

    If they hold too few keys, the bin is -1.
    """
    thread = tl.arange(0, THREADS)
    tl.debug_barrier()
    counts = shared.load_four(memory, _BINS + 4 * thread)
    _clear(memory, _BINS, _QUADS)
    left = number - 1 - _sum_before(memory, counts[0] + counts[1] + counts[2] + counts[3])
    for i in tl.static_range(4):
        found = 4 * thread + i, left, counts[i]
        for word in tl.static_range(3):
            shared.store(memory, _FOUND + word + thread * 0, found[word], ~outside(left, counts[i]))
        left -= counts[i]
    shared.store(memory, _FOUND + thread * 0, thread * 0 - 1, (thread == THREADS - 1) & (left >= 0))
    tl.debug_barrier()
    digit, left, count, _ = shared.load_four(memory, _FOUND + number * 0)
    return digit, number - 1 - left, count


@triton.jit
def _limit(
    memory: tl.tensor,
    keys: tl.tuple,
    row: tl.tuple,
    wanted: tl.tensor,
    spare: tl.tensor,
    GUESS: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A key that `wanted` to `wanted + spare` keys stay within, and if ties make them more, the room for its equals.

    Otherwise the room is 0. There are at least `wanted` of the `keys`, or if that is None, of the `row`'s, which is a
    start and a length. Those of -inf are never within the limit, so that fewer may be.

    To `GUESS` is to try first the scores within a factor of 256 of the best, which usually saves a histogram.
    """
    before = tl.zeros((), tl.int32)
    first, shift, count = before.to(tl.uint32), before + 32, before + 0x7FFFFFFF
    if GUESS:
        best = keys[0]
        for i in tl.static_range(1, len(keys)):
            best = tl.minimum(best, keys[i])
        first, shift = _least(memory, best) if len(keys) > 1 else tl.min(best), before + 26
    while (before + count > wanted + spare) & (shift > 0):
        shift = tl.maximum(shift - _DIGIT_BITS, 0)
        if keys is None:
            for start in range(0, row[1], CAPACITY):
                _tally(memory, _keys_in_order(row[0], start, row[1], C), first, shift)
        else:
            _tally(memory, keys, first, shift)
        digit, more, count = _bin_of(memory, wanted - before)
        first, before = first + (digit << shift).to(tl.uint32), before + more
        if digit < 0:
            first, before, shift, count = first * 0, 0, 32, 0x7FFFFFFF
    limit = first + ((1 << shift) - 1).to(tl.uint32)
    tied = (before + count > wanted + spare) & (limit <= _LAST)
    return tl.minimum(limit, _LAST).to(tl.uint32), tl.where(tied, wanted - before, 0)


@triton.jit
def _aim(length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """How many candidates to try for. That is five standard deviations of the sample above k, if they fit."""
    stands_for = length.to(tl.float32) / _SAMPLE
    return tl.minimum(C.top_k + 5 * tl.sqrt(C.top_k * stands_for) + 3 * stands_for, (CAPACITY + C.top_k) // 2)


@triton.jit
def _bound(memory: tl.tensor, row: tl.tensor, length: tl.tensor, aim: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A score that about `aim` of the row's reach, judging by evenly spaced runs of four."""
    run, spacing = tl.arange(0, _SAMPLE // 4), length // _SAMPLE
    starts = (run * spacing + run * (length % _SAMPLE) // _SAMPLE) * 4
    sample = _key(tl.load(row + starts[:, None] + tl.arange(0, 4)[None, :]))
    wanted = tl.minimum(tl.maximum(aim * _SAMPLE / length, 2.0), _SAMPLE).to(tl.int32)
    return _score(_limit(memory, (sample,), None, wanted, wanted // 16, True, C)[0])


@triton.jit
def _filter(
    memory: tl.tensor, row: tl.tensor, length: tl.tensor, span: tl.tuple, aim: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """List the candidates in a `span` of the row, with up to three positions past its length. Returns their counts."""
    thread = tl.arange(0, THREADS)
    upcoming = _quads(row, span[0] + 4 * thread, _QUADS, span[1], C)
    tl.debug_barrier()
    shared.store(memory, _COUNTERS + thread, thread, thread < 32)
    least = _bound(memory, row, length, aim, C)
    for start in range(span[0], span[1], CAPACITY):
        scores, upcoming, count = upcoming, _quads(row, start + CAPACITY + 4 * thread, _QUADS, span[1], C), thread * 0
        for i in tl.static_range(16):
            count = tl.where(scores[i] < least, count, count + 32)
        place = tl.minimum(shared.add(memory, _COUNTERS + thread % 32, count), CAPACITY + thread % 32)
        for i in tl.static_range(16):
            kept = ~(scores[i] < least)  # NaN is kept
            shared.store(memory, place, start + 4 * thread + (i // 4 * _QUADS + i % 4), kept)
            place = tl.where(kept, place + 32, place)
    tl.debug_barrier()
    return shared.load(memory, _COUNTERS + tl.arange(0, 32)) >> 5


@triton.jit
def _collect(memory: tl.tensor, candidates: tl.tensor, counts: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Deal the parts' candidates out to the lanes' lists, and return their counts."""
    part, entry = tl.arange(0, MOST_PARTS), tl.arange(0, CAPACITY // MOST_PARTS // 2)[None, :]
    sizes, lists = tl.load(counts + part, part < parts, 0), (candidates + part * CAPACITY)[:, None] + entry
    upcoming = tl.load(lists, (part < parts)[:, None])
    places, total = (tl.cumsum(sizes, 0) - sizes)[:, None] + entry, tl.sum(sizes)
    for start in range(0, tl.where(total <= CAPACITY, tl.max(sizes), 0), entry.shape[1]):
        shared.store(memory, places + start, upcoming, start + entry < sizes[:, None])
        upcoming = tl.load(lists + start + entry.shape[1], start + entry.shape[1] + entry < sizes[:, None])
    shared.store(memory, _COUNTERS + tl.arange(0, 32), total, total >= 0)
    tl.debug_barrier()
    return (total + 31 - tl.arange(0, 32)) >> 5


@triton.jit
def _sort(memory: tl.tensor, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Leave the positions that are not negative in the place of the bins, in ascending order. Returns their number."""
    thread, total = tl.arange(0, THREADS), length * 0
    for start in range(0, length, 32 * _BITMAP):
        tl.debug_barrier()
        _clear(memory, 0, _BITMAP)
        tl.debug_barrier()
        inside, word, bit = ~outside(position, 32 * _BITMAP), (position >> 5) & (_BITMAP - 1), 1 << (position & 31)
        shared.set_bits(memory, word, bit, inside)
        tl.debug_barrier()
        own = thread * 0
        before: tl.tuple = ()
        words = shared.load_four(memory, 8 * thread) + shared.load_four(memory, 8 * thread + 4)
        for i in tl.static_range(8):
            before += (own,)
            own += _count_bits(words[i])
        first = total + _sum_before(memory, own)
        for i in tl.static_range(0, 8, 4):
            counts = first + before[i], first + before[i + 1], first + before[i + 2], first + before[i + 3]
            shared.store_four(memory, _BITMAP + 8 * thread + i, counts)
        shared.store(memory, thread * 0 + _FOUND + 4, first + own, thread == THREADS - 1)
        tl.debug_barrier()
        place = shared.load(memory, _BITMAP + word) + _count_bits(shared.load(memory, word) & (bit - 1))
        shared.store(memory, _BINS + place, start + position, inside)
        position, total = position - 32 * _BITMAP, shared.load(memory, _FOUND + 4)
    tl.debug_barrier()
    return total


@triton.jit
def _choose_among(
    memory: tl.tensor, row: tl.tensor, length: tl.tensor, SIZE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """`_sort` the best of up to `SIZE` candidates."""
    entry = tl.arange(0, SIZE)
    position = tl.where(entry < shared.load(memory, _COUNTERS + entry % 32), shared.load(memory, entry), length)
    keys = _key(tl.load(row + position, position < length, NEG_INF))
    limit, room = _limit(memory, (keys,), None, C.top_k, 0, True, C)
    if room > 0:
        # The positions of the ties become their keys, spread out so that the first digit usually decides.
        ties = tl.where(keys == limit, 1 + position * (0x7FFFFFFF // length), -1)
        keys = tl.where(keys < limit, 0, ties).to(tl.uint32, bitcast=True)
        limit = _limit(memory, (keys,), None, C.top_k, 0, False, C)[0]
    return _sort(memory, tl.where(keys <= limit, position, -1), length)


@triton.jit
def _marked(better: tl.tensor, tied: tl.tensor, key: tl.tensor, limit: tl.tensor, BIT: tl.constexpr) -> tl.tuple:
    """Set that bit in `better` if the key is below the limit, or in `tied` if it is the limit."""
    if HAS_ASSEMBLY:
        operands = better, tied, key, limit
        return tl.inline_asm_elementwise(
            _marking(BIT), "=r,=r,0,1,r,r", operands, (tl.int32, tl.int32), is_pure=True, pack=1
        )
    else:
        return better | (key < limit).to(tl.int32) << BIT, tied | (key == limit).to(tl.int32) << BIT


@triton.constexpr_function
def _marking(bit: int) -> str:
    """The compiler would choose between two words each time, which takes half as many instructions again."""
    mark = (
        f"setp.lt.u32 p, $4, $5; @p add.s32 $0, $0, {1 << bit}; setp.eq.u32 p, $4, $5; @p add.s32 $1, $1, {1 << bit};"
    )
    return f"{{ .reg .pred p; {mark} }}"


@triton.jit
def _first_bits(word: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The lowest `count` of the set bits in a word of 16."""
    below = word * 0
    for step in tl.static_range(4):
        wider = below << (8 >> step) | (1 << (8 >> step)) - 1
        below = tl.where(_count_bits(word & wider) <= count, wider, below)
    return tl.where(_count_bits(word) <= count, word, word & below)


@triton.jit
def _list(
    memory: tl.tensor,
    keys: tl.tuple,
    start: tl.tensor,
    limit: tl.tensor,
    state: tl.tuple,
    out: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Write the chosen among `_keys_in_order`. The `state` is the number listed so far, and the room left for ties."""
    thread, listed, room = tl.arange(0, THREADS), state[0], state[1]
    chosen, tied = thread * 0, thread * 0
    for i in tl.static_range(16):
        chosen, tied = _marked(chosen, tied, keys[i], limit, i)
    # One sum counts the better keys in its low half, and those at the limit in its high half.
    own = _count_bits(chosen) + (_count_bits(tied) << 16)
    before = _sum_before(memory, own)
    chosen |= _first_bits(tied, room - (before >> 16))
    place = shared.beyond(memory, (before & 0xFFFF) + tl.minimum(before >> 16, room))
    for i in tl.static_range(16):
        shared.store(place, 0, start + 16 * thread + i, chosen & (1 << i) != 0)
        place = tl.where(chosen & (1 << i) != 0, shared.beyond(place, 1), place)
    shared.store(memory, thread * 0 + _FOUND + 4, before + own, thread == THREADS - 1)
    tl.debug_barrier()
    total = shared.load(memory, _FOUND + 4)
    ties = tl.minimum(total >> 16, room)
    _write_out(memory, (total & 0xFFFF) + ties, out + listed * C.expansion, C)
    tl.debug_barrier()
    return listed + (total & 0xFFFF) + ties, room - ties


@triton.jit
def _write_entries(positions: tl.tensor, count: tl.tensor, out: tl.tensor, entry: tl.tensor, C: tl.constexpr) -> None:
    position = shared.load(positions, tl.minimum(entry // C.expansion, count))
    tl.store(out + entry, position * C.expansion + entry % C.expansion, entry < count * C.expansion)


@triton.jit
def _write_out(positions: tl.tensor, count: tl.tensor, out: tl.tensor, C: tl.constexpr) -> None:
    """From shared memory."""
    if C.width <= THREADS:
        _write_entries(positions, count, out, tl.arange(0, THREADS), C)
    else:
        for start in range(0, count * C.expansion, _QUADS):
            _write_entries(positions, count, out, start + tl.arange(0, _QUADS), C)


@triton.jit
def _choose_from_row(
    memory: tl.tensor, row: tl.tensor, length: tl.tensor, out: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Write the best of a whole row to `out`, and return their number. A short row stays in registers."""
    keys, wanted = _keys_in_order(row, 0, length, C), tl.minimum(length, C.top_k)
    if length <= CAPACITY:
        limit, room = _limit(memory, keys, None, wanted, 0, True, C)
    else:
        limit, room = _limit(memory, None, (row, length), wanted, 0, False, C)
        keys = _keys_in_order(row, 0, length, C)
    state = length * 0, tl.where(room > 0, room, length)
    for start in range(0, length, CAPACITY):
        if start > 0:
            keys = _keys_in_order(row, start, length, C)
        state = _list(memory, keys, start, limit, state, out, C)
    return state[0]


@triton.jit
def _suffice(counts: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether the lists hold all their candidates, and those include k positions within the row."""
    return (tl.max(counts) <= CAPACITY // 32) & (tl.sum(counts) >= C.top_k + 3)


@triton.jit
def _choose(
    memory: tl.tensor, row: tl.tensor, length: tl.tensor, found: tl.tuple, out: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Write the best of a row's scores to `out`, and return their number. `found` are the arguments of `_collect`."""
    if C.top_k > MOST_FILTERED:
        return _choose_from_row(memory, row, length, out, C)
    else:
        counts, ready, tries = tl.zeros([32], tl.int32), length < 0, length * 0
        aim = _aim(length, C)
        trying = aim
        if (found[2] > 1) & (length > SHARED_FROM):
            counts = _collect(memory, found[0], found[1], found[2])
            ready, tries = _suffice(counts, C), tries + 1
        while ~ready & (tries < 2) & (length > CAPACITY):
            if tries > 0:
                trying = aim * aim / tl.maximum(tl.sum(counts), C.top_k // 4 + 1)
            counts = _filter(memory, row, length, (length * 0, length), trying, C)
            ready, tries = _suffice(counts, C), tries + 1
        if ready:
            USUAL: tl.constexpr = CAPACITY // 4 if 8 * C.top_k <= CAPACITY else CAPACITY // 2
            if tl.max(counts) <= USUAL // 32:
                listed = _choose_among(memory, row, length, USUAL, C)
            else:
                listed = _choose_among(memory, row, length, CAPACITY, C)
            _write_out(shared.beyond(memory, _BINS), listed, out, C)
        else:
            listed = _choose_from_row(memory, row, length, out, C)
        return listed


@triton.jit
def _finish(out: tl.tensor, start: tl.tensor, first: tl.tensor, count: tl.tensor, C: tl.constexpr) -> None:
    """From entry `start` of the row on, write the `count` numbers from `first`, and then -1."""
    for done in range(0, C.width - start, THREADS):
        step = done + tl.arange(0, THREADS)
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
def _new_memory(stand_in: tl.tensor) -> tl.tensor:
    memory = shared.allocate(stand_in, WORDS)
    _clear(memory, _BINS, _QUADS)
    tl.debug_barrier()
    return memory


@triton.jit
def filter_parts(
    window: Window,
    batch: Batch,
    lengths: Lengths,
    candidates: tl.tensor,
    counts: tl.tensor,
    stand_in: tl.tensor,
    C: tl.constexpr,
) -> None:
    """List the candidates in a part of a long row. Each of its programs takes the same bound from the same sample."""
    memory = _new_memory(stand_in)
    wait_for_previous(C.pdl)
    _, row, tokens = _own_row(window, batch, lengths, C)
    length, part, parts = tokens // C.group_size, tl.program_id(1), tl.num_programs(1)
    if length > SHARED_FROM:
        size, own = tl.cdiv(length, parts * 32) * 32, tl.program_id(0) * parts + part
        sizes = _filter(memory, row, length, (part * size, tl.minimum((part + 1) * size, length)), _aim(length, C), C)
        most = tl.max(sizes)
        # The lists of all lanes become one. A count above the capacity tells of an overflow.
        tl.store(counts + own, tl.maximum(tl.sum(sizes), tl.where(most > CAPACITY // 32, CAPACITY + 1, 0)))
        starts = candidates + own * CAPACITY + (tl.cumsum(sizes, 0) - sizes)[None, :]
        for start in range(0, tl.where(most > CAPACITY // 32, 0, most), THREADS // 32):
            entry = start + tl.arange(0, THREADS // 32)[:, None]
            position = shared.load(memory, 32 * entry + tl.arange(0, 32)[None, :])
            tl.store(starts + entry, position, entry < sizes[None, :])


@triton.jit(do_not_specialize=["parts"])
def choose_best(
    window: Window,
    batch: Batch,
    lengths: Lengths,
    candidates: tl.tensor,
    counts: tl.tensor,
    stand_in: tl.tensor,
    parts: tl.tensor,
    out: Table,
    C: tl.constexpr,
) -> None:
    """With more than one of `parts`, `filter_parts` has run."""
    memory = _new_memory(stand_in)
    wait_for_previous(C.pdl)
    index, row, tokens = _own_row(window, batch, lengths, C)
    keys, tail, chosen = tokens // C.group_size, tokens % C.group_size * C.with_tail, cells(out, index, 0)
    if keys <= C.unscored:
        _finish(chosen, 0, 0, keys * C.expansion + tail, C)
    else:
        own = tl.program_id(0) * parts
        listed = _choose(memory, row, keys, (candidates + own.to(tl.int64) * CAPACITY, counts + own, parts), chosen, C)
        _finish(chosen, listed * C.expansion, tokens - tail, tail, C)
