"""Each head's scores of blocks of keys, and the launcher of `select_blocks`.

A tile has the heads of a few tokens as its rows, and keys of one block as its columns. Several programs share the
blocks of each tile of rows. Only the scores that can affect a selection are written.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.scans import cells
from kernelcat.kernels.triton.common.tensors import Heads, Table, count_of, heads, pack_count, padded, table
from kernelcat.kernels.triton.indexer.batch import SCAN, Batch, Span, batch_of, look_up_row, span_of, tokens_seen
from kernelcat.kernels.triton.indexer.cache import Cache, cache_of, format_of, load_keys
from kernelcat.kernels.triton.indexer.launchers import rows_per_pass
from kernelcat.kernels.triton.indexer.scores import in_tree
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, compile_ahead, constants, launch, next_power_of_2
from kernelcat.kernels.triton.sparse.block_scores import ROW_UNIT, Choice
from kernelcat.kernels.triton.sparse.common import is_roomy
from kernelcat.kernels.triton.sparse.top_blocks import top_blocks

_ALARM = Alarm("attention.select_blocks", "block_tables", "cu_seqlens_q", "seq_lens", "max_seqlen_q")
# Up to so many new tokens a request, reading the keys is the limit.
_FEW_TOKENS = 16
# Many more than fit at once, since the lengths may differ widely and only the device knows them.
_PROGRAMS_PER_SM = 16


@triton.jit
def _rows_within(span: Span, window: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    first = tl.maximum(span.start, window[0])
    return first, tl.maximum(tl.minimum(span.end, window[1]), first)


@triton.jit
def _find_tile(batch: Batch, window: tl.tuple, tile: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The request that has this tile of the window's rows, which may be past the batch, and the tile's place in it."""
    request, before, total = 0, 0, 0
    for start in range(0, count_of(batch.requests_code), SCAN):
        first, end = _rows_within(span_of(batch, start + tl.arange(0, SCAN), C), window)
        tiles = tl.cdiv(end - first, C.tile_queries)
        passed = total + tl.cumsum(tiles, 0) <= tile
        request += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, tiles, 0))
        total += tl.sum(tiles)
    return request, tile - before


@triton.jit
def _score_blocks(
    queries: tl.tensor, keys: tl.tuple, seen: tl.tensor, targets: tl.tensor, blocks: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """Score a range of `blocks` for rows that see `seen` keys. Returns one with a bad page, or -1."""
    cache, tables, request = keys
    STEPS: tl.constexpr = (C.block_size + C.tile_keys - 1) // C.tile_keys
    most, best = tl.max(seen), tl.full(seen.shape, NEG_INF, tl.float32)
    strays = tl.zeros([C.tile_keys], tl.int32)
    for step in tl.range(blocks[0] * STEPS, blocks[1] * STEPS, num_stages=C.stages):
        block, lane = step // STEPS, tl.arange(0, C.tile_keys)
        first = block * C.block_size + (step - block * STEPS) * C.tile_keys
        wanted = first + lane < tl.minimum(most, (block + 1) * C.block_size)
        if C.page % C.tile_keys == 0 and C.block_size % C.tile_keys == 0:
            page, row = tl.load(cells(tables, request, first // C.page), first < most, 0), first % C.page + lane
        else:
            key = (first + lane).to(tl.uint32)
            page, row = tl.load(cells(tables, request, key // C.page), wanted, 0), key % C.page
        stray = wanted & outside(page, count_of(cache.pages_code))
        k, scale = load_keys(cache, page, row, wanted & ~stray, queries.dtype, C)
        products = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if C.fp8 or C.mxfp4:
            products *= scale[None, :]
        # The causal edge lies in a row's last block, whose score is never read if that block is always chosen.
        if C.local_blocks == 0 or C.block_size % C.tile_keys != 0:
            products = tl.where(wanted[None, :] & ((first + lane)[None, :] < seen[:, None]), products, NEG_INF)
        score = tl.max(products, 1)
        if STEPS > 1:
            score = tl.maximum(score, tl.where(step == block * STEPS, NEG_INF, best))
        best, strays = score, tl.where(stray, block + 1, strays)
        tl.store(targets + block, best, block * C.block_size < seen)
    return tl.max(strays) - 1


@triton.jit
def _block_scores(
    q: Heads,
    cache: Cache,
    tables: Table,
    batch: Batch,
    scores: tl.tensor,
    lengths: tl.tensor,
    codes: tl.tuple,
    C: tl.constexpr,
) -> None:
    """For a window of rows, fill `scores [rows, H, width]`, and `lengths [rows, H]` with their keys."""
    window, splits, width = (count_of(codes[0]), count_of(codes[1])), count_of(codes[2]), count_of(codes[3]) * ROW_UNIT
    # Backwards, so that a prompt's longest tiles start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    request, tile = _find_tile(batch, window, program // splits, C)
    span = span_of(batch, request, C)
    first, end = _rows_within(span, window)
    first += tile * C.tile_queries
    blocks = tl.cdiv(tokens_seen(span, tl.minimum(first + C.tile_queries, end) - 1), C.block_size)
    ranked = tl.where((first < end) & (blocks > C.top_k), blocks - C.local_blocks, 0)
    share = tl.maximum(tl.cdiv(ranked, splits), C.least_share)
    low = program % splits * share
    if low < ranked:
        lane, element = tl.arange(0, C.tile_queries * C.padded_heads), tl.arange(0, C.padded_dim)[None, :]
        row, head = first + lane // C.padded_heads, (lane % C.padded_heads).to(tl.int64)
        live = (row < end) & (head < C.heads)
        starts = q.base + row.to(tl.int64) * q.row_stride + head * q.head_stride
        queries = tl.load(starts[:, None] + element, live[:, None] & (element < C.dim), 0.0)
        seen = tl.where(live, tokens_seen(span, row), 0)
        targets = scores + ((row - window[0]).to(tl.int64) * C.heads + head) * width
        bad = _score_blocks(queries, (cache, tables, request), seen, targets, (low, tl.minimum(low + share, ranked)), C)
        if bad >= 0:
            report_if(batch.alarm, bad >= 0, "block_tables")
            # With the best score, the block leads the attention to the same page. Another thread may have scored it.
            tl.debug_barrier()
            tl.store(targets + bad, float("inf"), bad * C.block_size < seen)
    for own_row in range(window[0] + program, window[1], tl.num_programs(0)):
        own_heads = tl.arange(0, C.padded_heads)
        length = look_up_row(batch, own_row, C)[0]
        tl.store(lengths + (own_row - window[0]) * C.heads + own_heads, length, own_heads < C.heads)


@triton.jit
def _on_path(tree: tl.tuple, key: tl.tensor) -> tl.tensor:
    tree_mask, words, row, prefix, seen = tree
    return (key < seen) & in_tree(tree_mask, words, row, key - prefix, key < seen)


@triton.jit(do_not_specialize=["tree_words"])
def _path_scores(
    q: Heads,
    cache: Cache,
    tables: Table,
    batch: Batch,
    scores: tl.tensor,
    lengths: tl.tensor,
    codes: tl.tuple,
    tree_mask: Table,
    tree_words: tl.tensor,
    C: tl.constexpr,
) -> None:
    """After `_block_scores`, give a row its path's length, and its scores of the blocks that have new tokens."""
    window, width = (count_of(codes[0]), count_of(codes[1])), count_of(codes[3]) * ROW_UNIT
    head, element = tl.arange(0, C.padded_heads), tl.arange(0, C.padded_dim)[None, :]
    row, lane, own = window[0] + tl.program_id(0), tl.arange(0, C.tile_keys), tl.program_id(0).to(tl.int64) * C.heads
    seen = tl.load(lengths + own)
    if seen > 0:
        request = _find_tile(batch, window, tl.program_id(0), C)[0]
        span = span_of(batch, request, C)
        prefix = span.length - (span.end - span.start)
        tree, start = (tree_mask, tree_words, row, prefix, seen), tl.maximum(prefix, 0) // C.block_size * C.block_size
        length = start
        for first in range(start, seen, C.tile_keys):
            length += tl.sum(_on_path(tree, first + lane).to(tl.int32))
        starts = q.base + row.to(tl.int64) * q.row_stride + head.to(tl.int64) * q.head_stride
        queries = tl.load(starts[:, None] + element, (head < C.heads)[:, None] & (element < C.dim), 0.0)
        # A row that sees all its keys, as in a prompt, keeps the scores of `_block_scores`.
        end = tl.where(length < seen, tl.cdiv(length, C.block_size) - C.local_blocks, 0)
        for block in range(start // C.block_size, end):
            best, before = tl.full([C.padded_heads], NEG_INF, tl.float32), start
            for first in range(start, seen, C.tile_keys):
                key = first + lane
                visible = _on_path(tree, key).to(tl.int32)
                wanted = (visible != 0) & ((before + tl.cumsum(visible, 0) - 1) // C.block_size == block)
                page = tl.load(cells(tables, request, key // C.page), wanted, 0)
                stray = wanted & outside(page, count_of(cache.pages_code))
                report_if(batch.alarm, stray, "block_tables")
                k, scale = load_keys(cache, page, key % C.page, wanted & ~stray, queries.dtype, C)
                products = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale[None, :]
                products = tl.where(stray[None, :], float("inf"), tl.where(wanted[None, :], products, NEG_INF))
                best, before = tl.maximum(best, tl.max(products, 1)), before + tl.sum(visible)
            tl.store(scores + (own + head) * width + block, best, head < C.heads)
        tl.debug_barrier()  # every thread has read the length that is replaced here
        tl.store(lengths + own + head, length, head < C.heads)


def _path_constants(gpu: Gpu, q: Tensor, k_cache: Tensor, choice: Choice) -> Constants:
    _, head_count, dim = q.shape
    return constants(
        **format_of(k_cache, dim),
        has_e4m3=gpu.has_e4m3,
        group_size=1,
        heads=head_count,
        block_size=choice.block_size,
        local_blocks=choice.local_blocks,
        padded_heads=padded(head_count),
        padded_dim=max(next_power_of_2(dim), 32),
        tile_queries=1,
        tile_keys=32,
    )


def _options(gpu: Gpu, q: Tensor, k_cache: Tensor, choice: Choice, few_tokens: bool) -> dict[str, Any]:
    _, head_count, dim = q.shape
    padded_heads, padded_dim, is_wide = next_power_of_2(head_count), max(next_power_of_2(dim), 32), q.itemsize == 4
    rows = 16 if few_tokens or is_wide else 128 if is_roomy(gpu) else 64
    # A tile of keys takes at most 32 KiB, and half that on a card with little shared memory.
    keys = min(padded(choice.block_size), 128, (32768 if is_roomy(gpu) else 16384) // (padded_dim * q.itemsize))
    fixed = constants(
        **format_of(k_cache, dim),
        has_e4m3=gpu.has_e4m3,
        group_size=1,
        heads=head_count,
        block_size=choice.block_size,
        top_k=choice.topk,
        local_blocks=choice.local_blocks,
        padded_heads=padded_heads,
        padded_dim=padded_dim,
        tile_queries=max(rows // padded_heads, 1),
        tile_keys=keys,
        # A key's address comes from another load, so a tile in flight takes two stages.
        stages=1 if is_wide else 3,
        # A prompt's tile of queries takes as long to load as several blocks take to score.
        least_share=1 if few_tokens else 8,
    )
    return {"C": fixed, "num_warps": 8 if rows == 128 and not gpu.has_wgmma else 4}


def select_blocks(
    q: Tensor,
    k_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    block_size: int,
    top_k: int,
    *,
    local_blocks: int = 0,
    tree_mask: Tensor | None = None,
) -> Tensor:
    (rows, head_count, _), capacity, device = q.shape, block_tables.shape[1] * k_cache.shape[1], q.device
    batch, gpu = batch_of(cu_seqlens_q, seq_lens, rows, max_seqlen_q, capacity, _ALARM.on(device)), gpu_of(device)
    choice, few_tokens = Choice(int(block_size), int(top_k), 0, int(local_blocks), False), max_seqlen_q <= _FEW_TOKENS
    options, blocks = _options(gpu, q, k_cache, choice, few_tokens), max(cdiv(capacity, choice.block_size), 1)
    units = cdiv(blocks, ROW_UNIT.value)
    step, chosen = rows_per_pass(rows, 4 * head_count * units * ROW_UNIT.value), []
    scores = torch.empty(1, step * head_count, units * ROW_UNIT.value, dtype=torch.float32, device=device)
    lengths = torch.empty(step * head_count, dtype=torch.int32, device=device)
    tile_queries, least_share = options["C"].tile_queries.value, options["C"].least_share.value
    for first in range(0, rows, step):
        count = min(step, rows - first)
        tiles = min(count, count // tile_queries + len(seq_lens) + 1)
        splits = max(min(gpu.sm_count * _PROGRAMS_PER_SM // tiles, cdiv(blocks, least_share)), 1)
        codes = tuple(map(pack_count, (first, first + count, splits, units)))
        arguments = heads(q), cache_of(k_cache), table(block_tables), batch, scores, lengths, codes
        if launch(_block_scores, (tiles * splits,), device, *arguments, **options):
            compile_ahead(_block_scores, device, *arguments, **_options(gpu, q, k_cache, choice, not few_tokens))
        if tree_mask is not None:
            tree, fixed = (table(tree_mask), tree_mask.shape[1]), _path_constants(gpu, q, k_cache, choice)
            launch(_path_scores, (count,), device, *arguments, *tree, C=fixed, num_warps=4, num_stages=1)
        chosen.append(top_blocks(None, scores[:, : count * head_count], choice, lengths).view(count, head_count, -1))
    if not chosen:
        return torch.empty(0, head_count, choice.topk, dtype=torch.int32, device=device)
    return chosen[0] if len(chosen) == 1 else torch.cat(chosen)
