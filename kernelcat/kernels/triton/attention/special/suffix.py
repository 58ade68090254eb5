"""Attention on the core over a few listed slots for each query, merged into an earlier result."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Source, Variant
from kernelcat.kernels.triton.attention.core.faults import Guard, Sizes, confined, guard, stray
from kernelcat.kernels.triton.attention.core.layout import QueryRows, Span, for_keys, load_query
from kernelcat.kernels.triton.attention.core.mainloop import attend_span
from kernelcat.kernels.triton.attention.core.mask import Mask, MaskRule
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state, normalise
from kernelcat.kernels.triton.attention.plan.kernels import Portable
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.attention.plan.tiles import few_keys
from kernelcat.kernels.triton.common.checks import fault_if, outside
from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.lse import canonical, merge_two
from kernelcat.kernels.triton.common.rows import load_columns, rows_at, strided
from kernelcat.kernels.triton.common.tensors import (
    Heads,
    count_of,
    dense_rows,
    heads,
    pack_count,
    stride_of,
    table_rows,
    varying,
)
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.replay import replayable

_ALARM = Alarm("attention.merge_suffix_attention_in_place", slots="suffix_page_table", lengths="suffix_cache_seqlens")


class Suffixes(NamedTuple):
    """`k`, `v` and `prefix` are tensors as in `rows`, with any strides. The other strides are encoded by `varying`."""

    guard: Guard
    q: Heads
    k: tl.tuple
    v: tl.tuple
    slots_code: tl.tensor
    table: tl.tensor
    table_stride: tl.tensor
    columns_code: tl.tensor
    lengths: tl.tensor
    scale: tl.tensor
    prefix: tl.tuple
    lse: tl.tensor
    lse_head_stride: tl.tensor
    lse_row_stride: tl.tensor


@triton.jit
def _read_strided(
    p: Suffixes, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The reader for a slot list into caches whose last axis need not be dense."""
    present = j < span.hi
    listed = tl.load(p.table + span.origin + j, present, 0)
    slot, head = confined(listed, p.slots_code).to(tl.int64), kv_head.to(tl.int64)
    keys = rows_at(p.k, slot, head, present)
    k = load_columns(keys, 0, C.main_width, C.main_tile)
    k_tail = load_columns(keys, C.main_width, C.main_width + C.tail_width, C.tail_tile) if C.tail_tile > 0 else k
    v = load_columns(rows_at(p.v, slot, head, present), 0, C.v_width, C.v_tile)
    return k, k_tail, v, present, stray(listed, p.slots_code, "slots")


@triton.jit
def sizes(p: Suffixes, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    length = tl.load(p.lengths + request, request < batch, 0)
    fault = fault_if(outside(length, count_of(p.columns_code) + 1), "lengths")
    return Sizes(request, (request < batch).to(tl.int32), tl.cdiv(length.to(tl.int32), C.block_n), fault, request < 0)


@triton.jit
def body(
    p: Suffixes, request: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    """The prefix joins whichever part is asked for, so this serves only the schedule that never splits."""
    length, head = tl.load(p.lengths + request).to(tl.int32), rows.head.to(tl.int64)
    query = for_keys(load_query(p.q, rows, C), p.k[0].dtype.element_ty)
    prefix = load_columns(rows_at(p.prefix, rows.q_row, head, rows.live), 0, C.v_width, C.v_tile)
    lses = p.lse + head * stride_of(p.lse_head_stride) + rows.q_row * stride_of(p.lse_row_stride)
    prefix_lse = canonical(tl.load(lses, rows.live, 0.0))
    span = Span(
        request * stride_of(p.table_stride), 0, first_tile * C.block_n, tl.minimum(last_tile * C.block_n, length)
    )
    mask = Mask(length, None, MaskRule())
    state = attend_span(
        empty_state(C), query, rows, p, span, mask, p.scale, Scoring(), p.guard.alarm, _read_strided, 2, False, C
    )
    suffix, suffix_lse = normalise(state)
    merged, _ = merge_two(prefix.to(tl.float32), prefix_lse, suffix, suffix_lse)
    # The result is final, and nobody reads its LSE.
    return State(merged, tl.zeros([C.block_m], tl.float32), tl.full([C.block_m], 1.0, tl.float32))


_SUFFIXES = Source(sizes, body)


@replayable
def suffix(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    suffix_page_table: Tensor,
    suffix_cache_seqlens: Tensor,
    prefix: Tensor,
    prefix_lse: Tensor,
    softmax_scale: float,
) -> Tensor:
    if suffix_page_table.numel() == 0:
        return prefix
    (tokens, query_heads, head_dim), (_, kv_heads, v_dim) = q.shape, v_cache.shape
    gpu, scale = gpu_of(q.device), float(softmax_scale)
    problem = Suffixes(
        guard(_ALARM.on(q.device), tokens),
        heads(dense_rows(q)),
        strided(storage(k_cache, gpu)),
        strided(storage(v_cache, gpu)),
        pack_count(len(k_cache)),
        *table_rows(suffix_page_table),
        pack_count(suffix_page_table.shape[1] if len(k_cache) else 0),
        suffix_cache_seqlens.contiguous(),
        scale,
        strided(prefix),
        prefix_lse,
        *map(varying, prefix_lse.stride()),
    )
    dims = Dims(query_heads, kv_heads, head_dim, v_dim, q.itemsize, k_cache.itemsize)
    plan = plan_for(q.device, dims, _SUFFIXES, Variant(one_token=True, positive_scale=scale > 0), Portable(few_keys))
    out = prefix if prefix.stride(2) == 1 else torch.empty_like(prefix, memory_format=torch.contiguous_format)
    plan.run_unsplit(problem, destination(out), tokens, tokens)
    return prefix if out is prefix else prefix.copy_(out)
