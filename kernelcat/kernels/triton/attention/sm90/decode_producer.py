"""The producer of `decode_sm90`, which gathers the queries, keys and values of its program's segments."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernelcat.kernels.triton.attention.core.combine import Scratch, SplitRecord, store_record
from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import finish_rows, tangled_from
from kernelcat.kernels.triton.attention.core.layout import query_rows_at
from kernelcat.kernels.triton.attention.core.scheduler import Served
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier
from kernelcat.kernels.triton.attention.gluon.work import EACH_WARP, Work, store_work
from kernelcat.kernels.triton.attention.paged.problem import (
    PagedProblem,
    PagedRequest,
    key_places,
    needed_keys,
    page_faults,
    query_starts,
    within_cache,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.decode_rings import Ring, Rings
from kernelcat.kernels.triton.attention.sm90.decode_schedule import picked, take_share, window_at
from kernelcat.kernels.triton.common.checks import fault_if, outside
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import View, starts


@triton.constexpr_function
def _copied_rows(width: int) -> object:
    """For a tile of so many 16-bit elements a row. A thread copies 16 bytes, and up to eight share a row."""
    across = min(width // 8, 8)
    return gl.SliceLayout(1, gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0]))


@jit
def _gather(ring: Ring, stage: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    ELEMENTS: tl.constexpr = WIDTH * rows.dtype.element_ty.primitive_bitwidth // 16
    pipeline.copy_rows(ring.tiles.index(stage), rows.to(gl.pointer_type(ring.tiles.dtype)), live, 0, ELEMENTS)
    pipeline.signal_copies(ring.pipe.full.index(stage))


@jit
def _gather_keys(ring: Ring, n: tl.tensor, view: View, where: tl.tuple, count: tl.tensor, WIDTH: tl.constexpr) -> None:
    """The first `count` rows of a tile. One thread works out a row's address, for all those that copy it."""
    ROWS: tl.constexpr = _copied_rows(ring.tiles.shape[2])
    rows = gl.convert_layout(starts(view, *where), ROWS)
    _gather(ring, pipeline.producer_acquire(ring.pipe, n), rows, gl.arange(0, rows.shape[0], ROWS) < count, WIDTH)


@jit
def _post(rings: Rings, place: tl.tensor, work: Work) -> None:
    store_work(rings.work.index(place), work)
    pipeline.signal(rings.q.pipe.full.index(place))


@jit
def _load_segment(
    p: PagedProblem, rings: Rings, r: PagedRequest, work: Work, n: tl.tensor, n_work: tl.tensor, C: tl.constexpr
) -> None:
    """The program's segment `n_work`, whose first tile of keys is its `n`-th. Pages are looked up a tile ahead."""
    WIDTH: tl.constexpr = C.main_width + C.tail_width
    lane = gl.arange(0, C.block_n, EACH_WARP)
    first, end = work.new_lo, gl.minimum(work.new_lo + work.tiles * C.block_n, r.length)
    ahead = key_places(p, r, first + lane, first + lane < end, C)
    if p.offsets is not None:
        # These are all the request's offsets, since a tile has no fewer keys than rows.
        offsets = gl.load(p.offsets + r.first_row + lane, lane < r.tokens, 0)

    place = pipeline.producer_acquire(rings.q.pipe, n_work)
    row = gl.arange(0, C.team_rows, _copied_rows(rings.q.tiles.shape[2]))
    rows = query_rows_at(r.first_row, r.tokens, work.kv_head, work.start, row, C)
    _gather(rings.q, place, query_starts(p, rows), rows.live, WIDTH)
    _post(rings, place, work)

    faults = lane * 0 if p.offsets is None else fault_if(outside(offsets, r.tokens), "position_offsets")
    for tile in range(work.tiles):
        pages, slots, beam_faults = ahead
        after = first + C.block_n
        ahead = key_places(p, r, after + lane, after + lane < end, C)
        where = within_cache(p, pages), slots, work.kv_head
        _gather_keys(rings.k, n + tile, p.k, where, end - first, WIDTH)
        _gather_keys(rings.v, n + tile, p.v, where, end - first, C.v_width)
        faults = gl.maximum(faults, gl.where(first + lane < end, page_faults(p, pages, beam_faults), 0))
        first = after
    rings.faults.index(place).store(faults)
    pipeline.signal(rings.checked.full.index(place))


@jit
def produce(
    p: PagedProblem, output: Output, scratch: Scratch, batch: Served, whole: tl.tensor, rings: Rings, C: tl.constexpr
) -> None:
    """Each split has one program for every KV head and tile of rows. As neighbours, they read a page together.

    The split's `record` is of the request that runs on into it, if there is one (see `decode_combine`).
    """
    split, lane = gl.program_id(0) // C.lanes, gl.program_id(0) % C.lanes
    kv_head, first_row = lane % C.kv_heads, lane // C.kv_heads * C.block_m
    wait_for_previous(C.pdl)
    share, window = take_share(p, batch, split, scratch.splits, whole, C)
    # Looked at after the shares, the offsets are in the L1 cache. A tangled request keeps its place on the line.
    limit = gl.minimum(share.limit, tangled_from(p, batch.size, gl.arange(0, 32, EACH_WARP), C))
    mbarrier.wait(rings.ready, 0)
    n, n_work, request, start = 0, 0, share.request, share.start
    record = SplitRecord(0, 0, 0, 0)
    while tl.condition((start < share.end) & (request < limit), disable_licm=True):
        if request == window.base + 32:
            window = window_at(p, batch, request, C)
        stop, start = start + picked(window, window.units, request), start + C.start_units
        first, last = gl.maximum(start, share.begin), gl.minimum(stop, share.end)
        if first < last:
            r = PagedRequest(request, *[picked(window, window.requests[field], request) for field in (1, 2, 3, 4)])
            first_key = needed_keys(p, r, request >= 0)[1] + (first - start) * C.block_n
            slot = gl.where(last - first == stop - start, -1, 2 * split + (first == start).to(gl.int32))
            prefix = r.length - r.tokens
            work = Work(last - first, request, r.first_row, r.tokens, first_row, kv_head, prefix, 0, 0, first_key, slot)
            _load_segment(p, rings, r, work, n, n_work, C)
            n, n_work = n + work.tiles, n_work + 1
            if (lane == 0) & (start < first):
                opened = start // share.each
                record = SplitRecord(opened, (stop - 1) // share.each - opened + 1, r.first_row, r.tokens)
        request, start = request + 1, stop

    place = pipeline.producer_acquire(rings.q.pipe, n_work)
    pipeline.signal_copies(rings.q.pipe.full.index(place))
    _post(rings, place, Work(0))
    if C.pdl:
        # The last loads are on their way, which leaves the next kernel just the time that it needs to start.
        gdc_launch_dependents()
    if (lane == 0) & (split > 0) & (whole == 0):
        store_record(scratch, split, record, C)
    finish_rows(p, output, batch.size, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 128, EACH_WARP), C)
