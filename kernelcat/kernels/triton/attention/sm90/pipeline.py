"""Moving tiles from the producer warpgroup to the consumers, through rings of buffers in shared memory.

A tile's barrier opens once its asynchronous copies have landed. `cp.async` writes through the generic proxy and wgmma
reads through the async proxy, so the PTX ISA requires a proxy fence between that barrier and the product.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import (
    arrive_after_copies,
    copy_async,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    sync_warps,
    tma_load,
)

# A warp copies 128 consecutive bytes from each of four rows.
COPY = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
COPY_ROWS = tl.constexpr(gl.SliceLayout(1, COPY.value))
SWIZZLED = tl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
PRODUCER_THREADS = tl.constexpr(128)
# For the block of 256 requests that `scheduler.take_range` looks at.
SCAN = tl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_FENCE_IF = tl.constexpr("{ .reg .pred p; setp.ne.s32 p, $1, 0; @p fence.proxy.async.shared::cta; mov.b32 $0, 0; }")


class Pipeline(NamedTuple):
    """Two barriers for each stage of a ring. The `n`-th tile to pass through it uses stage `n % stages`."""

    full: tl.tensor
    empty: tl.tensor


@triton.constexpr_function
def mma_layout(width: int) -> object:
    """How one warpgroup holds a product of 64 rows by `width`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@jit
def _barriers(STAGES: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@jit
def new_pipeline(STAGES: tl.constexpr, PRODUCERS: tl.constexpr, CONSUMERS: tl.constexpr) -> Pipeline:
    return Pipeline(_barriers(STAGES, PRODUCERS), _barriers(STAGES, CONSUMERS))


@jit
def new_tiles(COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], SWIZZLED)


@jit
def stage_of(pipe: Pipeline, n: tl.tensor) -> tl.tensor:
    return (n.to(gl.uint32) % pipe.full.shape[0]).to(gl.int32)


@jit
def _phase(pipe: Pipeline, n: tl.tensor) -> tl.tensor:
    return (n.to(gl.uint32) // pipe.full.shape[0] & 1).to(gl.int32)


@jit
def producer_acquire(pipe: Pipeline, n: tl.tensor) -> tl.tensor:
    stage = stage_of(pipe, n)
    mbarrier.wait(pipe.empty.index(stage), _phase(pipe, n) ^ 1)
    return stage


@jit
def consumer_wait(pipe: Pipeline, n: tl.tensor) -> tl.tensor:
    stage = stage_of(pipe, n)
    mbarrier.wait(pipe.full.index(stage), _phase(pipe, n))
    return stage


@jit
def consumer_wait_fenced(pipe: Pipeline, n: tl.tensor, gathered: tl.tensor = None) -> tl.tensor:
    """`consumer_wait`, after which wgmma may read that tile and all that were awaited before it.

    Tiles from TMA need no fence, which costs 4%, so the caller may say whether any of them can have been `gathered`.
    """
    stage = consumer_wait(pipe, n)
    if gathered is None:
        fence_async_shared()
    else:
        gl.inline_asm_elementwise(_FENCE_IF, "=r,r", [gathered.to(gl.int32)], gl.int32, is_pure=False, pack=1)
    return stage


@jit
def signal(barrier: tl.tensor) -> None:
    """One arrival for the whole warpgroup, once all its warps have come this far."""
    sync_warps()
    mbarrier.arrive(barrier)


@jit
def consumer_release(pipe: Pipeline, n: tl.tensor) -> None:
    signal(pipe.empty.index(stage_of(pipe, n)))


@jit
def copy_rows(tile: tl.tensor, starts: tl.tensor, live: tl.tensor) -> None:
    """Start copying one row from each of `starts`, which are 16-byte aligned. Rows that are not `live` become 0."""
    sources = starts[:, None] + gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPY))[None, :]
    copy_async(tile, gl.max_contiguous(gl.multiple_of(sources, [16, 16]), [1, 8]), live[:, None], cache_modifier=".cg")


@jit
def signal_copies(barrier: tl.tensor) -> None:
    """One arrival for each thread, when its copies have landed."""
    arrive_after_copies(barrier, increment_count=False)


class WorkQueue(NamedTuple):
    """A second copy of the work for `tma_warps`, which must start before the consumers are done with the last one."""

    work_smem: tl.tensor
    pipe: Pipeline


class Ring(NamedTuple):
    """Tiles as a main part and a tail. Without a tail, `tail` repeats `main`."""

    main: tl.tensor
    tail: tl.tensor
    pipe: Pipeline


@jit
def gather(ring: Ring, place: tl.tensor, starts: tl.tensor, live: tl.tensor, TAIL: tl.constexpr) -> None:
    copy_rows(ring.main.index(place), starts, live)
    if TAIL > 0:
        copy_rows(ring.tail.index(place), starts + ring.main.shape[2], live)


@jit
def tma_load_tile(
    ring: Ring,
    stage: tl.tensor,
    tma_descs: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    VALUES: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Have TMA load a tile, with one arrival. The `tma_descs` are those of the keys, their tails and the values."""
    full = ring.pipe.full.index(stage)
    mbarrier.expect(full, ring.main.shape[1] * (ring.main.shape[2] + TAIL) * 2)
    tma_load(tma_descs[2 if VALUES else 0], [row, column], full, ring.main.index(stage))
    if TAIL > 0:
        tma_load(tma_descs[1], [row, column + ring.main.shape[2]], full, ring.tail.index(stage))
