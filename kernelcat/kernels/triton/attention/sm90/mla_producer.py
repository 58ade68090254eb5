"""The warpgroup that gathers the MLA kernels' queries and keys, row by row."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.scheduler import record_splits
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.sm90.mla_work import Job, first_position, has_rows, rows_at, task_at
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, COPY_ROWS
from kernelcat.kernels.triton.attention.sm90.registers import pinned


@jit
def produce(p: tl.tuple, job: Job, rings: tl.tuple, GATHER: tl.constexpr, C: tl.constexpr) -> None:
    """`GATHER(ring, n, starts, tails, live, C)` fills a ring's `n`-th tile from pointers to the rows' two parts.

    What is hoisted out of the loop over tasks spills. Sending a task's first keys ahead of its queries is no faster.
    """
    queries, keys = rings[0], rings[1]
    n, n_tasks, at = 0, 0, first_position(job, C)
    while tl.condition(at.start < job.share.end, disable_licm=True):
        task, at = task_at(p, job, at, C)
        if not C.invariant:
            record_splits(job.scratch, job.share, task.request, task.segment, job.batch, C)
        if has_rows(task, C):
            r, key = C.describe(p, task.request), gl.arange(0, C.block_n, COPY_ROWS)
            ahead = C.list_keys(p, r, task.segment.first_tile * C.block_n + key, C)
            rows = rows_at(task, pinned(n_tasks * 0), C.block_m, COPY, C)
            q_starts = C.query_starts(p, rows)
            q_tails = q_starts + C.main_tile if C.query_tails is None else C.query_tails(p, rows)
            GATHER(queries, n_tasks, q_starts, q_tails, rows.live, C)
            for tile in range(task.segment.first_tile, task.segment.last_tile):
                j = tile * C.block_n + key
                starts, tails, live = C.key_rows(p, r, j, ahead, task.kv_head, C)
                ahead = C.list_keys(p, r, j + C.block_n, C)
                GATHER(keys, n, starts, tails, live, C)
                n += 1
            n_tasks += 1
