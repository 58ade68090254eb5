"""Sparse decode over DeepSeek-V4's packed cache, on the attention core.

Each query is a request. Its keys are the used entries of the first scope followed by those of the second, so one loop
serves both and no tile is left half empty between them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import Guard, Sizes, guard
from kernelcat.kernels.triton.attention.core.layout import QueryRows, Span
from kernelcat.kernels.triton.attention.core.mainloop import attend_span
from kernelcat.kernels.triton.attention.core.mask import Mask, MaskRule
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state
from kernelcat.kernels.triton.attention.plan.kernels import Portable
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.common.checks import fault_if
from kernelcat.kernels.triton.common.scans import cells
from kernelcat.kernels.triton.common.tensors import Table, count_of, pack_count, size_of, table, varying
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.sparse.common import (
    as_query,
    clamped,
    listed_rows,
    listed_source,
    load_heads,
    operand,
    tiles_for,
)
from kernelcat.kernels.triton.sparse.fp8_rows import fp8_rows_tile, load_584, places_584

_WIDTH = tl.constexpr(512)
_FLASH_ALARM = Alarm("attention.flash_mla_with_kvcache_sm120", slots="indices", extra_slots="extra_indices_in_kvcache")
_SCOPED_ALARM = Alarm(
    "attention.triton_sparse_attn_decode",
    slots="kv_scope.indices_in_kvcache",
    extra_slots="extra_kv_scope.indices_in_kvcache",
)


class PackedConstants(NamedTuple):
    page_size: int
    extra_page_size: int  # 0 without a second scope
    in_words: bool  # all pages begin at multiples of 8 bytes
    has_e4m3: bool


class Scope(NamedTuple):
    """`length` may be None."""

    cache: tl.tensor
    page_stride: tl.tensor
    slots_code: tl.tensor
    indices: Table
    entries_code: tl.tensor
    length: tl.tensor
    length_stride: tl.tensor
    seal: None = None


class Packed(NamedTuple):
    """`queries_code` counts the queries that share a length. Without a second scope, `extra` repeats the first."""

    guard: Guard
    q: tl.tuple
    queries_code: tl.tensor
    first: Scope
    extra: Scope
    scale: tl.tensor
    scoring: Scoring = Scoring()
    seal: None = None


@triton.jit
def _used(scope: Scope, owner: tl.tensor, live: tl.tensor) -> tl.tensor:
    entries = owner * 0 + count_of(scope.entries_code)
    if scope.length is not None:
        length = tl.load(scope.length + owner.to(tl.int64) * scope.length_stride, live, 0)
        entries = tl.minimum(tl.maximum(length, 0), entries).to(tl.int32)
    return entries


@triton.jit
def _counts(p: Packed, request: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The query's keys in the first scope, and in both."""
    owner = request // count_of(p.queries_code)
    first = _used(p.first, owner, live)
    return first, first + _used(p.extra, owner, live) if C.extra_page_size > 0 else first


@triton.jit
def _places(scope: Scope, slot: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """Where the slots' rows and exponents lie."""
    slot = slot.to(tl.uint32) if slot.dtype == tl.int32 else slot
    page, offset = scope.cache + (slot // PAGE_SIZE).to(tl.int64) * scope.page_stride, (slot % PAGE_SIZE).to(tl.int32)
    return places_584(page, offset, PAGE_SIZE)


@triton.jit
def _read(keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    p, boundary = keys
    j = clamped(j, span.hi)
    entry = cells(p.first.indices, span.origin, j)
    if C.extra_page_size > 0:
        entry = tl.where(j < boundary, entry, cells(p.extra.indices, span.origin, j - boundary))
    slot = tl.load(entry)
    row, exponents = _places(p.first, slot, C.page_size)
    listed, faults = listed_rows(slot, size_of(p.first.slots_code), "slots")
    if C.extra_page_size > 0:
        extra_row, extra_exponents = _places(p.extra, slot, C.extra_page_size)
        row, exponents = tl.where(j < boundary, row, extra_row), tl.where(j < boundary, exponents, extra_exponents)
        slots = tl.where(j < boundary, size_of(p.first.slots_code), size_of(p.extra.slots_code))
        listed, faults = listed_rows(slot, slots, "slots")
        faults = tl.where(j < boundary, faults, fault_if(faults != 0, "extra_slots"))
    k = load_584(row, exponents, listed, C.in_words, C.has_e4m3)
    return k, k, k, inside & listed, faults


@triton.jit
def sizes(p: Packed, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    _, keys = _counts(p, request, request < batch, C)
    return Sizes(request, (request < batch).to(tl.int32), tiles_for(keys, C), request * 0, request < 0)


@triton.jit
def body(
    p: Packed, request: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    boundary, count = _counts(p, request, request >= 0, C)
    q = load_heads(p.q, rows, 0, _WIDTH, _WIDTH).to(tl.bfloat16)
    query, mask = as_query(q, q, tl.bfloat16), Mask(0, None, MaskRule())
    span = Span(request, 0, first_tile * C.block_n, tl.minimum(last_tile * C.block_n, count))
    state, alarm = empty_state(C), p.guard.alarm
    return attend_span(state, query, rows, (p, boundary), span, mask, p.scale, p.scoring, alarm, _read, 2, False, C)


_PACKED = listed_source(sizes, body)


def _scope(cache: Tensor, indices: Tensor, length: Tensor | None) -> Scope:
    stored = cache if cache.dtype is torch.uint8 else cache.view(torch.uint8)
    stride = 0 if length is None else length.stride(0)
    slots, lists = varying(cache.shape[0] * cache.shape[1]), table(indices.flatten(0, 1))
    return Scope(stored, cache.stride(0), slots, lists, pack_count(indices.shape[2]), length, stride)


def _attend(
    alarm: Alarm,
    q: Tensor,
    given: list[tuple[Any, ...]],
    scale: float,
    v_dim: int,
    sinks: Tensor | None,
    empty_is_positive: bool,
) -> tuple[Tensor, Tensor]:
    """`given` holds each scope's cache, indices and length."""
    (batch, queries, heads, width), device = q.shape, q.device
    gpu, tokens = gpu_of(device), batch * queries
    if given[0][1].dtype != given[-1][1].dtype:
        given = [(cache, indices.long(), length) for cache, indices, length in given]
    scopes = [_scope(*scope) for scope in given]
    variant = Variant(
        one_token=True, positive_scale=scale > 0, sink_in_lse=False, empty_lse_is_positive=empty_is_positive
    )
    own = PackedConstants(
        page_size=scopes[0].cache.shape[1],
        extra_page_size=scopes[1].cache.shape[1] if len(scopes) > 1 else 0,
        in_words=not any((scope.cache.data_ptr() | scope.page_stride) & 7 for scope in scopes),
        has_e4m3=gpu.has_e4m3,
    )
    plan = plan_for(
        device, Dims(heads, 1, width, width, 2, 2, shared_kv=True), _PACKED, variant, Portable(fp8_rows_tile), own
    )
    checks = guard(alarm.on(device), tokens)
    problem = Packed(checks, operand(q.flatten(0, 1), gpu), pack_count(queries), scopes[0], scopes[-1], scale)
    out = torch.empty(tokens, heads, width, dtype=torch.bfloat16, device=device)
    lse = torch.empty(tokens, heads, dtype=torch.float32, device=device)
    keys = sum(indices.numel() for _, indices, _ in given)
    plan.run(problem, destination(out, sinks, lse), tokens, tokens, 1, keys)
    out = out.view(q.shape)
    return out if v_dim == width else out[..., :v_dim].contiguous(), lse.view(batch, queries, heads).mT


def flash_mla(
    *,
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    head_dim_v: int,
    softmax_scale: float | None = None,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    scopes = [(k_cache, indices, topk_length)]
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        scopes.append((extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    scale = q.shape[3] ** -0.5 if softmax_scale is None else float(softmax_scale)
    return _attend(_FLASH_ALARM, q, scopes, scale, int(head_dim_v), attn_sink, False)


def scoped_decode(
    q: Tensor, kv_scope: Any, extra_kv_scope: Any, sm_scale: float, d_v: int = 512, attn_sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    holders = (kv_scope,) if extra_kv_scope is None else (kv_scope, extra_kv_scope)
    scopes = [(holder.blocked_k_quantized, holder.indices_in_kvcache, holder.topk_length) for holder in holders]
    return _attend(_SCOPED_ALARM, q, scopes, float(sm_scale), int(d_v), attn_sink, True)
