"""The producer of `decode_sm90`, which finds its program's segments and gathers their queries, keys and values."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernelcat.kernels.triton.attention.core.combine import Scratch, SplitRecord, store_record
from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import Sizes, finish_rows
from kernelcat.kernels.triton.attention.core.layout import query_rows_at
from kernelcat.kernels.triton.attention.core.scheduler import (
    Segment,
    Served,
    WorkRange,
    record_splits,
    segment_of,
    served_sizes,
)
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.gluon.drafts import offset_fault
from kernelcat.kernels.triton.attention.gluon.work import EACH_WARP, Work, store_work
from kernelcat.kernels.triton.attention.paged.body import sizes
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem, query_starts, within_cache
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.page_loader import describe, key_faults, places
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS, SCAN, Pipeline
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import starts
#I

_ENDLESS = tl.constexpr(2**31 - 1)


class Ring(NamedTuple):
    """The tiles have 16-bit elements, each of which holds two features of fp8."""

    tiles: tl.tensor
    pipe: Pipeline


class Rings(NamedTuple):
    """A segment takes one stage of `q`, `work` and `faults`. Its fault is known once it has been `checked`."""

    q: Ring
    k: Ring
    v: Ring
    work: tl.tensor
    faults: tl.tensor
    checked: Pipeline


@triton.jit
def sizes_with_a_tile(p: PagedProblem, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    """A request without keys gets one tile, all hidden, which gives it the empty result."""
    first_row, tokens, key_tiles, fault, lost = sizes(p, request, batch, C)
    return Sizes(first_row, tokens, tl.maximum(key_tiles, 1), fault, lost)


@jit
def _tiles_of(p: PagedProblem, batch: Served, request: tl.tensor, C: tl.constexpr) -> tl.tensor:
    _first_row, tokens, key_tiles = served_sizes(batch, p, request, C)
    return gl.where(tokens > 0, key_tiles, 0)


@jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@jit
def _equal_range(
    p: PagedProblem, batch: Served, split: tl.tensor, splits: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The split's first request, where that starts, the tiles of each split, and the tiles of all."""
    tiles, sums, blocks = scan * 0, scan * 0, gl.cdiv(batch.size, scan.shape[0])
    # Backwards, so that the first block of requests is at hand afterwards.
    for block in range(blocks):
        tiles = _tiles_of(p, batch, (blocks - 1 - block) * scan.shape[0] + scan, C)
        sums += tiles
    total, ends = gl.sum(sums), gl.associative_scan(tiles, 0, _add)
    each = ((total + splits - 1).to(gl.uint32) // splits.to(gl.uint32)).to(gl.int32)
    passed, base = ends <= split * each, scan.shape[0]
    request, start = gl.sum(passed.to(gl.int32)), gl.max(gl.where(passed, ends, 0))
    while (request == base) & (base < batch.size):
        ends = start + gl.associative_scan(_tiles_of(p, batch, base + scan, C), 0, _add)
        passed, base = ends <= split * each, base + scan.shape[0]
        request, start = request + gl.sum(passed.to(gl.int32)), gl.max(gl.where(passed, ends, start))
    return request, start, each, total


@jit
def _gather(ring: Ring, stage: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    ELEMENTS: tl.constexpr = WIDTH * rows.dtype.element_ty.primitive_bitwidth // 16
    pipeline.copy_rows(ring.tiles.index(stage), rows.to(gl.pointer_type(ring.tiles.dtype)), live, 0, ELEMENTS)
    pipeline.signal_copies(ring.pipe.full.index(stage))


@jit
def _load_segment(
    p: PagedProblem,
    rings: Rings,
    own: WorkRange,
    request: tl.tensor,
    segment: Segment,
    n: tl.tensor,
    n_work: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The program's segment `n_work`, whose first tile of keys is its `n`-th."""
    WIDTH: tl.constexpr = C.main_width + C.tail_width
    r, tiles = describe(p, request), segment.last_tile - segment.first_tile
    first = r.oldest + segment.first_tile * C.block_n
    key = first + gl.arange(0, C.block_n, COPY_ROWS)
    entries = places(p, r, key, C)[3]

    place = pipeline.producer_acquire(rings.q.pipe, n_work)
    lane = gl.arange(0, rings.q.tiles.shape[1], COPY_ROWS)
    rows = query_rows_at(r.first_row, r.tokens, own.kv_head, own.first_row, lane, C)
    _gather(rings.q, place, query_starts(p, rows), rows.live, WIDTH)
    slot = gl.where(segment.opens & (segment.stop <= own.end), -1, 2 * own.split + segment.opens.to(gl.int32))
    work = Work(tiles, request, r.first_row, r.tokens, own.first_row, own.kv_head, r.prefix, 0, 0, first, slot)
    store_work(rings.work.index(place), work)
    pipeline.signal(rings.q.pipe.full.index(place))
    #T 3

    faults = key * 0
    for tile in range(tiles):
        pages, faults = within_cache(p, entries[0]), gl.maximum(faults, key_faults(p, entries))
        _pages, row, live, _entries = places(p, r, key, C)
        key += C.block_n
        entries = places(p, r, key, C)[3]
        stage = pipeline.producer_acquire(rings.k.pipe, n + tile)
        _gather(rings.k, stage, starts(p.k, pages, row, own.kv_head), live, WIDTH)
        pipeline.producer_acquire(rings.v.pipe, n + tile)
        _gather(rings.v, stage, starts(p.v, pages, row, own.kv_head), live, C.v_width)
    #T 4

    fault = gl.max(faults)
    if p.offsets is not None:
        fault = gl.maximum(fault, offset_fault(p, r))
    rings.faults.index(place).store(gl.zeros([4], gl.int32, EACH_WARP) + fault)
    pipeline.signal(rings.checked.full.index(place))
    if fault != 0:
        report(p.guard.alarm, fault)


@jit
def produce(
    p: PagedProblem, output: Output, scratch: Scratch, batch: Served, whole: tl.tensor, rings: Rings, C: tl.constexpr
) -> None:
    """A split takes so many `whole` requests, or if that is 0, an equal range of the tiles (see `core.scheduler`).

    The loads run on across the ends of segments, so a start costs too little to give requests splits of their own.
    """
    splits, lanes = scratch.splits, C.kv_heads * gl.cdiv(scratch.rows, C.block_m)
    split, lane = gl.program_id(0) // lanes, gl.program_id(0) % lanes
    #T 0
    wait_for_previous(C.pdl, triggers_next=C.trigger == 1)
    #T 1
    request, start, each, total, limit = split * whole, split * 0, split * 0, split * 0, batch.size
    if whole > 0:
        limit = gl.minimum(request + whole, limit)
    elif batch.size <= 32:
        request, start, each, total = _equal_range(p, batch, split, splits, gl.arange(0, 32, EACH_WARP), C)
    else:
        request, start, each, total = _equal_range(p, batch, split, splits, gl.arange(0, 256, SCAN), C)
    begin, end = split * each, gl.where(whole > 0, _ENDLESS, gl.minimum((split + 1) * each, total))
    first_row = lane // C.kv_heads * C.block_m
    own = WorkRange(split, lane % C.kv_heads, first_row, request, start, begin, end, each * splits, splits)
    #T 2

    # There is a record for each request or for each split, whichever are fewer. Those that no segment fills are cleared.
    keeps_records = (lane == 0) & (splits > 1) & (whole == 0)
    if keeps_records & ((batch.size > splits) | C.lean):
        store_record(scratch, split, SplitRecord(0, 0, 0, 0), C)
    start = gl.where(begin < end, start, end)
    n, n_work = 0, 0
    while tl.condition((start < end) & (request < limit), disable_licm=True):
        segment = segment_of(p, batch, own, request, start, C)
        if C.lean and keeps_records & (start < begin):
            opened, last = start // each, (segment.stop - 1) // each
            record = SplitRecord(opened, last - opened + 1, segment.first_row, segment.tokens)
            store_record(scratch, split, record, C)
        if first_row < segment.tokens * C.group:
            _load_segment(p, rings, own, request, segment, n, n_work, C)
            n, n_work = n + segment.last_tile - segment.first_tile, n_work + 1
        if not C.lean and keeps_records:
            record_splits(scratch, own, request, segment, batch, C)
        request, start = request + 1, segment.stop
    if C.trigger == 2:
        gdc_launch_dependents()

    place = pipeline.producer_acquire(rings.q.pipe, n_work)
    store_work(rings.work.index(place), Work(0))
    pipeline.signal_copies(rings.q.pipe.full.index(place))
    pipeline.signal(rings.q.pipe.full.index(place))
    if not C.lean:
        if keeps_records & (batch.size <= splits) & (split < batch.size) & (_tiles_of(p, batch, split, C) == 0):
            store_record(scratch, split, SplitRecord(0, 0, 0, 0), C)
    finish_rows(p, output, batch.size, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 128, EACH_WARP), C)
    #T 5
