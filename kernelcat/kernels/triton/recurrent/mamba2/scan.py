"""Mamba-2's chunked scan, for prompts.

A program carries one head's state through a request's chunks in registers, so no chunk's state goes to memory. Within
a chunk the outputs are an attention whose weights are the decays between its tokens. All products are written with
the state's rows as their own rows, since tensor cores can take a left operand straight from registers.

If a request's heads are too few to fill the card, it is cut into segments. `mamba2_summaries` first finds what each
segment but the last adds to the state, and how much it decays it. `mamba2_scan` can then start every segment at once.

A state that is too wide for the registers is taken in slices of columns, one after the other. Their outputs add up
in `partial`, in fp32.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.tensors import count_of
from kernelcat.kernels.triton.linear.products import product
from kernelcat.kernels.triton.recurrent.batch import Batch, Request, read_request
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
from kernelcat.kernels.triton.recurrent.segments import find_segment

# A token that decays the state by more than 2^-128 wipes it. Counting no more keeps the sums of later decays precise.
_WIPED = tl.constexpr(-128.0)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return tl.exp2(exponent.to(tl.float32))


@triton.jit
def _pieces(x: tl.tensor) -> tl.tuple:
    """Two bf16 terms of an fp32 tile. A mask cuts off the first, in fewer instructions than rounding takes."""
    high = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr, FINE: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, where one operand is an input of `DTYPE`. If `FINE`, the other keeps at least 16 bits."""
    if DTYPE.is_fp32():
        total = tl.dot(a, b, total, input_precision="tf32x3")
    elif DTYPE.is_bf16() and FINE:
        if a.dtype.is_fp32():
            high, low = _pieces(a)
            total = tl.dot(low, b, tl.dot(high, b, total))
        else:
            high, low = _pieces(b)
            total = tl.dot(a, low, tl.dot(a, high, total))
    else:
        total = product(a, b, total, DTYPE)
    return total


@triton.jit
def _outputs(
    state: tl.tensor,
    x: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    size: tl.tensor,
    decay: tl.tensor,
    skip: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """A chunk's outputs `[P, token]`. `decay` is the logarithm of the decay from the chunk's start to each token.

    In a head that forgets quickly, an output is little more than one product of B and C, which may nearly cancel. So
    the terms of that product stay fine until they are summed, whether they lie in the state or in several slices.
    """
    token = tl.arange(0, C.CHUNK)
    source, target = token[:, None], token[None, :]
    carried = _product(state, tl.trans(c), tl.zeros((C.ROWS, C.CHUNK), tl.float32), b.dtype, True)
    carried *= _power(decay)[None, :]
    scores = tl.dot(b, tl.trans(c), input_precision="tf32x3" if b.dtype.is_fp32() else None)
    weights = scores * size[:, None] * _power(decay[None, :] - decay[:, None])
    weights = tl.where(source < target, weights, tl.where(source == target, weights + skip, 0.0))
    return _product(tl.trans(x), weights, carried, b.dtype, C.SLICES > 1)


@triton.jit
def _through_chunks(
    state: tl.tensor,
    operands: Operands,
    first: tl.tensor,
    count: tl.tensor,
    part: Part,
    piece: tl.tensor,
    partial: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The state after the `count` rows from `first` on, and the logarithm of their decay.

    It writes their outputs, unless `piece`, the number of the state's slice, is None.
    """
    token, total = tl.arange(0, C.CHUNK), tl.zeros((), tl.float32)
    first, row, column = first.to(tl.int32), part.row[None, :], part.column[None, :]
    # Triton does not load such narrow elements ahead by itself.
    upcoming = load_dt(operands, part, first + token, token < count)
    for start in range(0, count, C.CHUNK):
        at, live = first + start + token, token < count - start
        size = tl.where(live, step_size(operands, part, upcoming, C), 0.0)
        upcoming = load_dt(operands, part, at + C.CHUNK, token + C.CHUNK < count - start)
        own = tl.where(live, size * part.rate, 0.0)  # the rate may be infinite
        own = tl.where(own < _WIPED, _WIPED, own)
        if operands.x.dtype.element_ty.is_fp32():
            # The difference of two sums is only as precise as the larger.
            own = own.to(tl.float64)
        decay, whole = tl.cumsum(own, 0), tl.sum(own)
        xs, bs, cs, outs = token_starts(operands, part, at[:, None])
        in_head, in_state = live[:, None] & (row < C.P), live[:, None] & (column < C.N)
        x, b = tl.load(xs + row, in_head, other=0.0), tl.load(bs + column, in_state, other=0.0)
        if piece is not None:
            c = tl.load(cs + column, in_state, other=0.0)
            result = _outputs(state, x, b, c, size, decay, tl.where(piece == 0, part.skip, 0.0), C)
            if C.SLICES > 1:
                sums = partial + (at[:, None].to(tl.int64) * C.HEADS + part.head) * C.P + row
                result = tl.trans(result) + tl.load(sums, in_head & (piece > 0), other=0.0)
                tl.store(sums, result, in_head & (piece < C.SLICES - 1))
                tl.store(outs + row, result, in_head & (piece == C.SLICES - 1))
            else:
                tl.store(outs + row, tl.trans(result.to(x.dtype)), in_head)
        scaled = tl.trans(x).to(tl.float32) * (size * _power(whole - decay))[None, :]
        state = _product(scaled, b, state * _power(whole), b.dtype, False)
        total += whole.to(tl.float32)
    return state, total


@triton.jit
def _record(scratch: tl.tensor, place: tl.tensor, piece: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Pointers to a summary: the state at its segment's end, the request's initial state, and the decay.

    Its `place` is the row at which the next segment begins, divided by the size of segments. No two share that.
    """
    TILE: tl.constexpr = C.ROWS * C.COLUMNS
    start = scratch + ((place * C.SLICES + piece) * C.PARTS + tl.program_id(0) % C.PARTS) * C.RECORD
    tile = start + tl.arange(0, C.ROWS)[:, None] * C.COLUMNS + tl.arange(0, C.COLUMNS)[None, :]
    return tile, tile + TILE, start + 2 * TILE


@triton.jit
def mamba2_summaries(
    batch: Batch, operands: Operands, states: tl.tuple, scratch: tl.tensor, size_code: tl.tensor, C: tl.constexpr
) -> None:
    size, number, piece = count_of(size_code), tl.program_id(0) // C.PARTS, tl.program_id(1)
    part, total = part_of(operands, piece * C.COLUMNS, C), number + 1
    while number < total:
        index, following, total = find_segment(batch, number, size, size, 1)
        request = read_request(batch, index)
        if request.live & ~request.stepwise:
            summary, initial, log_decay = _record(scratch, request.first // size + following, piece, C)
            state = load_state(states, request.slot, request.has_state & (following == 1), part, C)
            # The last segment's program may overwrite the slot before that of the first has begun.
            tl.store(initial, state, following == 1)
            first = request.first + (following - 1) * size
            state, decay = _through_chunks(state, operands, first, size, part, None, None, C)
            tl.store(summary, state)
            tl.store(log_decay, decay)
        number += tl.num_programs(0) // C.PARTS


@triton.jit
def _from_summaries(
    scratch: tl.tensor, place: tl.tensor, segment: tl.tensor, piece: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The state before a segment of a request whose first summary is at `place`."""
    summary, initial, _ = _record(scratch, place, piece, C)
    state = tl.load(tl.where(segment == 0, initial, summary))
    for earlier in tl.range(1, segment, num_stages=1):
        added, _initial, log_decay = _record(scratch, place + earlier, piece, C)
        state = state * tl.exp2(tl.load(log_decay)) + tl.load(added)
    return state


@triton.jit
def _scan_segment(
    operands: Operands,
    states: tl.tuple,
    scratch: tl.tensor,
    partial: tl.tensor,
    request: Request,
    segment: tl.tensor,
    size: tl.tensor,
    piece: tl.tensor,
    C: tl.constexpr,
) -> None:
    part = part_of(operands, piece * C.COLUMNS if C.SLICES > 1 else 0, C)
    if request.count <= size:
        state = load_state(states, request.slot, request.has_state, part, C)
    else:
        state = _from_summaries(scratch, request.first // size + 1, segment, piece, C)
    # From here on the request's own slot may be written, and the sums of the slice before may be read.
    tl.debug_barrier()
    begin = segment * size
    end = begin + tl.minimum(size, request.count - begin)
    # A saved state ends a chunk, so it takes two rounds to pass one.
    while begin < end:
        stop = tl.where(request.save_at > begin, tl.minimum(request.save_at, end), end)
        state, _ = _through_chunks(state, operands, request.first + begin, stop - begin, part, piece, partial, C)
        if C.SAVES:
            store_state(states, tl.where(stop == request.save_at, request.save_slot, -1), state, part, C)
        begin = stop
    store_state(states, tl.where(end == request.count, request.final_slot, -1), state, part, C)


@triton.jit
def mamba2_scan(
    batch: Batch,
    operands: Operands,
    states: tl.tuple,
    scratch: tl.tensor,
    size_code: tl.tensor,
    partial: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The programs of each part take turns at the segments, of `size` tokens, of the requests that are not short."""
    size, number = count_of(size_code), tl.program_id(0) // C.PARTS
    total = number + 1
    while number < total:
        index, segment, total = find_segment(batch, number, size, SHORT, 0)
        request = read_request(batch, index)
        if request.live & ~request.stepwise:
            for piece in range(C.SLICES):
                _scan_segment(operands, states, scratch, partial, request, segment, size, piece, C)
        number += tl.num_programs(0) // C.PARTS
