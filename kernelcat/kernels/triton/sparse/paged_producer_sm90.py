"""The producer warpgroup of the sm90 MLA kernel for `sparse_attention`.

It alone reads the lists and the tables, and checks them: a consumer's load would wait behind all the copies in flight.
An entry is read three tiles ahead of its key, and the entry's page two.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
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
from kernelcat.kernels.triton.attention.sm90.mla_producer import rows_of
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS, PRODUCER_THREADS
from kernelcat.kernels.triton.common.checks import fault_if, first_of, nan_if, report
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.sparse import fp8_rows_sm90 as fp8_rows
from kernelcat.kernels.triton.sparse.fp8_rows_sm90 import KEYS
from kernelcat.kernels.triton.sparse.paged import slot_starts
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


@jit
def _look_up(p: SparseProblem, t: Token, entries: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    position, faults = positions_of(t, entries, j, C)
    return position, table_entries(p, t, position, C)[0], faults


@jit
def _slots(p: SparseProblem, t: Token, looked_up: tl.tuple, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys' slots, with -1 for those that are not read, and their faults."""
    position, page, faults = looked_up
    stray, row = is_stray(p, position, page), (position.to(gl.uint32) % C.rows_per_page).to(gl.int32)
    slot = gl.where((position >= 0) & ~stray, page.to(gl.int32) * C.rows_per_page + row, -1)
    return slot, first_of(first_of(faults, t.fault), fault_if(stray, "pages"))


@jit
def _signal(barrier: tl.tensor) -> None:
    sync_warps()
    mbarrier.arrive(barrier, count=PRODUCER_THREADS)


@jit
def _start_tile(
    p: SparseProblem, keys: tl.tuple, n: tl.tensor, slot: tl.tensor, faults: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Start a tile's copies, and return its stage. Rows of 16 bits are then on their way to the consumers."""
    marks, slot = nan_if(faults != 0, gl.where(slot >= 0, 0.0, NEG_INF)), gl.convert_layout(slot, COPY_ROWS)
    stage = pipeline.producer_acquire(keys.left_pipe, n)
    if C.row_bytes > 0:
        fp8_rows.copy_codes(p.k, slot, keys, stage, 0, C)
        keys.marks.index(stage).store(marks)
        pipeline.producer_acquire(keys.right_pipe, n)
        fp8_rows.copy_codes(p.k, slot, keys, stage, 1, C)
    else:
        starts = slot_starts(p.k, slot.to(gl.uint32), slot * 0, C)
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
    return stage


@jit
def _send_queries(p: SparseProblem, work: tl.tuple, queries: tl.tuple, GATHER: tl.constexpr, C: tl.constexpr) -> None:
    work_range, segment, n_work = work
    rows = rows_of(work_range, segment, COPY_ROWS, C)
    starts = C.query_starts(p, rows)
    GATHER(queries, n_work, starts, starts + C.main_tile, rows.live, C)


@jit
def _send_segment(
    p: SparseProblem,
    row: tl.tensor,
    work: tl.tuple,
    rings: tl.tuple,
    n: tl.tensor,
    GATHER: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The queries' one buffer is freed last, so after the program's first segment a tile of keys goes before them."""
    segment, queries, keys = work[1], rings[0], rings[1]
    j, head = segment.first_tile * C.block_n + gl.arange(0, C.block_n, KEYS), row * 0
    t, end = token_at(p, row), gl.minimum(listed_keys(p, row, row >= 0, C), segment.last_tile * C.block_n)
    first, second = list_entries(p, t, head, j, end, C), list_entries(p, t, head, j + C.block_n, end, C)
    entries = list_entries(p, t, head, j + 2 * C.block_n, end, C)
    current, ahead = _look_up(p, t, first, j, C), _look_up(p, t, second, j + C.block_n, C)
    queries_first = (work[2] == 0) | (segment.first_tile == segment.last_tile)
    if queries_first:
        _send_queries(p, work, queries, GATHER, C)
    slot, faults = _slots(p, t, current, C)
    worst = j * 0
    if C.row_bytes > 0:
        scales = fp8_rows.load_scales(p.k, slot, C)
    for tile in range(segment.first_tile, segment.last_tile):
        stage, worst = _start_tile(p, keys, n, slot, faults, C), gl.maximum(worst, faults)
        slot, faults = _slots(p, t, ahead, C)
        ahead, j = _look_up(p, t, entries, j + 2 * C.block_n, C), j + C.block_n
        entries = list_entries(p, t, head, j + 2 * C.block_n, end, C)
        if C.row_bytes > 0:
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
            _send_segment(p, request, (work_range, segment, n_work), (queries, keys), n, GATHER, C)
            n, n_work = n + segment.last_tile - segment.first_tile, n_work + 1
        record_splits(scratch, work_range, request, segment, batch, C)
        request, start = request + 1, segment.stop
