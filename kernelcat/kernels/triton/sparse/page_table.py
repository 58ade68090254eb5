"""A selection of blocks, as the page table of a dense paged kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.scans import cells, read, saturated
from kernelcat.kernels.triton.common.tensors import count_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch
from kernelcat.kernels.triton.sparse.indexer import Indexer, extent

_ENTRIES = tl.constexpr(512)


@triton.jit(do_not_specialize=["batch"])
def _list_pages(
    p: Indexer, selection: tl.tensor, pages: tl.tensor, lengths: tl.tensor, batch: tl.tensor, C: tl.constexpr
) -> None:
    """One program for each request, head and run of entries. A bad request gets -1 for its pages and its length."""
    PER_BLOCK: tl.constexpr = C.block_size // C.page_size
    row, run = tl.program_id(0).to(tl.int64) // C.runs, tl.program_id(0) % C.runs
    request, head = row // C.heads, row % C.heads
    chosen, own = selection + (head * batch + request) * C.topk, extent(p, request.to(tl.int32), batch > 0)
    length, fault = own.position + own.tokens, own.fault
    entry = run * _ENTRIES + tl.arange(0, _ENTRIES)
    block = tl.load(chosen + entry // PER_BLOCK, entry < C.topk * PER_BLOCK, -1)
    position = block * C.block_size + entry % PER_BLOCK * C.page_size
    used = (block >= 0) & (position < length)
    slot = tl.load(cells(p.slots, read(p.slot_ids, request), position), used, 0)
    stray = used & outside(slot, count_of(p.limits.cache_rows))
    report_if(p.limits.alarm, stray, "req_to_token")
    page = tl.where(stray | (fault != 0), -1, tl.where(used, saturated(slot // C.page_size * C.heads + head), 0))
    tl.store(pages + row * (C.topk * PER_BLOCK) + entry, page, entry < C.topk * PER_BLOCK)
    if run == 0:
        # Only the last chosen block can be partial.
        whole = tl.minimum(tl.cdiv(length, C.block_size), C.topk) - 1
        last = tl.load(chosen + whole, whole >= 0, 0)
        keys = whole * C.block_size + tl.minimum(length - last * C.block_size, C.block_size)
        tl.store(lengths + row, tl.where(fault != 0, -1, tl.where(whole >= 0, keys, 0)))


def page_table(p: Indexer, selection: Tensor, block_size: int, page_size: int) -> tuple[Tensor, Tensor]:
    (heads, batch, topk), device = selection.shape, selection.device
    entries = topk * block_size // page_size
    runs = cdiv(entries, _ENTRIES.value)
    pages = torch.empty(batch * heads, entries, dtype=torch.int32, device=device)
    lengths = torch.empty(batch * heads, dtype=torch.int32, device=device)
    fixed = constants(heads=heads, topk=topk, block_size=block_size, page_size=page_size, runs=runs)
    launch(_list_pages, (batch * heads * runs,), device, p, selection, pages, lengths, batch, C=fixed)
    return pages, lengths
