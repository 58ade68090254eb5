"""Attention over listed slots on FlashInfer's fa2 kernel, with page size 1. Extend, decode and prefill all use it."""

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


def _as_pages(keys: Keys) -> tuple[tuple[Tensor, ...], Tensor]:
    """The caches as `[pages, 1, Hkv, D]`, and the int32 page list."""
    k, v, offsets, slots = keys
    count = int(offsets[-1])
    # Unequal strides would need a second FlashInfer module. Only the listed rows are copied, never a whole cache.
    if k.stride() != v.stride() or not (is_vectorised(k) and is_vectorised(v)):
        copies = key_value_pair(k, v, count)
        for copy, source in zip(copies, (k, v), strict=True):
            copy.copy_(source[:count] if slots is None else gathered(source, slots))
        (k, v), slots = copies, None
    pages = torch.arange(count, dtype=torch.int32, device=k.device) if slots is None else slots.int()
    return tuple(t.as_strided((len(t), 1, *t.shape[1:]), (t.stride(0), *t.stride())) for t in (k, v)), pages


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores. FlashInfer masks and takes the row maximum before it scales, which is right only above 0."""
    if abs(scale) < torch.finfo(torch.float32).tiny:
        return torch.zeros_like(q), 1.0
    return (q, float(scale)) if scale > 0 else (-q, -float(scale))


def attend(
    q: Tensor,
    q_offsets: Tensor,
    keys: Keys,
    out: Tensor,
    *,
    scale: float,
    causal: bool = False,
    window: int = -1,
    cap: float = 0.0,
) -> Tensor:
    """Write `out` and return the natural-log LSE. `q_offsets` is int32 on the host, and covers all of `q`."""
    import flashinfer

    rows, lengths = q_offsets.diff(), keys.offsets.diff()
    if not (rows.bool() & lengths.bool()).any():
        out.zero_()
        return q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

    cache, pages = _as_pages(keys)
    q, scale = with_positive_scale(q, scale)
    last_page_lengths = lengths.clamp_max(1)
    batch = (q_offsets, keys.offsets, pages, last_page_lengths, q.shape[1], keys.k.shape[1], q.shape[2], 1)
    options = {
        "head_dim_vo": out.shape[2],
        "causal": bool(causal),
        "sm_scale": scale,
        "window_left": int(window),
        "logits_soft_cap": max(float(cap), 0.0),
        "q_data_type": q.dtype,
        "kv_data_type": keys.k.dtype,
        # Its splits cover only a window's worth of keys, but our window has no bound to the right.
        "disable_split_kv": window >= 0 and not causal,
    }

    def scratch(size: int) -> Tensor:
        return torch.empty(max(size, 16), dtype=torch.uint8, device=q.device)

    with torch.cuda.device(q.device):
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch(0), backend="fa2")
        wrapper.reset_workspace_buffer(*map(scratch, wrapper.workspace_size(*batch, **options)))
        wrapper.plan(*batch, **options)
        result, lse = wrapper.run(readable(q), cache, out=writable(out), return_lse=True, enable_pdl=False)
    if not lengths.all():
        keyless = (lengths == 0).repeat_interleave(rows).to(q.device)[:, None]
        result.masked_fill_(keyless[..., None], 0)
        lse.masked_fill_(keyless, -torch.inf)
    out.copy_(result)
    return lse.mul_(LN2)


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
