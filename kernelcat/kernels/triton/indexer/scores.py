"""The indexer's scores.

A tile multiplies keys, as its rows, by all the heads of a few queries, as its columns. So a decode fills the matrix
instructions with one query, and the sum over the heads stays within a warp.

The batch's tiles are numbered by request, then by queries, then by keys, and each program takes an equal run of them.
One long request, or a few among short ones, thus occupies the whole card, and the host need know no length.
The numbers have 32 bits, which is enough for a launch of 2^34 scores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import nan_if, outside, report_if
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.scans import cells
from kernelcat.kernels.triton.common.tensors import Heads, Table, count_of, stride_of
from kernelcat.kernels.triton.indexer.batch import SCAN, Batch, Span, look_up_row, span_of, tokens_seen
from kernelcat.kernels.triton.indexer.cache import Cache, load_keys
from kernelcat.kernels.triton.indexer.operands import in_key_order, load_operand

# Loading new queries and refilling the pipeline takes about as long as this many tiles.
_START_TILES = tl.constexpr(3)
_FILL = tl.constexpr(1024)


class Window(NamedTuple):
    """The rows `first .. end - 1` of the batch, which a launch scores into the rows of `out` from 0 on."""

    out: Any
    stride_code: Any
    first_code: Any
    end_code: Any


@triton.jit
def row_of(window: Window, row: tl.tensor) -> tl.tensor:
    return window.out + (row - count_of(window.first_code)).to(tl.int64) * stride_of(window.stride_code)


@triton.jit
def _queries(
    q: Heads, weights: Table, first: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The heads of the rows from `first`, as a matrix operand `[dim, columns]`, and their weights."""
    column, element = tl.arange(0, C.tile_queries * C.padded_heads), tl.arange(0, C.padded_dim)[None, :]
    row, head = (first + column // C.padded_heads).to(tl.int64), (column % C.padded_heads).to(tl.int64)
    live = (row < end) & (head < C.heads)
    starts = q.base + row * q.row_stride + head * q.head_stride
    queries = tl.load(starts[:, None] + element, live[:, None] & (element < C.dim), 0.0)
    if weights is None:
        weight = tl.where(live, 1.0, 0.0)
    else:
        weight = tl.load(cells(weights, row, head), live, 0.0).to(tl.float32)
    if queries.dtype == tl.bfloat16 and (C.fp8 or C.mxfp4):
        # Quantised keys become fp16 in a third of the instructions that bf16 takes. A head is brought into fp16's
        # range by a power of two, which passes through the ReLU into its weight.
        wide = queries.to(tl.float32)
        exponent = tl.maximum((tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) >> 23) & 255, 15)
        queries = (wide * ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float16)
        weight *= ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    elif queries.dtype == tl.uint8:
        queries = widen(queries, tl.float16)
    return tl.trans(in_key_order(queries, C) if C.reorders else queries), weight


@triton.jit
def _summed(keys: tl.tensor, queries: tl.tensor, weight: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The scores `[keys, queries]`."""
    if keys.dtype == tl.float32:
        products = tl.dot(keys, queries, input_precision="ieee")
    else:
        products = tl.dot(keys, queries)
    terms = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weight[None, :]
    if C.heads < C.padded_heads:  # an infinite key would make NaN of a padding head
        terms = tl.where((tl.arange(0, terms.shape[1]) % C.padded_heads < C.heads)[None, :], terms, 0.0)
    return tl.sum(tl.reshape(terms, [C.tile_keys, C.tile_queries, C.padded_heads]), 2)


@triton.jit
def in_tree(tree_mask: Table, words: tl.tensor, row: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Whether each row's mask allows each new `token`. Cached tokens are negative."""
    word = tl.load(cells(tree_mask, row, token >> 5), live & (token >= 0) & (token >> 5 < words), -1)
    return (word >> (token & 31)) & 1 != 0


@triton.jit
def _tiles_of(span: Span, window: Window, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A request's first and end row in the window, its tiles for one run of queries, and its tiles in all."""
    first, end = tl.maximum(span.start, count_of(window.first_code)), tl.minimum(span.end, count_of(window.end_code))
    keys = tokens_seen(span, end - 1) // C.group_size
    across = tl.cdiv(keys, C.tile_keys) + _START_TILES
    down = tl.where((end > first) & (keys > C.unscored), tl.cdiv(end - first, C.tile_queries), 0)
    return first, end, across, down * across


@triton.jit(do_not_specialize=["tree_words"])
def score_tiles(
    q: Heads,
    weights: Table,
    cache: Cache,
    tables: Table,
    tree_mask: Table,
    tree_words: tl.tensor,
    batch: Batch,
    window: Window,
    C: tl.constexpr,
) -> None:
    """Score the keys up to each row's own, except in rows with at most `C.unscored`. With `C.fills`, fill the rest."""
    wait_for_previous(C.pdl)
    lane = tl.arange(0, SCAN)
    spans = span_of(batch, lane, C)
    counts = _tiles_of(spans, window, C)[3]
    sums, lost = counts, spans.lost
    for start in range(SCAN, count_of(batch.requests_code), SCAN):
        spans = span_of(batch, start + lane, C)
        sums += _tiles_of(spans, window, C)[3]
        lost |= spans.lost
    total = tl.where(tl.max(lost.to(tl.int32)) != 0, 0, tl.sum(sums))
    share = tl.cdiv(total, tl.num_programs(0))
    tile = tl.program_id(0) * share
    stop = tl.minimum(tile + share, total)

    # The program is at the block of requests from `base`, which have `counts` tiles. `before` tiles precede those.
    base, before = tl.program_id(0) * 0, total * 0
    while tile < stop:
        behind = before + tl.cumsum(counts, 0) <= tile
        passed, reached = tl.sum(behind.to(tl.int32)), before + tl.sum(tl.where(behind, counts, 0))
        if passed == SCAN:
            base, before = base + SCAN, reached
            counts = _tiles_of(span_of(batch, base + lane, C), window, C)[3]
        else:
            span = span_of(batch, base + passed, C)
            first, end, across, _ = _tiles_of(span, window, C)
            first += (tile - reached) // across * C.tile_queries
            place = (tile - reached) % across
            count = tl.minimum(across - place, stop - tile)
            tile += count
            keys = tokens_seen(span, tl.minimum(first + C.tile_queries, end) - 1) // C.group_size
            low, high = place * C.tile_keys, tl.minimum((place + count) * C.tile_keys, keys)
            if (low < high) & (keys > C.unscored):
                queries, weight = _queries(q, weights, first, end, C)
                row = first + tl.arange(0, C.tile_queries)[None, :]
                visible = tl.where(row < end, tokens_seen(span, row) // C.group_size, 0)
                pages, starts = count_of(cache.pages_code), row_of(window, row)
                strays = tl.zeros([C.tile_keys], tl.int32)
                for first_key in tl.range(low, high, C.tile_keys, num_stages=C.stages):
                    offset = tl.arange(0, C.tile_keys)
                    key = first_key + offset
                    if C.page % C.tile_keys == 0:
                        page = tl.load(cells(tables, base + passed, first_key // C.page))
                        # Each key has its own score, so those past the request's end do no harm.
                        page_row, wanted = first_key % C.page + offset, offset >= 0
                    else:
                        page = tl.load(cells(tables, base + passed, key.to(tl.uint32) // C.page), key < high, 0)
                        page_row, wanted = key.to(tl.uint32) % C.page, key < high
                    stray = wanted & outside(page, pages)
                    if C.reorders:
                        tile_keys, scale = load_operand(cache, page, first_key % C.page, ~outside(page, pages), C)
                    else:
                        # Reading page 0 in place of a bad one takes far fewer instructions than a mask for each row.
                        safe, readable = tl.where(outside(page, pages), 0, page), (offset >= 0) & (pages > 0)
                        tile_keys, scale = load_keys(cache, safe, page_row, readable, queries.dtype, C)
                    scores = _summed(tile_keys, queries, weight, C) * nan_if(stray, scale)[:, None]
                    live = key[:, None] < visible
                    if tree_mask is not None:
                        token = key[:, None] - (span.length - (span.end - span.start))
                        scores = tl.where(in_tree(tree_mask, tree_words, row, token, live), scores, float("-inf"))
                    tl.store(starts + key[:, None], scores, live)
                    strays |= stray.to(tl.int32)
                report_if(batch.alarm, strays != 0, "block_tables")
    if C.fills:
        _fill(batch, window, C)


@triton.jit
def _fill(batch: Batch, window: Window, C: tl.constexpr) -> None:
    """-inf after each row's last key, or NaN throughout a row with a fault. Where rows are few, programs share one."""
    rows, width = count_of(batch.rows_code), count_of(batch.capacity_code)
    parts = tl.maximum(tl.num_programs(0) // rows, 1)
    for job in range(tl.program_id(0), rows * parts, tl.num_programs(0)):
        seen, faulty = look_up_row(batch, job // parts, C)
        start, filler = row_of(window, job // parts), nan_if(faulty, tl.full([_FILL], float("-inf"), tl.float32))
        for first in range(seen // C.group_size + job % parts * _FILL, width, parts * _FILL):
            key = first + tl.arange(0, _FILL)
            tl.store(start + key, filler, key < width)
