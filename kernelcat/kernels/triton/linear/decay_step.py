"""Fixed decay one token at a time, for decode and for chains of drafts: each state is read once."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.linear.addressing import line, state_at, tile, tokens_at
from kernelcat.kernels.triton.linear.decay_batch import (
    DecayBatch,
    DecayDims,
    DecayRequest,
    Tiling,
    in_state,
    launch_tiles,
    matrix_of,
    place,
    request_of,
    start_state,
    store_state,
)
from kernelcat.kernels.triton.linear.decay_faults import cache_row, tracked_slot, vetted
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import next_power_of_2

# State elements per program, in whole columns. Narrow tiles finish sooner while each has an SM to itself; wide ones
# move more bytes a second once every SM has many.
_NARROW, _MEDIUM, _WIDE = 2048, 4096, 8192


@triton.jit
def _token(
    batch: DecayBatch, request: DecayRequest, token: tl.tensor, channel: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Its q, k and v, or zeros if the request has ended."""
    live = token < request.length
    query = tl.load(line(matrix_of(batch.q, request), token, channel), live & (channel < C.K), 0.0)
    key = tl.load(line(matrix_of(batch.k, request), token, channel), live & (channel < C.K), 0.0)
    return query, key, tl.load(line(matrix_of(batch.v, request), token, value), live & (value < C.V), 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _step_decay(
    batch: DecayBatch, tokens: tl.tensor, scale: tl.tensor, track: tl.tuple, chain: tl.tuple, C: tl.constexpr
) -> None:
    index, head, channel, value = place(C)
    request = request_of(batch, index, head, tokens)
    state, decay = start_state(batch, request, channel, value, C), tl.exp2(-request.rate)
    # Loads run one token ahead, so the first travels together with the state.
    query, key, update = _token(batch, request, tl.zeros((), tl.int64), channel, value, C)
    request = vetted(batch, request, tokens, value, C)
    if chain is not None:
        row = cache_row(batch, request, chain[1])
    if track is not None:
        tracked_after, tracked = tracked_slot(batch, request, track)
    for step in range(request.length):
        token = tl.cast(step, tl.int64)
        following = _token(batch, request, token + 1, channel, value, C)
        state = state * decay + key.to(tl.float32)[:, None] * update.to(tl.float32)[None, :]
        if chain is not None:
            caches = chain[0]
            kept = state_at(
                (caches[0] + row * caches[1], caches[2], caches[3], caches[4], caches[5]), token, request.head
            )
            tl.store(tile(kept, channel, value), state, in_state(channel, value, C) & (row >= 0))
        if track is not None:
            if tracked_after == token + 1:
                store_state(batch, request, tracked, state, channel, value, C)
        out = tl.sum(state * query.to(tl.float32)[:, None], 0) * scale
        tl.store(line(matrix_of(batch.o, request), token, value), out, value < C.V)
        query, key, update = following
    if chain is None:
        store_state(batch, request, request.slot, state, channel, value, C)
    if batch.offsets is None:
        # A padding request still has its rows of the output.
        if read(batch.slots, request.index) < 0:
            own = tokens_at(batch.o, 0, request.index * tokens, request.head)
            for spare in range(tokens):
                tl.store(line(own, tl.cast(spare, tl.int64), value), 0.0, value < C.V)


def _tiling(dims: DecayDims, elements: int) -> Tiling:
    width = next_power_of_2(dims.key_dim)
    return Tiling(width, min(max(elements // width, 1), next_power_of_2(dims.value_dim)))


def step(
    batch: DecayBatch,
    dims: DecayDims,
    tokens: int,
    scale: float,
    *,
    track: Any = None,
    chain: Any = None,
    invariant: bool = False,
) -> None:
    """`track` is (lengths, slots). With `chain`, (strided caches, rows), states go there instead of the pool.

    The tile sets the order of the output's sums, so if `invariant` it does not follow the batch.
    """
    tiles = (_MEDIUM,) if invariant else (_NARROW, _MEDIUM, _WIDE)
    written = dims.requests * dims.heads * dims.key_dim * dims.value_dim * (1 if chain is None else tokens)
    per_sm = written // gpu_of(batch.q[0].device).sm_count
    tiling = _tiling(dims, tiles[0] if per_sm <= _NARROW else tiles[-1] if per_sm > 8 * _WIDE else _MEDIUM)
    others = (_tiling(dims, elements) for elements in tiles)
    launch_tiles(_step_decay, dims.requests, dims, tiling, batch, tokens, scale, track, chain, others=others)
