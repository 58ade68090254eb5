"""attention.fill_paged_metadata: all that one step of the paged ops needs, from a request-to-token table."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.guards.pool_rows import check_own_entries
from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import count_up, locate, overwrite, saturated, take
from kernelcat.ops.paged.addressing import cyclic_slots
from kernelcat.registry.op import Arguments, Feature

_WRITTEN = (
    "block_tables",
    "cu_seqlens_q",
    "seq_lens",
    "positions",
    "slots",
    "requests",
    "position_offsets",
    "tree_mask",
)


def _lineage(parents: Tensor) -> Tensor:
    """`[B, n, n]`: whether token t is token i or one of its ancestors."""
    token = count_up(parents.shape[1], parents)
    lineage = (token[:, None] == token).expand(len(parents), -1, -1)
    jump = parents.long().where((parents >= 0) & (parents < token), token)
    for _ in range(len(token).bit_length()):
        lineage = lineage | lineage.gather(1, jump[..., None].expand_as(lineage))
        jump = jump.gather(1, jump)
    return lineage


def _packed(bits: Tensor, words: int) -> Tensor:
    padded = torch.nn.functional.pad(bits.long(), (0, 32 * words - bits.shape[1]))
    return (padded.unflatten(1, (words, 32)) << count_up(32, bits)).sum(2).int()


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
    """Fill the int32 metadata of `write_paged_kv` and `paged_attention` in place. `layers.PagedBatch` wraps this op.

    Request b has `prefix_lens[b]` tokens cached, and `count` new ones; or, with `offsets [B + 1]` in place of `count`,
    the packed tokens from `offsets[b]` to `offsets[b + 1]`. Row `pool_rows[b]` of `req_to_token` lists the slots of
    both, in whole pages. A page that was evicted has negative slots.

    The op writes the live entries of `block_tables [N, W]`, `cu_seqlens_q [N + 1]`, `seq_lens [N]` (new tokens
    included), and each of T tokens' position, cache slot and row in the batch: `positions`, `slots` and `requests`.
    Requests past the B given, and those with a negative pool row, are padding and get the length 0. Their tokens, and
    any after the last request's, get the slot -1, the position 0 and the request 0. No two requests may
    store into one slot.

    Args:
        cache_capacity: with `sink_tokens`, a cyclic cache, as in `paged_attention`.
        parents: `[B, count]`, a draft tree: each new token's parent among the earlier new tokens, or -1. A token's
            depth then decides its position and goes to `position_offsets [T]`, and `tree_mask [T, words]` gets the
            bits of the token and its ancestors.
        branches: each request becomes this many in a row, which share its full pages. With m = prefix mod `page_size`,
            branch i finds its other pages i * ceil((m + `draft_steps`) / `page_size`) pages further along the pool row.
        draft_step: tokens already drafted after the prefix, of `draft_steps` in all.
    """
    row = count_up(len(seq_lens), seq_lens)
    source, given = row // branches, row < len(pool_rows) * branches
    pool_row = take(pool_rows, source, live=given, other=-1).long()
    prefix, real = take(prefix_lens, source, live=given).long(), pool_row >= 0
    edge = count_up(len(cu_seqlens_q), seq_lens)
    cu_seqlens_q.copy_(edge * count if offsets is None else offsets[edge.clamp_max(len(pool_rows))])
    counts = cu_seqlens_q.diff()
    seq_lens.copy_((prefix + draft_step + counts) * real)

    column = count_up(block_tables.shape[1], seq_lens) * page_size
    used = column < seq_lens.clamp_max(cache_capacity or INT32_MAX)[:, None]
    shift = row % branches * -(-(prefix % page_size + draft_steps) // page_size) * page_size
    column = column + shift[:, None] * (column + page_size > prefix[:, None])
    used = used & (column < req_to_token.shape[1])
    overwrite(block_tables, take(req_to_token, pool_row[:, None], column, live=used) // page_size, used)

    owner, index, live = locate(counts, len(slots))
    live = live & take(real, owner, live=live, other=False)
    first = take(prefix, owner, live=live) + draft_step
    place = cyclic_slots(first + index, cache_capacity, sink_tokens)
    page = take(
        block_tables, owner, place // page_size, live=live & (place < block_tables.shape[1] * page_size), other=-1
    )
    slots.copy_(saturated(page.long() * page_size + place % page_size).clamp_min(-1))
    requests.copy_(owner * live)
    if parents is not None and position_offsets is not None and tree_mask is not None:
        seen = take(_lineage(parents), owner, index, live=live, other=False)
        index = (seen.sum(1) - 1) * live
        position_offsets.copy_(index)
        tree_mask.copy_(_packed(seen, tree_mask.shape[1]))
    positions.copy_((first + index) * live)


def _check_options(a: Arguments, c: Checker) -> None:
    for name in ("count", "page_size", "branches", "draft_steps"):
        c.integer(name, 1, INT32_MAX)
    c.integer("draft_step", 0, a.draft_steps - 1)
    c.integer("cache_capacity", 0, INT32_MAX)
    c.integer("sink_tokens", 0, a.cache_capacity - 1 if a.cache_capacity else 0)
    if a.offsets is not None and a.count != 1:
        fail("count", "the default, since offsets are given", a.count)
    if a.offsets is not None and a.parents is not None:
        fail("parents", "None, since offsets are given", "a tensor")
    if a.branches > 1 and (a.count > 1 or a.cache_capacity or a.offsets is not None or a.parents is not None):
        fail("branches", "1 with a count, offsets, parents or a cyclic cache", a.branches)


def _check(a: Arguments) -> None:
    c = Checker(a)
    _check_options(a, c)
    c.tensor("req_to_token", "_ _", INDICES)
    c.tensor("pool_rows", "B", INDICES)
    c.tensor("prefix_lens", "B", INDICES)
    c.tensor("offsets", "B+1", INDICES, optional=True)
    c.tensor("seq_lens", "N", torch.int32, written=True)
    c.tensor("block_tables", "N _", torch.int32, written=True)
    c.tensor("cu_seqlens_q", "N+1", torch.int32, written=True)
    for name in ("slots", "positions", "requests"):
        c.tensor(name, "T", torch.int32, written=True)
    if c["N"] < c["B"] * a.branches:
        fail("seq_lens", f"room for {c['B'] * a.branches} requests", c["N"])
    if a.offsets is None and c["T"] < c["N"] * a.count:
        fail("slots", f"room for {c['N'] * a.count} tokens", c["T"])
    if c.tensor("parents", f"B {a.count}", INDICES, optional=True) is not None:
        c.tensor("position_offsets", "T", torch.int32, written=True)
        c.tensor("tree_mask", f"T {-(-a.count // 32)}", torch.int32, written=True)
    elif a.position_offsets is not None or a.tree_mask is not None:
        fail("parents", "a tensor, to fill position_offsets and tree_mask from", None)


def _check_whole_pages(a: Arguments, pool_rows: Tensor, prefix: Tensor, kept: Tensor, spread: Tensor) -> None:
    place = count_up(int(kept.max()) if len(kept) else 0, kept)
    within = place % a.page_size
    own = place - within + a.page_size > prefix[:, None]
    for branch in range(a.branches):
        column = place + branch * spread[:, None] * own
        held = take(a.req_to_token, pool_rows[:, None], column, live=place < kept[:, None], other=-1).long()
        first = held[:, place - within]
        if bool(((held >= 0) & ((first < 0) | (held != first - first % a.page_size + within))).any()):
            fail("req_to_token", f"slots in whole pages of {a.page_size}", "a row whose slots are not")


def _check_own_slots(a: Arguments) -> None:
    """Two rows may list one page, but not store into it."""
    filled = dict(vars(a))
    filled.update((name, torch.zeros_like(filled[name])) for name in _WRITTEN if filled[name] is not None)
    fill_paged_metadata(**filled)
    slots, order = filled["slots"].sort(stable=True)
    if len(shared := ((slots[1:] == slots[:-1]) & (slots[1:] >= 0)).nonzero()):
        at = int(shared[0])
        first, second = a.pool_rows[filled["requests"][order[at : at + 2]] // a.branches].tolist()
        fail("pool_rows", "a slot for each new token", f"one slot for the rows {first} and {second}")


def _check_values(a: Arguments) -> None:
    check_range("pool_rows", a.pool_rows, None, len(a.req_to_token) - 1)
    real = a.pool_rows >= 0
    if a.offsets is not None:
        check_offsets("offsets", a.offsets, len(a.slots))
        check_range("offsets", a.offsets[:1], 0, 0)
    prefix = a.prefix_lens[real].long()
    check_range("prefix_lens", prefix, 0, INT32_MAX)
    counts = torch.full_like(prefix, a.count) if a.offsets is None else a.offsets.diff()[real]
    kept = lengths = prefix + a.draft_step + counts
    check_range("prefix_lens + new tokens", lengths, None, INT32_MAX)
    if a.cache_capacity:
        kept, ring = lengths.clamp_max(a.cache_capacity), a.cache_capacity - a.sink_tokens
        if bool(((lengths > a.cache_capacity) & (counts > ring)).any()):
            fail("cache_capacity", "room for a step's new tokens beside the sink tokens", a.cache_capacity)
    spread = -(-(prefix % a.page_size + a.draft_steps) // a.page_size) * a.page_size
    later_branches = (a.branches - 1) * spread
    room = {"block_tables": (kept, a.block_tables.shape[1] * a.page_size)}
    for name, (needed, size) in (room | {"req_to_token": (kept + later_branches, a.req_to_token.shape[1])}).items():
        if len(needed) and int(needed.max()) > size:
            fail(name, f"room for {int(needed.max())} tokens a request", size)
    pool_rows = a.pool_rows[real].long()
    _check_whole_pages(a, pool_rows, prefix, kept, spread)
    if a.parents is not None and bool((a.parents[real] >= count_up(a.count, real)).any()):
        fail("parents", "each parent before its children", "one that is not")
    ends = (lengths + later_branches).where(counts > 0, prefix)
    check_own_entries("pool_rows", pool_rows, prefix, ends, cyclic=a.cache_capacity > 0)
    _check_own_slots(a)


declare(
    fill_paged_metadata,
    "One launch, which touches only the live pages",
    check=_check,
    check_values=_check_values,
    writes=_WRITTEN,
    features=(
        Feature("cyclic", lambda a: a.cache_capacity > 0, {"cache_capacity": 0, "sink_tokens": 0}),
        Feature("tree", lambda a: a.parents is not None, {"parents": None}),
        Feature("branches", lambda a: a.branches > 1, {"branches": 1}),
    ),
    honours={"cyclic", "tree", "branches"},
)
