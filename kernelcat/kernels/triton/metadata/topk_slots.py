"""Looking up chosen positions in page tables, and counting the slots found."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm, check_indices
from kernelcat.kernels.triton.common.checks import report_if
from kernelcat.kernels.triton.common.scans import INT32_MAX, cells, owner_in, read, saturated
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.requests import STEP, sound_offsets
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_LOOKUP_TILE = 1024
_COUNT_TILE = 2048
_DECODE = Alarm("attention.transform_index_page_table_decode")
_PREFILL = Alarm("attention.transform_index_page_table_prefill", offsets="cu_seqlens_q")


def _checksum(lengths: Sequence[int], device: torch.device) -> int:
    """A weighted sum of the lengths' scan, by which the kernel tells whether the offsets on the device are that scan.

    It is -1, for none, while a CUDA graph is captured, because a replay may divide the queries anew.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return -1
    return int(sum(itertools.accumulate(itertools.accumulate(lengths)))) & INT32_MAX.value


@triton.jit
def _differs(offsets: Vector, count: tl.tensor, checksum: tl.tensor) -> tl.tensor:
    """Whether the offsets have another `_checksum`."""
    sums = tl.zeros([STEP], tl.int64)
    for first in range(1, count + 1, STEP):
        index = first + tl.arange(0, STEP)
        sums += saturated(read(offsets, index, index <= count)).to(tl.int64) * (count + 1 - index)
    return (checksum >= 0) & ((tl.sum(sums, 0) & INT32_MAX) != checksum)


@triton.jit(do_not_specialize=["count", "queries", "columns", "k", "checksum"])
def _look_up(
    out: Table,
    slots: Table,
    chosen: Table,
    offsets: Vector,
    count: tl.tensor,
    queries: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    checksum: tl.tensor,
    alarm: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """With `offsets`, a last program reports bad ones."""
    if offsets is not None:
        lost = _differs(offsets, count, checksum) | (read(offsets, count) != queries)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            sound_offsets(alarm, offsets, count, queries)
            report_if(alarm, lost, "offsets")
            return
    tiles = tl.cdiv(k, TILE)
    query = tl.program_id(0) // tiles
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    # Positions are read once, so they bypass the L1 cache and leave it to the table.
    position = tl.load(cells(chosen, query, column), (column < k) & (query < queries), other=-1, cache_modifier=".cg")
    if offsets is None:
        row = query
    else:
        row, position = owner_in(offsets, count, query), tl.where(lost, -1, position)
    slot = tl.load(cells(slots, row, position), (position >= 0) & (position < columns), other=-1)
    tl.store(cells(out, query, column), saturated(slot), column < k)


def _transform(
    alarm: Alarm,
    out: Tensor,
    page_table: Tensor,
    topk_indices: Tensor,
    queries: int,
    offsets: Tensor | None = None,
    checksum: int = -1,
) -> Tensor:
    """Without `offsets`, each query has a row of its own."""
    rows, k = out.shape
    launch(
        _look_up,
        (rows * cdiv(k, _LOOKUP_TILE) + (offsets is not None),),
        out.device,
        table(out),
        table(page_table),
        table(topk_indices),
        vector(offsets),
        page_table.shape[0],
        queries,
        page_table.shape[1],
        k,
        checksum,
        alarm.on(out.device),
        _LOOKUP_TILE,
    )
    return out


def transform_index_page_table_decode(
    page_table: Tensor, topk_indices: Tensor, result: Tensor | None = None, page_size: int = 1
) -> Tensor:
    if result is None:
        result = torch.empty(topk_indices.shape, dtype=torch.int32, device=topk_indices.device)
    return _transform(_DECODE, result, page_table, topk_indices, result.shape[0])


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
    queries = int(sum(extend_lens_cpu))
    if page_table_is_expanded:
        return _transform(_PREFILL, out, page_table, topk_indices, queries)
    if cu_seqlens_q is None:
        offsets = torch.tensor(list(itertools.accumulate(extend_lens_cpu, initial=0)), dtype=torch.int32)
        cu_seqlens_q = offsets.to(device, non_blocking=True)
    return _transform(
        _PREFILL, out, page_table, topk_indices, queries, cu_seqlens_q, _checksum(extend_lens_cpu, device)
    )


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
    check_indices()
    rows, k = page_table.shape
    counts = page_table.new_empty(rows)
    launch(_count_slots, (rows,), counts.device, counts, table(page_table), k, _COUNT_TILE)
    return counts
