"""The launchers of both ops. `kind` is a subclass of `Plan`; without `split`, a request's bits are its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.guards import guard
from kernelcat.kernels.triton.attention.plan import Plan
from kernelcat.kernels.triton.attention.variants.scalars import pack_count
from kernelcat.kernels.triton.paged.arguments import pages_of, problem_of, results_of
from kernelcat.kernels.triton.paged.plans import dims_of, plan_of
from kernelcat.kernels.triton.paged.problem import Extents, Paging, Problem
from kernelcat.kernels.triton.replay import replayable

Result = Tensor | tuple[Tensor, Tensor]

_CHECKED = "custom_mask", "relative_bias", "shift_cos_sin", "position_offsets", "q_scale", "k_scale"
_ROLES = {"q_offsets": "cu_seqlens_q", "longest": "max_seqlen_q"}
_PAGED_ALARM = Alarm(
    "attention.paged_attention", *_CHECKED, "cache_indirection", **_ROLES, lengths="seq_lens", pages="block_tables"
)
_PACKED_ALARM = Alarm("attention.attention", *_CHECKED, **_ROLES, lengths="cu_seqlens_k")
_PADDED_ALARM = Alarm("attention.attention", *_CHECKED, q_offsets="q_ranges", lengths="kv_ranges")


class _Shape(NamedTuple):
    """`heads_first` is the queries' layout. `longest` bounds a request's queries, and `keys` the batch's keys."""

    heads_first: bool
    kv_heads: int
    page: int | None
    batch: int
    rows: int
    longest: int
    keys: int


def _run(a: Any, p: Problem, shape: _Shape, split: bool, kind: Any) -> Result:
    heads_first, kv_heads, page, batch, rows, longest, keys = shape
    dims = dims_of(p, a.q.shape[-3 if heads_first else -2], kv_heads)
    out, lse, destination = results_of(a, p, dims.v_dim, heads_first)
    if batch == 0 or rows == 0:
        for tensor, value in ((out, 0), (a.out_block_scales, 0), (lse, -torch.inf)):
            if tensor is not None and rows:
                tensor.fill_(value)
    elif split:
        if p.window is not None:
            keys = min(keys, batch * (p.window + (p.sink_tokens or 0)) + rows)
        if (a.causal or p.window_right is not None) and longest > 1:
            keys = max(keys - rows, 0)
        plan_of(a, p, dims, kind, longest <= 1, page).run(p, destination, batch, rows, longest, keys)
    else:
        plan_of(a, p, dims, kind, False, page, invariant=True).run_unsplit(p, destination, batch, rows)
    return out if lse is None else (out, lse)


def _extents(offsets: Tensor | None, rows: int, ranges: Tensor | None) -> Extents:
    if offsets is not None:
        return Extents(offsets.contiguous(), size_code=pack_count(rows))
    return Extents(None, pack_count(rows), None if ranges is None else ranges.contiguous())


def paged_launcher(split: bool = True, kind: Any = Plan) -> Callable[..., Result]:
    @replayable
    def paged_attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_tables: Tensor,
        cu_seqlens_q: Tensor,
        seq_lens: Tensor,
        max_seqlen_q: int,
        *,
        kv_layout: str = "NHD",
        causal: bool = True,
        sm_scale: float | None = None,
        window_left: int = -1,
        chunk_size: int = 0,
        sink_tokens: int = 0,
        sinks: Tensor | None = None,
        logit_cap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
        position_offsets: Tensor | None = None,
        logn_length: int = 0,
        relative_bias: Tensor | None = None,
        relative_max_distance: int = 0,
        custom_mask: Tensor | None = None,
        tree_mask: Tensor | None = None,
        block_sparse: Sequence[int] | None = None,
        cache_capacity: int = 0,
        shift_cos_sin: Tensor | None = None,
        shift_is_neox: bool = True,
        k_block_scales: Tensor | None = None,
        v_block_scales: Tensor | None = None,
        q_scale: float | Tensor | None = None,
        cache_indirection: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        out_scale: float | Tensor | None = None,
        out_block_scales: Tensor | None = None,
        window_right: int = -1,
        key_bounds: Tensor | None = None,
        qv: Tensor | None = None,
        out_scales_swizzled: bool = False,
    ) -> Result:
        a, heads_first = SimpleNamespace(**locals()), kv_layout == "HND"
        page, kv_heads = k_cache.shape[2:0:-1] if heads_first else k_cache.shape[1:3]
        ring = int(cache_capacity), int(sink_tokens)
        keys = pages_of(block_tables, seq_lens, len(k_cache), page, cache_indirection, *ring)
        where = _extents(cu_seqlens_q, len(q), None), *keys
        checks = guard(_PAGED_ALARM.on(q.device), len(q), max_seqlen_q)
        p, batch = problem_of(a, checks, k_cache, v_cache, (False, heads_first), where), seq_lens.numel()
        shape = _Shape(
            False, kv_heads, page, batch, q.shape[0], int(max_seqlen_q), batch * page * block_tables.shape[1]
        )
        return _run(a, p, shape, split, kind)

    return paged_attention


def attention_launcher(split: bool = True, kind: Any = Plan) -> Callable[..., Result]:
    @replayable
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        q_ranges: Tensor | None = None,
        kv_ranges: Tensor | None = None,
        layout: str = "NHD",
        causal: bool = True,
        sm_scale: float | None = None,
        window_left: int = -1,
        chunk_size: int = 0,
        sink_tokens: int = 0,
        sinks: Tensor | None = None,
        logit_cap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        return_lse: bool = False,
        position_offsets: Tensor | None = None,
        logn_length: int = 0,
        relative_bias: Tensor | None = None,
        relative_max_distance: int = 0,
        custom_mask: Tensor | None = None,
        tree_mask: Tensor | None = None,
        block_sparse: Sequence[int] | None = None,
        shift_cos_sin: Tensor | None = None,
        shift_is_neox: bool = True,
        k_block_scales: Tensor | None = None,
        v_block_scales: Tensor | None = None,
        q_scale: float | Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        out_scale: float | Tensor | None = None,
        out_block_scales: Tensor | None = None,
        window_right: int = -1,
        key_bounds: Tensor | None = None,
        qv: Tensor | None = None,
        out_scales_swizzled: bool = False,
    ) -> Result:
        a, heads_first = SimpleNamespace(**locals()), layout == "HND"
        tokens, heads = (-2, -3) if heads_first else (-3, -2)
        queries, keys, pages = q.shape[tokens], k.shape[tokens], q.shape[0] if q.dim() == 4 else 1
        where = _extents(cu_seqlens_q, queries, q_ranges), _extents(cu_seqlens_k, keys, kv_ranges), Paging()
        alarm = _PADDED_ALARM if cu_seqlens_q is None else _PACKED_ALARM
        p = problem_of(
            a, guard(alarm.on(q.device), pages * queries, max_seqlen_q), k, v, (heads_first, heads_first), where
        )
        batch, longest = (pages, queries) if cu_seqlens_q is None else (len(cu_seqlens_q) - 1, int(max_seqlen_q or 0))
        shape = _Shape(heads_first, k.shape[heads], None, batch, pages * queries, longest, pages * keys)
        return _run(a, p, shape, split, kind)

    return attention


paged_attention, paged_attention_unsplit = paged_launcher(), paged_launcher(split=False)
attention, attention_unsplit = attention_launcher(), attention_launcher(split=False)
