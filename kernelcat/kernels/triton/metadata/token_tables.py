"""DeepSeek-V4's tables, which have one row a token."""

from __future__ import annotations

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.scans import cells, read, row_splits, saturated
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.pages import page_of, through
from kernelcat.kernels.triton.metadata.requests import check_request, checked_length
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, launch, next_power_of_2

_PAGE_TILE = 256
_MOST_TOKENS = 16
_WINDOW_TILE = 512
_ROLES = {"pool_rows": "req_pool_indices_repeated", "lengths": "seq_lens_casual"}
_POSITIONS = Alarm("attention.build_page_table_positions", **_ROLES)
_WINDOWS = Alarm(
    "attention.build_causal_swa_page_indices", **_ROLES, slots="req_to_token (a slot that full_to_swa_mapping lacks)"
)


@triton.jit(do_not_specialize=["tokens", "span", "columns", "window", "rows"])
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
    rows: tl.tensor,
    alarm: tl.tensor,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    begin = tl.program_id(0).to(tl.int64) * span
    end = tl.minimum(begin + span, tokens)
    token = begin + tl.arange(0, TOKENS)
    mine = (token < end) & (tl.program_id(1) == 0)
    length = checked_length(read(visible, token, mine))
    report_if(alarm, length < 0, "lengths")
    report_if(alarm, mine & outside(read(pool_rows, token, mine), rows), "pool_rows")
    for first in range(tl.program_id(1) * TILE, columns, tl.num_programs(1) * TILE):
        column = first + tl.arange(0, TILE)
        # Reading costs a sector an entry, so tokens of one request, which are neighbours, read their row once.
        held_row, held = tl.cast(-1, tl.int64), tl.full([TILE], -1, tl.int32)
        for row in range(begin, end):
            pool_row = read(pool_rows, row)
            if pool_row != held_row:
                held_row = pool_row
                listed = (column < columns) & ~outside(pool_row, rows)
                held = page_of(tl.load(cells(req_to_token, pool_row, column * PAGE), listed, -1), PAGE)
            tl.store(cells(pages, row, column), held, column < columns)
    if lengths is not None:
        tl.store(lengths + token, length, mine)
    tl.store(positions + token, tl.maximum(length - 1, -1), mine)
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
        req_to_token.shape[0],
        _POSITIONS.on(device),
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


@triton.jit(do_not_specialize=["tokens", "window", "columns", "rows", "longest", "mapped_slots"])
def _window_slots(
    out: tl.tensor,
    req_to_token: Table,
    mapping: Vector,
    pool_rows: Vector,
    visible: Vector,
    tokens: tl.tensor,
    window: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    longest: tl.tensor,
    mapped_slots: tl.tensor,
    alarm: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    age = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    pool_row = read(pool_rows, token, token < tokens)
    length = checked_length(read(visible, token, token < tokens), 0, longest)
    live = (age < tl.minimum(length, window)) & ~check_request(alarm, length, pool_row, rows)
    slot = through(alarm, mapping, mapped_slots, tl.load(cells(req_to_token, pool_row, length - 1 - age), live, -1))
    tl.store(out + token * columns + age, saturated(slot), (token < tokens) & (age < columns))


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
        *req_to_token.shape,
        full_to_swa_mapping.shape[0],
        _WINDOWS.on(device),
        rows,
        width,
    )
    return out
