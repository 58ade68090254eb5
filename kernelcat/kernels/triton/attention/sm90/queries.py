"""Loading the prefill kernel's queries. Each consumer has one buffer, which is a stage of their ring.

It frees the buffer after a work's last product with keys, so the next queries arrive while it finishes the result.
Its first queries it copies itself, which is quicker than waiting for another warp. So it does with all those of head
dim 512, which are 64 KiB for each consumer.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import query_rows_at
from kernelcat.kernels.triton.attention.gluon.dialect import (
    commit_copies,
    fence_async_shared,
    gl,
    jit,
    spread,
    sync_warps,
    wait_for_copies,
)
from kernelcat.kernels.triton.attention.gluon.work import Work
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.buffers import Buffers
from kernelcat.kernels.triton.attention.sm90.pipeline import Ring, copy_rows, tail_start
from kernelcat.kernels.triton.attention.sm90.registers import pinned
from kernelcat.kernels.triton.attention.sm90.work_queue import take

_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")


@triton.constexpr_function
def _rows_layout(bits: int, width: int, warps: int) -> object:
    across = min(width * bits // 128, 8)
    return gl.SliceLayout(1, gl.BlockedLayout([1, 128 // bits], [32 // across, across], [warps, 1], [1, 0]))


@jit
def has_rows(work: Work, consumer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return work.start + 64 * consumer < work.tokens * C.group


@jit
def _starts(p: tl.tuple, work: Work, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The rows past the request's end repeat its last one, and so need no mask."""
    row = gl.minimum(work.start + row, work.tokens * C.group - 1)
    return C.query_starts(p, query_rows_at(work.first_row, work.tokens, work.kv_head, work.start * 0, row, C))


@jit
def _own_starts(p: tl.tuple, ring: Ring, work: Work, consumer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of one consumer's rows, in the layout in which the caller copies them."""
    ROWS: tl.constexpr = _rows_layout(ring.main.dtype.primitive_bitwidth, C.main_tile, gl.num_warps())
    if gl.num_warps() == 1:
        # Each thread works out 2 addresses instead of 16.
        starts = _starts(p, work, 64 * consumer + spread(64), C)
        return gl.convert_layout(starts.to(gl.int64), ROWS).to(starts.dtype)
    else:
        # Computed ahead, the addresses would crowd out the registers that gather a long tile of keys.
        return _starts(p, work, pinned(64 * consumer + gl.arange(0, 64, ROWS)), C)


@jit
def _start_copying(ring: Ring, consumer: tl.tensor, starts: tl.tensor, C: tl.constexpr) -> None:
    every = gl.full([64], True, gl.int1, starts.type.layout)
    copy_rows(ring.main.index(consumer), starts, every)
    if C.tail_tile > 0:
        copy_rows(ring.tail.index(consumer), starts + tail_start(False, C), every, C.tail_tile - C.tail_width)


@jit
def _await_copies() -> None:
    """After this and a barrier, wgmma may read them."""
    commit_copies()
    wait_for_copies(0)
    fence_async_shared()


@jit
def copy_own(p: tl.tuple, ring: Ring, work: Work, WARPGROUP: tl.constexpr, C: tl.constexpr) -> None:
    """For a consumer, whose buffer is free."""
    if has_rows(work, WARPGROUP, C):
        _start_copying(ring, WARPGROUP, _own_starts(p, ring, work, WARPGROUP, C), C)
    _await_copies()
    sync_warps()


@jit
def _prefetch(p: tl.tuple, work: Work, consumer: tl.tensor, C: tl.constexpr) -> None:
    """Bring them into L2, since their buffer is free only a little before they are needed."""
    LINE: tl.constexpr = 1024 // p.q.base.dtype.element_ty.primitive_bitwidth
    starts = _starts(p, work, 64 * consumer + spread(64), C)
    for column in gl.static_range(0, C.main_width + C.tail_width, LINE):
        gl.inline_asm_elementwise(_PREFETCH, "=r,l", [starts + column], gl.int32, is_pure=False, pack=1)


@jit
def gather_queries(p: tl.tuple, ring: Ring, work: Work, n_work: tl.tensor, C: tl.constexpr) -> None:
    """For a producer that is a warpgroup."""
    for consumer in range(C.block_m // 64):
        pipeline.producer_acquire(ring.pipe, n_work * (C.block_m // 64) + consumer)
        if (n_work > 0) & has_rows(work, consumer, C):
            _start_copying(ring, consumer, _own_starts(p, ring, work, consumer, C), C)
        pipeline.signal_copies(ring.pipe.full.index(consumer))


@jit
def query_warp(p: tl.tuple, buffers: Buffers, C: tl.constexpr) -> None:
    """Beside `tma_warps`, a single warp copies the queries and fences them, which spares the consumers both."""
    CONSUMERS: tl.constexpr = C.block_m // 64
    ring, n_work = buffers.queries, 0
    for i in gl.static_range(CONSUMERS):
        pipeline.signal(ring.pipe.full.index(i))  # for the first work
    work = take(buffers.queue, n_work)
    while work.tiles > 0:
        n_work += 1
        work = take(buffers.queue, n_work)
        if work.tiles > 0:
            for consumer in range(CONSUMERS):
                _prefetch(p, work, consumer, C)
            for consumer in range(CONSUMERS):
                starts = _own_starts(p, ring, work, consumer, C)
                pipeline.producer_acquire(ring.pipe, n_work * CONSUMERS + consumer)
                if C.passes == 1 and has_rows(work, consumer, C):
                    _start_copying(ring, consumer, starts, C)
                    _await_copies()
                pipeline.signal(ring.pipe.full.index(consumer))
