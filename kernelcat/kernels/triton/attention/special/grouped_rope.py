"""Absorbed MLA decode with RoPE, on the core.

A small kernel first rotates the tails of the queries and of each request's newest key. The attention then takes those
tails from where that kernel put them, and everything else from `q` and the cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Shape, Source, Variant, flattened
from kernelcat.kernels.triton.attention.core.faults import Guard, Sizes, bad_offsets, confined, guard, stray
from kernelcat.kernels.triton.attention.core.layout import (
    Query,
    QueryRows,
    Span,
    entries,
    load_query,
    load_rows,
    row_starts,
)
from kernelcat.kernels.triton.attention.core.mainloop import attend_span
from kernelcat.kernels.triton.attention.core.mask import Mask, MaskRule
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.slots import arguments
from kernelcat.kernels.triton.attention.slots.problem import SLOTS, SlotConstants, SlotProblem, prefix_of
from kernelcat.kernels.triton.attention.slots.problem import sizes as slot_sizes
from kernelcat.kernels.triton.common.checks import nan_if, outside, report_if
from kernelcat.kernels.triton.common.rows import load_columns, store_columns, strided
from kernelcat.kernels.triton.common.tensors import Heads, count_of, heads, stride_of, varying
from kernelcat.kernels.triton.rope.rotation import cos_sin, load_pairs, rotary, rotate, store_pairs
from kernelcat.kernels.triton.runtime.launch import cdiv, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_HEADS_AT_ONCE = tl.constexpr(16)
_ALARM = Alarm("attention.decode_attention_fwd_grouped_rope", "positions", **arguments.DECODE_ROLES)


class Rotated(NamedTuple):
    """Decode `requests`, with the rotated tails of their queries and of their last keys, a row for each request."""

    guard: Guard
    requests: SlotProblem
    q_tails: Heads
    k_tails: Heads


@triton.jit
def _turn(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    found: tl.tensor,
    angles: tl.tuple,
    ROTARY: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Copy the tails of the rows at `source` to `target`, rotated. Those that were not `found` become NaN."""
    old, new = (source[:, None] + C.main_width, 1, live[:, None] & found), (target[:, None], 1, live[:, None])
    a, b = load_pairs(old, ROTARY)
    a, b = rotate(tl.where(found, a, float("nan")), b, angles[0], angles[1])
    store_pairs(new, a, b, ROTARY)
    if ROTARY.end < C.tail_width:
        rest = load_columns(old, ROTARY.end, C.tail_width, C.tail_tile)
        store_columns(new, ROTARY.end, C.tail_width, tl.where(found, rest, float("nan")))


@triton.jit(do_not_specialize=["table_rows"], do_not_specialize_on_alignment=["positions"])
def _rotate_tails(
    p: Rotated, table: tl.tuple, table_rows: tl.tensor, positions: tl.tensor, ROTARY: tl.constexpr, C: tl.constexpr
) -> None:
    """One program for each request and tile of heads. A request without keys has no newest one to write."""
    p = p  # see `core.kernels`
    request, given = tl.program_id(0), p.requests
    head = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)
    origin, length, _oldest = prefix_of(given, request, request >= 0)
    listed = ~bad_offsets(given.kv_offsets, request, tl.num_programs(0), stride_of(given.listed_code))
    slot = tl.load(given.cached.slots + origin + length - 1, listed & (length > 0), -1)
    position = tl.load(positions + request)
    turns = ~outside(position, table_rows)
    report_if(p.guard.alarm, ~turns, "positions")
    cos, sin = cos_sin(table, position + tl.zeros([1, 1], tl.int32), turns, ROTARY)
    cos = nan_if(~turns, cos)
    queries, q_tails = row_starts(given.q, request, head), row_starts(p.q_tails, request, head)
    _turn(queries, q_tails, head < C.kv_heads * C.group, True, (cos, sin), ROTARY, C)
    # The attention that follows reports a bad list or slot.
    keys, k_tails = row_starts(given.cached.k, slot, head), row_starts(p.k_tails, request, head)
    found = ~outside(slot, count_of(given.cached.rows_code))
    _turn(keys, k_tails, (head < C.kv_heads) & (~listed | (length > 0)), found, (cos, sin), ROTARY, C)


@triton.jit
def _read_with_newest(
    keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The reader for a slot list in which the tail of key `newest` lies at `newest_tail`."""
    cached, newest, newest_tail = keys
    listed = entries(cached.slots + span.origin + j, inside)
    slot = confined(listed, cached.rows_code)
    starts = row_starts(cached.k, slot, kv_head)
    k = load_rows(starts, inside, C.main_width, C.main_tile)
    k_tail = load_rows(tl.where(j == newest, newest_tail, starts + C.main_width), inside, C.tail_width, C.tail_tile)
    v = k if C.shared_kv else load_rows(row_starts(cached.v, slot, kv_head), inside, C.v_width, C.v_tile)
    return k, k_tail, v, j < span.hi, stray(listed, cached.rows_code, "slots")


@triton.jit
def sizes(p: Rotated, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    return slot_sizes(p.requests, request, batch, C)


@triton.jit
def body(
    p: Rotated, request: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    given, state = p.requests, empty_state(C)
    origin, length, _oldest = prefix_of(given, request, request >= 0)
    plain = load_query(given.q, rows, C)
    tail = load_rows(row_starts(p.q_tails, rows.q_row, rows.head), rows.live, C.tail_width, C.tail_tile)
    query = Query(plain.main, tail, plain.gain)
    keys = (given.cached, length - 1, row_starts(p.k_tails, request, rows.kv_head))
    span = Span(origin, 0, first_tile * C.block_n, tl.minimum(last_tile * C.block_n, length))
    mask, scale, alarm = Mask(length - 1, None, MaskRule()), given.cached_scale, p.guard.alarm
    return attend_span(
        state, query, rows, keys, span, mask, scale, given.scoring, alarm, _read_with_newest, 2, False, C
    )


_ROTATED = Source(sizes, body)


def _rotate(problem: Rotated, table: Tensor, positions: Tensor, neox: bool) -> None:
    """Fill the problem's tails."""
    (batch, query_heads, tail), (_, kv_heads, width) = problem.q_tails.base.shape, problem.requests.cached.k.base.shape
    fixed = flattened(
        Shape(kv_heads, query_heads // kv_heads, width - tail, 0, tail, next_power_of_2(tail), 0, 0, False)
    )
    grid, turned = (batch, cdiv(query_heads, _HEADS_AT_ONCE.value)), rotary(table.shape[1], neox)
    launch(
        _rotate_tails,
        grid,
        table.device,
        problem,
        strided(table),
        len(table),
        positions.contiguous(),
        ROTARY=turned,
        C=fixed,
    )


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
        requests = SlotProblem(
            guard(_ALARM.on(q.device), batch),
            heads(q),
            kv_offsets=kv_indptr.contiguous(),
            listed_code=varying(kv_indices.numel()),
            cached=cached,
            cached_scale=scale,
            v_scale=1.0,
            scoring=arguments.scoring(logit_cap, -1, None, None),
        )
        problem: Rotated | SlotProblem = requests
        variant = Variant(one_token=True, positive_scale=scale > 0)
        if use_rope and tail:
            assert k_pe_tokens is not None and cos_sin_cache is not None and positions is not None
            q_tails = heads(empty((batch, dims.heads, tail), q.dtype, q.device))
            k_tails = heads(k_pe_tokens) if k_pe_tokens.dim() == 3 else Heads(k_pe_tokens, k_pe_tokens.stride(0), tail)
            problem = Rotated(requests.guard, requests, q_tails, k_tails)
            _rotate(problem, cos_sin_cache, positions, is_neox_style)
            plan = plan_for(q.device, dims._replace(main_width=dims.head_dim - tail), _ROTATED, variant)
        else:
            plan = plan_for(q.device, dims, SLOTS, variant, own=SlotConstants())
        if split:
            plan.run(problem, destination(o), batch, batch, 1, kv_indices.numel())
        else:
            plan.run_unsplit(problem, destination(o), batch, batch)

    return grouped_rope


grouped_rope = _launcher(split=True)
grouped_rope_unsplit = _launcher(split=False)
