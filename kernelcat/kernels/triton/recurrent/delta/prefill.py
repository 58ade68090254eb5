"""The two kernels of the chunked delta rule: one solves all chunks at once, and one carries the states through them.

The mathematics is in `linear.delta_solve` for a decay for each head, and in `channel_gates` for KDA. Between the
kernels, `solutions [T, HV, C.COLUMNS]` holds each token's rows of its chunk's matrices, so that a short chunk takes
little room, and `factors [chunks, HV, C.FACTORS]` holds the decays.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.tensors import count_of
from kernelcat.kernels.triton.linear import delta_scan, delta_solve
from kernelcat.kernels.triton.linear.addressing import tile
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK
from kernelcat.kernels.triton.recurrent.batch import Batch, read_request
from kernelcat.kernels.triton.recurrent.chunks import ChunkList, listed_chunk, listed_request, listed_requests
from kernelcat.kernels.triton.recurrent.delta import channel_gates
from kernelcat.kernels.triton.recurrent.delta.inputs import (
    Inputs,
    beta_of,
    gate_of,
    head_at,
    load_a,
    load_b,
    load_weights,
    rough_gate2_of,
    state_tile,
)


@triton.jit
def _queries_and_keys(inputs: Inputs, first: tl.tensor, head: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tuple:
    row, channel = tl.arange(0, CHUNK), tl.arange(0, C.BK)
    inside = live & ((channel < C.K) | (C.K == C.BK))[None, :]
    keys = tl.load(tile(head_at(inputs.k, first, head // C.GROUP), row, channel), inside, 0.0)
    return tl.load(tile(head_at(inputs.q, first, head // C.GROUP), row, channel), inside, 0.0), keys


@triton.jit
def _rows_at(solutions: tl.tensor, first: tl.tensor, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return solutions + (first * C.HV + head) * C.COLUMNS + tl.arange(0, CHUNK)[:, None] * (C.HV * C.COLUMNS)


@triton.jit
def solve_listed(
    work: ChunkList, inputs: Inputs, solutions: tl.tensor, factors: tl.tensor, scale: tl.tensor, C: tl.constexpr
) -> None:
    program = tl.program_id(0).to(tl.int64)
    first, count = listed_chunk(work, program // C.HV)
    if count == 0:
        return
    head, row = program % C.HV, tl.arange(0, CHUNK)
    live = row[:, None] < count
    rows, factor = _rows_at(solutions, first, head, C), factors + program * C.FACTORS
    # q and k are loaded last, because a load that came after them would start only when they have arrived.
    weights = load_weights(inputs, head, C)
    if C.CHANNEL_GATES:
        # Triton repeats a load that has fewer elements than threads for each layout, with all that follows from it.
        # Loading b twice over spares each thread computing the beta of its 16 columns.
        b = load_b(inputs, first + row[:, None] + tl.zeros((1, 2), tl.int32), head, live)
        a = load_a(inputs, first + row[:, None], head, live, C)
        queries, keys = _queries_and_keys(inputs, first, head, live, C)
        beta = tl.sum(tl.where(live, beta_of(b, C), 0.0), 1) * 0.5
        gates = rough_gate2_of(a, weights, C)
        channel_gates.solve_chunk(queries, keys, gates, beta, rows, live, factor, C)
    else:
        b, a = load_b(inputs, first + row, head, row < count), load_a(inputs, first + row, head, row < count, C)
        queries, keys = _queries_and_keys(inputs, first, head, live, C)
        beta, gates = tl.where(row < count, beta_of(b, C), 0.0), tl.where(row < count, gate_of(a, weights, C), 0.0)
        delta_solve.solve_chunk(queries, keys, gates, beta, scale, rows, live, factor, C, False, C.MAX_BETA > 1)


@triton.jit
def _advance(
    state: tl.tensor,
    inputs: Inputs,
    out: tl.tuple,
    solutions: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    places: tl.tuple,
    C: tl.constexpr,
    STAGES: tl.constexpr,
    WGMMA: tl.constexpr,
) -> tl.tensor:
    """The state after `count` rows from `begin`, whose chunks are numbered from `chunk`."""
    begin, count, chunk, head, value = places
    row = tl.arange(0, CHUNK)
    has_value = (value < C.V) | (C.V % value.shape[0] == 0)
    for step in tl.range(tl.cdiv(count, CHUNK), num_stages=STAGES):
        first, live = begin + step * CHUNK, row[:, None] < count - step * CHUNK
        in_values = live & has_value[None, :]
        values = tl.load(tile(head_at(inputs.v, first, head), row, value), in_values, 0.0)
        rows, outputs = _rows_at(solutions, first, head, C), tile(head_at(out, first, head), row, value)
        factor = factors + ((chunk + step).to(tl.int64) * C.HV + head) * C.FACTORS
        if C.CHANNEL_GATES:
            state = channel_gates.advance_chunk(state, values, rows, live, factor, outputs, in_values, scale, WGMMA)
        else:
            queries, keys = _queries_and_keys(inputs, first, head, live, C)
            tiles = queries, keys, values
            state = delta_scan.advance_chunk(state, tiles, rows, live, factor, outputs, in_values, WGMMA)
    return state


@triton.jit
def scan_listed(
    batch: Batch,
    work: ChunkList,
    inputs: Inputs,
    states: tl.tuple,
    out: tl.tuple,
    solutions: tl.tensor,
    factors: tl.tensor,
    teams: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    WGMMA: tl.constexpr,
) -> None:
    """Each of the `teams` has a program for `BV` rows of each head's state. They take turns at the listed requests."""
    PARTS: tl.constexpr = (C.V + BV - 1) // BV
    program = tl.program_id(0)
    head, channel = (program // PARTS % C.HV).to(tl.int64), tl.arange(0, C.BK)
    value = program % PARTS * BV + tl.arange(0, BV)
    in_state = ((value < C.V) | (C.V % BV == 0))[:, None] & ((channel < C.K) | (C.K == C.BK))[None, :]
    for index in tl.range(program // (PARTS * C.HV), listed_requests(work), count_of(teams), disable_licm=True):
        place, chunk = listed_request(work, index)
        request = read_request(batch, place)
        if request.live & ~request.stepwise:
            own = state_tile(states, request.slot, head, value, C)
            state = tl.load(own, in_state & request.has_state, 0.0).to(tl.float32)
            # The rows up to `save_at`, if there are any, and then the rest.
            for part in tl.range((request.save_at == 0).to(tl.int32), 2, disable_licm=True):
                done = part * request.save_at
                count = tl.where(part == 0, request.save_at, request.count) - done
                places = request.first + done, count, chunk + tl.cdiv(done, CHUNK), head, value
                state = _advance(state, inputs, out, solutions, factors, scale, places, C, STAGES, WGMMA)
                slot = tl.where(part == 0, request.save_slot, request.final_slot)
                tl.store(state_tile(states, slot, head, value, C), state, in_state & (slot >= 0))
