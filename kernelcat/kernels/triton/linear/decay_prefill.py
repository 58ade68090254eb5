"""Fixed-decay prefill, parallel over segments of 256 tokens.

Each segment that has a successor is summed into a state of its own; a short elementwise scan turns those into the
states between segments; and every row of output is then masked attention within its segment, plus that segment's
start state. No decay is ever raised to a negative power. The pool is written last, once nothing reads it.

The fp32 states between a request's consecutive segments are its joints. They lie in `[row, head, joint, K, V]`, dense
from `joint` on. Packed requests share row 0, and one that begins at token t has the joints from `t // 256` on. A joint
follows 256 tokens of its own request, so requests that lie apart never have the same one.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.linear.addressing import dot_size, tile
from kernelcat.kernels.triton.linear.decay_batch import (
    DecayBatch,
    DecayDims,
    DecayRequest,
    Tiling,
    claim_of,
    in_state,
    launch_tiles,
    load_tokens,
    matrix_of,
    place,
    request_of,
    start_state,
    store_state,
)
from kernelcat.kernels.triton.linear.decay_faults import REQUESTS, tracked_slot, vetted
from kernelcat.kernels.triton.linear.products import attend, bounded, product
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv

SEGMENT = tl.constexpr(256)
_COUNTS = ["requests", "tokens", "row_stride", "head_stride"]


@triton.jit
def _joint_owner(batch: DecayBatch, requests: tl.tensor, tokens: tl.tensor, joint: tl.tensor) -> tl.tuple:
    """The request that has the batch's `joint`-th joint, and which of its own that is; -1 if no request has it."""
    if batch.slots is None:
        each = tl.maximum((tokens - 1) // SEGMENT, 1)
        index, own = joint // each, tl.where(tokens > SEGMENT, joint % each, -1)
    else:
        # One integer holds both, so that one maximum finds them.
        owners = tl.full((REQUESTS,), -1, tl.int64)
        for start in range(0, requests, REQUESTS):
            other = start + tl.arange(0, REQUESTS)
            _, begin, length, _ = claim_of(batch, other, tokens, other < requests)
            number = joint - begin // SEGMENT
            owners = tl.where((number >= 0) & (number < (length - 1) // SEGMENT), number << 32 | other, owners)
        found = tl.max(owners)
        index, own = found & 0x7FFFFFFF, found >> 32
    return index.to(tl.int32), own.to(tl.int32)


@triton.jit
def _joint_cells(
    joints: tl.tuple, request: DecayRequest, own: tl.tensor, channel: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """`joints` is (states, row stride, head stride). Both strides count whole states."""
    entry = request.row * joints[1] + request.head * joints[2] + request.begin // SEGMENT + own
    return joints[0] + entry * (C.K * C.V) + (channel[:, None] * C.V + value[None, :])


@triton.jit
def _state_before(
    batch: DecayBatch,
    joints: tl.tuple,
    request: DecayRequest,
    segment: tl.tensor,
    channel: tl.tensor,
    value: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    if segment == 0:
        state = start_state(batch, request, channel, value, C)
    else:
        state = tl.load(_joint_cells(joints, request, segment - 1, channel, value, C), in_state(channel, value, C), 0.0)
    return state


@triton.jit
def _absorb(
    batch: DecayBatch,
    request: DecayRequest,
    state: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    channel: tl.tensor,
    value: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Add tokens `begin` to `end` to a state that is already decayed to `end`."""
    for first in range(begin, end, C.BN):
        token = first + tl.arange(0, C.BN)
        keys = load_tokens(batch.k, request, token, end, channel, C.K)
        values = load_tokens(batch.v, request, token, end, value, C.V)
        weights = tl.exp2(-request.rate * tl.maximum(end - 1 - token, 0))
        state = product(tl.trans(keys * weights[:, None]), values, state, keys.dtype)
    return state


@triton.jit(do_not_specialize=_COUNTS)
def _sum_segments(
    batch: DecayBatch,
    states: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Store what each segment adds to the state. A request's first sum includes its start state, and so is final."""
    joint, head, channel, value = place(C)
    index, own = _joint_owner(batch, requests, tokens, joint)
    if own >= 0:
        request, state = request_of(batch, index, head, tokens), tl.zeros((C.BK, C.BV), tl.float32)
        if own == 0:
            state = start_state(batch, request, channel, value, C) * tl.exp2(-request.rate * SEGMENT)
        end = tl.minimum((own + 1) * SEGMENT, request.length)
        state = _absorb(batch, request, state, own * SEGMENT, end, channel, value, C)
        cells = _joint_cells((states, row_stride, head_stride), request, own, channel, value, C)
        tl.store(cells, state, in_state(channel, value, C))


@triton.jit(do_not_specialize=_COUNTS)
def _carry_states(
    batch: DecayBatch,
    states: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
) -> None:
    index, head, channel, value = place(C)
    request = request_of(batch, index, head, tokens)
    if request.length > 2 * SEGMENT:
        cells = _joint_cells((states, row_stride, head_stride), request, 0, channel, value, C)
        state, decay = tl.load(cells, in_state(channel, value, C), 0.0), tl.exp2(-request.rate * SEGMENT)
        for own in tl.range(1, (request.length - 1) // SEGMENT, num_stages=6):
            joint = cells + tl.cast(own, tl.int64) * (C.K * C.V)
            state = state * decay + tl.load(joint, in_state(channel, value, C), 0.0)
            tl.store(joint, state, in_state(channel, value, C))


@triton.jit(do_not_specialize=_COUNTS)
def _attend_segments(
    batch: DecayBatch,
    states: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    outer, head, channel, value = place(C)
    # Each request's first segment, then the one after each joint. A segment's longest rows start first.
    index, part, segment = outer // (SEGMENT // C.BM), SEGMENT // C.BM - 1 - outer % (SEGMENT // C.BM), outer * 0
    if index >= requests:
        index, own = _joint_owner(batch, requests, tokens, index - requests)
        if own < 0:
            return
        segment = own + 1
    request, begin = request_of(batch, index, head, tokens), segment * SEGMENT
    if begin + part * C.BM >= request.length:
        return
    row, end = begin + part * C.BM + tl.arange(0, C.BM), tl.minimum(begin + (part + 1) * C.BM, request.length)
    queries, size = bounded(load_tokens(batch.q, request, row, end, channel, C.K))
    state = _state_before(batch, (states, row_stride, head_stride), request, segment, channel, value, C)
    out = product(queries, state, tl.zeros((C.BM, C.BV), tl.float32), queries.dtype)
    out *= tl.exp2(-request.rate * (row - begin + 1))[:, None]
    for first in range(begin, end, C.BN):
        token = first + tl.arange(0, C.BN)
        keys = load_tokens(batch.k, request, token, end, channel, C.K)
        values = load_tokens(batch.v, request, token, end, value, C.V)
        distance = row[:, None] - token[None, :]
        out = attend(queries, keys, values, tl.where(distance >= 0, tl.exp2(-request.rate * distance), 0.0), out)
    tl.store(
        tile(matrix_of(batch.o, request), row, value),
        out * (size * scale),
        (row < end)[:, None] & (value < C.V)[None, :],
    )


@triton.jit(do_not_specialize=_COUNTS)
def _store_states(
    batch: DecayBatch,
    states: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    track: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Write each request's final state, or with `track`, the one after that many tokens to that slot.

    The NaN of a bad request is written here, over whatever the kernels before have made of its rows.
    """
    index, head, channel, value = place(C)
    request = request_of(batch, index, head, tokens)
    if batch.slots is not None:
        request = vetted(batch, request, tokens, value, C)
    end, slot = request.length, request.slot
    if track is not None:
        end, slot = tracked_slot(batch, request, track)
    if slot >= 0:
        segment = tl.maximum(end - 1, 0) // SEGMENT
        joints = (states, row_stride, head_stride)
        state = _state_before(batch, joints, request, segment, channel, value, C)
        state *= tl.exp2(-request.rate * (end - segment * SEGMENT))
        state = _absorb(batch, request, state, segment * SEGMENT, end, channel, value, C)
        if batch.slots is None:
            cells = _joint_cells(joints, request, segment, channel, value, C)
            tl.store(cells, state, in_state(channel, value, C))
        else:
            store_state(batch, request, slot, state, channel, value, C)


def _sum_tile(gpu: Gpu, dims: DecayDims) -> Tiling:
    channels, columns = min(dot_size(dims.key_dim), 128 if gpu.has_wgmma else 64), min(dot_size(dims.value_dim), 128)
    return Tiling(channels, columns, tokens=32, warps=8 if channels == 128 else 4, stages=3)


def _attend_tile(gpu: Gpu, dims: DecayDims) -> Tiling:
    """Queries, keys and state columns are held whole, so their numbers shrink as they get longer."""
    width, columns = dot_size(dims.key_dim), dot_size(dims.value_dim)
    if width > 128:
        return Tiling(width, min(8192 // width, columns), rows=8192 // width, tokens=16, warps=8)
    if gpu.has_wgmma:
        # Values narrower than the keys would have another swizzle, which ptxas gets wrong (see `compat.ptxas`).
        return Tiling(width, min(max(columns, min(width, 64)), 128), rows=128, tokens=64, warps=8, stages=2)
    return Tiling(width, min(columns, 64), rows=64, tokens=16, stages=3)


def prefill(batch: DecayBatch, dims: DecayDims, joints: Tensor, tokens: int, scale: float, track: Any = None) -> None:
    """`tokens` counts one row. Final states go to the pool if requests are packed, else after each row's joints."""
    gpu, size = gpu_of(joints.device), dims.key_dim * dims.value_dim
    shared = batch, joints, joints.stride(0) // size, joints.stride(1) // size, dims.requests, tokens
    # At least one, so that the first long request does not have to wait for the compiler.
    most = max(len(joints) * (cdiv(tokens, SEGMENT.value) - 1), 1)

    sums, attention, width = _sum_tile(gpu, dims), _attend_tile(gpu, dims), min(dot_size(dims.value_dim), 128)
    launch_tiles(_sum_segments, most, dims, sums, *shared)
    launch_tiles(_carry_states, dims.requests, dims, Tiling(min(1024 // width, dot_size(dims.key_dim)), width), *shared)
    row_tiles = (dims.requests + most) * (SEGMENT.value // attention.rows)
    launch_tiles(_attend_segments, row_tiles, dims, attention, *shared, scale)
    for target in (None,) if track is None else (track, None):
        launch_tiles(_store_states, dims.requests, dims, sums, *shared, target)
