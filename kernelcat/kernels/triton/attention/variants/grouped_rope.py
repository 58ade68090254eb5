"""Absorbed MLA decode with RoPE, on the core.

A small kernel first rotates the tails of the queries and of each request's newest key. The attention then takes those
tails from where that kernel put them, and everything else from `q` and the cache.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention import arguments, ragged
from kernelcat.kernels.triton.attention.keys import Keys, Span
from kernelcat.kernels.triton.attention.masks import Mask
from kernelcat.kernels.triton.attention.plan import destination, heads, plan_for
from kernelcat.kernels.triton.attention.queries import Heads, Query, Rows, load_query, load_rows, row_starts
from kernelcat.kernels.triton.attention.scores import Scoring
from kernelcat.kernels.triton.attention.softmax import State, empty_state
from kernelcat.kernels.triton.attention.sweep import sweep
from kernelcat.kernels.triton.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.replay import empty, replayable
from kernelcat.kernels.triton.rope.rotation import cos_sin, load_pairs, rotary, rotate, store_pairs
from kernelcat.kernels.triton.rows import load_columns, store_columns, strided

_HEADS_AT_ONCE = tl.constexpr(16)


class Rotated(NamedTuple):
    """Decode requests, with the rotated tails of their queries and of their last keys, a row for each request."""

    q: Heads
    kv_offsets: tl.tensor
    cached: Keys
    scale: tl.tensor
    scoring: Scoring
    q_tails: Heads
    k_tails: Heads


@triton.jit
def _slot_list(p: Rotated, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the request's list starts, and its length."""
    origin = tl.load(p.kv_offsets + request, live, 0)
    return origin, (tl.load(p.kv_offsets + request + 1, live, 0) - origin).to(tl.int32)


@triton.jit
def _turn(
    source: tl.tensor, target: tl.tensor, live: tl.tensor, angles: tl.tuple, ROTARY: tl.constexpr, C: tl.constexpr
) -> None:
    """Copy the tails of the rows at `source` to `target`, rotated."""
    old, new = (source[:, None] + C.rank, 1, live[:, None]), (target[:, None], 1, live[:, None])
    a, b = load_pairs(old, ROTARY)
    a, b = rotate(a, b, angles[0], angles[1])
    store_pairs(new, a, b, ROTARY)
    if ROTARY.end < C.tail_width:
        store_columns(new, ROTARY.end, C.tail_width, load_columns(old, ROTARY.end, C.tail_width, C.tail))


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rotate_tails(p: Rotated, table: tl.tuple, positions: tl.tensor, ROTARY: tl.constexpr, C: tl.constexpr) -> None:
    """One program for each request and tile of heads. A request without keys has no newest one to write."""
    request = tl.program_id(0)
    head = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)
    origin, length = _slot_list(p, request, request >= 0)
    slot = tl.load(p.cached.slots + origin + length - 1, length > 0, 0)
    angles = cos_sin(table, tl.load(positions + request + tl.zeros([1, 1], tl.int32)), True, ROTARY)
    queries, q_tails = row_starts(p.q, request, head), row_starts(p.q_tails, request, head)
    _turn(queries, q_tails, head < C.heads, angles, ROTARY, C)
    keys, k_tails = row_starts(p.cached.k, slot, head), row_starts(p.k_tails, request, head)
    _turn(keys, k_tails, (head < C.kv_heads) & (length > 0), angles, ROTARY, C)


@triton.jit
def _read_with_newest(
    keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The reader for a slot list in which the tail of key `newest` lies at `newest_tail`."""
    cached, newest, newest_tail = keys
    entries = cached.slots + span.origin + j
    slot = (tl.load(entries) if inside is None else tl.load(entries, inside, 0)).to(tl.int32)
    starts = row_starts(cached.k, slot, kv_head)
    k = load_rows(starts, inside, C.main_width, C.main)
    k_tail = load_rows(tl.where(j == newest, newest_tail, starts + C.main_width), inside, C.tail_width, C.tail)
    v = k if C.shared_kv else load_rows(row_starts(cached.v, slot, kv_head), inside, C.v_width, C.v_tile)
    return k, k_tail, v, j < span.hi


@triton.jit
def sizes(p: Rotated, request: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    _, length = _slot_list(p, request, live)
    return request, live.to(tl.int32), tl.cdiv(length, C.keys)


@triton.jit
def body(
    p: Rotated, request: tl.tensor, rows: Rows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    origin, length = _slot_list(p, request, request >= 0)
    plain = load_query(p.q, rows, C)
    tail = load_rows(row_starts(p.q_tails, rows.q_row, rows.head), rows.live, C.tail_width, C.tail)
    query = Query(plain.main, tail, plain.gain)
    keys = (p.cached, length - 1, row_starts(p.k_tails, request, rows.kv_head))
    span = Span(origin, 0, first_tile * C.keys, tl.minimum(last_tile * C.keys, length))
    mask = Mask(length - 1, None, None)
    return sweep(empty_state(C), query, rows, keys, span, mask, p.scale, p.scoring, _read_with_newest, 2, False, C)


def _rotate(problem: Rotated, table: Tensor, positions: Tensor, neox: bool) -> None:
    """Fill the problem's tails."""
    (batch, query_heads, tail), (_, kv_heads, width) = problem.q_tails.base.shape, problem.cached.k.base.shape
    fixed = constants(
        heads=query_heads, kv_heads=kv_heads, rank=width - tail, tail_width=tail, tail=next_power_of_2(tail)
    )
    grid, turned = (batch, cdiv(query_heads, _HEADS_AT_ONCE.value)), rotary(table.shape[1], neox)
    launch(_rotate_tails, grid, table.device, problem, strided(table), positions.contiguous(), ROTARY=turned, C=fixed)


def _launcher(split: bool) -> Callable[..., None]:
    @replayable
    def grouped_rope(
        q: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        o: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        k_pe_tokens: Tensor | None,
        kv_lora_rank: int,
        rotary_dim: int,
        cos_sin_cache: Tensor | None,
        positions: Tensor | None,
        attn_logits: Tensor,
        num_kv_splits: int,
        sm_scale: float,
        logit_cap: float = 0.0,
        use_rope: bool = False,
        is_neox_style: bool = False,
    ) -> None:
        cached, dims = arguments.cache(q, k_buffer, v_buffer, kv_indices)
        batch, scale, tail = q.shape[0], float(sm_scale), dims.head_dim - int(kv_lora_rank)
        offsets, scoring = kv_indptr.contiguous(), arguments.scoring(logit_cap, -1, None, None)
        problem: Rotated | ragged.Ragged
        if use_rope and tail:
            assert k_pe_tokens is not None and cos_sin_cache is not None and positions is not None
            q_tails = heads(empty((batch, dims.heads, tail), q.dtype, q.device))
            k_tails = heads(k_pe_tokens) if k_pe_tokens.dim() == 3 else Heads(k_pe_tokens, k_pe_tokens.stride(0), tail)
            problem = Rotated(heads(q), offsets, cached, scale, scoring, q_tails, k_tails)
            _rotate(problem, cos_sin_cache, positions, is_neox_style)
            requests, widths = sys.modules[__name__], (dims.head_dim - tail, tail)
            plan = plan_for(q.device, dims, requests, one_token=True, positive_scale=scale > 0, split=widths)
        else:
            problem = ragged.Ragged(
                heads(q), kv_offsets=offsets, cached=cached, cached_scale=scale, v_scale=1.0, scoring=scoring
            )
            plan = plan_for(q.device, dims, ragged, one_token=True, positive_scale=scale > 0, masked_prefix=False)
        if split:
            plan.run(problem, destination(o), batch, batch, 1, kv_indices.numel())
        else:
            plan.run_unsplit(problem, destination(o), batch, batch)

    return grouped_rope


grouped_rope = _launcher(split=True)
grouped_rope_unsplit = _launcher(split=False)
