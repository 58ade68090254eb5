"""Block tables in one launch, in which several programs take turns at each row's tiles."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report_if
from kernelcat.kernels.triton.common.scans import INT32_MAX, cells, read, row_splits, saturated, write
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.pages import page_of, tile_for
from kernelcat.kernels.triton.metadata.requests import beyond, check_request, checked_length, pages_to_write
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_ALARM = Alarm("attention.fill_block_tables", "pool_rows", "lengths", room="lengths or first_columns")


@triton.jit
def _through(mapping: Vector, size: tl.tensor, ids: tl.tensor, live: tl.tensor) -> tl.tensor:
    if mapping is None:
        return ids
    else:
        return read(mapping, ids, live & (ids >= 0) & (ids < size))


_SIZES = ["pages", "rows", "width", "slot_count", "page_count", "added", "branches", "steps"]


@triton.jit(do_not_specialize=_SIZES)
def _block_tables(
    block_tables: Table,
    seq_lens: Vector,
    req_to_token: Table,
    pool_rows: Vector,
    lengths: Vector,
    first_columns: Vector,
    slot_map: Vector,
    page_map: Vector,
    pages: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    slot_count: tl.tensor,
    page_count: tl.tensor,
    added: tl.tensor,
    branches: tl.tensor,
    steps: tl.tensor,
    alarm: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, turn = tl.program_id(0), tl.program_id(1)
    source = row // branches
    pool_row, prefix = read(pool_rows, source), read(lengths, source)
    start = tl.cast(0, tl.int64) if first_columns is None else read(first_columns, source)
    length = checked_length(prefix, added, tl.minimum(tl.cast(pages, tl.int64) * PAGE, INT32_MAX))
    spread = tl.cdiv(prefix % PAGE + steps, PAGE)
    cramped = (length >= 0) & (beyond(start) | (start + length + (branches - 1) * spread * PAGE > width))
    report_if(alarm, cramped, "lengths" if first_columns is None else "room")
    bad = check_request(alarm, length, pool_row, rows) | cramped
    length = tl.where(bad, -1, length)
    write(seq_lens, row, length, turn == 0)
    used = pages_to_write(length, pages, PAGE)
    for first in range(turn * TILE, used, tl.num_programs(1) * TILE):
        entry = tl.cast(first, tl.int64) + tl.arange(0, TILE)
        live = (entry < used) & ~bad
        column = start + (entry + tl.where(entry >= prefix // PAGE, row % branches * spread, 0)) * PAGE
        slot = _through(slot_map, slot_count, tl.load(cells(req_to_token, pool_row, column), live, -1), live)
        page = saturated(_through(page_map, page_count, page_of(slot, PAGE), live))
        tl.store(cells(block_tables, row, entry), tl.where(bad, -1, tl.maximum(page, 0)), entry < used)


def fill_block_tables(
    block_tables: Tensor,
    seq_lens: Tensor,
    req_to_token: Tensor,
    pool_rows: Tensor,
    lengths: Tensor,
    page_size: int,
    *,
    added: int = 0,
    first_columns: Tensor | None = None,
    slot_map: Tensor | None = None,
    page_map: Tensor | None = None,
    branches: int = 1,
    draft_steps: int = 1,
) -> None:
    device, (batch, pages), tile = seq_lens.device, block_tables.shape, tile_for(page_size)
    launch(
        _block_tables,
        (batch, row_splits(device, batch, cdiv(pages, tile))),
        device,
        table(block_tables),
        vector(seq_lens),
        table(req_to_token),
        *map(vector, (pool_rows, lengths, first_columns, slot_map, page_map)),
        pages,
        *req_to_token.shape,
        *(0 if mapping is None else mapping.shape[0] for mapping in (slot_map, page_map)),
        int(added),
        int(branches),
        int(draft_steps),
        _ALARM.on(device),
        int(page_size),
        tile,
    )
