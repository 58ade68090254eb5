"""The warpgroup that gathers the MLA kernels' queries and keys, row by row."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.layout import QueryRows, query_rows_at
from kernelcat.kernels.triton.attention.core.scheduler import Segment, Served, WorkRange, record_splits, segment_of
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS


@jit
def rows_of(work_range: WorkRange, segment: Segment, LAYOUT: tl.constexpr, C: tl.constexpr) -> QueryRows:
    lane = gl.arange(0, C.block_m, LAYOUT)
    return query_rows_at(segment.first_row, segment.tokens, work_range.kv_head, work_range.first_row, lane, C)


@jit
def produce(
    p: tl.tuple,
    work_range: WorkRange,
    scratch: Scratch,
    batch: Served,
    queries: tl.tuple,
    keys: tl.tuple,
    GATHER: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`GATHER(ring, n, starts, tails, live, C)` fills a ring's `n`-th tile from pointers to the rows' two parts."""
    n, n_work, request, start = 0, 0, work_range.request, work_range.start
    while start < work_range.end:
        segment = segment_of(p, batch, work_range, request, start, C)
        if work_range.first_row < segment.tokens * C.group:
            r, j = C.describe(p, request), segment.first_tile * C.block_n + gl.arange(0, C.block_n, COPY_ROWS)
            ahead, rows = C.list_keys(p, r, j, C), rows_of(work_range, segment, COPY_ROWS, C)
            q_starts = C.query_starts(p, rows)
            q_tails = q_starts + C.main_tile if C.query_tails is None else C.query_tails(p, rows)
            GATHER(queries, n_work, q_starts, q_tails, rows.live, C)
            for _tile in range(segment.first_tile, segment.last_tile):
                starts, tails, live = C.key_rows(p, r, j, ahead, work_range.kv_head, C)
                j += C.block_n
                ahead = C.list_keys(p, r, j, C)
                GATHER(keys, n, starts, tails, live, C)
                n += 1
            n_work += 1
        record_splits(scratch, work_range, request, segment, batch, C)
        request, start = request + 1, segment.stop
