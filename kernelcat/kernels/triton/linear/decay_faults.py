"""Reporting a fixed-decay request that has a bad index, and writing NaN in place of its output.

Requests may lie in q in any order and with gaps, so only a look at all the others shows that two share a row.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import fault_if, report, report_if
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector, stride_of
from kernelcat.kernels.triton.linear.addressing import line, tokens_at
from kernelcat.kernels.triton.linear.decay_batch import DecayBatch, DecayRequest, claim_of

# Requests that a program looks through at a time.
REQUESTS = tl.constexpr(128)


@triton.jit
def _claimed_by_others(
    batch: DecayBatch, index: tl.tensor, tokens: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """Of the other requests with a row from `begin` to `end`, the one that starts first: its first row and its end.

    Both are `end` if there is none.
    """
    count = stride_of(batch.limits.requests).to(tl.int32)
    # One integer holds both, so that one minimum finds them.
    nearest = tl.full((REQUESTS,), 0, tl.int64) + (end << 32 | end)
    for start in range(0, count, REQUESTS):
        other = start + tl.arange(0, REQUESTS)
        _, first, length, _ = claim_of(batch, other, tokens, other < count)
        meets = (other != index) & (tl.maximum(first, begin) < tl.minimum(first + length, end))
        nearest = tl.where(meets, tl.minimum(nearest, first << 32 | (first + length)), nearest)
    found = tl.min(nearest)
    return found >> 32, found & 0xFFFFFFFF


@triton.jit
def _fill_nan(
    batch: DecayBatch, head: tl.tensor, begin: tl.tensor, end: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> None:
    for row in range(begin, end):
        tl.store(line(tokens_at(batch.o, 0, 0, head), tl.cast(row, tl.int64), value), float("nan"), value < C.V)


@triton.jit
def vetted(
    batch: DecayBatch, request: DecayRequest, tokens: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> DecayRequest:
    """The request, which has no tokens and no slot if it has a bad index. Then its columns `value` of o get NaN.

    Where its rows are in doubt, so do all rows that no other request claims, since its real ones are among them.
    """
    slot, begin, length, misplaced = claim_of(batch, request.index, tokens)
    end = begin + length
    if batch.offsets is not None:
        misplaced |= _claimed_by_others(batch, request.index, tokens, begin, end)[0] < end
    fault = tl.maximum(fault_if(slot >= stride_of(batch.limits.slots), "slots"), fault_if(misplaced, "rows"))
    if fault != 0:
        report(batch.limits.alarm, fault)
        _fill_nan(batch, request.head, begin, end, value, C)
        if batch.offsets is not None:
            row, rows = begin * 0, tl.where(misplaced, stride_of(batch.limits.tokens), 0).to(tl.int64)
            while row < rows:
                taken, free = _claimed_by_others(batch, request.index, tokens, row, rows)
                _fill_nan(batch, request.head, row, taken, value, C)
                row = free
    length, slot = tl.where(fault == 0, request.length, 0), tl.where(fault == 0, request.slot, -1)
    return DecayRequest(
        request.index, request.head, request.row, request.begin, length, slot, request.resumes, request.rate
    )


@triton.jit
def tracked_slot(batch: DecayBatch, request: DecayRequest, track: tl.tuple) -> tl.tuple:
    """After how many tokens the request's state is tracked, and in which slot. That is negative for none."""
    wanted, slot = read(track[0], request.index), read(track[1], request.index)
    slot = tl.where((wanted >= 1) & (wanted <= request.length), slot, -1)
    bad = slot >= stride_of(batch.limits.slots)
    report_if(batch.limits.alarm, bad, "track_state_indices")
    return wanted.to(tl.int32), tl.where(bad, -1, slot)


@triton.jit
def cache_row(batch: DecayBatch, request: DecayRequest, rows: Vector) -> tl.tensor:
    """The row of the caches that takes a chain's states, which is negative for none."""
    row = read(rows, request.index)
    bad = (request.slot >= 0) & (row >= stride_of(batch.limits.cache_rows))
    report_if(batch.limits.alarm, bad, "cache_indices")
    return tl.where(bad, -1, row)
