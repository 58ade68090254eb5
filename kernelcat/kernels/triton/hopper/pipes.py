"""Moving tiles from a loading warpgroup to the multiplying ones, through rings of buffers in shared memory.

A tile's barrier opens once its asynchronous copies have landed. `cp.async` writes through the generic proxy and wgmma
reads through the async proxy, so the PTX ISA requires a proxy fence between that barrier and the product.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.hopper.dialect import (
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
LOADER_THREADS = tl.constexpr(128)
# For the block of 256 requests that `shares.take_run` looks at.
SCAN = tl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_FENCE_IF = tl.constexpr("{ .reg .pred p; setp.ne.s32 p, $1, 0; @p fence.proxy.async.shared::cta; mov.b32 $0, 0; }")


class Pipe(NamedTuple):
    """Two barriers for each stage of a ring. The `n`-th tile to pass through it uses stage `n % stages`."""

    filled: tl.tensor
    drained: tl.tensor


@triton.constexpr_function
def product_layout(width: int) -> object:
    """How one warpgroup holds a product of 64 rows by `width`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@jit
def _barriers(STAGES: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@jit
def new_pipe(STAGES: tl.constexpr, FILLERS: tl.constexpr, DRAINERS: tl.constexpr) -> Pipe:
    return Pipe(_barriers(STAGES, FILLERS), _barriers(STAGES, DRAINERS))


@jit
def new_tiles(COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], SWIZZLED)


@jit
def stage_of(pipe: Pipe, n: tl.tensor) -> tl.tensor:
    return (n.to(gl.uint32) % pipe.filled.shape[0]).to(gl.int32)


@jit
def _lap(pipe: Pipe, n: tl.tensor) -> tl.tensor:
    return (n.to(gl.uint32) // pipe.filled.shape[0] & 1).to(gl.int32)


@jit
def await_room(pipe: Pipe, n: tl.tensor) -> tl.tensor:
    stage = stage_of(pipe, n)
    mbarrier.wait(pipe.drained.index(stage), _lap(pipe, n) ^ 1)
    return stage


@jit
def await_tile(pipe: Pipe, n: tl.tensor) -> tl.tensor:
    stage = stage_of(pipe, n)
    mbarrier.wait(pipe.filled.index(stage), _lap(pipe, n))
    return stage


@jit
def await_operands(pipe: Pipe, n: tl.tensor, gathered: tl.tensor = None) -> tl.tensor:
    """`await_tile`, after which wgmma may read that tile and all that were awaited before it.

    Tiles from TMA need no fence, which costs 4%, so the caller may say whether any of them can have been `gathered`.
    """
    stage = await_tile(pipe, n)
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
def release(pipe: Pipe, n: tl.tensor) -> None:
    signal(pipe.drained.index(stage_of(pipe, n)))


@jit
def copy_rows(tile: tl.tensor, starts: tl.tensor, live: tl.tensor) -> None:
    """Start copying one row from each of `starts`, which are 16-byte aligned. Rows that are not `live` become 0."""
    sources = starts[:, None] + gl.arange(0, tile.shape[1], gl.SliceLayout(0, COPY))[None, :]
    copy_async(tile, gl.max_contiguous(gl.multiple_of(sources, [16, 16]), [1, 8]), live[:, None], cache_modifier=".cg")


@jit
def signal_copies(barrier: tl.tensor) -> None:
    """One arrival for each thread, when its copies have landed."""
    arrive_after_copies(barrier, increment_count=False)


class Ring(NamedTuple):
    """Tiles as a main part and a tail. Without a tail, `tail` repeats `main`."""

    main: tl.tensor
    tail: tl.tensor
    pipe: Pipe


@jit
def gather(ring: Ring, place: tl.tensor, starts: tl.tensor, live: tl.tensor, TAIL: tl.constexpr) -> None:
    copy_rows(ring.main.index(place), starts, live)
    if TAIL > 0:
        copy_rows(ring.tail.index(place), starts + ring.main.shape[2], live)


@jit
def map_tile(
    ring: Ring,
    stage: tl.tensor,
    maps: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    VALUES: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Have TMA load a tile, with one arrival. The `maps` are those of the keys, their tails and the values."""
    filled = ring.pipe.filled.index(stage)
    mbarrier.expect(filled, ring.main.shape[1] * (ring.main.shape[2] + TAIL) * 2)
    tma_load(maps[2 if VALUES else 0], [row, column], filled, ring.main.index(stage))
    if TAIL > 0:
        tma_load(maps[1], [row, column + ring.main.shape[2]], filled, ring.tail.index(stage))
