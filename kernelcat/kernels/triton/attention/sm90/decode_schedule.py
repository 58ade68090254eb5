"""Which tiles of keys fall to a program of `decode_sm90`.

As in `core.scheduler`, the requests' tiles are laid end to end, and that line is cut into equal ranges. The loads run
on across the ends of requests, so a start costs too little to give each request splits of its own.

No key can be loaded before this is done, and a warp takes about 2 ns for an instruction. So each warp holds a *window*
of 32 requests, one in each thread, and all but the first step of a large batch is done without barriers.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.scheduler import Served, served_sizes
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.gluon.work import EACH_WARP
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem, PagedRequest, request_at

_LANES_BY_WARPS = tl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1]))
_ENDLESS = tl.constexpr(2**31 - 1)


class Window(NamedTuple):
    """The 32 `requests` from `base` on, and how much of the line each takes."""

    base: tl.tensor
    requests: PagedRequest
    units: tl.tensor


class Share(NamedTuple):
    """The units `begin .. end` of the line, in requests before `limit`. Every split but the last has `each` units.

    The search for them is to go on from `request`, which starts at the unit `start`.
    """

    request: tl.tensor
    start: tl.tensor
    limit: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    each: tl.tensor


@jit
def _units(p: PagedProblem, batch: Served, request: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A request without keys takes one tile, all hidden, which gives it the empty result."""
    _first_row, tokens, key_tiles = served_sizes(batch, p, request, C)
    return gl.where(tokens > 0, gl.maximum(key_tiles, 1) + C.start_units, 0)


@jit
def window_at(p: PagedProblem, batch: Served, base: tl.tensor, C: tl.constexpr) -> Window:
    request = base + gl.arange(0, 32, EACH_WARP)
    return Window(base, request_at(p, request, request < batch.size), _units(p, batch, request, C))


@jit
def picked(window: Window, numbers: tl.tensor, request: tl.tensor) -> tl.tensor:
    """The request's one of the window's `numbers`. It takes a single reducing instruction."""
    return gl.sum(gl.where(gl.arange(0, 32, EACH_WARP) == request - window.base, numbers, 0))


@jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@jit
def _equal_share(units: tl.tensor, run: tl.tensor, split: tl.tensor, splits: tl.tensor, limit: tl.tensor) -> Share:
    """Each thread has the `units` of a `run` of consecutive requests."""
    total, ends = gl.sum(units), gl.associative_scan(units, 0, _add)
    each = ((total + splits - 1).to(gl.uint32) // splits.to(gl.uint32)).to(gl.int32)
    begin = split * each
    passed, end = ends <= begin, gl.minimum(begin + each, total)
    return Share(gl.sum(passed.to(gl.int32)) * run, gl.max(gl.where(passed, ends, 0)), limit, begin, end, each)


@jit
def take_share(
    p: PagedProblem, batch: Served, split: tl.tensor, splits: tl.tensor, whole: tl.tensor, C: tl.constexpr
) -> tuple[Share, Window]:
    """So many `whole` requests, or if that is 0, an equal range. The window holds the share's first request."""
    zero = split * 0
    share = Share(split * whole, zero, gl.minimum((split + 1) * whole, batch.size), zero, zero + _ENDLESS, zero)
    if (whole == 0) & (batch.size > 32):
        run, first = gl.cdiv(batch.size, 32), gl.arange(0, 32, gl.SliceLayout(1, _LANES_BY_WARPS))[:, None]
        units, warp = gl.zeros([32, 4], gl.int32, _LANES_BY_WARPS), gl.arange(0, 4, gl.SliceLayout(0, _LANES_BY_WARPS))
        for step in range(0, run, 4):
            place = step + warp[None, :]
            units += _units(p, batch, gl.where(place < run, first * run + place, batch.size), C)
        share = _equal_share(gl.convert_layout(gl.sum(units, 1), EACH_WARP), run, split, splits, batch.size)
    window = window_at(p, batch, share.request, C)
    if (whole == 0) & (batch.size <= 32):
        share = _equal_share(window.units, 1, split, splits, batch.size)
    return share, window
