"""The warps between the producer and the consumers of an e4m3 cache, which widen its tiles to fp16.

They always widen the values, since weights never go into e4m3 (see `core.mainloop`), and the keys unless the queries
are e4m3 too. They also fence every tile for wgmma, which spares the consumers that.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit, mbarrier
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.buffers import Buffers
from kernelcat.kernels.triton.attention.sm90.pipeline import Ring
from kernelcat.kernels.triton.attention.sm90.work_queue import take

# A warp widens so many elements at a time, which is 16 registers for each thread.
_AT_ONCE = tl.constexpr(2048)


@triton.constexpr_function
def _widening_layout(width: int, warps: int) -> object:
    """Half a warp reads 128 consecutive bytes, and a quarter writes as many, so neither meets a bank twice."""
    across = min(width // 8, 16)
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@jit
def _pass_on(loaded: Ring, ready: Ring, n: tl.tensor, C: tl.constexpr) -> None:
    WIDENS: tl.constexpr = loaded.main.dtype != ready.main.dtype
    source = loaded.main.index(pipeline.consumer_wait(loaded.pipe, n))
    if WIDENS:
        target = ready.main.index(pipeline.producer_acquire(ready.pipe, n))
        ROWS: tl.constexpr = min(gl.num_warps() * _AT_ONCE // C.main_tile, C.block_n)
        for first in gl.static_range(0, C.block_n, ROWS):
            stored = source.slice(first, ROWS).load(_widening_layout(C.main_tile, gl.num_warps()))
            target.slice(first, ROWS).store(stored.to(gl.float16))
    fence_async_shared()
    pipeline.signal(ready.pipe.full.index(pipeline.stage_of(ready.pipe, n)))
    if WIDENS:
        mbarrier.arrive(loaded.pipe.empty.index(pipeline.stage_of(loaded.pipe, n)))


@jit
def relay(buffers: Buffers, C: tl.constexpr) -> None:
    n, n_work = 0, 0
    work = take(buffers.queue, n_work)
    while work.tiles > 0:
        for tile in range(n, n + work.tiles):
            _pass_on(buffers.loaded[0], buffers.ready[0], tile, C)
            _pass_on(buffers.loaded[1], buffers.ready[1], tile, C)
        n, n_work = n + work.tiles, n_work + 1
        work = take(buffers.queue, n_work)
