"""Decode with attention.paged_attention on FlashInfer's XQA. It needs no plan, so it can be captured in a graph."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.guards.indices import report, report_outside
from kernelcat.kernels.cuda.layout import is_vectorised, packed
from kernelcat.kernels.cuda.modules import arguments_of, load
from kernelcat.kernels.cuda.page_tables import OP, Arguments, bad_requests, paged_launcher, score_scale

# XQA splits keys over at most one block an SM, and a block leaves up to 32 rows of 256 halves and their sums.
_SCRATCH_PER_SM = 32 << 10
# XQA gives hidden keys the score -1e5, so they count unless a visible key's is well above that.
_LOWEST_SCORE = -9e4


def _within_reach(a: Arguments, live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A page table and lengths in which each request starts at its window's page, and has a key if it is not `live`.

    XQA loads whole tiles from before the window, and reads table entries past the length. The third result says
    which requests list a page outside the cache. They get page 0 in its place.
    """
    page, width = a.k_cache.shape[1], a.block_tables.shape[1]
    last = (a.seq_lens.long()[:, None] - 1) * live[:, None]
    first_page = torch.zeros_like(last)
    if a.window_left >= 0:
        first_page, width = (last - a.window_left).clamp_min(0) // page, min(width, a.window_left // page + 2)
    columns = torch.minimum(first_page + torch.arange(width, device=last.device), last // page)
    table = a.block_tables.gather(1, columns) * live[:, None]
    outside = report_outside(OP, "block_tables", table, len(a.k_cache))
    return packed(table.masked_fill_(outside, 0).int()), (last + 1 - first_page * page).int(), outside.any(1)


def _scores_too_low(a: Arguments, q: Tensor, table: Tensor, lengths: Tensor, live: Tensor) -> Tensor:
    """Report the requests in which hidden keys might count. The newest key is always visible, so it is the witness."""
    last, page = lengths.long() - 1, a.k_cache.shape[1]
    newest = a.k_cache[table.gather(1, last // page), last % page]
    scores = (q.unflatten(2, (newest.shape[2], -1)).float() * newest[..., None, :]).sum(-1) * score_scale(a)
    lowest = scores.flatten(1).amin(1).clamp_min(-(2**31))
    return report(OP, "the scores of q", lowest, (lowest < _LOWEST_SCORE) & live)


def _by_row(a: Arguments, bounds: Tensor, out: Tensor, live: Tensor, bad: Tensor) -> Tensor:
    """From a result for each request, that of each row of `q`: 0 if it sees no key, and NaN if its request is `bad`."""
    row = torch.arange(len(a.q), device=out.device)
    owner = torch.searchsorted(bounds[1:], row, right=True).clamp_max(len(live) - 1)
    owned = (row < bounds[-1]) | bad.all()
    result = out[owner].masked_fill_(~(live[owner] & owned)[:, None, None], 0)
    return result.masked_fill_((bad[owner] & owned)[:, None, None], torch.nan)


def _decode(a: Arguments) -> tuple[Tensor, None]:
    import flashinfer

    if a.max_seqlen_q > 1:  # a launcher that was bound on a decode step may be given any other
        raise ValueError(f"max_seqlen_q: expected at most 1 for XQA, got {a.max_seqlen_q}")
    (rows, _, dim), batch, device = a.q.shape, len(a.seq_lens), a.q.device
    if not (rows and batch):
        return a.q.new_zeros(a.q.shape), None
    bounds = a.cu_seqlens_q.long().contiguous()
    bad = bad_requests(a, bounds, a.seq_lens)
    live = (bounds.diff() > 0) & (a.seq_lens > 0) & ~bad
    if not (a.k_cache.numel() and a.block_tables.numel()):
        return _by_row(a, bounds, a.q.new_zeros(batch, *a.q.shape[1:]), live, bad), None
    k, v = a.k_cache, a.v_cache
    # XQA counts the keys' strides in heads, and takes them for the values. A bound launcher may be given any others.
    in_heads = k.stride() == v.stride() and not any(stride % dim for stride in k.stride()[:-1])
    if not (in_heads and is_vectorised(k) and is_vectorised(v)):
        k, v = (t.clone(memory_format=torch.contiguous_format) for t in (k, v))
    table, lengths, bad_pages = _within_reach(a, live)
    q = packed(a.q[bounds[:-1].clamp(0, rows - 1)])[:, None]
    bad = bad | bad_pages | _scores_too_low(a, q, table, lengths, live & ~bad_pages)
    out = torch.empty_like(q)
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    flashinfer.xqa(
        q=q,
        k_cache=k,
        v_cache=v,
        page_table=table,
        seq_lens=lengths.view(torch.uint32),
        output=out,
        workspace_buffer=torch.empty(sms * _SCRATCH_PER_SM, dtype=torch.uint8, device=device),
        semaphores=torch.zeros(batch * k.shape[2], dtype=torch.int32, device=device).view(torch.uint32),
        num_kv_heads=k.shape[2],
        page_size=k.shape[1],
        sinks=None if a.sinks is None else packed(a.sinks.float()).view(k.shape[2], -1),
        q_scale=score_scale(a) * math.sqrt(dim),  # XQA divides by the root itself
        sliding_win_size=a.window_left + 1,
        kv_layout="NHD",
        sm_count=sms,
        enable_pdl=False,
    )
    return _by_row(a, bounds, out[:, 0], live, bad), None


decode = paged_launcher(_decode)


def prepare(*args: Any, **kwargs: Any) -> None:
    a = arguments_of(decode, args, kwargs)
    page, kv_heads = (a.k_cache.shape[a.kv_layout.index(axis) + 1] for axis in "NH")
    dtype, dim, group, window = a.q.dtype, a.q.shape[2], a.q.shape[1] // kv_heads, bool(a.window_left >= 0)
    description = f"XQA {str(dtype).removeprefix('torch.')} {dim}, page {page}, group {group}" + " window" * window
    load(description, "xqa", "get_xqa_module", dtype, dtype, page, dim, group, window, dtype, 1, False)
