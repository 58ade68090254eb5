"""Byte and FLOP counts. They follow causality, windows and chunks, and take no credit for what tensors hide."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cost
from kernelcat.ops.paged.addressing import by_token, live_places
from kernelcat.ops.paged.attention import count, spans
from kernelcat.ops.paged.quantised import BLOCK, NVFP4
from kernelcat.ops.paged.results import output_dtype, value_dim
from kernelcat.ops.slots.cases.parts import cache_row_bytes
from kernelcat.registry.op import Arguments


def _pairs(a: Arguments, length: int, new: int) -> int:
    p = torch.arange(length - new, length)
    start, end = torch.zeros_like(p), p + 1 if a.causal else torch.full_like(p, length)
    if a.window_right >= 0:
        end = end.minimum(p + a.window_right + 1)
    if a.chunk_size:
        start = p // a.chunk_size * a.chunk_size
        start, end = start.clamp_min(0), end.minimum(start + a.chunk_size)
    recent = start.maximum(p - a.window_left) if a.window_left >= 0 else start
    sinks = recent.minimum(end).clamp_max(a.sink_tokens) - start
    return int(((end - recent).clamp_min(0) + sinks.clamp_min(0)).sum())


def _cost(a: Arguments, k: Tensor, v: Tensor, layout: str, heads: int, requests: Iterable[tuple[int, int]]) -> Cost:
    pairs = keys = queries = 0
    for length, new in requests:
        pairs, queries = pairs + _pairs(a, length, new), queries + new
        keys += len(live_places(length, new, a.window_left, a.chunk_size, a.sink_tokens))
    dim, v_dim, dtype = a.q.shape[-1], value_dim(v), output_dtype(a)
    dim += 0 if a.qv is None else v_dim
    key_bytes = cache_row_bytes(*(by_token(t, layout)[(0,) * (t.dim() - 3)] for t in (k, v))) if keys else 0
    if k.dtype == NVFP4:
        key_bytes += 2 * key_bytes // BLOCK
    out_bytes = v_dim // 2 + v_dim // BLOCK if dtype == NVFP4 else v_dim * dtype.itemsize
    return Cost(
        keys * key_bytes + queries * heads * (dim * a.q.itemsize + out_bytes), 2 * pairs * heads * (dim + v_dim)
    )


def paged(a: Arguments) -> Cost:
    requests = zip(a.seq_lens.tolist(), a.cu_seqlens_q.diff().tolist(), strict=True)
    return _cost(a, a.k_cache, a.v_cache, a.kv_layout, a.q.shape[1], requests)


def plain(a: Arguments) -> Cost:
    requests = [(count(keys), count(rows)) for _, rows, keys in spans(a)]
    return _cost(a, a.k, a.v, a.layout, by_token(a.q, a.layout).shape[-2], requests)
