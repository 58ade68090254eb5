"""The part of the chunked delta rule that carries the state: one pass that writes checkpoints and outputs.

A program keeps some rows of one head's `[V, K]` state in registers and evaluates the formulas of `delta_solve`
transposed. Every product then has its computed operand on the left, where tensor cores take registers, and a loaded
one on the right. R never reaches memory, and the checkpoints are never read back.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import nan_if, report_if
from kernelcat.kernels.triton.common.tensors import Vector
from kernelcat.kernels.triton.linear.addressing import state_at, tile, tokens_at
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK, first_chunk, mark_misplaced, slot_of, span
from kernelcat.kernels.triton.linear.delta_solve import (
    FACTORS,
    KEY_FACTOR,
    OUTPUT_FACTOR,
    QUERY_FACTOR,
    RESIDUAL_FACTOR,
    STATE_FACTOR,
)


@triton.jit
def residual_of(negated: tl.tensor, values: tl.tensor, factors: tl.tensor, WGMMA: tl.constexpr) -> tl.tensor:
    """Rᵀ as an operand, from the `negated` values that the state recalls. `factors` are those of `share_of_beta`.

    With `WGMMA` the values are added as a product with the identity. Only a product's operands are loaded ahead into
    shared memory. Other tiles wait in registers, which then spill.
    """
    row = tl.arange(0, CHUNK)
    if WGMMA:
        total = tl.dot(tl.trans(values), tl.where(row[:, None] == row[None, :], 1.0, 0.0).to(values.dtype), negated)
    else:
        total = negated + tl.trans(values).to(tl.float32)
    if values.dtype.is_fp16():
        total *= tl.load(factors + row)[None, :]
    return total.to(values.dtype)


@triton.jit
def advance_chunk(
    state: tl.tensor,
    tiles: tl.tuple,
    solutions: tl.tensor,
    live: tl.tensor,
    factors: tl.tensor,
    outputs: tl.tensor,
    in_values: tl.tensor,
    WGMMA: tl.constexpr,
) -> tl.tensor:
    """Store one chunk's `outputs`, and return the state after it. `solutions` and `factors` are from `solve_chunk`."""
    queries, keys, values = tiles
    dtype: tl.constexpr = keys.dtype
    BK: tl.constexpr = state.shape[1]
    row = tl.arange(0, CHUNK)
    solved_keys = tl.load(solutions + tl.arange(0, BK)[None, :], live, 0.0)
    mixing = tl.load(solutions + BK + row[None, :], live, 0.0)

    rounded = state.to(dtype)
    residual = tl.dot(rounded, tl.trans(keys)) * tl.load(factors + KEY_FACTOR + row)[None, :]
    residual = residual_of(residual, values, factors + RESIDUAL_FACTOR, WGMMA)
    out = tl.dot(rounded, tl.trans(queries)) * tl.load(factors + QUERY_FACTOR + row)[None, :]
    out = tl.dot(residual, tl.trans(mixing), out)
    if dtype.is_fp16():
        out *= tl.load(factors + OUTPUT_FACTOR + row)[None, :]
    tl.store(outputs, tl.trans(out.to(dtype)), in_values)
    return tl.dot(residual, solved_keys, state * tl.load(factors + STATE_FACTOR))


@triton.jit
def _advance(state: tl.tensor, tensors: tl.tuple, places: tl.tuple, C: tl.constexpr, STAGES: tl.constexpr) -> tl.tensor:
    """The state after a sequence's chunks."""
    q, k, v, solutions, factors, o, checkpoints = tensors
    batch, begin, length, tokens, first, kept, head, value = places
    row, channel = tl.arange(0, CHUNK), tl.arange(0, C.BK)
    has_channel, has_value = (channel < C.K) | (C.K == C.BK), (value < C.V) | (C.V % value.shape[0] == 0)
    in_state = has_value[:, None] & has_channel[None, :]
    for step in tl.range(tl.cdiv(length, CHUNK), num_stages=STAGES):
        entry, token = (first + step) * C.HV + head, begin + step * CHUNK
        live = row < length - step * CHUNK
        in_keys, in_values = live[:, None] & has_channel[None, :], live[:, None] & has_value[None, :]
        keys = tl.load(tile(tokens_at(k, batch, token, head // C.GROUP), row, channel), in_keys, 0.0)
        queries = tl.load(tile(tokens_at(q, batch, token, head // C.GROUP), row, channel), in_keys, 0.0)
        values = tl.load(tile(tokens_at(v, batch, token, head), row, value), in_values, 0.0)
        rows = solutions + entry * (CHUNK * (C.BK + CHUNK)) + row[:, None] * (C.BK + CHUNK)

        checkpoint = checkpoints + entry * (C.V * C.K) + (value[:, None] * C.K + channel[None, :])
        tl.store(checkpoint, state.to(o.dtype.element_ty), in_state & kept)
        outputs = o + ((batch * tokens + token) * C.HV + head) * C.V
        outputs += row[:, None] * (C.HV * C.V) + value[None, :]
        tiles, factor = (queries, keys, values), factors + entry * FACTORS
        # Beside a checkpoint, shared memory has no room for the values.
        state = advance_chunk(state, tiles, rows, live[:, None], factor, outputs, in_values, WGMMA=False)
    return state


@triton.jit(
    do_not_specialize=["slots_stride", "bounds_stride", "sequences", "tokens", "pool_size", "room"],
    do_not_specialize_on_alignment=["slots", "bounds"],
)
def scan_chunks(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    pool: tl.tuple,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    bounds: tl.tensor,
    bounds_stride: tl.tensor,
    firsts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    pool_size: tl.tensor,
    room: tl.tensor,
    alarm: tl.tensor,
    solutions: tl.tensor,
    factors: tl.tensor,
    o: tl.tensor,
    checkpoints: tl.tensor,
    C: tl.constexpr,
    UPDATE: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (C.V + BV - 1) // BV
    program = tl.program_id(0)
    sequence, head = (program // (PARTS * C.HV)).to(tl.int64), (program // PARTS % C.HV).to(tl.int64)
    channel, value = tl.arange(0, C.BK), program % PARTS * BV + tl.arange(0, BV)
    has_channel, has_value = (channel < C.K) | (C.K == C.BK), (value < C.V) | (C.V % BV == 0)
    in_state = has_value[:, None] & has_channel[None, :]
    batch, begin, length, misplaced = span(bounds, bounds_stride, sequence, sequences, tokens)
    length = length.to(tl.int32)
    first, kept = first_chunk(firsts, sequence, sequences, tokens)
    slot, pooled, bad = slot_of(slots, slots_stride, sequence, pool_size, alarm)
    if bounds is not None:
        pooled &= ~misplaced

    if pool is None:
        state = tl.zeros((BV, C.BK), tl.float32)
    else:
        state = tl.load(tile(state_at(pool, slot, head), value, channel), in_state & pooled, 0.0).to(tl.float32)
    state = nan_if(bad, state)

    tensors = q, k, v, solutions, factors, o, checkpoints
    places = batch, begin, length, tokens, first, kept, head, value
    state = _advance(state, tensors, places, C, STAGES)

    if UPDATE:
        tl.store(tile(state_at(pool, slot, head), value, channel), state, in_state & pooled)
    # Placed before the loop, this makes it spill registers.
    if bounds is not None:
        if misplaced:
            report_if(alarm, misplaced, "cu_seqlens")
            offsets = Vector(bounds, bounds_stride)
            mark_misplaced(offsets, sequence, sequences, tokens, o, checkpoints, firsts, room, head, value, C)
