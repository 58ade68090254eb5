"""A unit of work, a tile of one request's queries for one KV head, and the tiles of keys that it visits."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import Span
from kernelcat.kernels.triton.attention.core.mask import Hull, Mask, hull_of, key_range, load_bounds
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, spread
from kernelcat.kernels.triton.attention.gluon.drafts import placed_hull

# Every warp holds the same 32 numbers, so reducing them needs no barrier.
EACH_WARP = tl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
PARKED = tl.constexpr(-2)
# The result is to be NaN, and the queries' key bounds may leave keys between them that none of the queries sees.
SPOILED, HAS_GAPS = tl.constexpr(1), tl.constexpr(2)


class Request(NamedTuple):
    """Token 0 has the position `prefix`, and no key before `oldest` may be read. `origin` is the source's own.

    On pages, neither may a key from `end` on.
    """

    number: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor
    prefix: tl.tensor
    oldest: tl.tensor
    origin: tl.tensor
    end: tl.tensor = 0


class Work(NamedTuple):
    """Keys are named by position. `cached_tiles` tiles run from `cached_lo`, and the rest of `tiles` from `new_lo`.

    Pages hold all keys in one run, and have no `cached_tiles`. With no `tiles`, there is no more work. A partial result
    goes to the scratch from the row `slot`, and a whole one, with the slot -1, to the output. With the slot `PARKED` it
    is kept, and the next work's result is folded into it (see `core.fixed_splits`). The next four numbers are the
    `Hull` of the queries' key bounds, if they have any, or of their position offsets. The `flags` are
    `SPOILED` and `HAS_GAPS`.
    """

    tiles: tl.tensor
    request: tl.tensor = 0
    first_row: tl.tensor = 0
    tokens: tl.tensor = 0
    start: tl.tensor = 0
    kv_head: tl.tensor = 0
    prefix: tl.tensor = 0
    cached_lo: tl.tensor = 0
    cached_tiles: tl.tensor = 0
    new_lo: tl.tensor = 0
    slot: tl.tensor = -1
    lo: tl.tensor = 0
    hi: tl.tensor = 0
    clear_lo: tl.tensor = 0
    clear_hi: tl.tensor = 0
    flags: tl.tensor = 0


@jit
def tiles_from(work: Work, first: tl.tensor, last: tl.tensor, slot: tl.tensor, C: tl.constexpr) -> Work:
    """The tiles `first .. last`. If that is none, a tile past the end stands in, which gives the empty result."""
    some = first < gl.minimum(last, work.tiles)
    new_lo = work.new_lo + gl.maximum(first - work.cached_tiles, 0) * C.block_n
    return Work(
        gl.where(some, gl.minimum(last, work.tiles) - first, 1),
        *work[1:7],
        work.cached_lo + first * C.block_n,
        gl.where(some, gl.maximum(work.cached_tiles - first, 0), 0),
        gl.where(some, new_lo, work.prefix + work.tokens),
        slot,
        *work[11:],
    )


@jit
def _hull(key_bounds: tl.tensor, r: Request, first: tl.tensor, last: tl.tensor, C: tl.constexpr) -> Hull:
    """Of the bounds of a tile's tokens, `first` to `last`."""
    for i in gl.static_range(((C.block_m + C.group - 2) // C.group + 32) // 32):
        token = first + 32 * i + spread(32)
        more = hull_of(load_bounds(key_bounds, r.first_row.to(gl.int64) + token, token <= last), token <= last)
        if i == 0:
            hull = more
        else:
            lo, clear_lo = gl.minimum(hull.lo, more.lo), gl.maximum(hull.clear_lo, more.clear_lo)
            hull = Hull(lo, gl.maximum(hull.hi, more.hi), clear_lo, gl.minimum(hull.clear_hi, more.clear_hi))
    return hull


@jit
def _gaps(key_bounds: tl.tensor, r: Request, first: tl.tensor, last: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`HAS_GAPS`, unless the range of each of the tokens `first` to `last` touches that of the next."""
    apart = spread(32) * 0
    for i in gl.static_range(((C.block_m + C.group - 2) // C.group + 32) // 32):
        token = first + 32 * i + spread(32)
        start, end = load_bounds(key_bounds, r.first_row.to(gl.int64) + token, token < last)
        next_start, next_end = load_bounds(key_bounds, r.first_row.to(gl.int64) + token + 1, token < last)
        touch = (start < end) & (next_start < next_end) & (next_start <= end) & (start <= next_end)
        apart |= gl.where((token < last) & ~touch, HAS_GAPS, 0)
    return gl.max(apart)


@jit
def within_bounds(r: Request, work: Work, C: tl.constexpr) -> Request:
    """The request, less the keys outside the bounds of all the work's queries. Those may hold NaN."""
    if C.bounded:
        return Request(*r[:4], gl.maximum(r.oldest, work.lo), r.origin, gl.minimum(r.end, work.hi))
    else:
        return r


@jit
def work_at(p: tl.tuple, r: Request, start: tl.tensor, kv_head: tl.tensor, C: tl.constexpr) -> Work:
    last = gl.minimum((start + C.block_m - 1) // C.group, r.tokens - 1)
    span = Span(0, 0, r.oldest, r.prefix + r.tokens)
    hull = _hull(p.bounds, r, start // C.group, last, C) if C.bounded else Hull(0, 0, 0, 0)
    mask = Mask(r.prefix, p.window, p.rule, hull=hull if C.bounded else None)
    lo, hi, _clear_lo, _clear_hi = key_range(start // C.group, last, span, mask, C.causal)
    if C.placed:
        hull = placed_hull(p, r, start // C.group, last, C)
        lo, hi = hull.lo, hull.hi
    if C.paged:
        cached_tiles, new_lo = lo * 0, lo - lo % C.key_step
    else:
        cached_tiles, new_lo = gl.cdiv(gl.maximum(r.prefix - lo, 0), C.block_n), gl.maximum(lo, r.prefix)
    tiles = cached_tiles + gl.cdiv(hi - new_lo, C.block_n)
    flags = _gaps(p.bounds, r, start // C.group, last, C) if C.bounded else 0
    request = r.number, r.first_row, r.tokens
    work = Work(
        tiles,
        *request,
        start,
        kv_head,
        r.prefix,
        lo,
        cached_tiles,
        new_lo,
        lo * 0 - 1,
        hull.lo,
        hull.hi,
        hull.clear_lo,
        hull.clear_hi,
        flags,
    )
    return tiles_from(work, 0, tiles, work.slot, C) if C.paged else work


@jit
def keys_of(work: Work, tile: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The position of a tile's first key, and the end of the run of keys that it belongs to."""
    if C.paged:
        return work.new_lo + tile * C.block_n, work.prefix + work.tokens
    else:
        cached = tile < work.cached_tiles
        first = gl.where(cached, work.cached_lo, work.new_lo - work.cached_tiles * C.block_n) + tile * C.block_n
        return first, gl.where(cached, work.prefix, work.prefix + work.tokens)


@jit
def tile_at(work: Work, step: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A step's tile of keys, and its first column of values. Values that take two `C.passes` visit each tile twice."""
    if C.passes == 1:
        return step, 0
    else:
        again = (step >= work.tiles).to(gl.int32)
        return step - again * work.tiles, again * C.v_main


@jit
def new_work_smem(COUNT: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(gl.int32, [COUNT, 16], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def store_work(work_smem: tl.tensor, work: Work) -> None:
    """Leave the work in shared memory."""
    field = gl.arange(0, 16, gl.BlockedLayout([16], [32], [gl.num_warps()], [0]))
    numbers = gl.zeros_like(field)
    for i in gl.static_range(len(work)):
        numbers = gl.where(field == i, work[i], numbers)
    work_smem.store(numbers)


@jit
def _element(numbers: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """One of a vector that every thread holds whole."""
    return gl.sum(gl.where(gl.arange(0, numbers.shape[0], numbers.type.layout) == INDEX, numbers, 0))


@jit
def load_work(work_smem: tl.tensor) -> Work:
    numbers = work_smem.load(gl.BlockedLayout([16], [32], [gl.num_warps()], [0]))
    return Work(*[_element(numbers, i) for i in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)])
