"""The scores of blocks of keys, for the tokens that make a selection.

A tile of keys is `C.blocks` runs of `C.span` lanes, each run within one block. A block that is longer than a tile takes
`C.steps` tiles. Scores are in units of ln 2, in a scratch `[heads, selection rows, width]`, and only those that can
affect a selection are written.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.core.faults import confined
from kernelcat.kernels.triton.attention.core.layout import QueryRows, query_rows
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import mma
from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.lse import NEG_INF, pivot
from kernelcat.kernels.triton.common.scans import cells, read
from kernelcat.kernels.triton.common.tensors import Vector, count_of, padded
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.sparse.common import clamped, is_roomy
from kernelcat.kernels.triton.sparse.indexer import Indexer, extent, load_cached, load_query
from kernelcat.kernels.triton.sparse.selection_rows import audit_rows, find_tile

# The scratch's rows are padded to this many scores, so that they can be read in wide loads.
ROW_UNIT = tl.constexpr(16)


class Choice(NamedTuple):
    """A model's rule for choosing blocks. One token in `every` makes a selection."""

    block_size: int
    topk: int
    init_blocks: int
    local_blocks: int
    by_lse: bool
    every: int = 1


@triton.jit
def _pooled(s: tl.tensor, factor: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The score `[rows, blocks]` of each run of the scores `s * factor`."""
    if C.blocks == 1:
        runs = s
    else:
        runs, factor = tl.reshape(s, [C.block_m, C.blocks, C.span]), factor[:, None]
    best = tl.max(runs, -1) * factor
    if C.by_lse:
        shift = pivot(best)
        best = shift + tl.log2(tl.sum(tl.exp2(runs * tl.expand_dims(factor, -1) - tl.expand_dims(shift, -1)), -1))
    return best[:, None] if C.blocks == 1 else best


@triton.jit
def _joined(a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The score of two parts of a block together."""
    best = tl.maximum(a, b)
    if C.by_lse:
        shift = pivot(best)
        best = shift + tl.log2(tl.exp2(a - shift) + tl.exp2(b - shift))
    return best


@triton.jit
def _favour_bad_slot(
    p: Indexer,
    origin: tl.tensor,
    rows: QueryRows,
    visible: tl.tensor,
    targets: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Report the first bad slot from position `start` on, and give its block the best score in the rows that see it.

    A selection cannot hold NaN. This way, attention over the chosen blocks meets the same slot.
    """
    found = end
    for first in range(start, end, C.block_n):
        position = clamped(first + tl.arange(0, C.block_n), end)
        bad = outside(tl.load(cells(p.slots, origin, position)), count_of(p.limits.cache_rows))
        found = tl.minimum(found, tl.min(tl.where(bad, position, end)))
    report_if(p.limits.alarm, found < end, "req_to_token")
    # Another thread may have stored the score that this replaces.
    tl.debug_barrier()
    tl.store(targets + found // C.block_size, float("inf"), rows.live & (found < tl.minimum(visible, end)))


@triton.jit
def _score_steps(
    p: Indexer,
    request: tl.tensor,
    rows: QueryRows,
    visible: tl.tensor,
    targets: tl.tensor,
    work: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Of the steps that cover the keys before `end`, take those from `first` to `last`."""
    first, last, end = work
    query, origin, lane = load_query(p, rows, C), read(p.slot_ids, request), tl.arange(0, C.block_n)
    pooled, everywhere = tl.full([C.block_m, C.blocks], NEG_INF, tl.float32), tl.full([C.block_n], True, tl.int1)
    # Unsigned, the highest slot shows whether any is bad, for one instruction each.
    UNSIGNED: tl.constexpr = tl.uint32 if p.slots.base.dtype.element_ty == tl.int32 else tl.uint64
    highest = tl.zeros([C.block_n], UNSIGNED)
    for step in tl.range(first, last, num_stages=2 * C.prefetch + 1):
        block = step // C.steps * C.blocks
        piece = step - step // C.steps * C.steps
        offset = piece * C.span + lane % C.span
        position = (block + lane // C.span) * C.block_size + offset
        present = position < end
        if C.block_size % C.span != 0:
            present &= offset < C.block_size
        slot = tl.load(cells(p.slots, origin, clamped(position, end)))
        slot, highest = confined(slot, p.limits.cache_rows), tl.maximum(highest, slot.to(UNSIGNED))
        k = widen(load_cached(p.k, slot, rows.kv_head, everywhere, C.main_width, C.main_tile), query.main.dtype)
        dots = mma(query.main, tl.trans(k), tl.zeros([C.block_m, C.block_n], tl.float32))
        seen = present[None, :] & (position[None, :] < visible[:, None])
        s, factor = score(dots, p.scale * query.gain, p.scoring, rows, visible - 1, position, seen, C)
        # The causal edge lies in a row's last block, whose score is never read if that block is always chosen.
        if C.local_blocks == 0 or C.block_size % C.span != 0:
            s = tl.where(seen, s, NEG_INF)
        if C.steps == 1:
            pooled = _pooled(s, factor, C)
        else:
            pooled = _joined(tl.where(piece == 0, NEG_INF, pooled), _pooled(s, factor, C), C)
        column = block + tl.arange(0, C.blocks)[None, :]
        tl.store(targets[:, None] + column, pooled, rows.live[:, None] & (column * C.block_size < end))
    if tl.max(highest) >= count_of(p.limits.cache_rows).to(UNSIGNED):
        _favour_bad_slot(p, origin, rows, visible, targets, first // C.steps * C.blocks * C.block_size, end, C)


@triton.jit(do_not_specialize=["batch", "count", "width_units", "splits"])
def _score_blocks(
    p: Indexer,
    offsets: Vector,
    scores: tl.tensor,
    lengths: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    width_units: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`splits` programs share the keys of each tile of rows and KV head.

    In prefill, `offsets` divides the `count` selection rows between the requests, and `lengths` receives the number of
    keys that each row sees. In decode both are None.
    """
    if C.pdl:
        gdc_launch_dependents()
    # Backwards, so that a request's longest tiles start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, unit = program % C.kv_heads, program // C.kv_heads % splits, program // C.kv_heads // splits
    if offsets is None:
        TILES: tl.constexpr = (C.group + C.block_m - 1) // C.block_m
        request, start = unit // TILES, unit % TILES * C.block_m
    else:
        request, start = find_tile(p, offsets, batch, count, unit, C)
    if request < batch:
        first_row, tokens, position, _fault, _lost = extent(p, request, request < batch)
        first_place = request if offsets is None else read(offsets, request)
        places = query_rows(first_place, tl.cdiv(tokens, C.every), kv_head, start, C.block_m, C)
        token, live = places.token * C.every, places.live
        rows = QueryRows(kv_head, 0, 0, token, first_row.to(tl.int64) + token, places.head, live)
        visible, most = position + token + 1, position + places.last_token * C.every + 1
        if lengths is not None:
            tl.store(lengths + places.q_row, visible, live & (places.head == 0) & (split == 0))

        width = width_units * ROW_UNIT
        blocks = tl.minimum(tl.cdiv(most, C.block_size), width)
        ranked = tl.where(blocks > C.topk, blocks - C.local_blocks, 0)
        groups = tl.cdiv(ranked, C.blocks)
        share = tl.maximum(tl.cdiv(groups, splits), C.least_share)
        first, last = split * share, tl.minimum(split * share + share, groups)
        if first < last:
            targets = scores + (places.head.to(tl.int64) * count + places.q_row) * width
            work = (first * C.steps, last * C.steps, tl.minimum(ranked * C.block_size, most))
            _score_steps(p, request, rows, visible, targets, work, C)
    if offsets is not None:
        if program == 0:
            audit_rows(p, offsets, lengths, batch, count, C)


def _tile(gpu: Gpu, width: int, group: int, one_token: bool) -> Tile:
    """Decode is bound by reading the keys, and prefill by the matrix units."""
    keys = 128 if width <= 128 else 64
    if one_token:
        return Tile(min(padded(group), 32), keys, 4, 1, resident=16)
    if is_roomy(gpu):
        return Tile(128, keys, 4 if gpu.has_wgmma else 8, 1, resident=8)
    return Tile(64, keys, 4, 1, resident=8)


@functools.cache
def _plan(
    gpu: Gpu, heads: int, kv_heads: int, head_dim: int, choice: Choice, one_token: bool, positive_scale: bool
) -> tuple[Tile, int, dict[str, Any]]:
    """The tile, the fewest blocks that are worth a program, and the launch options."""
    tile = _tile(gpu, padded(head_dim), heads // kv_heads, one_token)
    span = min(next_power_of_2(choice.block_size), tile.block_n)
    # A tile of prefill's queries takes as long to load as several tiles of keys take to score.
    least_share = 1 if one_token else 8
    fixed = constants(
        **choice._asdict(),
        kv_heads=kv_heads,
        group=heads // kv_heads,
        main_width=head_dim,
        main_tile=padded(head_dim),
        block_m=tile.block_m,
        block_n=tile.block_n,
        prefetch=tile.prefetch,
        span=span,
        blocks=tile.block_n // span,
        steps=cdiv(choice.block_size, span),
        least_share=least_share,
        positive_scale=positive_scale,
        pdl=one_token and gpu.has_pdl,
    )
    return tile, least_share * (tile.block_n // span), {"C": fixed, "num_warps": tile.num_warps, "num_stages": 1}


def score_blocks(
    p: Indexer, choice: Choice, longest: int, count: int, offsets: Vector | None = None, lengths: Tensor | None = None
) -> Tensor:
    """The scratch of scores for `count` selection rows, none of which sees more than `longest` keys."""
    q, batch, kv_heads = p.q[0], p.slot_ids.base.shape[0], p.k[0].shape[1]
    (_, heads, head_dim), device = q.shape, q.device
    gpu, group, blocks = gpu_of(device), heads // kv_heads, cdiv(longest, choice.block_size)
    tile, least_blocks, options = _plan(gpu, heads, kv_heads, head_dim, choice, offsets is None, p.scale > 0)
    width_units = max(cdiv(blocks, ROW_UNIT.value), 1)
    scores = torch.empty(heads, count, width_units * ROW_UNIT.value, dtype=torch.float32, device=device)
    # Prefill has a program even without rows, to check that there should be none.
    units = (
        batch * cdiv(group, tile.block_m) if offsets is None else max((count * group - 1) // tile.block_m + batch, 1)
    )
    if units:
        # Many more programs than fit at once, since the lengths may differ widely and only the device knows them.
        splits = max(min(gpu.sm_count * tile.resident // (units * kv_heads), cdiv(blocks, least_blocks)), 1)
        arguments = p, offsets, scores, lengths, batch, count, width_units, splits
        launch(_score_blocks, (units * kv_heads * splits,), device, *arguments, **options)
    return scores
