"""Mamba-2 one token at a time, for decodes and drafts. A state is read once, and stays in registers from then on."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.recurrent.batch import (
    Batch,
    Request,
    branches,
    next_seen,
    read_request,
    slot_after,
)
from kernelcat.kernels.triton.recurrent.mamba2.operands import (
    SHORT,
    Operands,
    Part,
    load_dt,
    load_state,
    part_of,
    step_size,
    store_state,
    token_starts,
)


@triton.jit
def _load_token(operands: Operands, request: Request, token: tl.tensor, part: Part, C: tl.constexpr) -> tl.tuple:
    """A new token's (dt, x, B, C), as they are stored."""
    at, live = request.first + token, token < request.count
    x, b, c, _ = token_starts(operands, part, at)
    return (
        load_dt(operands, part, at, live),
        tl.load(x + part.row, live & (part.row < C.P), other=0.0),
        tl.load(b + part.column, live & (part.column < C.N), other=0.0),
        tl.load(c + part.column, live & (part.column < C.N), other=0.0),
    )


@triton.jit
def _advanced(state: tl.tensor, operands: Operands, inputs: tl.tuple, part: Part, C: tl.constexpr) -> tl.tensor:
    size = step_size(operands, part, inputs[0], C)
    update = (inputs[1].to(tl.float32) * size)[:, None] * inputs[2].to(tl.float32)[None, :]
    return state * tl.exp2(size * part.rate) + update


@triton.jit
def mamba2_steps(batch: Batch, operands: Operands, states: tl.tuple, C: tl.constexpr) -> None:
    """It also fills the rows of padding and of bad requests, however many those are."""
    wait_for_previous(C.PDL)
    part = part_of(operands, 0, C)
    request = read_request(batch, tl.program_id(0) // C.PARTS)
    if ~request.live:
        for token in range(request.count):
            tl.store(token_starts(operands, part, request.first + token)[3] + part.row, request.filler, part.row < C.P)
    elif request.stepwise | (request.count <= SHORT):
        upcoming = _load_token(operands, request, 0, part, C)
        initial = load_state(states, request.slot, request.has_state, part, C)
        # The request's own slot may be written from here on.
        tl.debug_barrier()
        state = initial
        for token in range(request.count):
            inputs, slot = upcoming, slot_after(batch, request, token)
            upcoming = _load_token(operands, request, token + 1, part, C)
            if batch.tree_mask is not None:
                if branches(batch, request, token):
                    state, earlier = initial, next_seen(batch, request, token, token * 0)
                    while earlier < token:
                        state = _advanced(state, operands, _load_token(operands, request, earlier, part, C), part, C)
                        earlier = next_seen(batch, request, token, earlier + 1)
            state = _advanced(state, operands, inputs, part, C)
            store_state(states, slot, state, part, C)
            if batch.save_at is not None:
                store_state(states, tl.where(token + 1 == request.save_at, request.save_slot, -1), state, part, C)
            result = tl.sum(state * inputs[3].to(tl.float32)[None, :], 1) + part.skip * inputs[1].to(tl.float32)
            tl.store(token_starts(operands, part, request.first + token)[3] + part.row, result, part.row < C.P)
