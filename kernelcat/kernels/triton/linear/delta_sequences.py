"""The delta rule's sequences: their tokens, their states and the numbers of their chunks, checked on the device.

A sequence is misplaced if one of its two offsets in `cu_seqlens` is outside the tokens or out of order with the next
one on either side. After a run of bad offsets (see `common.offsets`), all are. A misplaced sequence has no tokens, and
`mark_misplaced` writes NaN where its results should have been.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.checks import outside, report_if
from kernelcat.kernels.triton.common.offsets import beside_a_fall, first_tangled
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector
from kernelcat.kernels.triton.linear.addressing import element, indices, tile
from kernelcat.kernels.triton.runtime.launch import compile_ahead, launch

CHUNK = tl.constexpr(64)
# Sequences that are numbered at a time.
_STEP = tl.constexpr(256)


@triton.jit
def _usable(bounds: Vector, count: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The `tokens` for `_packed_span`. With tangled offsets it is -1, in which no sequence fits."""
    first = first_tangled(bounds.base, bounds.stride, count, tl.arange(0, _STEP))
    return tl.where(first < count, -1, tokens)


@triton.jit
def _packed_span(bounds: Vector, sequence: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """(first token, length, misplaced) of one sequence or a block of them. Those from `count` on are empty."""
    live = sequence < count
    begin, end = read(bounds, sequence, live), read(bounds, sequence + 1, live)
    misplaced = (begin < 0) | (begin > end) | (end > tokens) | ((sequence == 0) & (begin != 0))
    misplaced |= beside_a_fall(bounds, sequence, count, tokens)
    return tl.where(misplaced, 0, begin), tl.where(misplaced, 0, end - begin), misplaced & live


@triton.jit
def span(bounds: tl.tensor, stride: tl.tensor, sequence: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """A sequence's (batch row, first token, length, misplaced). Without `bounds` it is a whole row of `tokens`."""
    if bounds is None:
        return sequence, tl.zeros_like(sequence), tokens.to(tl.int64), tl.full((), False, tl.int1)
    else:
        offsets = Vector(bounds, stride)
        begin, length, misplaced = _packed_span(offsets, sequence, count, _usable(offsets, count, tokens))
        return tl.zeros_like(sequence), begin, length, misplaced


@triton.jit
def slot_of(
    slots: tl.tensor, stride: tl.tensor, sequence: tl.tensor, pool_size: tl.tensor, alarm: tl.tensor
) -> tl.tuple:
    """A sequence's slot, whether that is in the pool, and whether it is past the pool's end, which is reported."""
    if slots is None:
        return sequence, tl.full((), True, tl.int1), tl.full((), False, tl.int1)
    else:
        slot = element(slots, stride, sequence)
        report_if(alarm, slot >= pool_size, "slots")
        return slot, ~outside(slot, pool_size), slot >= pool_size


@triton.jit(do_not_specialize=["stride", "count", "tokens", "room"], do_not_specialize_on_alignment=["bounds"])
def _number_chunks(
    bounds: tl.tensor, stride: tl.tensor, firsts: tl.tensor, count: tl.tensor, tokens: tl.tensor, room: tl.tensor
) -> None:
    total, known, usable = tl.zeros((), tl.int64), room.to(tl.int64), _usable(Vector(bounds, stride), count, tokens)
    for start in range(0, count, _STEP):
        sequence = start + tl.arange(0, _STEP)
        _, length, misplaced = _packed_span(Vector(bounds, stride), sequence, count, usable)
        chunks = tl.cdiv(length, CHUNK)
        first = total + tl.cumsum(chunks, 0) - chunks
        tl.store(firsts + sequence, first, sequence < count)
        total, known = total + tl.sum(chunks), tl.min(tl.where(misplaced, tl.minimum(first, known), known))
    tl.store(firsts + count, total)
    tl.store(firsts + count + 1, known)


def number_chunks(bounds: Tensor, tokens: int, room: int) -> Tensor:
    """Number the sequences' chunks in one series. Returns `[N + 2]`: each one's first number, the total, and `known`.

    After a misplaced sequence, nobody can say where the caller expects a checkpoint. `known` is the number of those
    before it, or `room` if no sequence is misplaced.
    """
    count = bounds.shape[0] - 1
    firsts = torch.empty(count + 2, dtype=torch.int64, device=bounds.device)
    launch(_number_chunks, (1,), bounds.device, *indices(bounds), firsts, count, tokens, room)
    return firsts


@triton.jit(do_not_specialize_on_alignment=["total"])
def _clear_surplus(checkpoints: tl.tensor, total: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr) -> None:
    if tl.program_id(0) // HEADS >= tl.load(total):
        state = checkpoints + tl.program_id(0).to(tl.int64) * SIZE
        for start in range(0, SIZE, 1024):
            place = start + tl.arange(0, 1024)
            tl.store(state + place, 0.0, place < SIZE)


def clear_surplus(checkpoints: Tensor, firsts: Tensor, returned: bool) -> None:
    """Zero those of the `checkpoints [1, room, HV, V, K]` that no sequence has, if they are `returned` to the caller.

    Otherwise the kernel is only compiled, for a later capture. `firsts` is the result of `number_chunks`.
    """
    _, room, heads, value_dim, key_dim = checkpoints.shape
    arguments = checkpoints.device, checkpoints, firsts[-2:], heads, value_dim * key_dim
    if returned:
        launch(_clear_surplus, (room * heads,), *arguments)
    else:
        compile_ahead(_clear_surplus, *arguments)


@triton.jit
def first_chunk(firsts: tl.tensor, sequence: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The number of a sequence's first chunk, and whether its checkpoints have a known place."""
    if firsts is None:
        return sequence * tl.cdiv(tokens, CHUNK), tl.full((), True, tl.int1)
    else:
        first = tl.load(firsts + sequence)
        return first, first < tl.load(firsts + count + 1)


@triton.jit
def mark_misplaced(
    bounds: Vector,
    sequence: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    o: tl.tensor,
    checkpoints: tl.tensor,
    firsts: tl.tensor,
    room: tl.tensor,
    head: tl.tensor,
    value: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write NaN to the rows between the well-placed sequences on either side, and to the checkpoints of unknown place.

    The first of a run of misplaced sequences does so for all of them.
    """
    usable = _usable(bounds, count, tokens)
    begin, length, follows = _packed_span(bounds, tl.maximum(sequence - 1, 0), count, usable)
    if (sequence == 0) | ~follows:
        later, end, searching = sequence, begin, sequence >= 0
        while searching:
            later += 1
            end, _, searching = _packed_span(bounds, later, count, usable)
        for token in range(begin + length, tl.where(later < count, end, tokens)):
            tl.store(o + (tl.cast(token, tl.int64) * C.HV + head) * C.V + value, float("nan"), value < C.V)
        if checkpoints is not None:
            channel = tl.arange(0, C.BK)
            for chunk in range(tl.load(firsts + count + 1), room):
                state = checkpoints + (tl.cast(chunk, tl.int64) * C.HV + head) * (C.V * C.K), C.K, 1
                tl.store(tile(state, value, channel), float("nan"), (value < C.V)[:, None] & (channel < C.K)[None, :])
