"""Scans over index tensors of any stride and dtype, and the way from a packed token back to its request.

A launcher wraps its tensors with `tensors.vector` and `tensors.table`. Every value read and every address formed is
64-bit.

Scans take the requests' sizes as `SIZES(source, request, live)`, a jit function that gives 0 where `live` is false.
For sizes that are stored in a vector, that function is `read` and `source` is the vector. It may also be a tuple of
vectors, but of nothing else: Triton 3.6 loses a stride of 1 in a tuple that holds both tuples and plain values.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from kernelcat.kernels.triton.common.tensors import Table, Vector
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv

INT32_MAX = tl.constexpr(2**31 - 1)
# Requests that a program scans at a time.
_STEP_BITS = tl.constexpr(8)
_STEP = tl.constexpr(1 << _STEP_BITS.value)
# Enough to cover the latency of memory. Each further program costs launch time, even if it finds nothing to do.
_PROGRAMS_PER_SM = 4
_LEAST_SPLITS = 4


def row_splits(device: torch.device, rows: int, tiles: int) -> int:
    """How many programs take turns at each row's `tiles`, which is a bound: most rows are much shorter."""
    wanted = gpu_of(device).sm_count * _PROGRAMS_PER_SM // max(rows, 1)
    return max(min(tiles, max(wanted, _LEAST_SPLITS)), 1)


def token_programs(device: torch.device, tokens: int, tile: int) -> int:
    """How many programs take turns at the tiles of a packed batch, finding their requests with `locate`.

    Each of them scans the requests once, so a bound on their number keeps the work linear in the batch.
    """
    return min(cdiv(tokens, tile), gpu_of(device).sm_count * _PROGRAMS_PER_SM)


@triton.jit
def read(source: Vector, index: tl.tensor, live: tl.tensor = True) -> tl.tensor:
    """`source[index]` as int64, or 0 where not `live`."""
    return tl.load(source.base + tl.cast(index, tl.int64) * source.stride, live, other=0).to(tl.int64)


@triton.jit
def write(target: Vector, index: tl.tensor, value: tl.tensor, live: tl.tensor = True) -> None:
    tl.store(target.base + tl.cast(index, tl.int64) * target.stride, value, live)


@triton.jit
def saturated(value: tl.tensor) -> tl.tensor:
    """The nearest int32. Cut to 32 bits instead, an index that is far out of range could pass for a good one."""
    if value.dtype == tl.int64:
        value = tl.minimum(tl.maximum(value, -INT32_MAX - 1), INT32_MAX).to(tl.int32)
    return value


@triton.jit
def cells(source: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The addresses of `source[row, column]`; the two broadcast."""
    start = source.base + tl.cast(row, tl.int64) * ((source.row_code >> 1) - 1)
    return start + tl.cast(column, tl.int64) * source.column_stride


@triton.jit
def write_scan(offsets: Vector, SIZES: tl.constexpr, source: tl.tuple, count: tl.tensor, last: tl.tensor) -> None:
    """In one program, write entries 0 to `last` of the `count` sizes' scan, `[0, s0, s0 + s1, ...]`."""
    before = tl.cast(0, tl.int64)
    for first in range(0, last + 1, _STEP):
        request = first + tl.arange(0, _STEP)
        size = tl.where(request < count, SIZES(source, request, request < count), 0)
        offset = before + tl.cumsum(size, 0) - size
        if offsets.base.dtype.element_ty == tl.int32:
            offset = saturated(offset)
        write(offsets, request, offset, request <= last)
        before += tl.sum(size, 0)


@triton.jit
def owner_in(offsets: Vector, count: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The request `b < count` with `offsets[b] <= token < offsets[b + 1]`, by bisection. `token` has any shape."""
    owner = tl.cast(token, tl.int64) * 0
    left = count
    while left > 1:
        half = left // 2
        owner = tl.where(read(offsets, owner + half) <= token, owner + half, owner)
        left -= half
    return owner


@triton.jit
def first_cursor() -> tl.tuple:
    """Where `locate` starts: a request, and the number of tokens before it."""
    return tl.cast(0, tl.int64), tl.cast(0, tl.int64)


@triton.jit
def _passed(ends: tl.tensor, token: tl.tensor) -> tl.tensor:
    """How many of a step's ascending `ends`, its last aside, are at or before each token."""
    if token.numel == 1:
        return tl.full([1], 0, tl.int32) + tl.minimum(tl.sum((ends <= token).to(tl.int32), 0), _STEP - 1)
    else:
        rank = token * 0
        for bit in tl.static_range(_STEP_BITS - 1, -1, -1):
            rank += tl.where(tl.gather(ends, rank + ((1 << bit) - 1), 0) <= token, 1 << bit, 0)
        return rank


@triton.jit
def locate(
    SIZES: tl.constexpr, source: tl.tuple, count: tl.tensor, cursor: tl.tuple, first: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Find the requests of the `TILE` packed tokens from `first` on, knowing only the requests' sizes.

    Returns each token's request, its place within that request, and the cursor to pass along with any later tile.
    Tokens beyond the last request get the request `count`.
    """
    request, begin = cursor
    lane = tl.arange(0, TILE)
    token = tl.cast(first, tl.int64) + lane
    owner, place = tl.full([TILE], 0, tl.int64) + count, token
    searching = request < count
    while searching:
        index = request + tl.arange(0, _STEP)
        size = SIZES(source, index, index < count)
        end = begin + tl.sum(size, 0)
        if end > first:
            ends = begin + tl.cumsum(size, 0)
            # Counted from the tile's start and clamped to it, the ends fit in 32 bits.
            rank = _passed(tl.minimum(tl.maximum(ends - first, 0), TILE).to(tl.int32), lane)
            here = (token >= begin) & (token < end)
            owner = tl.where(here, request + rank, owner)
            place = tl.where(here, token - tl.gather(ends - size, rank, 0), place)
        searching = (end - first < TILE) & (request + _STEP < count)
        if searching:
            request += _STEP
            begin = end
    return owner, place, (request, begin)
