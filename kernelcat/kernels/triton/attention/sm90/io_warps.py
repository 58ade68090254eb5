"""Single warps beside `tma_warps`, which load the consumers' queries, and where there is room store their results.

Storing a result takes a consumer 1,500 to 3,500 cycles, which is as long as a tile of keys. Here it delays nothing.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output, store
from kernelcat.kernels.triton.attention.core.layout import query_rows_at
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, reinterpret
from kernelcat.kernels.triton.attention.gluon.work import Work
from kernelcat.kernels.triton.attention.sm90 import pipeline, queries
from kernelcat.kernels.triton.attention.sm90.buffers import ROW_OF_NUMBERS, Buffers, Results
from kernelcat.kernels.triton.attention.sm90.pipeline import piece
from kernelcat.kernels.triton.attention.sm90.work_queue import take

# So many rows are stored at a time, 128 bytes from each of four in one instruction.
_ROWS = tl.constexpr(16)
_STORED = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


@jit
def _load_queries(
    p: tl.tuple, buffers: Buffers, work: Work, n_work: tl.tensor, FIRST: tl.constexpr, C: tl.constexpr
) -> None:
    ring = buffers.queries
    END: tl.constexpr = FIRST + C.block_m // 64 // C.io_warps
    for consumer in range(FIRST, END):
        queries.prefetch_queries(p, work, consumer, C)
    for consumer in range(FIRST, END):
        starts = queries.own_starts(p, ring, work, consumer, C)
        pipeline.producer_acquire(ring.pipe, n_work * (C.block_m // 64) + consumer)
        if queries.has_rows(work, consumer, C):
            queries.start_copying(ring, consumer, starts, C)
            queries.await_copies()
        pipeline.signal(ring.pipe.full.index(consumer))


@jit
def _store_result(
    output: Output, results: Results, work: Work, n_stored: tl.tensor, CONSUMER: tl.constexpr, C: tl.constexpr
) -> None:
    ROWS: tl.constexpr = gl.SliceLayout(1, _STORED)
    n, start = n_stored * (C.block_m // 64) + CONSUMER, work.start + 64 * CONSUMER
    lses = reinterpret(results.lses, gl.float32, [C.block_m // _ROWS, _ROWS], ROW_OF_NUMBERS)
    stage = pipeline.consumer_wait(results.pipe, n)
    for number in range(gl.cdiv(gl.minimum(work.tokens * C.group - start, 64), _ROWS)):
        first = start + number * _ROWS
        rows = query_rows_at(work.first_row, work.tokens, work.kv_head, first, gl.arange(0, _ROWS, ROWS), C)
        lse = lses.index(stage * (64 // _ROWS) + number).load(ROWS)
        for panel in gl.static_range((C.v_width + 63) // 64):
            values = piece(results.tiles, stage, panel, number, _ROWS).load(_STORED)
            store(output, rows, 64 * panel + gl.arange(0, values.shape[1], gl.SliceLayout(0, _STORED)), values, lse, C)
    pipeline.consumer_release(results.pipe, n)


@jit
def io_warp(p: tl.tuple, output: Output, buffers: Buffers, FIRST: tl.constexpr, C: tl.constexpr) -> None:
    """Serves the consumer number `FIRST`, or all of them if it is the only such warp."""
    for i in gl.static_range(C.block_m // 64 // C.io_warps):
        pipeline.signal(buffers.queries.pipe.full.index(FIRST + i))  # they copy their first queries themselves
    n_work, n_stored = 0, 0
    work = take(buffers.queue, n_work)
    while work.tiles > 0:
        n_work += 1
        following = take(buffers.queue, n_work)
        if following.tiles > 0:
            _load_queries(p, buffers, following, n_work, FIRST, C)
        if len(buffers.results) > 0 and (work.slot == -1) & queries.has_rows(work, FIRST, C):
            _store_result(output, buffers.results, work, n_stored, FIRST, C)
            n_stored += 1
        work = following
