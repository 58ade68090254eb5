"""The producer warpgroup of the sm90 MLA kernel, for lists of keys.

It alone reads the lists and the tables, and checks them: a consumer's load would wait behind all the copies in flight.
An entry is read three tiles ahead of its key, and the entry's page two.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.config import DeviceFunction
from kernelcat.kernels.triton.attention.core.layout import query_rows_at
from kernelcat.kernels.triton.attention.core.scheduler import Served, WorkRange, record_splits, segment_of
from kernelcat.kernels.triton.attention.gluon.dialect import (
    arrive_after_copies,
    gl,
    jit,
    mbarrier,
    sync_warps,
    wait_for_copies,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS, PRODUCER_THREADS
from kernelcat.kernels.triton.common.checks import nan_if, report
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.sparse import fp8_rows_sm90 as fp8_rows
from kernelcat.kernels.triton.sparse.fp8_rows_sm90 import KEYS


class ListReader(NamedTuple):
    """Device functions that join `C`. `p` is the problem, `r` what `C.describe` gave, and `j` places in its list."""

    list_length: DeviceFunction  # (p, row, C) -> the keys that it names
    read_entries: DeviceFunction  # (p, r, j, end, C) -> the entries, with fillers from `end` on
    look_up_entries: DeviceFunction  # (p, r, entries, j, C) -> what `find_slots` needs from a further load
    find_slots: DeviceFunction  # (p, r, looked_up, C) -> (the slots, with -1 for keys that are not read, their faults)
    latent_starts: DeviceFunction  # (p, slots, C) -> pointers to rows of 16 bits
    decodes_rows: bool = False  # the cache `p.k` has FlashMLA's fp8 rows instead


@jit
def _signal(barrier: tl.tensor) -> None:
    sync_warps()
    mbarrier.arrive(barrier, count=PRODUCER_THREADS)


@jit
def _marks(slot: tl.tensor, faults: tl.tensor) -> tl.tensor:
    return nan_if(faults != 0, gl.where(slot >= 0, 0.0, NEG_INF))


@jit
def _send_latents(
    p: tl.tuple, keys: tl.tuple, n: tl.tensor, slot: tl.tensor, faults: tl.tensor, C: tl.constexpr
) -> None:
    marks, slot = _marks(slot, faults), gl.convert_layout(slot, COPY_ROWS)
    stage, starts = pipeline.producer_acquire(keys.left_pipe, n), C.latent_starts(p, slot, C)
    pipeline.copy_rows(keys.left.index(stage), starts, slot >= 0)
    # The barrier waits for the copies on top of its usual arrivals, which publish the marks.
    arrive_after_copies(keys.left_pipe.full.index(stage), increment_count=True)
    keys.marks.index(stage).store(marks)
    _signal(keys.left_pipe.full.index(stage))
    pipeline.producer_acquire(keys.right_pipe, n)
    pipeline.copy_rows(keys.right.index(stage), starts + C.v_tile // 2, slot >= 0)
    if C.tail_tile > 0:
        pipeline.copy_rows(keys.tail.index(stage), starts + C.v_tile, slot >= 0)
    pipeline.signal_copies(keys.right_pipe.full.index(stage))


@jit
def _copy_codes(
    p: tl.tuple, keys: tl.tuple, n: tl.tensor, slot: tl.tensor, faults: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Start the copies of a tile of fp8 rows, and return its stage."""
    marks, slot = _marks(slot, faults), gl.convert_layout(slot, COPY_ROWS)
    stage = pipeline.producer_acquire(keys.left_pipe, n)
    fp8_rows.copy_codes(p.k, slot, keys, stage, 0, C)
    keys.marks.index(stage).store(marks)
    pipeline.producer_acquire(keys.right_pipe, n)
    fp8_rows.copy_codes(p.k, slot, keys, stage, 1, C)
    return stage


@jit
def _send_queries(p: tl.tuple, work: tl.tuple, queries: tl.tuple, GATHER: tl.constexpr, C: tl.constexpr) -> None:
    work_range, segment, n_work = work
    lane = gl.arange(0, C.block_m, COPY_ROWS)
    rows = query_rows_at(segment.first_row, segment.tokens, work_range.kv_head, work_range.first_row, lane, C)
    starts = C.query_starts(p, rows)
    tails = starts + C.main_tile if C.query_tails is None else C.query_tails(p, rows)
    GATHER(queries, n_work, starts, tails, rows.live, C)


@jit
def _send_segment(
    p: tl.tuple,
    row: tl.tensor,
    work: tl.tuple,
    rings: tl.tuple,
    n: tl.tensor,
    GATHER: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The queries' one buffer is freed last, so after the program's first segment a tile of keys goes before them."""
    segment, queries, keys = work[1], rings[0], rings[1]
    j = segment.first_tile * C.block_n + gl.arange(0, C.block_n, KEYS)
    end = gl.minimum(C.list_length(p, row, C), segment.last_tile * C.block_n)
    r = C.describe(p, row)
    first, second = C.read_entries(p, r, j, end, C), C.read_entries(p, r, j + C.block_n, end, C)
    entries = C.read_entries(p, r, j + 2 * C.block_n, end, C)
    current, ahead = C.look_up_entries(p, r, first, j, C), C.look_up_entries(p, r, second, j + C.block_n, C)
    queries_first = (work[2] == 0) | (segment.first_tile == segment.last_tile)
    if queries_first:
        _send_queries(p, work, queries, GATHER, C)
    slot, faults = C.find_slots(p, r, current, C)
    worst = j * 0
    if C.decodes_rows:
        scales = fp8_rows.load_scales(p.k, slot, C)
    for tile in range(segment.first_tile, segment.last_tile):
        if C.decodes_rows:
            stage = _copy_codes(p, keys, n, slot, faults, C)
        else:
            _send_latents(p, keys, n, slot, faults, C)
        worst = gl.maximum(worst, faults)
        slot, faults = C.find_slots(p, r, ahead, C)
        ahead, j = C.look_up_entries(p, r, entries, j + 2 * C.block_n, C), j + C.block_n
        entries = C.read_entries(p, r, j + 2 * C.block_n, end, C)
        if C.decodes_rows:
            own, scales = scales, fp8_rows.load_scales(p.k, slot, C)
            wait_for_copies(1)
            fp8_rows.decode(keys.left.index(stage), own[0], 0, C)
            _signal(keys.left_pipe.full.index(stage))
            wait_for_copies(0)
            fp8_rows.decode(keys.right.index(stage), own[1], 1, C)
            _signal(keys.right_pipe.full.index(stage))
        if ~queries_first & (tile == segment.first_tile):
            _send_queries(p, work, queries, GATHER, C)
        n += 1
    report(p.guard.alarm, worst)


@jit
def produce_lists(
    p: tl.tuple,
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
            _send_segment(p, request, (work_range, segment, n_work), (queries, keys), n, GATHER, C)
            n, n_work = n + segment.last_tile - segment.first_tile, n_work + 1
        record_splits(scratch, work_range, request, segment, batch, C)
        request, start = request + 1, segment.stop
