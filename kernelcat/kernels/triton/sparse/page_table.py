"""A selection of blocks, as the page table of a dense paged kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.checks import fault_if, first_of, outside, report, report_if
from kernelcat.kernels.triton.launch import cdiv, constants, launch
from kernelcat.kernels.triton.metadata.requests import beyond
from kernelcat.kernels.triton.ragged import cells, read, saturated
from kernelcat.kernels.triton.sparse.indexer import Indexer

_ENTRIES = tl.constexpr(512)


@triton.jit(do_not_specialize=["batch", "rows", "width", "slots"])
def _list_pages(
    p: Indexer,
    selection: tl.tensor,
    pages: tl.tensor,
    lengths: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    alarm: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program for each request, head and run of entries. A bad request gets -1 for its pages and its length."""
    PER_BLOCK: tl.constexpr = C.block_size // C.page_size
    row, run = tl.program_id(0).to(tl.int64) // C.runs, tl.program_id(0) % C.runs
    request, head = row // C.heads, row % C.heads
    chosen, length = selection + (head * batch + request) * C.topk, read(p.lengths, request)
    pool_row = read(p.slot_ids, request)
    fault = first_of(
        fault_if(beyond(length, width), "seq_lens"), fault_if((length > 0) & outside(pool_row, rows), "slot_ids")
    )
    report(alarm, fault)
    entry = run * _ENTRIES + tl.arange(0, _ENTRIES)
    block = tl.load(chosen + entry // PER_BLOCK, entry < C.topk * PER_BLOCK, -1)
    position = block * C.block_size + entry % PER_BLOCK * C.page_size
    used = (block >= 0) & (position < length) & (fault == 0)
    slot = tl.load(cells(p.slots, pool_row, position), used, 0)
    stray = used & outside(slot, slots)
    report_if(alarm, stray, "req_to_token")
    page = tl.where(stray | (fault != 0), -1, tl.where(used, saturated(slot // C.page_size * C.heads + head), 0))
    tl.store(pages + row * (C.topk * PER_BLOCK) + entry, page, entry < C.topk * PER_BLOCK)
    if run == 0:
        # Only the last chosen block can be partial.
        whole = tl.minimum(tl.cdiv(tl.where(fault != 0, 0, length), C.block_size), C.topk) - 1
        last = tl.load(chosen + whole, whole >= 0, 0)
        keys = whole * C.block_size + tl.minimum(length - last * C.block_size, C.block_size)
        tl.store(lengths + row, tl.where((fault != 0) | (last < 0), -1, tl.where(whole >= 0, keys, 0)))


def page_table(p: Indexer, selection: Tensor, block_size: int, page_size: int, alarm: int) -> tuple[Tensor, Tensor]:
    (heads, batch, topk), device = selection.shape, selection.device
    entries = topk * block_size // page_size
    runs = cdiv(entries, _ENTRIES.value)
    pages = torch.empty(batch * heads, entries, dtype=torch.int32, device=device)
    lengths = torch.empty(batch * heads, dtype=torch.int32, device=device)
    fixed = constants(heads=heads, topk=topk, block_size=block_size, page_size=page_size, runs=runs)
    sizes = batch, *p.slots.base.shape, p.k[0].shape[0]
    launch(_list_pages, (batch * heads * runs,), device, p, selection, pages, lengths, *sizes, alarm, C=fixed)
    return pages, lengths
