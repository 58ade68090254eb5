"""The delta rule one token at a time, for decodes and drafts. A program keeps some rows of one state in registers."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import count_of
from kernelcat.kernels.triton.linear.addressing import line
from kernelcat.kernels.triton.recurrent.batch import (
    Batch,
    Request,
    branches,
    fill_rows,
    next_seen,
    parent_slot,
    read_request,
    slot_after,
)
from kernelcat.kernels.triton.recurrent.chunks import is_listed
from kernelcat.kernels.triton.recurrent.delta.inputs import (
    Inputs,
    beta_of,
    gate_of,
    head_at,
    load_a,
    load_b,
    load_weights,
)

# A line of the cache.
_PIECE_BITS = tl.constexpr(1024)
# Of two axes that are not contiguous, Triton 3.6 spreads the earlier over a warp's threads, and 3.9 the later.
_ROWS_FIRST = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.jit
def _load_token(
    inputs: Inputs, request: Request, token: tl.tensor, head: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """q, k, v, a and b as they are stored, or zeros after the request's last token."""
    row, live, channel = request.first + token, token < request.count, tl.arange(0, C.BK)
    has_channel, has_value = (channel < C.K) | (C.K == C.BK), (value < C.V) | (C.V % value.shape[0] == 0)
    q = tl.load(line(head_at(inputs.q, row, head // C.GROUP), 0, channel), has_channel & live, 0.0)
    k = tl.load(line(head_at(inputs.k, row, head // C.GROUP), 0, channel), has_channel & live, 0.0)
    v = tl.load(line(head_at(inputs.v, row, head), 0, value), has_value & live, 0.0)
    return q, k, v, load_a(inputs, row, head, live, C), load_b(inputs, row, head, live)


@triton.jit
def _pieces(states: tl.tuple, slot: tl.tensor, head: tl.tensor, value: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Pointers to the rows `value` of a state as `[row, piece, channel]` or `[piece, row, channel]`, and their mask.

    Triton then gives a row to the 8 threads that load one piece, not to all 32, so that sums need fewer shuffles.
    """
    PIECE: tl.constexpr = min(_PIECE_BITS // states[0].dtype.element_ty.primitive_bitwidth, C.BK)
    piece = tl.arange(0, C.BK // PIECE)
    if _ROWS_FIRST:
        row, piece = value[:, None, None], piece[None, :, None]
    else:
        row, piece = value[None, :, None], piece[:, None, None]
    channel = piece * PIECE + tl.arange(0, PIECE)[None, None, :]
    first = states[0] + slot * states[1] + head * states[2]
    inside = ((row < C.V) | (C.V % value.shape[0] == 0)) & ((channel < C.K) | (C.K == C.BK))
    return first + (row.to(tl.int64) * C.STATE_ROW + channel.to(tl.int64) * C.STATE_COLUMN), inside


@triton.jit
def _reordered(pieces: tl.tensor) -> tl.tensor:
    """From the order of `_pieces` to `[row, piece, channel]`, or back."""
    return pieces if _ROWS_FIRST else tl.permute(pieces, (1, 0, 2))


@triton.jit
def _load_state(
    states: tl.tuple, slot: tl.tensor, present: tl.tensor, head: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """In fp32, or zeros if it is not `present`."""
    pointers, inside = _pieces(states, slot, head, value, C)
    return tl.reshape(_reordered(tl.load(pointers, inside & present, 0.0).to(tl.float32)), (value.shape[0], C.BK))


@triton.jit
def _store_state(
    batch: Batch,
    states: tl.tuple,
    slot: tl.tensor,
    state: tl.tensor,
    head: tl.tensor,
    value: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A negative slot stands for none."""
    # Only a tree reads a state again before all other layers have run, so otherwise the caches need not keep it.
    EVICTION: tl.constexpr = "evict_first" if batch.tree_mask is None else ""
    pointers, inside = _pieces(states, slot, head, value, C)
    pieces = _reordered(tl.reshape(state, (value.shape[0], C.BK // pointers.shape[2], pointers.shape[2])))
    tl.store(pointers, pieces, inside & (slot >= 0), eviction_policy=EVICTION)


@triton.jit
def _advance(state: tl.tensor, loaded: tl.tuple, weights: tl.tuple, scale: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The state after one token, and its outputs. The norms and the update come last, so no sum waits for another."""
    q, k, v, a, b = loaded
    query, key = q.to(tl.float32), k.to(tl.float32)
    state *= tl.exp(gate_of(a, weights, C))
    by_key, by_query = tl.sum(state * key[None, :], 1), tl.sum(state * query[None, :], 1)
    key_norm, query_norm = tl.rsqrt(tl.sum(key * key) + 1e-6), tl.rsqrt(tl.sum(query * query) + 1e-6)
    update = (v.to(tl.float32) - by_key * key_norm) * (beta_of(b, C) * key_norm)
    result = (by_query + update * tl.sum(key * query)) * (query_norm * scale)
    return state + update[:, None] * key[None, :], result


@triton.jit
def step_requests(
    batch: Batch,
    inputs: Inputs,
    states: tl.tuple,
    out: tl.tuple,
    listed: tl.tensor,
    longest: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """Serves every row but those of the requests that are left to chunks: the `listed` ones beyond `longest` rows."""
    wait_for_previous(C.PDL)
    PARTS: tl.constexpr = (C.V + BV - 1) // BV
    program = tl.program_id(0)
    place, head = program // (PARTS * C.HV), (program // PARTS % C.HV).to(tl.int64)
    value = program % PARTS * BV + tl.arange(0, BV)
    has_value = (value < C.V) | (C.V % BV == 0)
    outputs = line(head_at(out, 0, head), 0, value)

    weights = load_weights(inputs, head, C)
    request = read_request(batch, place)
    if not request.live:
        fill_rows(request, outputs, out[1], has_value)
    elif batch.draft_slots is None and request.count == 1:
        # A decode is spared the loop's preparations.
        state = _load_state(states, request.slot, request.has_state, head, value, C)
        state, result = _advance(state, _load_token(inputs, request, 0, head, value, C), weights, scale, C)
        _store_state(batch, states, request.slot, state, head, value, C)
        if batch.save_at is not None:
            _store_state(batch, states, request.save_slot, state, head, value, C)
        tl.store(outputs + request.first * out[1], result, has_value)
    elif not is_listed(listed, place, (request.count > count_of(longest)) & ~request.stepwise):
        initial = _load_state(states, request.slot, request.has_state, head, value, C)
        # Each token is loaded ahead of its turn, and so the first together with the state.
        state, loaded = initial, _load_token(inputs, request, 0, head, value, C)
        for token in range(request.count):
            if batch.tree_mask is not None:
                if branches(batch, request, token):
                    parent = parent_slot(batch, request, token)
                    if (parent >= 0) & states[0].dtype.element_ty.is_fp32():
                        tl.debug_barrier()
                        state = _load_state(states, parent, True, head, value, C)
                    else:
                        # Its parent's state was not kept, or only rounded, so the token repeats its ancestors.
                        state, earlier = initial, next_seen(batch, request, token, token * 0)
                        while earlier < token:
                            ancestor = _load_token(inputs, request, earlier, head, value, C)
                            state = _advance(state, ancestor, weights, scale, C)[0]
                            earlier = next_seen(batch, request, token, earlier + 1)
            slot, following = slot_after(batch, request, token), _load_token(inputs, request, token + 1, head, value, C)
            state, result = _advance(state, loaded, weights, scale, C)
            loaded = following
            _store_state(batch, states, slot, state, head, value, C)
            if batch.save_at is not None:
                saved = tl.where(request.save_at == token + 1, request.save_slot, -1)
                _store_state(batch, states, saved, state, head, value, C)
            tl.store(outputs + (request.first + token) * out[1], result, has_value)
