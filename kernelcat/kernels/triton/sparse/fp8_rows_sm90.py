"""The producer warpgroup of the sm90 MLA kernel for FlashMLA's fp8 rows, which it turns into tiles of bf16.

Shared memory has no room for the codes, so they wait in registers, a tile ahead of their use. Each half of a tile is
loaded as soon as the same half of the tile before is stored. Pages are read two tiles ahead, and the list three.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.scheduler import Served, WorkRange, record_splits, segment_of
from kernelcat.kernels.triton.attention.gluon.dialect import (
    arrive_after_copies,
    copy_async,
    gl,
    jit,
    mbarrier,
    sync_warps,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.mla_producer import rows_of
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS, PRODUCER_THREADS
from kernelcat.kernels.triton.common.tensors import starts
from kernelcat.kernels.triton.sparse import fp8_rows
from kernelcat.kernels.triton.sparse.paged_problem import (
    SparseProblem,
    Token,
    is_stray,
    list_entries,
    listed_keys,
    positions_of,
    table_entries,
    token_at,
)

# A step is 64 features, or 16 words of codes. Four threads share those of a row, and store them without conflicts.
_STEP = tl.constexpr(64)
_WORDS = tl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_KEYS = tl.constexpr(gl.SliceLayout(1, _WORDS.value))
_PLAIN = tl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))

# A word of e4m3 codes times a scale, as two words of bf16. The product is in fp32, and so is rounded only once.
_DECODE = tl.constexpr("""{
    .reg .b16 low, high, h<4>;
    .reg .b32 first, second;
    .reg .f32 x<4>;
    mov.b32 {low, high}, $2;
    cvt.rn.f16x2.e4m3x2 first, low;
    cvt.rn.f16x2.e4m3x2 second, high;
    mov.b32 {h0, h1}, first;
    mov.b32 {h2, h3}, second;
    cvt.f32.f16 x0, h0; cvt.f32.f16 x1, h1; cvt.f32.f16 x2, h2; cvt.f32.f16 x3, h3;
    mul.f32 x0, x0, $3; mul.f32 x1, x1, $3; mul.f32 x2, x2, $3; mul.f32 x3, x3, $3;
    cvt.rn.bf16x2.f32 $0, x1, x0;
    cvt.rn.bf16x2.f32 $1, x3, x2;
}""")


class Places(NamedTuple):
    """Where a tile's rows and their scales lie."""

    rows: tl.tensor
    scales: tl.tensor
    live: tl.tensor


class Half(NamedTuple):
    """The codes of half a tile, step by step, and the bytes of each row's scales for them."""

    steps: tl.tuple
    scales: tl.tensor


@jit
def _look_up(p: SparseProblem, t: Token, entries: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    position = positions_of(t, entries, j, C)[0]
    return position, table_entries(p, t, position, C)[0]


@jit
def _places(p: SparseProblem, looked_up: tl.tuple, C: tl.constexpr) -> Places:
    position, page = looked_up
    row = (position.to(gl.uint32) % C.rows_per_page).to(gl.int32)
    first, live = starts(p.k, page.to(gl.int32), row * 0, row * 0), (position >= 0) & ~is_stray(p, position, page)
    if C.row_bytes == 584:
        rows, scales = fp8_rows.places_584(first, row, C.rows_per_page)
    else:
        rows = first + row * C.row_bytes
        scales = rows + C.v_tile
    return Places(rows, scales, live)


@jit
def _load(places: Places, SIDE: tl.constexpr, C: tl.constexpr) -> Half:
    SCALES: tl.constexpr = gl.uint32 if C.row_bytes == 584 else gl.uint64
    scales = gl.load(places.scales.to(gl.pointer_type(SCALES)) + SIDE, places.live, 0)
    words = places.rows.to(gl.pointer_type(gl.int32))[:, None] + gl.arange(0, 16, gl.SliceLayout(0, _WORDS))[None, :]
    steps = ()
    for step in gl.static_range(4 * SIDE, min(4 * SIDE + 4, 7 if C.row_bytes == 584 else 8)):
        sources = gl.max_contiguous(gl.multiple_of(words + 16 * step, [16, 16]), [1, 4])
        steps += (gl.load(sources, places.live[:, None], 0),)
    return Half(steps, scales)


@jit
def _store(half: Half, tile: tl.tensor, C: tl.constexpr) -> None:
    scales, word = half.scales[:, None], gl.arange(0, 16, gl.SliceLayout(0, _WORDS))[None, :]
    for step in gl.static_range(len(half.steps)):
        if C.row_bytes == 656:
            scale = (scales >> (step // 2 * 32)).to(gl.int32).to(gl.float32, bitcast=True)
        else:
            scale = fp8_rows.power(scales, word * 0 + step if C.row_bytes == 584 else word // 8 + 2 * step)
        first, second = gl.inline_asm_elementwise(
            _DECODE, "=r,=r,r,f", [half.steps[step], scale], (gl.int32, gl.int32), is_pure=True, pack=1
        )
        pairs = gl.join(first, second)
        features = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(gl.bfloat16, bitcast=True)
        tile.slice(step * _STEP, _STEP, dim=1).store(gl.reshape(features, [C.block_n, _STEP]))


@jit
def _copy_plain(tile: tl.tensor, first: tl.tensor, live: tl.tensor) -> None:
    """Start copying the 64 features that the rows hold in bf16."""
    ROWS: tl.constexpr = gl.SliceLayout(1, _PLAIN)
    first = gl.convert_layout(first.to(gl.pointer_type(gl.bfloat16)), ROWS, assert_trivial=True)
    sources = first[:, None] + gl.arange(0, _STEP, gl.SliceLayout(0, _PLAIN))[None, :]
    live = gl.convert_layout(live, ROWS, assert_trivial=True)[:, None]
    copy_async(tile, gl.max_contiguous(gl.multiple_of(sources, [16, 16]), [1, 8]), live, cache_modifier=".cg")


@jit
def _signal(barrier: tl.tensor) -> None:
    sync_warps()
    mbarrier.arrive(barrier, count=PRODUCER_THREADS)


@jit
def decode_rows(
    p: SparseProblem,
    work_range: WorkRange,
    scratch: Scratch,
    batch: Served,
    queries: tl.tuple,
    keys: tl.tuple,
    GATHER: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Takes the place of `mla_producer.produce`. Only the queries go through `GATHER`."""
    n, n_work, request, start = 0, 0, work_range.request, work_range.start
    while start < work_range.end:
        segment = segment_of(p, batch, work_range, request, start, C)
        if work_range.first_row < segment.tokens * C.group:
            t, j = token_at(p, request), segment.first_tile * C.block_n + gl.arange(0, C.block_n, _KEYS)
            head, end = request * 0, gl.minimum(listed_keys(p, request, request >= 0, C), segment.last_tile * C.block_n)
            first, second = list_entries(p, t, head, j, end, C), list_entries(p, t, head, j + C.block_n, end, C)
            entries = list_entries(p, t, head, j + 2 * C.block_n, end, C)
            current, ahead = _look_up(p, t, first, j, C), _look_up(p, t, second, j + C.block_n, C)
            places = _places(p, current, C)
            left, right = _load(places, 0, C), _load(places, 1, C)
            rows = rows_of(work_range, segment, COPY_ROWS, C)
            q_starts = C.query_starts(p, rows)
            GATHER(queries, n_work, q_starts, q_starts + C.main_tile, rows.live, C)
            for _tile in range(segment.first_tile, segment.last_tile):
                upcoming = _places(p, ahead, C)
                ahead, j = _look_up(p, t, entries, j + 2 * C.block_n, C), j + C.block_n
                entries = list_entries(p, t, head, j + 2 * C.block_n, end, C)

                stage = pipeline.producer_acquire(keys.left_pipe, n)
                _store(left, keys.left.index(stage), C)
                _signal(keys.left_pipe.full.index(stage))
                left = _load(upcoming, 0, C)

                pipeline.producer_acquire(keys.right_pipe, n)
                if C.row_bytes == 656:
                    _copy_plain(keys.tail.index(stage), places.rows + (656 - 2 * _STEP), places.live)
                elif C.row_bytes == 584:
                    _copy_plain(keys.right.index(stage).slice(3 * _STEP, _STEP, dim=1), places.rows + 448, places.live)
                if C.row_bytes != 528:
                    # The barrier then waits for these copies too, beside its usual arrivals.
                    arrive_after_copies(keys.right_pipe.full.index(stage), increment_count=True)
                _store(right, keys.right.index(stage), C)
                _signal(keys.right_pipe.full.index(stage))
                right, places = _load(upcoming, 1, C), upcoming
                n += 1
            n_work += 1
        record_splits(scratch, work_range, request, segment, batch, C)
        request, start = request + 1, segment.stop
