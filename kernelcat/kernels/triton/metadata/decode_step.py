"""The lengths and page tables of a decode step: one program scans, and the others share the requests' rows."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import cdiv, launch
from kernelcat.kernels.triton.metadata.pages import copy_pages, page_of, through, tile_for
from kernelcat.kernels.triton.ragged import (
    Table,
    Vector,
    cells,
    read,
    row_splits,
    table,
    vector,
    write_scan,
)


@triton.jit(do_not_specialize=["count", "delta", "most_pages"])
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
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0) - 1
    if request < 0:
        if tl.program_id(1) == 0:
            write_scan(offsets, lengths, read, seq_lens, count, count, delta)
    elif pages is not None:
        pool_row = read(pool_rows, request)
        used = tl.minimum(tl.cdiv(read(seq_lens, request) + delta, PAGE), most_pages)
        if mapping is None:
            copy_pages(pages, request, 0, req_to_token, pool_row, 0, used, PAGE, TILE)
        else:
            for first in range(tl.program_id(1) * TILE, used, tl.num_programs(1) * TILE):
                column = first + tl.arange(0, TILE)
                live = column < used
                slot = tl.load(cells(req_to_token, pool_row, column * PAGE), live)
                tl.store(cells(pages, request, column), page_of(slot, PAGE), live)
                tl.store(cells(window_pages, request, column), page_of(through(mapping, slot, live), PAGE), live)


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
    most_pages = min(int(max_seq_pages), cdiv(req_to_token.shape[1], page)) if paged else 0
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
        vector(token_to_kv_pool.full_to_swa_index_mapping) if mapped else None,
        count,
        int(seq_len_delta),
        most_pages,
        page,
        tile,
    )
