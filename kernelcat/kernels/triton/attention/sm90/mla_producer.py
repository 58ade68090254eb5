"""The warpgroup that gathers the MLA kernels' queries and keys, row by row."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import QueryRows, query_rows_at
from kernelcat.kernels.triton.attention.core.scheduler import Segment, WorkRange, record_splits
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.gluon.work import Request
from kernelcat.kernels.triton.attention.sm90.mla_work import Job, Task, first_position, has_rows, rows_at, task_at
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, COPY_ROWS
from kernelcat.kernels.triton.attention.sm90.registers import pinned


@jit
def rows_of(work_range: WorkRange, segment: Segment, LAYOUT: tl.constexpr, C: tl.constexpr) -> QueryRows:
    lane = gl.arange(0, C.block_m, LAYOUT)
    return query_rows_at(segment.first_row, segment.tokens, work_range.kv_head, work_range.first_row, lane, C)


@jit
def _send_keys(
    p: tl.tuple, r: Request, task: Task, keys: tl.tuple, state: tl.tuple, GATHER: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """The `state` is the tile's number in the program, the positions of its keys, and their entries in the list."""
    n, tile, listed = state
    j = tile * C.block_n + gl.arange(0, C.block_n, COPY_ROWS)
    starts, tails, live = C.key_rows(p, r, j, listed, task.kv_head, C)
    ahead = C.list_keys(p, r, j + C.block_n, C)
    GATHER(keys, n, starts, tails, live, C)
    return n + 1, tile + 1, ahead


@jit
def _send_queries(
    p: tl.tuple, task: Task, queries: tl.tuple, n_work: tl.tensor, GATHER: tl.constexpr, C: tl.constexpr
) -> None:
    rows = rows_at(task, pinned(n_work * 0), C.block_m, COPY, C)
    starts = C.query_starts(p, rows)
    GATHER(
        queries, n_work, starts, starts + C.main_tile if C.query_tails is None else C.query_tails(p, rows), rows.live, C
    )


@jit
def produce(p: tl.tuple, job: Job, rings: tl.tuple, GATHER: tl.constexpr, C: tl.constexpr) -> None:
    """`GATHER(ring, n, starts, tails, live, C)` fills a ring's `n`-th tile from pointers to the rows' two parts."""
    queries, keys = rings[0], rings[1]
    n, n_work, at = 0, 0, first_position(job, C)
    while tl.condition(at.start < job.share.end, disable_licm=True):
        task, at = task_at(p, job, at, C)
        if not C.invariant:
            record_splits(job.scratch, job.share, task.request, task.segment, job.batch, C)
        if has_rows(task, C):
            r, first_tile = C.describe(p, task.request), task.segment.first_tile
            j = first_tile * C.block_n + gl.arange(0, C.block_n, COPY_ROWS)
            state = n, first_tile, C.list_keys(p, r, j, C)
            # The queries' buffer is freed last, so after the first task a tile of keys goes before them.
            if C.trial & 1:
                turn = gl.minimum(first_tile + gl.minimum(n_work, 1), task.segment.last_tile)
                for step in range(first_tile, task.segment.last_tile + 1):
                    if step == turn:
                        _send_queries(p, task, queries, n_work, GATHER, C)
                    else:
                        state = _send_keys(p, r, task, keys, state, GATHER, C)
            else:
                _send_queries(p, task, queries, n_work, GATHER, C)
                for _tile in range(first_tile, task.segment.last_tile):
                    state = _send_keys(p, r, task, keys, state, GATHER, C)
            n, n_work = state[0], n_work + 1
