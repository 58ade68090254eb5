"""DeepSeek-V4's tables, which have one row a token."""

from __future__ import annotations

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.launch import cdiv, launch, next_power_of_2
from kernelcat.kernels.triton.metadata.pages import page_of, through
from kernelcat.kernels.triton.ragged import (
    Table,
    Vector,
    cells,
    read,
    row_splits,
    table,
    vector,
)

_PAGE_TILE = 256
_MOST_TOKENS = 16
_WINDOW_TILE = 512


@triton.jit(do_not_specialize=["tokens", "span", "columns", "window"])
def _positions_and_pages(
    pages: Table,
    lengths: tl.tensor,
    positions: tl.tensor,
    window_lens: tl.tensor,
    req_to_token: Table,
    pool_rows: Vector,
    visible: Vector,
    tokens: tl.tensor,
    span: tl.tensor,
    columns: tl.tensor,
    window: tl.tensor,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    begin = tl.program_id(0).to(tl.int64) * span
    end = tl.minimum(begin + span, tokens)
    token = begin + tl.arange(0, TOKENS)
    mine = (token < end) & (tl.program_id(1) == 0)
    length = read(visible, token, mine)
    for first in range(tl.program_id(1) * TILE, columns, tl.num_programs(1) * TILE):
        column = first + tl.arange(0, TILE)
        # Reading costs a sector an entry, so tokens of one request, which are neighbours, read their row once.
        held_row, held = tl.cast(-1, tl.int64), tl.full([TILE], -1, tl.int32)
        for row in range(begin, end):
            pool_row = read(pool_rows, row)
            if pool_row != held_row:
                held_row = pool_row
                held = page_of(tl.load(cells(req_to_token, pool_row, column * PAGE), column < columns), PAGE).to(
                    tl.int32
                )
            tl.store(cells(pages, row, column), held, column < columns)
    if lengths is not None:
        tl.store(lengths + token, length, mine)
    tl.store(positions + token, length - 1, mine)
    tl.store(window_lens + token, tl.minimum(length, window), mine)


def build_page_table_positions(
    *,
    req_to_token: Tensor,
    req_pool_indices_repeated: Tensor,
    seq_lens_casual: Tensor,
    max_seq_len: int,
    page_size: int,
    swa_window: int,
) -> SimpleNamespace:
    device, tokens, page = req_to_token.device, seq_lens_casual.shape[0], int(page_size)
    columns = cdiv(min(int(max_seq_len), req_to_token.shape[1]), page)
    pages = torch.empty(tokens, columns, dtype=torch.int32, device=device)
    positions, window_lens = pages.new_empty(tokens), pages.new_empty(tokens)
    lengths = None if seq_lens_casual.dtype == torch.int32 else pages.new_empty(tokens)
    span = min(tokens // (8 * gpu_of(device).sm_count) + 1, _MOST_TOKENS)
    programs = cdiv(tokens, span)
    launch(
        _positions_and_pages,
        (programs, row_splits(device, programs, cdiv(columns, _PAGE_TILE))),
        device,
        table(pages),
        lengths,
        positions,
        window_lens,
        table(req_to_token),
        vector(req_pool_indices_repeated),
        vector(seq_lens_casual),
        tokens,
        span,
        columns,
        int(swa_window),
        page,
        _MOST_TOKENS,
        _PAGE_TILE,
    )
    return SimpleNamespace(
        seq_lens_casual=seq_lens_casual if lengths is None else lengths,
        positions_casual=positions,
        swa_topk_lengths=window_lens,
        page_table=pages,
    )


@triton.jit(do_not_specialize=["tokens", "window", "columns"])
def _window_slots(
    out: tl.tensor,
    req_to_token: Table,
    mapping: Vector,
    pool_rows: Vector,
    visible: Vector,
    tokens: tl.tensor,
    window: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    age = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    length = read(visible, token, token < tokens)
    live = age < tl.minimum(length, window)
    slot = tl.load(cells(req_to_token, read(pool_rows, token, token < tokens), length - 1 - age), live)
    tl.store(out + token * columns + age, through(mapping, slot, live), (token < tokens) & (age < columns))


def build_causal_swa_page_indices(
    *,
    req_to_token: Tensor,
    full_to_swa_mapping: Tensor,
    req_pool_indices_repeated: Tensor,
    seq_lens_casual: Tensor,
    swa_window: int,
    page_index_aligned_size: int,
) -> Tensor:
    device, tokens = req_to_token.device, seq_lens_casual.shape[0]
    columns = int(cdiv(swa_window, page_index_aligned_size) * page_index_aligned_size)
    out = torch.empty(tokens, columns, dtype=torch.int32, device=device)
    width = min(next_power_of_2(columns), _WINDOW_TILE)
    rows = _WINDOW_TILE // width
    launch(
        _window_slots,
        (cdiv(tokens, rows), cdiv(columns, width)),
        device,
        out,
        table(req_to_token),
        vector(full_to_swa_mapping),
        vector(req_pool_indices_repeated),
        vector(seq_lens_casual),
        tokens,
        int(swa_window),
        columns,
        rows,
        width,
    )
    return out
