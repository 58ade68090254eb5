"""A paged step's metadata in one launch: some programs take the packed tokens, and the others the requests' rows."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.metadata.pages import page_of, tile_for
from kernelcat.kernels.triton.ragged import Table, Vector, cells, owner_in, read, row_splits, table, vector, write

_TOKENS = tl.constexpr(128)


class Pool(NamedTuple):
    req_to_token: Table
    rows: Vector
    prefix_lens: Vector


@triton.jit
def _request(pool: Pool, row: tl.tensor, given: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pool row and the prefix of a row of the batch, and whether it is a real request."""
    source = row // C.branches
    pool_row = read(pool.rows, source, source < given)
    return pool_row, read(pool.prefix_lens, source, source < given), (source < given) & (pool_row >= 0)


@triton.jit
def _page(
    pool: Pool, request: tl.tuple, row: tl.tensor, page: tl.tensor, steps: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Entry `page` of a row's page table, and whether the pool has it."""
    pool_row, prefix, live = request
    if C.branches > 1:
        spread = row % C.branches * tl.cdiv(prefix % C.page_size + steps, C.page_size)
        page += tl.where(page >= prefix // C.page_size, spread, 0)
    live = live & (page >= 0) & (page * C.page_size < width)
    return page_of(tl.load(cells(pool.req_to_token, pool_row, page * C.page_size), live, -1), C.page_size), live


@triton.jit
def _start(offsets: Vector, row: tl.tensor, given: tl.tensor, count: tl.tensor) -> tl.tensor:
    if offsets is None:
        return row * count
    else:
        return read(offsets, tl.minimum(row, given))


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
        node = tl.minimum(tl.load(cells(parents, row, node), node >= 0, -1).to(tl.int32), node - 1)
    return tl.maximum(depth, 0).to(tl.int64), bits


_SIZES = ["given", "batch", "tokens", "count", "pages", "width", "step", "steps", "splits"]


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
    width: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> None:
    pool = Pool(req_to_token, pool_rows, prefix_lens)
    program, token_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, _TOKENS)
    if program < token_tiles:
        token = program * _TOKENS + tl.arange(0, _TOKENS)
        inside = token < tokens
        owner = token // count if offsets is None else owner_in(offsets, given + 1, token)
        index = token - _start(offsets, owner, given, count)
        pool_rows_, prefixes, live = _request(pool, owner, given, C)
        place = prefixes + step + index
        if C.capacity > 0:
            place = tl.where(place < C.sinks, place, C.sinks + (place - C.sinks) % (C.capacity - C.sinks))
        column = place // C.page_size
        page, _ = _page(pool, (pool_rows_, prefixes, live & (column < pages)), owner, column, steps, width, C)
        write(slots, token, tl.where(page >= 0, page * C.page_size + place % C.page_size, -1), inside)
        write(requests, token, tl.where(live, owner, 0), inside)
        if parents is not None:
            index, bits = _climb(parents, owner, index, live, C.words)
            write(position_offsets, token, index, inside)
            word = tl.arange(0, C.words)[None, :]
            tl.store(cells(tree_mask, token[:, None], word), bits, inside[:, None] & (32 * word < count))
        write(positions, token, tl.where(live, prefixes + step + index, 0), inside)
    else:
        row, turn = (program - token_tiles) // splits, (program - token_tiles) % splits
        request = _request(pool, row, given, C)
        start = _start(offsets, row, given, count)
        length = tl.where(request[2], request[1] + step + _start(offsets, row + 1, given, count) - start, 0)
        write(cu_seqlens_q, row, start, turn == 0)
        write(seq_lens, row, length, (turn == 0) & (row < batch))
        if C.capacity > 0:
            length = tl.minimum(length, C.capacity)
        used = tl.minimum(tl.cdiv(length, C.page_size), pages)
        for first in range(turn * C.tile, used, splits * C.tile):
            entry = tl.cast(first, tl.int64) + tl.arange(0, C.tile)
            listed, held = _page(pool, (request[0], request[1], entry < used), row, entry, steps, width, C)
            tl.store(cells(block_tables, row, entry), listed, held)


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
    splits = row_splits(device, batch, cdiv(pages, tile))
    fixed = constants(
        page_size=int(page_size),
        tile=tile,
        capacity=int(cache_capacity),
        sinks=int(sink_tokens),
        branches=int(branches),
        words=1 if parents is None else next_power_of_2(cdiv(int(count), 32)),
    )
    launch(
        _paged_step,
        (cdiv(tokens, _TOKENS.value) + (batch + 1) * splits,),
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
        req_to_token.shape[1],
        int(draft_step),
        int(draft_steps),
        splits,
        fixed,
    )
