"""A paged step's metadata in one launch, in which several programs take turns at each request's pages and tokens.

Each program checks its request first, so the pages and the tokens of a bad one are marked alike.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.scans import cells, read, row_splits, saturated, write
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.pages import page_of, tile_for
from kernelcat.kernels.triton.metadata.requests import (
    STEP,
    check_request,
    checked_length,
    pages_to_write,
    sound_offsets,
)
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2

# Tokens that a program takes at a time, where all requests have the same few, and where they have `offsets`.
_FEW_TOKENS, _MANY_TOKENS = 128, 512
_ALARM = Alarm(
    "attention.fill_paged_metadata",
    "pool_rows",
    "offsets",
    "parents",
    lengths="prefix_lens",
    room="prefix_lens or offsets",
    pages="req_to_token (slots that do not form whole pages)",
    shared="pool_rows (two requests that store into one slot)",
)


class Pool(NamedTuple):
    req_to_token: Table
    rows: Vector
    prefix_lens: Vector


class StepSizes(NamedTuple):
    """`given` requests have `tokens` in all. `rows` and `width` are the pool's, and `sound` counts the good offsets."""

    given: tl.tensor
    tokens: tl.tensor
    count: tl.tensor
    rows: tl.tensor
    width: tl.tensor
    step: tl.tensor
    steps: tl.tensor
    sound: tl.tensor


class Entries(NamedTuple):
    """Where a request lies in its pool row, which is negative for padding. Each draft branch takes `spread` entries."""

    pool_row: tl.tensor
    prefix: tl.tensor
    spread: tl.tensor


@triton.jit
def _entries(pool: Pool, source: tl.tensor, n: StepSizes, C: tl.constexpr) -> Entries:
    pool_row = tl.where(source < n.given, read(pool.rows, source, source < n.given), -1)
    prefix = read(pool.prefix_lens, source, source < n.given)
    return Entries(pool_row, prefix, tl.cdiv(prefix % C.page_size + n.steps, C.page_size) * C.page_size)


@triton.jit
def _start(offsets: Vector, row: tl.tensor, n: StepSizes) -> tl.tensor:
    """A row's first token. The first request with a bad offset takes all the tokens that are left."""
    if offsets is None:
        return row * n.count
    else:
        index = tl.minimum(row, n.given)
        return tl.where(index < n.sound, read(offsets, index), tl.where(index == 0, 0, n.tokens))


@triton.jit
def _wrapped(position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A position's place in a cache that may be cyclic."""
    if C.capacity > 0:
        position = tl.where(position < C.sinks, position, C.sinks + (position - C.sinks) % (C.capacity - C.sinks))
    return position


@triton.jit
def _stores(pool: Pool, offsets: Vector, source: tl.tensor, n: StepSizes, C: tl.constexpr) -> tl.tuple:
    """A request's pool row, the range of entries that it stores into, and its first new slot.

    The row and the slot are -1 if it stores nothing.
    """
    request, new = _entries(pool, source, n, C), _start(offsets, source + 1, n) - _start(offsets, source, n)
    live = (new > 0) & ~outside(request.pool_row, n.rows)
    place = _wrapped(request.prefix + n.step, C)
    slot = tl.load(cells(pool.req_to_token, request.pool_row, place), live & ~outside(place, n.width), -1)
    end = request.prefix + n.step + new + (C.branches - 1) * request.spread
    return tl.where(live, request.pool_row, -1), request.prefix, end, slot


@triton.jit
def _collides(pool: Pool, offsets: Vector, source: tl.tensor, n: StepSizes, C: tl.constexpr) -> tl.tensor:
    """Whether another request stores into the same entries of the pool, or begins at the same slot."""
    pool_row, start, end, slot = _stores(pool, offsets, source, n, C)
    hits = tl.zeros([STEP], tl.int32)
    for first in range(0, n.given, STEP):
        other = (first + tl.arange(0, STEP)).to(tl.int64)
        other_row, other_start, other_end, other_slot = _stores(pool, offsets, other, n, C)
        hit = (pool_row >= 0) & (other_row == pool_row)
        if C.capacity == 0:
            hit &= (other_start < end) & (start < other_end)
        hit |= (slot >= 0) & (other_slot == slot)
        hits |= (hit & (other != source)).to(tl.int32)
    return tl.max(hits, 0) != 0


@triton.jit
def _page(
    alarm: tl.tensor, pool: Pool, request: Entries, row: tl.tensor, place: tl.tensor, live: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The page of `place` in a row of the batch. It is -1 where not `live`, or if its slots form no page."""
    within = place % C.page_size
    if C.branches > 1:
        place += tl.where(place - within + C.page_size > request.prefix, row % C.branches * request.spread, 0)
    first = tl.load(cells(pool.req_to_token, request.pool_row, place - within), live, -1)
    if C.page_size > 1:
        slot = tl.load(cells(pool.req_to_token, request.pool_row, place), live, -1)
        broken = ((first >= 0) & (first % C.page_size != 0)) | ((slot >= 0) & ((first < 0) | (slot - within != first)))
        report_if(alarm, broken, "pages")
        first = tl.where(broken, -1, first)
    return page_of(first, C.page_size)


@triton.jit
def _climb(
    parents: Table, row: tl.tensor, index: tl.tensor, live: tl.tensor, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's depth, and the bits `[tokens, WORDS]` of the token and its ancestors."""
    node = tl.where(live, index, -1).to(tl.int32)
    depth, bits = tl.full(node.shape, -1, tl.int32), tl.zeros([node.shape[0], WORDS], tl.int32)
    while tl.max(node, 0) >= 0:
        here = (node >= 0)[:, None] & ((node >> 5)[:, None] == tl.arange(0, WORDS)[None, :])
        bits |= tl.where(here, (1 << (node & 31))[:, None], 0)
        depth += (node >= 0).to(tl.int32)
        # The bound ends the climb even if the parents form a cycle.
        node = tl.minimum(saturated(tl.load(cells(parents, row, node), node >= 0, -1)), tl.maximum(node, 0) - 1)
    return tl.maximum(depth, 0).to(tl.int64), bits


@triton.jit
def _check(
    alarm: tl.tensor,
    request: Entries,
    parents: Table,
    row: tl.tensor,
    new: tl.tensor,
    pages: tl.tensor,
    n: StepSizes,
    C: tl.constexpr,
) -> tl.tensor:
    """The request's length with its `new` tokens: 0 for padding, and -1 if it is bad, which is reported."""
    real = request.pool_row >= 0
    length = tl.where(real, checked_length(request.prefix, n.step + new), 0)
    bad, kept = check_request(alarm, length, request.pool_row, n.rows), length
    if C.capacity > 0:
        kept = tl.minimum(length, C.capacity)
    cramped = (tl.cdiv(kept, C.page_size) > pages) | (kept + (C.branches - 1) * request.spread > n.width)
    if C.capacity > 0:
        cramped |= (length > C.capacity) & (new > C.capacity - C.sinks)
    report_if(alarm, real & cramped, "room" if C.packed else "lengths")
    bad |= real & cramped
    if parents is not None:
        node = tl.arange(0, 32 * C.words)
        late = tl.load(cells(parents, row, node), real & (node < n.count), -1) >= node
        report_if(alarm, late, "parents")
        bad |= tl.max(late.to(tl.int32), 0) != 0
    return tl.where(bad, -1, length)


_SIZES = ["given", "batch", "tokens", "count", "pages", "rows", "width", "step", "steps", "splits"]


@triton.jit(do_not_specialize=_SIZES)
def _paged_step(
    block_tables: Table,
    cu_seqlens_q: Vector,
    seq_lens: Vector,
    positions: Vector,
    slots: Vector,
    requests: Vector,
    req_to_token: Table,
    pool_rows: Vector,
    prefix_lens: Vector,
    offsets: Vector,
    parents: Table,
    position_offsets: Vector,
    tree_mask: Table,
    given: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    splits: tl.tensor,
    alarm: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The row after the batch's last takes the tokens that no request owns."""
    row, turn = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    sound = given + 1 if offsets is None else sound_offsets(alarm, offsets, given, tokens)
    pool, n = (
        Pool(req_to_token, pool_rows, prefix_lens),
        StepSizes(given, tokens, count, rows, width, step, steps, sound),
    )
    source, start = row // C.branches, _start(offsets, row, n)
    request, end = _entries(pool, source, n, C), tl.where(row < batch, _start(offsets, row + 1, n), tokens)
    length = tl.cast(-1, tl.int64)
    if (source >= given) | (source + 1 < sound):
        length = _check(alarm, request, parents, row, end - start, pages, n, C)
    kept = tl.minimum(length, C.capacity) if C.capacity > 0 else length
    used = pages_to_write(kept, pages, C.page_size)
    # The last program begins with the tokens, so that they do not have to wait for the pages.
    first_token = start + (splits - 1 - turn) * C.token_tile
    if (length > 0) & ((turn * C.tile < used) | (first_token < end)):
        collides = _collides(pool, offsets, source, n, C)
        report_if(alarm, collides, "shared")
        length = tl.where(collides, -1, length)

    write(cu_seqlens_q, row, start, turn == 0)
    write(seq_lens, row, length, (turn == 0) & (row < batch))
    for first in range(turn * C.tile, used, splits * C.tile):
        entry = tl.cast(first, tl.int64) + tl.arange(0, C.tile)
        last = tl.minimum((entry + 1) * C.page_size, kept) - 1
        listed = _page(alarm, pool, request, row, last, (entry < used) & (length > 0), C)
        tl.store(cells(block_tables, row, entry), listed, entry < used)

    for begin in range(first_token, end, splits * C.token_tile):
        token = begin + tl.arange(0, C.token_tile)
        inside, index = token < end, token - start
        place = _wrapped(request.prefix + step + index, C)
        page = _page(alarm, pool, request, row, place, inside & (length > 0), C).to(tl.int64)
        write(slots, token, saturated(tl.where(page >= 0, page * C.page_size + place % C.page_size, -1)), inside)
        write(requests, token, tl.where(length != 0, row, 0), inside)
        if parents is not None:
            index, bits = _climb(parents, row, index, inside & (length > 0), C.words)
            write(position_offsets, token, tl.where(length < 0, -1, index), inside)
            word = tl.arange(0, C.words)[None, :]
            tl.store(cells(tree_mask, token[:, None], word), bits, inside[:, None] & (32 * word < count))
        write(positions, token, tl.where(length > 0, request.prefix + step + index, length), inside)


def fill_paged_metadata(
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    positions: Tensor,
    slots: Tensor,
    requests: Tensor,
    req_to_token: Tensor,
    pool_rows: Tensor,
    prefix_lens: Tensor,
    page_size: int,
    *,
    count: int = 1,
    offsets: Tensor | None = None,
    cache_capacity: int = 0,
    sink_tokens: int = 0,
    parents: Tensor | None = None,
    position_offsets: Tensor | None = None,
    tree_mask: Tensor | None = None,
    branches: int = 1,
    draft_step: int = 0,
    draft_steps: int = 1,
) -> None:
    device, (batch, pages), tokens, tile = slots.device, block_tables.shape, slots.shape[0], tile_for(page_size)
    token_tile = _FEW_TOKENS if offsets is None else _MANY_TOKENS
    longest = max(int(count), tokens - batch * int(count)) if offsets is None else tokens
    splits = row_splits(device, batch, cdiv(pages, tile) + cdiv(longest, token_tile))
    fixed = constants(
        page_size=int(page_size),
        tile=tile,
        token_tile=token_tile,
        packed=offsets is not None,
        capacity=int(cache_capacity),
        sinks=int(sink_tokens),
        branches=int(branches),
        words=1 if parents is None else next_power_of_2(cdiv(int(count), 32)),
    )
    launch(
        _paged_step,
        ((batch + 1) * splits,),
        device,
        table(block_tables),
        *map(vector, (cu_seqlens_q, seq_lens, positions, slots, requests)),
        table(req_to_token),
        *map(vector, (pool_rows, prefix_lens, offsets)),
        table(parents),
        vector(position_offsets),
        table(tree_mask),
        pool_rows.shape[0],
        batch,
        tokens,
        int(count),
        pages,
        *req_to_token.shape,
        int(draft_step),
        int(draft_steps),
        splits,
        _ALARM.on(device),
        fixed,
    )
