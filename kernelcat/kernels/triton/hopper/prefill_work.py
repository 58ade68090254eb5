"""A unit of prefill work, a tile of one request's queries for one KV head, and the tiles of keys that it visits."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.keys import Span
from kernelcat.kernels.triton.attention.masks import Mask, key_bounds
from kernelcat.kernels.triton.attention.ragged import Ragged
from kernelcat.kernels.triton.hopper.dialect import gl, jit

# Every thread holds all eight numbers, so picking one costs nothing.
_NOTE = tl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))


class Work(NamedTuple):
    """Keys are named by position. `cached_tiles` tiles run from `cached_lo`, and the rest of `tiles` from `fresh_lo`.

    With no `tiles`, there is no more work.
    """

    first_row: tl.tensor
    tokens: tl.tensor
    start: tl.tensor
    prefix: tl.tensor
    cached_lo: tl.tensor
    cached_tiles: tl.tensor
    fresh_lo: tl.tensor
    tiles: tl.tensor


@jit
def work_at(
    p: Ragged,
    first_row: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    prefix: tl.tensor,
    oldest: tl.tensor,
    C: tl.constexpr,
) -> Work:
    last = gl.minimum((start + C.rows - 1) // C.group, tokens - 1)
    lo, hi, _clear_lo, _clear_hi = key_bounds(
        start // C.group, last, Span(0, 0, oldest, prefix + tokens), Mask(prefix, p.window, None), C.causal
    )
    cached_tiles, fresh_lo = gl.cdiv(gl.maximum(prefix - lo, 0), C.keys), gl.maximum(lo, prefix)
    return Work(
        first_row, tokens, start, prefix, lo, cached_tiles, fresh_lo, cached_tiles + gl.cdiv(hi - fresh_lo, C.keys)
    )


@jit
def keys_of(work: Work, tile: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The position of a tile's first key, and the end of the run of keys that it belongs to."""
    cached = tile < work.cached_tiles
    first = gl.where(cached, work.cached_lo, work.fresh_lo - work.cached_tiles * C.keys) + tile * C.keys
    return first, gl.where(cached, work.prefix, work.prefix + work.tokens)


@jit
def new_note() -> tl.tensor:
    return gl.allocate_shared_memory(gl.int32, [8], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def post(note: tl.tensor, work: Work, kv_head: tl.tensor, C: tl.constexpr) -> None:
    """Leave the work in shared memory. `start` is a multiple of the tile's rows, so the KV head can share its place."""
    place = gl.arange(0, 8, _NOTE)
    numbers = gl.zeros([8], gl.int32, _NOTE)
    for i in gl.static_range(8):
        numbers = gl.where(place == i, work[i], numbers)
    note.store(gl.where(place == 2, work.start // C.rows * C.kv_heads + kv_head, numbers))


@jit
def read(note: tl.tensor, C: tl.constexpr) -> tuple[Work, tl.tensor]:
    numbers = note.load(_NOTE)
    n = [gl.sum(gl.where(gl.arange(0, 8, _NOTE) == i, numbers, 0)) for i in (0, 1, 2, 3, 4, 5, 6, 7)]
    return Work(n[0], n[1], n[2] // C.kv_heads * C.rows, n[3], n[4], n[5], n[6], n[7]), n[2] % C.kv_heads
