"""A warpgroup between the producer and the consumers, for tiles that cannot be multiplied as they are stored.

It widens e4m3 to fp16: the values always, since weights never go into e4m3 (see `core.mainloop`), and the keys unless
the queries are e4m3 too. Under a tree mask it takes NaN out of the drafts' values. It also fences every tile for
wgmma, which spares the consumers that.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit, mbarrier
from kernelcat.kernels.triton.attention.gluon.drafts import meets_tree
from kernelcat.kernels.triton.attention.gluon.work import Work, keys_of, tile_at
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, Ring, WorkQueue, next_work

# So many elements are widened at a time, which is 16 registers for each thread.
_AT_ONCE = tl.constexpr(8192)


@triton.constexpr_function
def _widening_layout(width: int) -> object:
    """Half a warp reads 128 consecutive bytes, and a quarter writes as many, so neither meets a bank twice."""
    across = min(width // 8, 16)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@jit
def _pass_on(loaded: Ring, ready: Ring, n: tl.tensor, C: tl.constexpr) -> None:
    source = loaded.main.index(pipeline.consumer_wait(loaded.pipe, n))
    if loaded.main.dtype != ready.main.dtype:
        target = ready.main.index(pipeline.producer_acquire(ready.pipe, n))
        ROWS: tl.constexpr = min(_AT_ONCE // source.shape[1], C.block_n)
        for first in gl.static_range(0, C.block_n, ROWS):
            target.slice(first, ROWS).store(
                source.slice(first, ROWS).load(_widening_layout(source.shape[1])).to(gl.float16)
            )
    fence_async_shared()
    pipeline.signal(ready.pipe.full.index(pipeline.stage_of(ready.pipe, n)))
    if loaded.main.dtype != ready.main.dtype:
        mbarrier.arrive(loaded.pipe.empty.index(pipeline.stage_of(loaded.pipe, n)))


@jit
def _make_finite(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Put 0 for NaN and infinity in a tile's first `WIDTH` columns. Returns which rows had any."""
    BITS: tl.constexpr = gl.uint8 if tile.dtype.is_fp8() else gl.uint16
    ALL_SET: tl.constexpr = 0x7F if tile.dtype.is_fp8() else 0x7F80 if tile.dtype.is_bf16() else 0x7C00
    bits = tile.load(COPY).to(BITS, bitcast=True)
    bad = (bits & ALL_SET == ALL_SET) & (gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPY)) < WIDTH)[None, :]
    tile.store(gl.where(bad, 0, bits).to(BITS).to(tile.dtype, bitcast=True))
    return gl.max(bad.to(gl.int32), 1)


@jit
def _move_nans(p: PagedProblem, rings: tl.tuple, work: Work, first: tl.tensor, n: tl.tensor, C: tl.constexpr) -> None:
    """A tree may hide a draft that holds anything, and a weight of 0 does not cancel a NaN.

    So the NaN moves from the value to the key, and reaches just the queries whose scores for it are not masked.
    """
    keys = rings[1].main.index(pipeline.consumer_wait(rings[1].pipe, n))
    stage = pipeline.consumer_wait(rings[2].pipe, n)
    BITS: tl.constexpr = gl.uint8 if keys.dtype.is_fp8() else gl.uint16
    NAN: tl.constexpr = 0x7F if keys.dtype.is_fp8() else 0x7FFF
    for row in gl.static_range(0, C.block_n, 16):
        if meets_tree(p, work, first + row, 16):
            bad = _make_finite(rings[2].main.index(stage).slice(row, 16), C.v_main)
            if C.v_tail > 0:
                bad |= _make_finite(rings[2].tail.index(stage).slice(row, 16), C.v_width - C.v_main)
            some = keys.slice(row, 16)
            bits = gl.where(bad[:, None] != 0, NAN, some.load(COPY).to(BITS, bitcast=True))
            some.store(bits.to(BITS).to(keys.dtype, bitcast=True))


@jit
def relay(p: PagedProblem, loaded: tl.tuple, ready: tl.tuple, work_queue: WorkQueue, C: tl.constexpr) -> None:
    n, n_work = 0, 0
    work = next_work(work_queue, n_work, 4)
    while work.tiles > 0:
        for step in range(work.tiles * C.passes):
            if C.tree:
                first, _end = keys_of(work, tile_at(work, step, C)[0], C)
                if meets_tree(p, work, first, C.block_n):
                    _move_nans(p, loaded, work, first, n + step, C)
            _pass_on(loaded[1], ready[1], n + step, C)
            _pass_on(loaded[2], ready[2], n + step, C)
        n, n_work = n + work.tiles * C.passes, n_work + 1
        work = next_work(work_queue, n_work, 4)
