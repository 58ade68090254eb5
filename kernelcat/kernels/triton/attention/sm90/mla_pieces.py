"""Dividing MLA's work in the batch-invariant mode, where keys are cut only at fixed positions.

The keys between two cuts are a *piece*. Each piece is attended from an empty state, and a row's pieces are folded in
order, so it does not matter which program has which piece, or who folds them.

Neighbouring programs take neighbouring tiles of rows, and share their keys in L2. A request with more rows than they
hold takes several *passes*. All passes are laid end to end, and that line is cut into equal ranges. A piece falls to
the range in which it begins.

Where the scratch has room, every piece's result goes there, for `mla_combine_sm90`. Otherwise each pass's first pieces
are its *head*, which one program attends and folds. That takes longer, because the registers cannot hold a second
result, so heads are made just so long that the other pieces fit.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.scheduler import Served, served_sizes
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.sm90.mla_partials import Partials, partials_at, words_of
from kernelcat.kernels.triton.common.tensors import count_of

# Storing a piece's result takes about as long as so many tiles of keys.
_RESULT_COST = tl.constexpr(1)
# For each row of its tile, a program has two places for a piece of a head, and four for the running result.
OWN_PLACES = tl.constexpr(6)
# Every warp holds the same 64 numbers, so adding them needs no barrier.
_EACH_WARP = tl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


class CutConstants(NamedTuple):
    """Part of `C`. The first pieces have `first_tiles`, and each `growth / 2` pieces later they have one more."""

    first_tiles: int
    growth: int

    def most_pieces(self, tiles: int) -> int:
        return min(tiles // self.first_tiles, math.isqrt(self.growth * tiles)) + 1


class PieceScratch(NamedTuple):
    """The requests share the first `capacity` of the `places`, and the programs own the others. Then come `Record`s."""

    base: tl.tensor
    capacity_code: tl.tensor
    places_code: tl.tensor


class Record(NamedTuple):
    """From `place` on, a request has the running result of its head if it `has_head`, and then `count` pieces.

    A request that is already finished has no `tokens` here. Those of the earlier records add up to `tokens_before`.
    """

    tokens_before: tl.tensor
    place: tl.tensor
    count: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor
    has_head: tl.tensor


_FIELDS = tl.constexpr(len(Record._fields))


class Cursor(NamedTuple):
    """Pass `number` of a request, which begins at `start` on the line. The request's results lie from `place` on."""

    request: tl.tensor
    start: tl.tensor
    number: tl.tensor
    place: tl.tensor


class PieceRange(NamedTuple):
    """A program's share: `begin .. end` on the line, counted from the start of the pass that it meets `first`.

    Passes have `rows` rows, of which its tile has those from `first_row`. Heads have `head` pieces. If there are no
    more pieces than ranges, the line is measured `by_piece`, so that no range gets two.
    """

    kv_head: tl.tensor
    first_row: tl.tensor
    first: Cursor
    begin: tl.tensor
    end: tl.tensor
    rows: tl.tensor
    head: tl.tensor
    by_piece: tl.tensor


class Pieces(NamedTuple):
    """What one pass has within one range. Its result is `whole` if it has one piece, or all are in its head."""

    first_row: tl.tensor
    tokens: tl.tensor
    first_tile: tl.tensor
    last_tile: tl.tensor
    first_piece: tl.tensor
    last_piece: tl.tensor
    whole: tl.tensor
    place: tl.tensor


class _Demand(NamedTuple):
    """A request's sizes. Each of its `passes` is `length` long on the line."""

    first_row: tl.tensor
    tokens: tl.tensor
    tiles: tl.tensor
    pieces: tl.tensor
    whole: tl.tensor
    passes: tl.tensor
    length: tl.tensor
    places: tl.tensor


def scratch_words(places: int, v_tile: int, batch: int) -> int:
    return words_of(places, v_tile) + _FIELDS.value * batch


@jit
def partials_of(scratch: PieceScratch, C: tl.constexpr) -> Partials:
    return partials_at(scratch.base, count_of(scratch.places_code), C)


@jit
def _record_at(scratch: PieceScratch, request: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (partials_of(scratch, C).numbers + count_of(scratch.places_code)).to(
        gl.pointer_type(gl.int32)
    ) + _FIELDS * request


@jit
def find_record(scratch: PieceScratch, batch: tl.tensor, token: tl.tensor, C: tl.constexpr) -> Record:
    """The last one with at most `token` tokens before it. Each step of the search leaves a 64th of the records."""
    lane, first, count = gl.arange(0, 64, _EACH_WARP), batch * 0, batch
    while count > 1:
        step = tl.cdiv(count, 64)
        before = gl.load(_record_at(scratch, first + lane * step, C), lane * step < count, token + 1)
        passed = (gl.sum((before <= token).to(gl.int32)) - 1) * step
        first, count = first + passed, gl.minimum(count - passed, step)
    at = _record_at(scratch, first, C)
    return Record(gl.load(at), gl.load(at + 1), gl.load(at + 2), gl.load(at + 3), gl.load(at + 4), gl.load(at + 5))


@jit
def piece_start(piece: tl.tensor, C: tl.constexpr, EXTRA: tl.constexpr = 0) -> tl.tensor:
    """Its first tile of keys, if each piece had so many `EXTRA` tiles."""
    return (C.first_tiles + EXTRA) * piece + ((piece * piece).to(gl.uint32) // C.growth).to(gl.int32)


@jit
def _pieces_before(tile: tl.tensor, C: tl.constexpr, EXTRA: tl.constexpr = 0) -> tl.tensor:
    """How many begin before the tile, but at least one."""
    VERTEX: tl.constexpr = (C.first_tiles + EXTRA) * C.growth / 2
    tile = gl.maximum(tile, 1)
    # The root is not exact, so this is the number or one less.
    count = (tl.sqrt(tile.to(gl.float32) * C.growth + VERTEX * VERTEX) - (VERTEX - 0.5)).to(gl.int32)
    return count + (piece_start(count, C, EXTRA) < tile).to(gl.int32)


@jit
def _overhead(folded: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """What starting a pass and folding so many of its pieces take, in tiles of keys."""
    return 1 + C.block_m // 64 + folded * (C.block_m // 16)


@jit
def _demand(p: tl.tuple, batch: Served, request: tl.tensor, rule: tl.tuple, C: tl.constexpr) -> _Demand:
    """For one request or a vector of them. The `rule` is the last three fields of a `PieceRange`."""
    rows, head, by_piece = rule
    first_row, tokens, tiles = served_sizes(batch, p, request, C)
    pieces = _pieces_before(tiles, C)
    whole, passes = pieces <= gl.maximum(head, 1), gl.where(tokens > 0, (tokens * C.group - 1) // rows + 1, 0)
    length = tiles + pieces * _RESULT_COST + _overhead(gl.minimum(pieces, head), C)
    if C.causal:
        length -= gl.where(whole, gl.minimum(tokens // (2 * C.block_n), tiles), 0)
    results = gl.where(whole, 0, pieces - head + gl.where(head > 0, 2, 0))
    places = tokens.to(gl.int64) * results * (2 * C.kv_heads * C.group)
    return _Demand(first_row, tokens, tiles, pieces, whole, passes, gl.where(by_piece, pieces, length), places)


@jit
def _totals(p: tl.tuple, batch: Served, rule: tl.tuple, scan: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The batch's places, the length of its line, and its number of pieces."""
    if batch.size == 1:
        d = _demand(p, batch, batch.size - 1, rule, C)
        places, line, pieces = d.places, d.passes.to(gl.int64) * d.length, d.passes.to(gl.int64) * d.pieces
    else:
        zeros = gl.zeros_like(scan).to(gl.int64)
        each_places, lengths, counts = zeros, zeros, zeros
        for base in range(0, batch.size, scan.shape[0]):
            each = _demand(p, batch, base + scan, rule, C)
            each_places += each.places
            lengths += each.passes.to(gl.int64) * each.length
            counts += each.passes.to(gl.int64) * each.pieces
        places, line, pieces = gl.reduce((each_places, lengths, counts), 0, _add_three)
    return places, line, pieces


@jit
def _choose_head(
    p: tl.tuple, batch: Served, capacity: tl.tensor, rows: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pieces of a head, the length of the line, and the number of all pieces."""
    head, zero = rows * 0 - 1, rows.to(gl.int64) * 0
    needed, line, pieces = zero + capacity + 1, zero, zero
    while needed > capacity:
        head += 1 + head // 4
        needed, line, pieces = _totals(p, batch, (rows, head, head < 0), scan, C)
    return head, line, pieces


@jit
def _add_three(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor) -> tl.tuple:
    return a + d, b + e, c + f


@jit
def take_pieces(
    p: tl.tuple,
    batch: Served,
    scratch: PieceScratch,
    splits: tl.tensor,
    rows: tl.tensor,
    scan: tl.tensor,
    C: tl.constexpr,
) -> PieceRange:
    """This program's range. Each of the `splits` has one program for every KV head and tile of a pass's `rows`."""
    lanes = C.kv_heads * (rows // C.block_m)
    split, lane = gl.program_id(0) // lanes, gl.program_id(0) % lanes
    head, line, pieces = _choose_head(p, batch, count_of(scratch.capacity_code), rows, scan, C)
    by_piece = (head == 0) & (pieces <= splits)
    begin, end = gl.minimum(split, pieces), gl.minimum(split + 1, pieces)
    if ~by_piece:
        begin, end = split * line // splits, (split + 1) * line // splits
    rule, request, origin, place = (rows, head, by_piece), split * 0, line * 0, split * 0
    if batch.size > 1:
        before, requests, origins, places = origin, scan * 0, scan * origin, scan * 0
        for base in range(0, batch.size, scan.shape[0]):
            d = _demand(p, batch, base + scan, rule, C)
            work = d.passes.to(gl.int64) * d.length
            passed = before + tl.cumsum(work, 0) <= begin
            requests += passed.to(gl.int32)
            origins += gl.where(passed, work, 0)
            places += gl.where(passed, d.places.to(gl.int32), 0)
            if base + scan.shape[0] < batch.size:
                before += gl.sum(work)
        request, origin, place = gl.reduce((requests, origins, places), 0, _add_three)
    length = _demand(p, batch, request, rule, C).length
    number = (begin - origin) // length
    origin += number * length
    first = Cursor(request, split * 0, number.to(gl.int32), place)
    begin, end = (begin - origin).to(gl.int32), gl.where(begin < end, end - origin, 0).to(gl.int32)
    return PieceRange(lane % C.kv_heads, lane // C.kv_heads * C.block_m, first, begin, end, rows, head, by_piece)


@jit
def _cut(share: PieceRange, d: _Demand, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """How many of a pass's pieces fall to the ranges before this `position` within it."""
    count = _pieces_before(position - _overhead(share.head, C), C, _RESULT_COST)
    count = gl.maximum(gl.where(share.by_piece, position, count), share.head)
    return gl.where(position > 0, gl.where(position < d.length, gl.minimum(count, d.pieces), d.pieces), 0)


@jit
def pieces_at(
    p: tl.tuple, batch: Served, share: PieceRange, at: Cursor, C: tl.constexpr
) -> tuple[Pieces, tl.tensor, Cursor]:
    """What the range has of the pass, the request's row at which the program's tile begins, and the next pass."""
    d = _demand(p, batch, at.request, (share.rows, share.head, share.by_piece), C)
    # Early and late rows take turns, since the late ones see more keys.
    turn = gl.where(at.number % 2 == 0, at.number // 2, d.passes - 1 - at.number // 2)
    tile_row = turn * share.rows + share.first_row
    first, last = _cut(share, d, share.begin - at.start, C), _cut(share, d, share.end - at.start, C)
    whole, tiles = d.whole, d.tiles
    if C.causal and p.offsets is None:
        later_tokens = gl.maximum(d.tokens - 1 - (tile_row + C.block_m - 1) // C.group, 0)
        tiles = gl.where(whole, gl.maximum(tiles - later_tokens // C.block_n, 0), tiles)
        last = gl.minimum(last, _pieces_before(tiles, C))
    tokens = gl.where(first < last, d.tokens, 0)
    last_tile = gl.minimum(piece_start(last, C), tiles)
    pieces = Pieces(d.first_row, tokens, piece_start(first, C), last_tile, first, last, whole, at.place)
    stop, ends = at.start + gl.where(d.passes > 0, d.length, 0), at.number + 1 >= d.passes
    place = at.place + gl.where(ends, d.places.to(gl.int32), 0)
    return pieces, tile_row, Cursor(at.request + ends.to(gl.int32), stop, gl.where(ends, 0, at.number + 1), place)


@jit
def store_records(
    p: tl.tuple, batch: Served, scratch: PieceScratch, share: PieceRange, scan: tl.tensor, C: tl.constexpr
) -> None:
    """Tell `mla_combine_sm90` where each request's results are."""
    places_before, tokens_before = share.head * 0, share.head * 0
    for base in range(0, batch.size, scan.shape[0]):
        d = _demand(p, batch, base + scan, (share.rows, share.head, share.by_piece), C)
        places, tokens = d.places.to(gl.int32), gl.where(d.whole, 0, d.tokens)
        before, first = tokens_before + tl.cumsum(tokens, 0) - tokens, places_before + tl.cumsum(places, 0) - places
        record = Record(before, first, d.pieces - share.head, d.first_row, tokens, scan * 0 + gl.minimum(share.head, 1))
        for i in gl.static_range(_FIELDS):
            gl.store(_record_at(scratch, base + scan, C) + i, record[i], base + scan < batch.size)
        if base + scan.shape[0] < batch.size:
            places_before, tokens_before = places_before + gl.sum(places), tokens_before + gl.sum(tokens)
