"""The packed requests of a call, and the checks of their offsets and lengths.

A request with a bad length is not scored. After a bad offset no row can be placed, and the whole batch is *lost*.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.checks import fault_if, first_of, outside, report
from kernelcat.kernels.triton.common.tensors import count_of, pack_count

SCAN = tl.constexpr(128)
"""Requests that a program looks at in one step."""
_LONGEST = tl.constexpr(2**30)


class Batch(NamedTuple):
    """The codes are those of `pack_count`. `capacity` counts the keys that a row of the tables can hold."""

    offsets: Any
    offsets_stride: Any
    lengths: Any
    lengths_stride: Any
    requests_code: Any
    rows_code: Any
    longest_code: Any
    capacity_code: Any
    alarm: Any


def batch_of(cu_seqlens_q: Tensor, seq_lens: Tensor, rows: int, max_seqlen_q: int, capacity: int, alarm: int) -> Batch:
    codes = map(pack_count, (seq_lens.shape[0], rows, min(int(max_seqlen_q), rows), capacity))
    return Batch._make((cu_seqlens_q, cu_seqlens_q.stride(0), seq_lens, seq_lens.stride(0), *codes, alarm))


class Span(NamedTuple):
    """A request owns the rows `start .. end - 1`. With a `fault`, its `length` is 0."""

    start: Any
    end: Any
    length: Any
    fault: Any
    lost: Any


@triton.jit
def span_of(batch: Batch, request: tl.tensor, C: tl.constexpr) -> Span:
    """Of one request or a block of them. Those past the batch are empty."""
    live, index, rows = request < count_of(batch.requests_code), request.to(tl.int64), count_of(batch.rows_code)
    start = tl.load(batch.offsets + index * batch.offsets_stride, live, 0)
    end = tl.load(batch.offsets + (index + 1) * batch.offsets_stride, live, 0)
    length = tl.load(batch.lengths + index * batch.lengths_stride, live, 0)
    lost = (start < 0) | (end < start) | (end > rows) | ((request == 0) & (start != 0))
    start, end = tl.where(lost, 0, start).to(tl.int32), tl.where(lost, 0, end).to(tl.int32)
    too_long = outside(length, _LONGEST + 1) | (length // C.group_size > count_of(batch.capacity_code))
    fault = first_of(
        fault_if(end - start > count_of(batch.longest_code), "max_seqlen_q"), fault_if(too_long, "seq_lens")
    )
    return Span(start, end, tl.where(fault != 0, 0, length).to(tl.int32), fault, lost)


@triton.jit
def tokens_seen(span: Span, row: tl.tensor) -> tl.tensor:
    """How many tokens its request has up to a row's own."""
    return tl.maximum(span.length - (span.end - 1 - row), 0)


@triton.jit
def look_up_row(batch: Batch, row: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's `tokens_seen`, or 0 if no sound request owns it, and whether it has a fault, which is reported."""
    # A fault has 31 bits and lies above the count, so one maximum finds both. Above it stands the loss of the batch.
    found = tl.zeros([SCAN], tl.int64)
    for first in range(0, count_of(batch.requests_code), SCAN):
        span = span_of(batch, first + tl.arange(0, SCAN), C)
        own = tl.where(
            (span.start <= row) & (row < span.end), span.fault.to(tl.int64) << 31 | tokens_seen(span, row), 0
        )
        found = tl.maximum(found, own | span.lost.to(tl.int64) << 62)
    code = tl.max(found)
    fault = first_of(fault_if(code >> 62 != 0, "cu_seqlens_q"), (code >> 31 & 0x7FFFFFFF).to(tl.int32))
    report(batch.alarm, fault)
    return tl.where(fault != 0, 0, code & 0x7FFFFFFF).to(tl.int32), fault != 0
