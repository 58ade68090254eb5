"""The lengths and page tables of a decode step: one program scans, and the others share the requests' rows."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.scans import INT32_MAX, cells, read, row_splits
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.pages import copy_pages, page_of, through, tile_for
from kernelcat.kernels.triton.metadata.requests import check_request, checked_length, pages_to_write, write_lengths
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_ALARM = Alarm(
    "attention.normal_decode_set_metadata",
    pool_rows="req_pool_indices (where seq_lens is not 0)",
    lengths="seq_lens",
    slots="req_to_token (a slot that full_to_swa_index_mapping lacks)",
)


@triton.jit(do_not_specialize=["count", "delta", "most_pages", "longest", "rows", "mapped_slots"])
def _decode_step(
    lengths: Vector,
    offsets: Vector,
    pages: Table,
    window_pages: Table,
    req_to_token: Table,
    pool_rows: Vector,
    seq_lens: Vector,
    mapping: Vector,
    count: tl.tensor,
    delta: tl.tensor,
    most_pages: tl.tensor,
    longest: tl.tensor,
    rows: tl.tensor,
    mapped_slots: tl.tensor,
    alarm: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0) - 1
    if request < 0:
        if tl.program_id(1) == 0:
            write_lengths(alarm, lengths, offsets, seq_lens, count, delta, longest)
    elif pages is not None:
        pool_row, length = read(pool_rows, request), checked_length(read(seq_lens, request), delta, longest)
        bad, used = check_request(alarm, length, pool_row, rows), pages_to_write(length, most_pages, PAGE)
        if mapping is None:
            copy_pages(pages, request, 0, req_to_token, pool_row, 0, used, bad, PAGE, TILE)
        else:
            for first in range(tl.program_id(1) * TILE, used, tl.num_programs(1) * TILE):
                column = first + tl.arange(0, TILE)
                live = column < used
                slot = tl.load(cells(req_to_token, pool_row, tl.cast(column, tl.int64) * PAGE), live & ~bad, -1)
                tl.store(cells(pages, request, column), page_of(slot, PAGE), live)
                window_slot = through(alarm, mapping, mapped_slots, slot)
                tl.store(cells(window_pages, request, column), page_of(window_slot, PAGE), live)


def normal_decode_set_metadata(
    cache_seqlens_int32: Tensor,
    cu_seqlens_k: Tensor,
    page_table: Tensor,
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    max_seq_pages: int,
    seq_lens: Tensor,
    seq_len_delta: int,
    page_size: int,
    swa_page_table: Tensor | None = None,
    token_to_kv_pool: Any = None,
    skip_page_table: bool = False,
) -> None:
    device, count = seq_lens.device, seq_lens.shape[0]
    paged = not skip_page_table
    mapped = paged and swa_page_table is not None and token_to_kv_pool is not None
    page = int(page_size) if paged else 1
    mapping = token_to_kv_pool.full_to_swa_index_mapping if mapped else None
    rows, width = req_to_token.shape if paged else (0, 0)
    pool_pages = cdiv(width, page)
    most_pages = min(int(max_seq_pages), pool_pages) if paged else 0
    # A request may be longer than its pool row if `max_seq_pages` cuts it to fit.
    longest = min(pool_pages * page, INT32_MAX.value) if paged and max_seq_pages > pool_pages else INT32_MAX.value
    tile = tile_for(page)
    launch(
        _decode_step,
        (1 + count, row_splits(device, count, cdiv(most_pages, tile))) if paged else (1,),
        device,
        vector(cache_seqlens_int32),
        vector(cu_seqlens_k),
        table(page_table) if paged else None,
        table(swa_page_table) if mapped else None,
        table(req_to_token) if paged else None,
        vector(req_pool_indices) if paged else None,
        vector(seq_lens),
        vector(mapping),
        count,
        int(seq_len_delta),
        most_pages,
        longest,
        rows,
        0 if mapping is None else mapping.shape[0],
        _ALARM.on(device),
        page,
        tile,
    )
