"""Looking up chosen positions in page tables, and counting the slots found."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import cdiv, launch
from kernelcat.kernels.triton.ragged import (
    Table,
    Vector,
    cells,
    owner_in,
    table,
    vector,
)

_LOOKUP_TILE = 1024
_COUNT_TILE = 2048


@triton.jit(do_not_specialize=["count", "queries", "columns", "k"])
def _look_up(
    out: Table,
    slots: Table,
    chosen: Table,
    offsets: Vector,
    count: tl.tensor,
    queries: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(k, TILE)
    query = tl.program_id(0) // tiles
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    # Positions are read once, so they bypass the L1 cache and leave it to the table.
    position = tl.load(cells(chosen, query, column), (column < k) & (query < queries), other=-1, cache_modifier=".cg")
    if offsets is None:
        row = query
    else:
        row = owner_in(offsets, count, query)
    slot = tl.load(cells(slots, row, position), (position >= 0) & (position < columns), other=-1)
    tl.store(cells(out, query, column), slot, column < k)


def _transform(out: Tensor, page_table: Tensor, topk_indices: Tensor, offsets: Tensor | None, queries: int) -> Tensor:
    """Without `offsets`, each query has a row of its own."""
    rows, k = out.shape
    launch(
        _look_up,
        (rows * cdiv(k, _LOOKUP_TILE),),
        out.device,
        table(out),
        table(page_table),
        table(topk_indices),
        vector(offsets),
        page_table.shape[0],
        queries,
        page_table.shape[1],
        k,
        _LOOKUP_TILE,
    )
    return out


def transform_index_page_table_decode(
    page_table: Tensor, topk_indices: Tensor, result: Tensor | None = None, page_size: int = 1
) -> Tensor:
    if result is None:
        result = torch.empty(topk_indices.shape, dtype=torch.int32, device=topk_indices.device)
    return _transform(result, page_table, topk_indices, None, result.shape[0])


def transform_index_page_table_prefill(
    page_table: Tensor,
    topk_indices: Tensor,
    extend_lens_cpu: Sequence[int],
    page_size: int = 1,
    output_num_tokens: int | None = None,
    page_table_is_expanded: bool = False,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    device, (tokens, k) = topk_indices.device, topk_indices.shape
    out = torch.empty(tokens if output_num_tokens is None else output_num_tokens, k, dtype=torch.int32, device=device)
    if page_table_is_expanded:
        cu_seqlens_q = None
    elif cu_seqlens_q is None:
        offsets = torch.tensor(list(itertools.accumulate(extend_lens_cpu, initial=0)), dtype=torch.int32)
        cu_seqlens_q = offsets.to(device, non_blocking=True)
    return _transform(out, page_table, topk_indices, cu_seqlens_q, int(sum(extend_lens_cpu)))


@triton.jit(do_not_specialize=["k"])
def _count_slots(counts: tl.tensor, slots: Table, k: tl.tensor, TILE: tl.constexpr) -> None:
    row = tl.program_id(0)
    found = tl.zeros([TILE], tl.int32)
    for first in range(0, k, TILE):
        column = first + tl.arange(0, TILE)
        found += (tl.load(cells(slots, row, column), column < k, other=-1) >= 0).to(tl.int32)
    count = tl.sum(found, 0)
    tl.store(counts + row, tl.maximum(count, 1))
    tl.store(cells(slots, row, 0), 0, count == 0)


def prepare_trtllm_nope_sparse_metadata(page_table: Tensor) -> Tensor:
    rows, k = page_table.shape
    counts = page_table.new_empty(rows)
    launch(_count_slots, (rows,), counts.device, counts, table(page_table), k, _COUNT_TILE)
    return counts
