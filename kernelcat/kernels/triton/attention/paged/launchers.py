"""The launchers of `paged_attention` and `attention`: from their options to a problem, a plan and the results."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.attention_options import AttentionOptions, takes_attention_options
from kernelcat.kernels.triton.attention.core.config import FARTHEST, Buckets, Variant
from kernelcat.kernels.triton.attention.core.faults import Guard, guard
from kernelcat.kernels.triton.attention.core.mask import NARROW, MaskRule, is_patterned
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.paged.arguments import (
    NO_FACTOR,
    dense,
    extents_of,
    limit,
    pages_of,
    pair_table,
    scale_of,
    view,
)
from kernelcat.kernels.triton.attention.paged.body import PAGED
from kernelcat.kernels.triton.attention.paged.problem import Extents, PagedConstants, PagedProblem, Paging, Scales
from kernelcat.kernels.triton.attention.paged.results import PADDED_WRITER, WRITER, OutputView
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Arguments, KernelsFor, Portable
from kernelcat.kernels.triton.attention.plan.plan import Plan, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.attention.plan.tiles import short_of_registers
from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.tensors import Heads, View, pack_count, varying
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.replay import empty, replayable

Result = Tensor | tuple[Tensor, Tensor]

_CHECKED = "custom_mask", "relative_bias", "shift_cos_sin", "position_offsets", "q_scale", "k_scale"
_ROLES = {"q_offsets": "cu_seqlens_q", "longest": "max_seqlen_q"}
_PAGED_ALARM = Alarm(
    "attention.paged_attention", *_CHECKED, "cache_indirection", **_ROLES, lengths="seq_lens", pages="block_tables"
)
_PACKED_ALARM = Alarm("attention.attention", *_CHECKED, **_ROLES, lengths="cu_seqlens_k")
_PADDED_ALARM = Alarm("attention.attention", *_CHECKED, q_offsets="q_ranges", lengths="kv_ranges")
_EVERY_ROW_OWNED, _WITH_PADDING = replace(PAGED, writer=WRITER), replace(PAGED, writer=PADDED_WRITER)


class _Call(NamedTuple):
    """What the two ops describe in different ways."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_heads_first: bool
    kv_heads_first: bool
    guard: Guard
    where: tuple[Extents, Extents, Paging]  # the queries lie, and the keys
    page: int | None
    batch: int
    rows: int  # of queries, padding included
    longest: int  # bounds a request's queries
    keys: int  # bounds the batch's keys
    reach: int  # bounds a request's keys


def _problem(call: _Call, a: AttentionOptions) -> PagedProblem:
    q, kv_first = call.q, call.kv_heads_first
    (q_scale, q_factor), (k_scale, k_factor), (v_scale, v_factor) = map(scale_of, (a.q_scale, a.k_scale, a.v_scale))
    grouped = q_factor.stride and q_factor.base.shape[-1] != q.shape[-3 if call.q_heads_first else -2]
    q_factor, grouped_q = (NO_FACTOR, q_factor) if grouped else (q_factor, NO_FACTOR)
    width = q.shape[-1] + (0 if a.qv is None else a.qv.shape[-1])
    sm_scale = width**-0.5 if a.sm_scale is None else float(a.sm_scale)
    bias, shift, slopes = a.relative_bias, a.shift_cos_sin, a.alibi_slopes
    queries, keys, values = view(q, call.q_heads_first), view(call.k, kv_first), view(call.v, kv_first)
    return PagedProblem(
        call.guard,
        queries if a.qv is None else view(a.qv, call.q_heads_first),
        keys if a.qv is None else values,
        values,
        *call.where,
        Scales(sm_scale * q_scale * k_scale, v_scale, q_factor, k_factor, v_factor, grouped_q),
        Scoring(
            cap=float(a.logit_cap) or None,
            logn_length=float(a.logn_length) or None,
            slopes=dense(slopes),
            buckets=Heads(bias, bias.stride(1), bias.stride(0))
            if a.relative_max_distance and bias is not None
            else None,
        ),
        window=limit(a.window_left, a.window_left >= 0),
        rule=MaskRule(
            chunk=limit(a.chunk_size, a.chunk_size > 0),
            window_right=limit(a.window_right, 0 <= a.window_right < FARTHEST and not a.causal),
        ),
        sink_tokens=limit(a.sink_tokens, a.sink_tokens > 0 and a.window_left >= 0),
        offsets=dense(a.position_offsets),
        tree=dense(a.tree_mask),
        tree_words_code=None if a.tree_mask is None else pack_count(a.tree_mask.shape[-1]),
        mask=pair_table(a.custom_mask),
        bias=pair_table(None if a.relative_max_distance else bias),
        k_scales=None if a.k_block_scales is None else view(a.k_block_scales, kv_first),
        v_scales=None if a.v_block_scales is None else view(a.v_block_scales, kv_first),
        cos_sin=None if shift is None else View(shift, 0, shift.stride(0) * shift.itemsize, 0),
        angles_code=None if shift is None else pack_count(len(shift)),
        bounds=dense(a.key_bounds),
        slopes_code=varying(slopes.shape[1]) if slopes is not None and slopes.dim() == 2 else None,
        q_tail=None if a.qv is None else queries,
        k_tail=None if a.qv is None else keys,
    )


def _is_view(values: View, keys: View, narrower: bool) -> bool:
    """Empty tensors all have the address 0. Either answer is right for them, so take a full cache's."""
    address = keys.base.data_ptr()
    return address == values.base.data_ptr() and keys[1:] == values[1:] and (address != 0 or narrower)


def _dims(call: _Call, p: PagedProblem) -> Dims:
    heads, kv_heads = call.q.shape[-3 if call.q_heads_first else -2], call.k.shape[-3 if call.kv_heads_first else -2]
    head_dim, v_dim = p.q.base.shape[-1], p.v.base.shape[-1] * (1 if p.v_scales is None else 2)
    if p.q_tail is not None:
        head_dim += p.q_tail.base.shape[-1]
    shared = _is_view(p.v, p.k, v_dim < head_dim)
    if p.k_scales is not None and p.v_scales is not None:
        shared = shared and _is_view(p.v_scales, p.k_scales, v_dim < head_dim)
    # Where e4m3 queries are not multiplied as such, they are held in fp16.
    native = p.q.base.dtype == p.k.base.dtype == torch.float8_e4m3fn
    sizes = 1 if native else max(p.q.base.itemsize, 2), p.k.base.itemsize
    int8, main_width = p.k.base.dtype == torch.int8, None if p.q_tail is None else v_dim
    return Dims(heads, kv_heads, head_dim, v_dim, *sizes, shared, int8, main_width)


@functools.cache
def _buckets(count: int, max_distance: int, two_sided: bool) -> Buckets:
    """T5's wider buckets start at `exact * (max_distance / exact) ** (i / steps)`, found here in whole numbers."""
    side = count // 2 if two_sided else count
    exact, steps = side // 2, side - side // 2
    starts = tuple(
        bisect.bisect_left(range(FARTHEST), max_distance**i * exact ** (steps - i), key=lambda n: n**steps)
        for i in range(1, steps)
    )
    return Buckets(exact, starts, len(starts), side * two_sided)


def _blocks(pattern: Any, group: int) -> tuple[int, ...]:
    """The fields of `mask.Blocks`."""
    size, local, stride, step = map(int, pattern)
    return size, min(local, FARTHEST // size), stride, step % stride, min(group, stride // math.gcd(step, stride))


def _variant(a: AttentionOptions, p: PagedProblem, one_token: bool, invariant: bool) -> Variant:
    """If `invariant`, a token has the same bits however its request is cut."""
    ahead = 0 if a.causal else p.rule.window_right
    band = FARTHEST if p.window is None or ahead is None else p.window + ahead
    table = p.scoring.buckets
    return Variant(
        one_token=one_token,
        # A request's only query is its last token, so the diagonal hides nothing.
        causal=bool(a.causal) and not one_token,
        positive_scale=p.scales.dots > 0,
        patterned=a.block_sparse is not None or is_patterned(p.rule),
        bounded=p.bounds is not None,
        # An invariant window keeps the usual tile, and so has the bits of the same window given as key bounds.
        narrow=(min(p.rule.chunk or FARTHEST, band) <= NARROW and not invariant) or p.cos_sin is not None,
        invariant=invariant,
        # Where every query's keys start at 0, the usual loops are already aligned and in order, and a quarter faster.
        aligned=invariant and any(edge is not None for edge in (p.window, p.rule.chunk, p.bounds)),
        buckets=None if table is None else _buckets(table.base.shape[1], int(a.relative_max_distance), not a.causal),
    )


def _plan(call: _Call, a: AttentionOptions, p: PagedProblem, dims: Dims, variant: Variant, kernels: KernelsFor) -> Plan:
    own = PagedConstants(
        call.page,
        None if a.block_sparse is None else _blocks(a.block_sparse, dims.heads // dims.kv_heads),
        tuple(x is not None for x in (p.mask.base, p.bias.base, p.offsets, p.tree, p.k_scales, p.paging.beams)),
    )
    max_rows = None
    if p.k_scales is not None and p.v_scales is not None:
        strides = *p.k_scales[1:], *p.v_scales[1:]
        own = own._replace(scale_alignment=math.gcd(8, dims.head_dim // 16, dims.v_dim // 16, *strides))
        if gpu_of(call.q.device).has_tensor_memory:
            # Triton cannot pipeline these cards' larger matrix instructions behind `untraced`, which NVFP4 needs.
            kernels = Portable(max_rows=(max_rows := 32))
    if p.cos_sin is not None:
        # Quantised keys fit fp16's range, and there the rounding of rotated operands costs an eighth of bf16's.
        in_fp16 = dims.kv_bytes == 1 and dims.q_bytes == 2
        own = own._replace(rotary=p.cos_sin.base.shape[1], neox=bool(a.shift_is_neox), rotated_in_fp16=in_fp16)
        kernels = Portable(short_of_registers, max_rows)
    source = _EVERY_ROW_OWNED if p.queries.offsets is None and p.queries.ranges is None else _WITH_PADDING
    return plan_for(call.q.device, dims, source, variant, kernels, own)


def _results(call: _Call, a: AttentionOptions, v_dim: int) -> tuple[Tensor, Tensor | None, Arguments]:
    """The output, the LSE if it is asked for, and the kernels' arguments for both."""
    q, out, block_scales = call.q, a.out, a.out_block_scales
    if out is None:
        packed = block_scales is not None
        dtype = torch.uint8 if packed else a.out_dtype or (torch.bfloat16 if q.itemsize == 1 else q.dtype)
        out = empty((*q.shape[:-1], v_dim // 2 if packed else v_dim), dtype, q.device)
    scale, factor = (None, NO_FACTOR) if a.out_scale is None else scale_of(a.out_scale)
    blocks, tiles = None, None
    if block_scales is not None and a.out_scales_swizzled:
        blocks, tiles = View(storage(block_scales, gpu_of(q.device)), 0, 0, 0), block_scales.shape[1] // 4
    elif block_scales is not None:
        blocks = view(block_scales, call.q_heads_first)
    o = OutputView(*view(out, call.q_heads_first), call.where[0].rows_code, scale, factor, blocks, tiles)
    if not a.return_lse:
        return out, None, (o, dense(a.sinks), None, 0, 0)
    lse = empty(tuple(q.shape[:-1]), torch.float32, q.device)
    strides = lse.stride()[-2:]
    return out, lse, (o, dense(a.sinks), lse, *(strides[::-1] if call.q_heads_first else strides))


def _lined_up(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose rows start at multiples of 16 bytes."""
    strides = (stride * tensor.itemsize for stride in tensor.stride()[:-1])
    if tensor.data_ptr() % 16 == 0 and (tensor.is_contiguous() or not any(stride % 16 for stride in strides)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _run(call: _Call, a: AttentionOptions, split: bool, kernels: KernelsFor) -> Result:
    if not split and kernels is not PORTABLE:
        # Rows out of line would go to the portable kernel, which has other bits. A cache stays where it is.
        k, v = (call.k, call.v) if call.page else (_lined_up(call.k), _lined_up(call.v))
        call = call._replace(q=_lined_up(call.q), k=k, v=v)
        a = a if a.qv is None else a._replace(qv=_lined_up(a.qv))
    p, batch, rows, keys = _problem(call, a), call.batch, call.rows, call.keys
    dims = _dims(call, p)
    out, lse, destination = _results(call, a, dims.v_dim)
    if batch == 0 or rows == 0:
        for tensor, value in ((out, 0), (a.out_block_scales, 0), (lse, -torch.inf)):
            if tensor is not None and rows:
                tensor.fill_(value)
    else:
        reach = call.reach
        if p.window is not None:
            keys = min(keys, batch * (p.window + (p.sink_tokens or 0)) + rows)
        if (a.causal or p.rule.window_right is not None) and call.longest > 1:
            keys = max(keys - rows, 0)
        if p.window is not None and a.causal:
            reach = min(reach, p.window + 1 + (p.sink_tokens or 0))
        variant = _variant(a, p, one_token=split and call.longest <= 1, invariant=not split)
        _plan(call, a, p, dims, variant, kernels).run(p, destination, batch, rows, call.longest, keys, reach)
    return out if lse is None else (out, lse)


def paged_launcher(split: bool = True, kernels: KernelsFor = PORTABLE) -> Callable[..., Result]:
    """Without `split`, a request's bits do not depend on the rest of its batch."""

    @replayable
    @takes_attention_options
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
        cache_capacity: int = 0,
        cache_indirection: Tensor | None = None,
        **options: Any,
    ) -> Result:
        a, heads_first, rows, batch = AttentionOptions(**options), kv_layout == "HND", q.shape[0], seq_lens.numel()
        page, ring = k_cache.shape[2 if heads_first else 1], (int(cache_capacity), int(a.sink_tokens))
        keys = pages_of(block_tables, seq_lens, k_cache.shape[0], page, cache_indirection, *ring)
        where, checks = (
            (extents_of(cu_seqlens_q, rows, None), *keys),
            guard(_PAGED_ALARM.on(q.device), rows, max_seqlen_q),
        )
        sizes = batch, rows, int(max_seqlen_q), batch * page * block_tables.shape[1], page * block_tables.shape[1]
        return _run(_Call(q, k_cache, v_cache, False, heads_first, checks, where, page, *sizes), a, split, kernels)

    return paged_attention


def attention_launcher(split: bool = True, kernels: KernelsFor = PORTABLE) -> Callable[..., Result]:
    @replayable
    @takes_attention_options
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
        **options: Any,
    ) -> Result:
        a, heads_first = AttentionOptions(**options), layout == "HND"
        tokens = -2 if heads_first else -3
        queries, keys, pages = q.shape[tokens], k.shape[tokens], q.shape[0] if q.dim() == 4 else 1
        where = extents_of(cu_seqlens_q, queries, q_ranges), extents_of(cu_seqlens_k, keys, kv_ranges), Paging()
        alarm = _PADDED_ALARM if cu_seqlens_q is None else _PACKED_ALARM
        checks = guard(alarm.on(q.device), pages * queries, max_seqlen_q)
        batch, longest = (pages, queries) if cu_seqlens_q is None else (len(cu_seqlens_q) - 1, int(max_seqlen_q or 0))
        sizes = batch, pages * queries, longest, pages * keys, keys
        return _run(_Call(q, k, v, heads_first, heads_first, checks, where, None, *sizes), a, split, kernels)

    return attention


paged_attention, paged_attention_unsplit = paged_launcher(), paged_launcher(split=False)
attention, attention_unsplit = attention_launcher(), attention_launcher(split=False)
