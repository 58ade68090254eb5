"""attention.fill_block_tables: the pages that a step reads, from a request-to-token table and an engine's mappings."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX, check_pool_rows
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import count_up, overwrite, take
from kernelcat.registry.op import Arguments, Feature


def _through(mapping: Tensor | None, ids: Tensor) -> Tensor:
    return ids if mapping is None else take(mapping, ids, live=(ids >= 0) & (ids < len(mapping)))


def fill_block_tables(
    block_tables: Tensor,
    seq_lens: Tensor,
    req_to_token: Tensor,
    pool_rows: Tensor,
    lengths: Tensor,
    page_size: int,
    *,
    added: int = 0,
    first_columns: Tensor | None = None,
    slot_map: Tensor | None = None,
    page_map: Tensor | None = None,
    branches: int = 1,
    draft_steps: int = 1,
) -> None:
    """Fill `paged_attention`'s int32 `seq_lens [N]`, and the live entries of its `block_tables [N, W]`, in place.

    It serves an engine that chooses the new tokens' slots itself; otherwise see `fill_paged_metadata`.

    Request b has `lengths[b] + added` tokens, whose slots row `pool_rows[b]` of `req_to_token` lists in whole pages.
    Only each page's first slot is read. Where that is negative, or a map has no entry for it or a negative one, the
    page is 0: engines keep that page for padding, and for what a window has left behind.

    Args:
        first_columns: `[B]`, where each request starts in its row, such as after an encoder's tokens.
        slot_map: turns the slots into those of another pool, such as the one of the layers with a window.
        page_map: then turns virtual pages into physical ones.
        branches: each request becomes this many in a row, so N = B * `branches`. They share the full pages of its
            `lengths[b]` tokens. With m = `lengths[b]` mod `page_size`, branch i finds its other pages
            i * ceil((m + `draft_steps`) / `page_size`) pages further along the row.
    """
    row = count_up(len(seq_lens), seq_lens)
    source = row // branches
    prefix = lengths[source].long()[:, None]
    seq_lens.copy_(prefix[:, 0] + added)

    column = count_up(block_tables.shape[1], seq_lens) * page_size
    used = column < prefix + added
    shift = (row % branches)[:, None] * -(-(prefix % page_size + draft_steps) // page_size) * page_size
    column = column + shift * (column + page_size > prefix)
    if first_columns is not None:
        column = column + first_columns[source, None]
    listed = used & (column < req_to_token.shape[1])
    slots = take(req_to_token, pool_rows[source, None].long(), column, live=listed, other=-1).long()
    pages = _through(page_map, _through(slot_map, slots) // page_size)
    overwrite(block_tables, pages.clamp_min(0), used)


def _check(a: Arguments) -> None:
    c = Checker(a)
    for name in ("page_size", "branches", "draft_steps"):
        c.integer(name, 1, INT32_MAX)
    c.integer("added", 0, INT32_MAX)
    c.tensor("req_to_token", "_ _", INDICES)
    c.tensor("pool_rows", "B", INDICES)
    c.tensor("lengths", "B", INDICES)
    c.tensor("first_columns", "B", INDICES, optional=True)
    for name in ("slot_map", "page_map"):
        c.tensor(name, "_", INDICES, optional=True)
    c["N"] = c["B"] * a.branches
    c.tensor("seq_lens", "N", torch.int32, written=True)
    c.tensor("block_tables", "N _", torch.int32, written=True)


def _check_values(a: Arguments) -> None:
    check_range("lengths", a.lengths, 0, INT32_MAX - a.added)
    needed = last = a.lengths.long() + a.added
    check_pool_rows("pool_rows", a.pool_rows, needed, a.req_to_token)
    if a.first_columns is not None:
        check_range("first_columns", a.first_columns, 0, INT32_MAX)
        last = last + a.first_columns
    last = last + (a.branches - 1) * -(-(a.lengths % a.page_size + a.draft_steps) // a.page_size) * a.page_size
    room = {"block_tables": (needed, a.block_tables.shape[1] * a.page_size)}
    for name, (tokens, size) in (room | {"req_to_token": (last, a.req_to_token.shape[1])}).items():
        if len(tokens) and int(tokens.max()) > size:
            fail(name, f"room for {int(tokens.max())} tokens a request", size)


declare(
    fill_block_tables,
    "One launch, which touches only the live pages",
    check=_check,
    check_values=_check_values,
    writes=("block_tables", "seq_lens"),
    features=(
        Feature("first_columns", lambda a: a.first_columns is not None, {"first_columns": None}),
        Feature("slot_map", lambda a: a.slot_map is not None, {"slot_map": None}),
        Feature("page_map", lambda a: a.page_map is not None, {"page_map": None}),
    ),
    honours={"first_columns", "slot_map", "page_map"},
)
