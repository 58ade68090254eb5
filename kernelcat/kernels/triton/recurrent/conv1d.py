"""The causal convolution, in one launch for any batch.

A program slides a window of inputs over one segment of one request, for a block of channels. Only the program of a
request's first segment touches its states. It takes the inputs that they need from `x`, so it waits for no other.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.rows import strided
from kernelcat.kernels.triton.common.tensors import count_of, pack_count
from kernelcat.kernels.triton.linear.addressing import tile
from kernelcat.kernels.triton.recurrent.batch import (
    Batch,
    Request,
    batch_alarm,
    batch_of,
    branches,
    fill_rows,
    next_seen,
    read_request,
    slot_after,
)
from kernelcat.kernels.triton.recurrent.segments import find_segment
from kernelcat.kernels.triton.recurrent.sigmoid import sigmoid
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_ALARM = batch_alarm("attention.causal_conv1d")
# Longer than any window, so that only a first segment reaches into the state.
_SEGMENT = tl.constexpr(32)
# Rows that are loaded before the first of them is used, to keep enough bytes in flight.
_ROWS = tl.constexpr(8)
# The same for drafts, whose rows are taken one by one.
_AHEAD = tl.constexpr(4)
# The bytes of a row that a warp takes.
_WARP_BYTES = 512
# With a program for each warp, starting the programs would take half of a decode's time.
_WARPS = 2


@triton.jit
def _row(tensor: tl.tuple, row: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tensor[0] + row * tensor[1] + channel


@triton.jit
def _column(states: tl.tuple, slot: tl.tensor, channel: tl.tensor, column: tl.tensor) -> tl.tensor:
    return states[0] + slot * states[1] + channel.to(tl.int64) * states[2] + tl.cast(column, tl.int64) * states[3]


@triton.jit
def _window_at(
    x: tl.tuple, states: tl.tuple, request: Request, token: tl.tensor, channel: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The `WIDTH - 1` inputs before a new token, oldest first."""
    window: tl.tuple = ()
    inside = channel < C.CHANNELS
    for column in tl.static_range(C.WIDTH - 1):
        earlier = token + (column + 1 - C.WIDTH)
        new = tl.load(_row(x, request.first + earlier, channel), inside & (earlier >= 0), other=0.0)
        is_stored = inside & (earlier < 0) & request.has_state
        old = tl.load(_column(states, request.slot, channel, token + column), is_stored, other=0.0)
        window += (tl.where(earlier >= 0, new.to(tl.float32), old.to(tl.float32)),)
    return window


@triton.jit
def _store_window(states: tl.tuple, slot: tl.tensor, window: tl.tuple, channel: tl.tensor, C: tl.constexpr) -> None:
    if slot >= 0:
        for column in tl.static_range(C.WIDTH - 1):
            tl.store(_column(states, slot, channel, column), window[column], channel < C.CHANNELS)


@triton.jit
def _slid(window: tl.tuple, value: tl.tensor) -> tl.tuple:
    """The window without its oldest element, and with `value` as its newest."""
    moved: tl.tuple = ()
    for place in tl.static_range(1, len(window)):
        moved += (window[place],)
    return moved + (value.to(window[0].dtype),)  # noqa: RUF005


@triton.jit
def _load_weights(weight: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Each channel's row at once. Tap by tap, these loads would take longer than all the rest of a decode."""
    if C.PACKED:
        return tl.load(weight.to(tl.pointer_type(tl.int64)) + channel, channel < C.CHANNELS)
    else:
        tap = tl.arange(0, C.TAPS)
        inside = (channel < C.CHANNELS)[:, None] & (tap < C.WIDTH)[None, :]
        return tl.load(tile((weight, C.WEIGHT_ROW, C.WEIGHT_COLUMN), channel, tap), inside)


@triton.jit
def _taps(weights: tl.tensor, DTYPE: tl.constexpr, bias: tl.tuple, channel: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The weights of each tap in fp32, oldest first, and then the bias."""
    taps: tl.tuple = ()
    for tap in tl.static_range(C.WIDTH):
        if C.PACKED:
            taps += ((weights >> 16 * tap).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32),)
        else:
            # Unlike a sum of floats, one of integers drops its zeros when it is compiled.
            bits = tl.where(tl.arange(0, C.TAPS)[None, :] == tap, weights.to(tl.float32).to(tl.int32, bitcast=True), 0)
            taps += (tl.sum(bits, 1).to(tl.float32, bitcast=True),)
    if bias is None:
        taps += (tl.zeros(channel.shape, tl.float32),)
    else:
        taps += (tl.load(bias[0] + channel.to(tl.int64) * bias[1], channel < C.CHANNELS).to(tl.float32),)
    return taps


@triton.jit
def _output(taps: tl.tuple, window: tl.tuple, value: tl.tensor, C: tl.constexpr) -> tl.tensor:
    total = taps[C.WIDTH]
    for column in tl.static_range(C.WIDTH - 1):
        total += taps[column] * window[column]
    total += taps[C.WIDTH - 1] * value.to(tl.float32)
    if C.SILU:
        total *= sigmoid(total)
    return total


@triton.jit
def _decode(
    batch: Batch,
    request: Request,
    x: tl.tuple,
    states: tl.tuple,
    out: tl.tuple,
    taps: tl.tuple,
    channel: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A request of one token, in a batch without drafts."""
    value = tl.load(_row(x, request.first, channel), channel < C.CHANNELS)
    window = _window_at(x, states, request, 0, channel, C)
    # The request's own slot may be written from here on.
    tl.debug_barrier()
    _store_window(states, request.slot, _slid(window, value), channel, C)
    if batch.save_at is not None:
        _store_window(states, request.save_slot, _slid(window, value), channel, C)
    tl.store(_row(out, request.first, channel), _output(taps, window, value, C), channel < C.CHANNELS)


@triton.jit
def _token_by_token(
    batch: Batch,
    request: Request,
    x: tl.tuple,
    states: tl.tuple,
    out: tl.tuple,
    taps: tl.tuple,
    channel: tl.tensor,
    C: tl.constexpr,
) -> None:
    """All of a request's drafts, any of which may keep its state."""
    inside = channel < C.CHANNELS
    upcoming: tl.tuple = ()
    for ahead in tl.static_range(_AHEAD):
        upcoming += (tl.load(_row(x, request.first + ahead, channel), inside & (ahead < request.count)),)
    initial = _window_at(x, states, request, 0, channel, C)
    # The request's own slot may be written from here on.
    tl.debug_barrier()
    window = initial
    for token in range(request.count):
        value, slot, later = upcoming[0], slot_after(batch, request, token), token + _AHEAD
        upcoming = _slid(upcoming, tl.load(_row(x, request.first + later, channel), inside & (later < request.count)))
        if batch.tree_mask is not None:
            if branches(batch, request, token):
                window, earlier = initial, next_seen(batch, request, token, token * 0)
                while earlier < token:
                    window = _slid(window, tl.load(_row(x, request.first + earlier, channel), inside))
                    earlier = next_seen(batch, request, token, earlier + 1)
        tl.store(_row(out, request.first + token, channel), _output(taps, window, value, C), inside)
        window = _slid(window, value)
        _store_window(states, slot, window, channel, C)
        if batch.save_at is not None:
            _store_window(states, tl.where(token + 1 == request.save_at, request.save_slot, -1), window, channel, C)


@triton.jit
def _segment(
    batch: Batch,
    request: Request,
    begin: tl.tensor,
    x: tl.tuple,
    states: tl.tuple,
    out: tl.tuple,
    taps: tl.tuple,
    channel: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A prompt's segment from the new token `begin` on."""
    inside, count = channel < C.CHANNELS, tl.minimum(request.count - begin, _SEGMENT)
    window = _window_at(x, states, request, begin, channel, C)
    if begin == 0:
        final = _window_at(x, states, request, request.count, channel, C)
        if batch.save_at is not None:
            saved = _window_at(x, states, request, request.save_at, channel, C)
        # Either may go to the request's own slot, which other threads may still be reading.
        tl.debug_barrier()
        _store_window(states, request.final_slot, final, channel, C)
        if batch.save_at is not None:
            _store_window(states, request.save_slot, saved, channel, C)
    for start in range(0, count, _ROWS):
        values: tl.tuple = ()
        first = request.first + begin + start
        for row in tl.static_range(_ROWS):
            values += (tl.load(_row(x, first + row, channel), inside & (start + row < count)),)
        for row in tl.static_range(_ROWS):
            result = _output(taps, window, values[row], C)
            tl.store(_row(out, first + row, channel), result, inside & (start + row < count))
            window = _slid(window, values[row])


@triton.jit
def _causal_conv1d(
    batch: Batch,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tuple,
    states: tl.tuple,
    out: tl.tuple,
    lanes: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The first `B + 1` programs of a block of channels take a request each, and `lanes` more the later segments."""
    wait_for_previous(C.PDL)
    place = tl.program_id(0) // C.BLOCKS
    channel = tl.program_id(0) % C.BLOCKS * C.BLOCK + tl.arange(0, C.BLOCK)
    number = place - count_of(batch.requests) - 1
    # These arrive while the request is read.
    weights = _load_weights(weight, channel, C)
    # Decodes and drafts leave before the loop, whose preparations would take as long as their own work.
    if number < 0:
        own = read_request(batch, place)
        if own.live & (own.stepwise | (own.count == 1)):
            taps = _taps(weights, weight.dtype.element_ty, bias, channel, C)
            if batch.draft_slots is None:
                _decode(batch, own, x, states, out, taps, channel, C)
            else:
                _token_by_token(batch, own, x, states, out, taps, channel, C)
            return
        if not own.live:
            fill_rows(own, out[0] + channel, out[1], channel < C.CHANNELS)
            return
    taps, total = _taps(weights, weight.dtype.element_ty, bias, channel, C), number + 1
    while number < total:
        index, segment = place, tl.zeros((), tl.int32)
        if number >= 0:
            index, segment, total = find_segment(batch, number, _SEGMENT, _SEGMENT, 1)
        request = read_request(batch, index)
        if request.live & ~request.stepwise & (request.count > 1):
            _segment(batch, request, segment * _SEGMENT, x, states, out, taps, channel, C)
        number += tl.maximum(count_of(lanes), 1)


def _is_packed(weight: Tensor) -> bool:
    """Whether each channel's weights are one 64-bit word, as in most models."""
    return weight.shape[1] == 4 and weight.itemsize == 2 and weight.is_contiguous() and weight.data_ptr() % 16 == 0


@replayable
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    tokens, channels = x.shape
    indices: Any = state_slots, cu_seqlens_q, seq_lens, max_seqlen_q, draft_slots, tree_mask, save_at, save_slots
    batch = batch_of(_ALARM, tokens, states, *indices)
    if out is None:
        out = empty((tokens, channels), x.dtype, x.device)
    block, pdl = _WARPS * _WARP_BYTES // x.itemsize, gpu_of(x.device).has_pdl
    blocks, lanes = cdiv(channels, block), tokens // _SEGMENT.value if max_seqlen_q > _SEGMENT.value else 0
    width, (row, column) = weight.shape[1], weight.stride()
    taps = {"WIDTH": width, "TAPS": next_power_of_2(width), "WEIGHT_ROW": row, "WEIGHT_COLUMN": column}
    tiling = {"CHANNELS": channels, "BLOCK": block, "BLOCKS": blocks}
    sizes = constants(**taps, **tiling, PACKED=_is_packed(weight), SILU=activation == "silu", PDL=pdl)
    operands = (x, x.stride(0)), weight, strided(bias), strided(states), (out, out.stride(0))
    grid = ((len(state_slots) + 1 + lanes) * blocks,)
    launch(_causal_conv1d, grid, x.device, batch, *operands, pack_count(lanes), sizes, num_warps=_WARPS, launch_pdl=pdl)
    return out
