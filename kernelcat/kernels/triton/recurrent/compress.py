"""DeepSeek-V4's compressor: a softmax over each group of tokens, for every feature separately.

Decodes and drafts go token by token. A prompt is cut into segments, each of which writes the entries of the groups that
end in it. Only the first segment's groups can reach back to the old state, so its program also writes the new ones.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.lse import NEG_INF, pivot, reciprocal
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.rows import strided
from kernelcat.kernels.triton.common.tensors import count_of, pack_count, stride_of
from kernelcat.kernels.triton.recurrent.batch import (
    Batch,
    Request,
    batch_alarm,
    batch_of,
    branches,
    fill_rows,
    next_seen,
    read_request,
    sees,
    slot_after,
)
from kernelcat.kernels.triton.recurrent.segments import find_segment
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_ALARM = batch_alarm("attention.compress_kv")
# Features that a program holds, and rows that it clears at a time.
_BLOCK, _FILL_ROWS = tl.constexpr(128), tl.constexpr(16)
_SHORTEST_SEGMENT = 16


class Pool(NamedTuple):
    """A group's softmax so far, as a state holds it."""

    largest: tl.tensor
    weights: tl.tensor
    sums: tl.tensor


class Inputs(NamedTuple):
    """A request's inputs, as pointers to row 0 and a row stride. `phase` is its first new token's place in a group.

    The pointers are to the program's features for the next group. Those for a token's own lie `C.OWN` further on.
    """

    kv: tl.tuple
    gates: tl.tuple
    bias: tl.tuple
    inside: tl.tensor
    phase: tl.tensor


@triton.jit
def _empty() -> Pool:
    zeros = tl.zeros([_BLOCK], tl.float32)
    return Pool(zeros, zeros, zeros)


@triton.jit
def _either(condition: tl.tensor, a: Pool, b: Pool) -> Pool:
    return Pool(tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1]), tl.where(condition, a[2], b[2]))


@triton.jit
def _entry(pool: Pool) -> tl.tensor:
    return pool.sums * reciprocal(pool.weights)


@triton.jit
def _load(rows: tl.tuple, row: tl.tensor, first_column: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(rows[0][None, :] + (row.to(tl.int64) * rows[1] + first_column)[:, None], live, 0.0).to(tl.float32)


@triton.jit
def _added(
    pool: Pool, source: Inputs, token: tl.tensor, place: tl.tensor, live: tl.tensor, FIRST: tl.constexpr
) -> Pool:
    """With the features from `FIRST` on of the `live` ones among these tokens, which have these places in a group."""
    wanted = live[:, None] & source.inside[None, :]
    logits = _load(source.gates, token, FIRST, wanted) + _load(source.bias, place, FIRST, wanted)
    logits = tl.where(live[:, None], logits, NEG_INF)
    before = tl.where(pool.weights == 0, NEG_INF, pool.largest)
    largest = pivot(tl.maximum(before, tl.max(logits, 0)))
    kept, weights = tl.exp(before - largest), tl.exp(logits - largest[None, :])
    sums = tl.sum(weights * _load(source.kv, token, FIRST, wanted), 0)
    return Pool(largest, kept * pool.weights + tl.sum(weights, 0), kept * pool.sums + sums)


@triton.jit
def _load_pool(states: tl.tuple, request: Request, feature: tl.tensor, inside: tl.tensor) -> Pool:
    first, live = states[0] + request.slot * states[1] + feature.to(tl.int64) * states[3], inside & request.has_state
    row_stride = tl.cast(states[2], tl.int64)
    return Pool(
        tl.load(first, live, 0.0), tl.load(first + row_stride, live, 0.0), tl.load(first + 2 * row_stride, live, 0.0)
    )


@triton.jit
def _store_state(states: tl.tuple, slot: tl.tensor, state: tl.tuple, feature: tl.tensor, C: tl.constexpr) -> None:
    """A state is the pools of the current group and, with overlap, of the next. A negative slot is skipped."""
    live = (feature < C.DIM) & (slot >= 0)
    for group in tl.static_range(2 if C.OWN > 0 else 1):
        first = states[0] + slot * states[1] + (feature + C.OWN * (1 - group)).to(tl.int64) * states[3]
        for row in tl.static_range(3):
            tl.store(first + row * tl.cast(states[2], tl.int64), state[group][row], live)


@triton.jit
def _step(
    batch: Batch, request: Request, source: Inputs, state: tl.tuple, token: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The token's row of the output, and the state after it."""
    depth = token
    if batch.tree_mask is not None:
        for start in range(0, token, 32):
            earlier = start + tl.arange(0, 32)
            depth -= tl.sum(((earlier < token) & ~sees(batch, request, token, earlier)).to(tl.int32))
    place, one = (source.phase + depth % C.GROUP) % C.GROUP, tl.zeros([1], tl.int32)
    current, upcoming = _added(state[0], source, token + one, place + one, one == 0, C.OWN), state[1]
    if C.OWN > 0:
        upcoming = _added(upcoming, source, token + one, place + one, one == 0, 0)
    completes = place == C.GROUP - 1
    state = _either(completes, upcoming, current), _either(completes, _empty(), upcoming)
    return tl.where(completes, _entry(current), 0.0), state


@triton.jit
def _token_by_token(
    batch: Batch,
    request: Request,
    source: Inputs,
    initial: tl.tuple,
    states: tl.tuple,
    out: tl.tuple,
    feature: tl.tensor,
    C: tl.constexpr,
) -> None:
    state = initial
    for token in range(request.count):
        if batch.tree_mask is not None:
            if branches(batch, request, token):
                state, earlier = initial, next_seen(batch, request, token, token * 0)
                while earlier < token:
                    _skipped, state = _step(batch, request, source, state, earlier, C)
                    earlier = next_seen(batch, request, token, earlier + 1)
        entry, state = _step(batch, request, source, state, tl.cast(token, tl.int32), C)
        tl.store(out[0] + (request.first + token) * out[1] + feature, entry, source.inside)
        _store_state(states, slot_after(batch, request, token), state, feature, C)
        if batch.save_at is not None:
            _store_state(states, tl.where(token + 1 == request.save_at, request.save_slot, -1), state, feature, C)


@triton.jit
def _group(source: Inputs, initial: tl.tuple, group: tl.tensor, end: tl.tensor, C: tl.constexpr) -> Pool:
    """The pool of a group, counted from the one that the old state waits for, after the new tokens before `end`."""
    pool = _either(group == 0, initial[0], _either(group == 1, initial[1], _empty()))
    for back in tl.static_range(2 if C.OWN > 0 else 1):
        first = (group - back) * C.GROUP - source.phase
        last = tl.minimum(first + C.GROUP, end)
        for start in range(tl.maximum(first, 0), last, C.ROWS):
            token = start + tl.arange(0, C.ROWS)
            pool = _added(pool, source, token, token - first, token < last, C.OWN * (1 - back))
    return pool


@triton.jit
def _state_after(source: Inputs, initial: tl.tuple, tokens: tl.tensor, C: tl.constexpr) -> tl.tuple:
    group = (source.phase + tokens) // C.GROUP
    upcoming = _group(source, initial, group + 1, tokens, C) if C.OWN > 0 else _empty()
    return _group(source, initial, group, tokens, C), upcoming


@triton.jit
def _segment(
    request: Request, source: Inputs, initial: tl.tuple, begin: tl.tensor, rows: tl.tuple, C: tl.constexpr
) -> None:
    """The output of a prompt's segment from the new token `begin` on. `rows` are as a `Inputs` has its inputs."""
    end, row_stride = begin + tl.minimum(request.count - begin, C.SEGMENT), tl.cast(rows[1], tl.int64)
    for group in range((source.phase + begin) // C.GROUP, (source.phase + end) // C.GROUP):
        pool = _group(source, initial, tl.cast(group, tl.int32), end, C)
        tl.store(rows[0] + ((group + 1) * C.GROUP - 1 - source.phase) * row_stride, _entry(pool), source.inside)
    for start in range(begin, end, _FILL_ROWS):
        token = (start + tl.arange(0, _FILL_ROWS))[:, None]
        others = (token < end) & ((source.phase + token + 1) % C.GROUP != 0)
        tl.store(rows[0][None, :] + token * row_stride, 0.0, others & source.inside[None, :])


@triton.jit
def _own_rows(tensor: tl.tuple, request: Request, feature: tl.tensor) -> tl.tuple:
    return tensor[0] + request.first * tensor[1] + feature, tensor[1]


@triton.jit
def _compress_kv(
    batch: Batch,
    kv: tl.tuple,
    gates: tl.tuple,
    bias: tl.tuple,
    states: tl.tuple,
    out: tl.tuple,
    lanes: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The first `B + 1` programs of a block of features take a request each, and `lanes` more the later segments."""
    wait_for_previous(C.PDL)
    place, feature = tl.program_id(0) // C.BLOCKS, tl.program_id(0) % C.BLOCKS * _BLOCK + tl.arange(0, _BLOCK)
    number, inside = place - count_of(batch.requests) - 1, feature < C.DIM
    total = number + 1
    while number < total:
        index, segment = place, tl.zeros((), tl.int32)
        if number >= 0:
            index, segment, total = find_segment(batch, number, C.SEGMENT, C.SEGMENT, 1)
        request = read_request(batch, index)
        if request.live:
            cached = tl.load(batch.seq_lens + stride_of(batch.seq_lens_stride) * index) - request.count
            inputs = _own_rows(kv, request, feature), _own_rows(gates, request, feature)
            source = Inputs(inputs[0], inputs[1], (bias[0] + feature, bias[1]), inside, (cached % C.GROUP).to(tl.int32))
            reads = inside & (number < 0)
            upcoming = _load_pool(states, request, feature, reads) if C.OWN > 0 else _empty()
            initial = _load_pool(states, request, feature + C.OWN, reads), upcoming
            # The request's own slot may be written from here on.
            tl.debug_barrier()
            if ~request.stepwise & (request.count > 1):
                _segment(request, source, initial, segment * C.SEGMENT, _own_rows(out, request, feature), C)
                if number < 0:
                    _store_state(
                        states, request.final_slot, _state_after(source, initial, request.count, C), feature, C
                    )
                    if batch.save_at is not None:
                        saved = _state_after(source, initial, request.save_at, C)
                        _store_state(states, request.save_slot, saved, feature, C)
            elif number < 0:
                _token_by_token(batch, request, source, initial, states, out, feature, C)
        elif number < 0:
            fill_rows(request, out[0] + feature, out[1], inside)
        number += tl.maximum(count_of(lanes), 1)


@replayable
def compress_kv(
    kv: Tensor,
    gates: Tensor,
    position_bias: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    overlap: bool = False,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    tokens, (group, width), spanned, device = len(kv), position_bias.shape, 2 if overlap else 1, kv.device
    indices: Any = state_slots, cu_seqlens_q, seq_lens, max_seqlen_q, draft_slots, tree_mask, save_at, save_slots
    batch, dim = batch_of(_ALARM, tokens, states, *indices), width // spanned
    if out is None:
        out = empty((tokens, dim), kv.dtype, device)
    segment, blocks, pdl = max(spanned * group, _SHORTEST_SEGMENT), cdiv(dim, _BLOCK.value), gpu_of(device).has_pdl
    lanes, rows = tokens // segment if max_seqlen_q > segment else 0, min(next_power_of_2(group), 16)
    sizes = constants(DIM=dim, OWN=width - dim, GROUP=group, SEGMENT=segment, ROWS=rows, BLOCKS=blocks, PDL=pdl)
    inputs = [(tensor, tensor.stride(0)) for tensor in (kv, gates, position_bias)]
    arguments = batch, *inputs, strided(states), (out, out.stride(0)), pack_count(lanes), sizes
    grid = ((len(state_slots) + 1 + lanes) * blocks,)
    launch(_compress_kv, grid, device, *arguments, num_warps=1 if rows <= 4 else 2, launch_pdl=pdl)
    return out
