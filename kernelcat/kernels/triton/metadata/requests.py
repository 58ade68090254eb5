"""Checking the requests' pool rows, lengths and packed sizes, under the roles "pool_rows", "lengths" and "sizes".

Integers have no NaN, so a bad request gets -1 in its place: for its length, its pages and its slots.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import fault_if, outside, report, report_if
from kernelcat.kernels.triton.common.scans import INT32_MAX, read, saturated, write
from kernelcat.kernels.triton.common.tensors import Vector

STEP = tl.constexpr(256)
"""Requests that a program checks at a time."""


@triton.jit
def beyond(value: tl.tensor, most: tl.tensor = INT32_MAX) -> tl.tensor:
    """Whether `value` is not in `0 .. most`."""
    return (value < 0) | (value > most)


@triton.jit
def checked_length(given: tl.tensor, added: tl.tensor = 0, most: tl.tensor = INT32_MAX) -> tl.tensor:
    """`given + added`, or -1 if `given` is no length or the sum is not in `0 .. most`."""
    return tl.where(beyond(given) | beyond(given + added, most), -1, given + added)


@triton.jit
def check_request(alarm: tl.tensor, length: tl.tensor, pool_row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether a request with this `checked_length` is bad, which is reported. An empty one may have any pool row."""
    fault = fault_if(length < 0, "lengths") + fault_if((length > 0) & outside(pool_row, rows), "pool_rows")
    report(alarm, fault)
    return fault != 0


@triton.jit
def pages_to_write(length: tl.tensor, columns: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """The live entries of a table's row. If the length is bad, that is all of them, so that no old page stays."""
    return tl.where(length < 0, columns, tl.minimum(tl.cdiv(length, PAGE), columns))


@triton.jit
def write_lengths(
    alarm: tl.tensor,
    lengths: Vector,
    offsets: Vector,
    given: Vector,
    count: tl.tensor,
    added: tl.tensor,
    most: tl.tensor,
) -> None:
    """In one program, write each request's `checked_length` and their int32 scan, in which a bad one counts as 0."""
    before = tl.cast(0, tl.int64)
    for first in range(0, count + 1, STEP):
        request = first + tl.arange(0, STEP)
        length = tl.where(request < count, checked_length(read(given, request, request < count), added, most), 0)
        report_if(alarm, length < 0, "lengths")
        size = tl.maximum(length, 0)
        write(lengths, request, length, request < count)
        write(offsets, request, saturated(before + tl.cumsum(size, 0) - size), request <= count)
        before += tl.sum(size, 0)
    report_if(alarm, before > INT32_MAX, "lengths")


@triton.jit
def sound_sizes(alarm: tl.tensor, sizes: Vector, count: tl.tensor, tokens: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """How many of the `count` packed requests are known to lie where their sizes say. Any others are reported.

    Those are the ones before the first size that is not in `0 .. tokens`. If only the sum is wrong, because it exceeds
    `tokens` or with `EXACT` differs from it, any size may be to blame, and there are none.
    """
    totals, firsts = tl.zeros([STEP], tl.int64), tl.zeros([STEP], tl.int32) + count
    for first in range(0, count, STEP):
        request = first + tl.arange(0, STEP)
        size = read(sizes, request, request < count)
        totals += size
        firsts = tl.where(beyond(size, tokens), tl.minimum(firsts, request), firsts)
    total, sound = tl.sum(totals, 0), tl.min(firsts, 0)
    sound = tl.where((sound == count) & (total != tokens if EXACT else total > tokens), 0, sound)
    report_if(alarm, sound < count, "sizes")
    return sound


@triton.jit
def sound_offsets(alarm: tl.tensor, offsets: Vector, count: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """How many of the `count + 1` offsets rise from 0 within `tokens`. Any others are reported as "offsets".

    Of two that decrease, either may be the wrong one, so neither counts.
    """
    firsts = tl.full([STEP], 1, tl.int32) + count
    for first in range(0, count + 1, STEP):
        index = first + tl.arange(0, STEP)
        offset, following = read(offsets, index, index <= count), read(offsets, index + 1, index < count)
        decreases = (index < count) & (following >= 0) & (following < offset)
        bad = beyond(offset, tl.where(index == 0, 0, tokens)) | decreases
        firsts = tl.where(bad, tl.minimum(firsts, index), firsts)
    sound = tl.min(firsts, 0)
    report_if(alarm, sound <= count, "offsets")
    return sound
