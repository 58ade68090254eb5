"""Attention over listed pages or slots on FlashInfer's fa2 kernel. Extend, decode and prefill all use it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import gathered, is_vectorised, key_value_pair, readable, writable

LN2 = math.log(2)


class Keys(NamedTuple):
    """Request b sees the rows `slots[offsets[b] : offsets[b + 1]]` of `k` and `v`, or that range itself if None."""

    k: Tensor
    v: Tensor
    offsets: Tensor  # int32, on the host, from 0
    slots: Tensor | None = None


class Pages(NamedTuple):
    """Request b has `lengths[b]` keys, on the pages `listed[offsets[b] : offsets[b + 1]]` of the NHD `k` and `v`."""

    k: Tensor
    v: Tensor
    offsets: Tensor  # int32, on the host, from 0
    listed: Tensor  # int32
    lengths: Tensor  # int32, on the host


def listed_pages(k: Tensor, v: Tensor, offsets: Tensor, listed: Tensor | None, lengths: Tensor) -> Pages:
    """Pages that FlashInfer can read. If `listed` is None, they are the first ones, in order."""
    count = int(offsets[-1])
    # Unequal strides would need a second FlashInfer module. Only the listed pages are copied, never a whole cache.
    if k.stride() != v.stride() or not (is_vectorised(k) and is_vectorised(v)):
        copies = key_value_pair(k, v, count)
        for copy, source in zip(copies, (k, v), strict=True):
            copy.copy_(source[:count] if listed is None else gathered(source, listed))
        (k, v), listed = copies, None
    listed = torch.arange(count, dtype=torch.int32, device=k.device) if listed is None else listed.int()
    return Pages(k, v, offsets, listed, lengths)


def _as_pages(keys: Keys) -> Pages:
    k, v = (t.as_strided((len(t), 1, *t.shape[1:]), (t.stride(0), *t.stride())) for t in (keys.k, keys.v))
    return listed_pages(k, v, keys.offsets, keys.slots, keys.offsets.diff())


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores. FlashInfer masks and takes the row maximum before it scales, which is right only above 0."""
    if abs(scale) < torch.finfo(torch.float32).tiny:
        return torch.zeros_like(q), 1.0
    return (q, float(scale)) if scale > 0 else (-q, -float(scale))


def attend_pages(
    q: Tensor,
    q_offsets: Tensor,
    pages: Pages,
    out: Tensor,
    *,
    scale: float,
    causal: bool = False,
    window: int = -1,
    cap: float = 0.0,
    decode: bool = False,
) -> Tensor:
    """Write `out` and return the natural-log LSE. `q_offsets` is int32 on the host, and covers all of `q`.

    With `decode`, each request has one query, and FlashInfer's decode wrapper plans the call.
    """
    import flashinfer

    (_, page, kv_heads, _), lengths = pages.k.shape, pages.lengths
    q, scale = with_positive_scale(q, scale)
    last_page_lengths = lengths - (pages.offsets.diff() - 1).clamp_min(0) * page
    batch: tuple[Any, ...] = (pages.offsets, pages.listed, last_page_lengths, q.shape[1], kv_heads, q.shape[2], page)
    options = {
        "sm_scale": scale,
        "window_left": int(window),
        "logits_soft_cap": max(float(cap), 0.0),
        "q_data_type": q.dtype,
        "kv_data_type": pages.k.dtype,
        # Its splits cover only a window's worth of keys, but our window has no bound to the right.
        "disable_split_kv": window >= 0 and not causal,
    }

    def scratch(size: int) -> Tensor:
        return torch.empty(max(size, 16), dtype=torch.uint8, device=q.device)

    with torch.cuda.device(q.device):
        if decode:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch(0), use_tensor_cores=True, backend="fa2")
        else:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch(0), backend="fa2")
            batch, options = (q_offsets, *batch), options | {"head_dim_vo": out.shape[2], "causal": bool(causal)}
        wrapper.reset_workspace_buffer(*map(scratch, wrapper.workspace_size(*batch, **options)))
        wrapper.plan(*batch, **options)
        result, lse = wrapper.run(readable(q), (pages.k, pages.v), out=writable(out), return_lse=True, enable_pdl=False)
    if not lengths.all():
        keyless = (lengths == 0).repeat_interleave(q_offsets.diff()).to(q.device)[:, None]
        result.masked_fill_(keyless[..., None], 0)
        lse.masked_fill_(keyless, -torch.inf)
    out.copy_(result)
    return lse.mul_(LN2)


def attend(q: Tensor, q_offsets: Tensor, keys: Keys, out: Tensor, **options: Any) -> Tensor:
    """`attend_pages` for listed slots, which are pages of one token."""
    if not (q_offsets.diff().bool() & keys.offsets.diff().bool()).any():
        out.zero_()
        return q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    return attend_pages(q, q_offsets, _as_pages(keys), out, **options)


def attend_rows(q: Tensor, rows: Tensor, q_offsets: Tensor, keys: Keys, out: Tensor, **options: Any) -> None:
    """`attend` for the listed rows of `q` and `out`. FlashInfer's own have no gaps between requests."""
    result = out.new_empty(len(rows), *out.shape[1:])
    attend(q[rows], q_offsets, keys, result, **options)
    out[rows] = result


def finish(out: Tensor, lse: Tensor, v_scale: float, sinks: Tensor | None) -> None:
    """Apply what FlashInfer's kernel lacks, to `out` in place. `lse` is that of the keys alone."""
    if sinks is not None:
        share = torch.sigmoid(lse - sinks.float()).masked_fill_(lse == -torch.inf, 0)
        out.mul_(share.mul_(float(v_scale))[..., None])
    elif v_scale != 1:
        out.mul_(float(v_scale))
