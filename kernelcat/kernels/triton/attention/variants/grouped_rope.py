"""Absorbed MLA decode with RoPE, on the core.

A small kernel first rotates the tails of the queries and of each request's newest key. The attention then takes those
tails from where that kernel put them, and everything else from `q` and the cache.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention import arguments, ragged
from kernelcat.kernels.triton.attention.keys import Keys, Span
from kernelcat.kernels.triton.attention.masks import Mask
from kernelcat.kernels.triton.attention.plan import destination, heads, plan_for
from kernelcat.kernels.triton.attention.queries import Heads, Query, Rows, load_query, load_rows, row_starts
from kernelcat.kernels.triton.attention.ragged import Ragged
from kernelcat.kernels.triton.attention.softmax import State, empty_state
from kernelcat.kernels.triton.attention.sweep import sweep
from kernelcat.kernels.triton.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.rope.rotation import cos_sin, load_pairs, rotary, rotate, store_pairs
from kernelcat.kernels.triton.rows import load_columns, store_columns, strided

_HEADS_AT_ONCE = tl.constexpr(16)


class Rotated(NamedTuple):
    """Decode requests, with the rotated tails of their queries and of their last keys, a row for each request."""

    requests: Ragged
    q_tails: Heads
    k_tails: Heads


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
    request, cached = tl.program_id(0), p.requests.cached
    head = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)
    begin, end = tl.load(p.requests.kv_offsets + request), tl.load(p.requests.kv_offsets + request + 1)
    slot = tl.load(cached.slots + end - 1, end > begin, 0)
    angles = cos_sin(table, tl.load(positions + request + tl.zeros([1, 1], tl.int32)), True, ROTARY)
    queries, q_tails = row_starts(p.requests.q, request, head), row_starts(p.q_tails, request, head)
    _turn(queries, q_tails, head < C.heads, angles, ROTARY, C)
    keys, k_tails = row_starts(cached.k, slot, head), row_starts(p.k_tails, request, head)
    _turn(keys, k_tails, (head < C.kv_heads) & (end > begin), angles, ROTARY, C)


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
    return ragged.sizes(p.requests, request, live, C)


@triton.jit
def body(
    p: Rotated, request: tl.tensor, rows: Rows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    given = p.requests
    origin = tl.load(given.kv_offsets + request)
    length = (tl.load(given.kv_offsets + request + 1) - origin).to(tl.int32)
    plain = load_query(given.q, rows, C)
    tail = load_rows(row_starts(p.q_tails, rows.q_row, rows.head), rows.live, C.tail_width, C.tail)
    query = Query(plain.main, tail, plain.gain)
    keys = (given.cached, length - 1, row_starts(p.k_tails, request, rows.kv_head))
    span = Span(origin, 0, first_tile * C.keys, tl.minimum(last_tile * C.keys, length))
    mask, scale = Mask(length - 1, None, None), given.cached_scale
    return sweep(empty_state(C), query, rows, keys, span, mask, scale, given.scoring, _read_with_newest, 2, False, C)


def _rotated(
    requests: Ragged, cached: Keys, k_pe_tokens: Tensor, table: Tensor, positions: Tensor, neox: bool
) -> Rotated:
    q, tail = requests.q.base, k_pe_tokens.shape[-1]
    batch, query_heads, width = q.shape
    k_tails = heads(k_pe_tokens) if k_pe_tokens.dim() == 3 else Heads(k_pe_tokens, k_pe_tokens.stride(0), tail)
    problem = Rotated(requests, heads(q.new_empty(batch, query_heads, tail)), k_tails)
    fixed = constants(
        heads=query_heads,
        kv_heads=cached.k.base.shape[1],
        rank=width - tail,
        tail_width=tail,
        tail=next_power_of_2(tail),
    )
    grid, turned = (batch, cdiv(query_heads, _HEADS_AT_ONCE.value)), rotary(table.shape[1], neox)
    launch(_rotate_tails, grid, q.device, problem, strided(table), positions.contiguous(), ROTARY=turned, C=fixed)
    return problem


def _launcher(split: bool) -> Callable[..., None]:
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
        batch, scale, rank = q.shape[0], float(sm_scale), int(kv_lora_rank)
        problem: Any = Ragged(
            q=heads(q),
            kv_offsets=kv_indptr.contiguous(),
            cached=cached,
            cached_scale=scale,
            v_scale=1.0,
            scoring=arguments.scoring(logit_cap, -1, None, None),
        )
        if use_rope and rank < dims.head_dim:
            assert k_pe_tokens is not None and cos_sin_cache is not None and positions is not None
            problem = _rotated(problem, cached, k_pe_tokens, cos_sin_cache, positions, is_neox_style)
            widths = rank, dims.head_dim - rank
            plan = plan_for(
                q.device, dims, sys.modules[__name__], one_token=True, positive_scale=scale > 0, split=widths
            )
        else:
            plan = plan_for(q.device, dims, ragged, one_token=True, positive_scale=scale > 0, masked_prefix=False)
        if split:
            plan.run(problem, destination(o), batch, batch, 1, kv_indices.numel())
        else:
            plan.run_unsplit(problem, destination(o), batch, batch)

    return grouped_rope


grouped_rope = _launcher(split=True)
grouped_rope_unsplit = _launcher(split=False)
