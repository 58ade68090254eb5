"""Finding a run of bad offsets in a packed batch, where request `b` has the rows `offsets[b] .. offsets[b + 1] - 1`.

A kernel first compares a request's two offsets with those beside them. That is enough for one bad offset: the requests
that pass have rows of their own. After a run of bad ones, as at the stale end of a buffer, requests can pass and still
claim others' rows, or the last offset can make padding of them. Such offsets are *tangled*, which only a look at them
all shows.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import unsigned
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector

UNTANGLED = tl.constexpr(2**31 - 1)


@triton.jit
def _offset(offsets: Vector, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The last one stands for any after it. Unsigned, a negative offset is a huge one."""
    return unsigned(tl.load(offsets.base + tl.minimum(index, count).to(tl.int64) * offsets.stride))


@triton.jit
def beside_a_fall(offsets: Vector, request: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether the offset before a request's two, or the one after them, is out of order. Either may be the wrong one.

    A neighbour outside the `rows` is the wrong one for certain, and casts no doubt on the request.
    """
    live, has_next = request < count, request + 1 < count
    before, begin = read(offsets, request - 1, live & (request > 0)), read(offsets, request, live)
    end, after = read(offsets, request + 1, live), read(offsets, request + 2, has_next)
    return ((before > begin) & (before <= rows)) | (has_next & (after < end) & (after >= 0))


@triton.jit
def _count_falls(offsets: Vector, count: tl.tensor, scan: tl.tensor) -> tl.tensor:
    """How many offsets exceed the next but one, or the last.

    With at most one, those at even places rise, or those at odd places do. That keeps apart all requests that pass the
    comparison with their neighbours.
    """
    falls = scan * 0
    # Two requests are each other's neighbours.
    for base in range(0, tl.cast(tl.where(count > 2, count, 0), tl.int32), scan.shape[0]):
        later = tl.minimum(_offset(offsets, base + scan + 2, count), _offset(offsets, count, count))
        falls += (_offset(offsets, base + scan, count) > later).to(tl.int32)
    return tl.sum(falls)


@triton.jit
def first_tangled(base: tl.tensor, stride: tl.tensor, count: tl.tensor, scan: tl.tensor) -> tl.tensor:
    """The first of `count` requests from which none may be served. `scan` counts from 0, in any layout.

    That is 0, since either run of offsets may be the wrong one, unless only empty requests follow the first fall. After
    a single bad offset it is `count`, which stands for the padding. With none, or no `base`, it is `UNTANGLED`.
    """
    first = tl.cast(count, tl.int32) * 0 + UNTANGLED
    if base is not None:
        offsets = Vector(base, stride)
        falls = _count_falls(offsets, count, scan)
        if falls > 0:
            first, request, searching = tl.cast(count, tl.int32), falls * 0, falls > 1
            while searching:
                begin, end = _offset(offsets, request, count), _offset(offsets, request + 1, count)
                first = tl.where(end < begin, tl.minimum(first, request), first)
                first = tl.where((begin < end) & (request > first), 0, first)
                request += 1
                searching = (request < count) & (first > 0)
    return first
