"""Dividing the `count` selection rows of a prefill between its requests, by `offsets` that may be wrong.

A request with a bad index has no rows. A row that no request has is given the length 0, and so lists no block.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import fault_if, first_of, report
from kernelcat.kernels.triton.common.offsets import beside_a_fall, first_tangled
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector
from kernelcat.kernels.triton.sparse.indexer import Indexer, extent, first_tangled_request

# Requests that a program scans at a time, and rows that it clears.
_STEP = tl.constexpr(128)


@triton.jit
def _rows_of(
    p: Indexer, offsets: Vector, batch: tl.tensor, count: tl.tensor, request: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first selection row, the number of rows and the fault of one request or a block of them."""
    live = request < batch
    own, first, end = extent(p, request, live, batch), read(offsets, request, live), read(offsets, request + 1, live)
    rows = tl.cdiv(own.tokens, C.every)
    misplaced = (first < 0) | (end > count) | (end - first != rows) | beside_a_fall(offsets, request, batch, count)
    fault = first_of(own.fault, fault_if(misplaced, "layout"))
    return first.to(tl.int32), tl.where(fault == 0, rows, 0), fault


@triton.jit
def _untangled(p: Indexer, offsets: Vector, batch: tl.tensor) -> tl.tensor:
    """How many requests come before any run of bad offsets, whether those of q or those of the selection."""
    scan = tl.arange(0, _STEP)
    first = first_tangled(offsets.base, offsets.stride, batch, scan)
    return tl.minimum(tl.minimum(first, first_tangled_request(p, batch, scan)), batch)


@triton.jit
def find_tile(
    p: Indexer, offsets: Vector, batch: tl.tensor, count: tl.tensor, unit: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The request that has the `unit`-th tile of rows, which may be past the batch, and its first row there."""
    request, before, total, served = 0, 0, 0, _untangled(p, offsets, batch)
    for base in range(0, batch, _STEP):
        tiles = tl.cdiv(_rows_of(p, offsets, served, count, base + tl.arange(0, _STEP), C)[1] * C.group, C.block_m)
        passed = total + tl.cumsum(tiles, 0) <= unit
        request += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, tiles, 0))
        total += tl.sum(tiles)
    return request, (unit - before) * C.block_m


@triton.jit
def _clear(lengths: tl.tensor, begin: tl.tensor, end: tl.tensor) -> None:
    for first in range(begin, end, _STEP):
        row = first + tl.arange(0, _STEP)
        tl.store(lengths + row, 0, row < end)


@triton.jit
def audit_rows(
    p: Indexer, offsets: Vector, lengths: tl.tensor, batch: tl.tensor, count: tl.tensor, C: tl.constexpr
) -> None:
    """In one program, report any request's fault, and clear the `lengths` that no other program writes."""
    faults, claims = tl.zeros([_STEP], tl.int32), tl.zeros([_STEP], tl.int64)
    for base in range(0, batch, _STEP):
        found = _rows_of(p, offsets, batch, count, base + tl.arange(0, _STEP), C)
        claims, faults = claims + found[1], tl.maximum(faults, found[2])
    claimed = tl.sum(claims)
    fault = first_of(tl.max(faults), fault_if(claimed != count, "layout"))
    if fault != 0:
        report(p.limits.alarm, fault)
        done = 0
        for request in range(_untangled(p, offsets, batch)):
            first, rows, _ = _rows_of(p, offsets, batch, count, tl.cast(request, tl.int32), C)
            if rows > 0:
                _clear(lengths, done, first)
                done = first + rows
        _clear(lengths, done, count)
