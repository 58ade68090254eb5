"""Moving tiles from the producer warpgroup to the consumers, through rings of buffers in shared memory.

A tile's barrier opens once its asynchronous copies have landed. `cp.async` writes through the generic proxy and wgmma
reads through the async proxy, so the PTX ISA requires a proxy fence between that barrier and the product.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import (
    ARRIVAL_SYNCS_WARPS,
    arrive_after_copies,
    copy_async,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    sync_warps,
    tma_load,
)
from kernelcat.kernels.triton.runtime.launch import Constants

# A warp copies 128 consecutive bytes from each of four rows.
COPY = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
COPY_ROWS = tl.constexpr(gl.SliceLayout(1, COPY.value))
PRODUCER_THREADS = tl.constexpr(128)
# For the block of 256 requests that `scheduler.take_range` looks at.
SCAN = tl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
_FENCE_IF = tl.constexpr("{ .reg .pred p; setp.ne.s32 p, $1, 0; @p fence.proxy.async.shared::cta; mov.b32 $0, 0; }")


class Pipeline(NamedTuple):
    """Two barriers for each stage of a ring. The `n`-th tile to pass through it uses stage `n % stages`."""

    full: tl.tensor
    empty: tl.tensor


@triton.constexpr_function
def mma_layout(width: int, bits: int = 16) -> object:
    """How one warpgroup holds a product of 64 rows by `width`, of operands with so many `bits`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@triton.constexpr_function
def swizzled(width: int, bits: int) -> object:
    """How a tile lies in shared memory: in panels of 128 bytes a row, or in one narrower panel."""
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits, rank=2)


@triton.constexpr_function
def copied_rows(dtype: tl.dtype, run: int = 1) -> object:
    """`COPY_ROWS` for any dtype, in which each thread has `run` consecutive rows."""
    return gl.SliceLayout(1, gl.BlockedLayout([run, 128 // dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0]))


@jit
def blank_barriers(STAGES: tl.constexpr) -> tl.tensor:
    """The caller initialises them."""
    return gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())


@jit
def new_barriers(STAGES: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = blank_barriers(STAGES)
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@jit
def new_pipeline(STAGES: tl.constexpr, PRODUCERS: tl.constexpr, CONSUMERS: tl.constexpr) -> Pipeline:
    return Pipeline(new_barriers(STAGES, PRODUCERS), new_barriers(STAGES, CONSUMERS))


@jit
def new_tiles(COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], swizzled(WIDTH, DTYPE.primitive_bitwidth))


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
def fence_if(gathered: tl.tensor) -> None:
    """After this, wgmma may read all the tiles that were awaited. Only those that were `gathered` need it."""
    gl.inline_asm_elementwise(_FENCE_IF, "=r,r", [gathered.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@jit
def consumer_wait_fenced(pipe: Pipeline, n: tl.tensor, gathered: tl.tensor = None) -> tl.tensor:
    """`consumer_wait`, after which wgmma may read that tile and all that were awaited before it.

    Tiles from TMA need no fence, which costs 4%, so the caller may say whether any of them can have been `gathered`.
    """
    stage = consumer_wait(pipe, n)
    if gathered is None:
        fence_async_shared()
    else:
        fence_if(gathered)
    return stage


@jit
def signal(barrier: tl.tensor) -> None:
    """One arrival for the whole warpgroup, once all its warps have come this far."""
    if not ARRIVAL_SYNCS_WARPS:
        sync_warps()
    mbarrier.arrive(barrier)


@jit
def consumer_release(pipe: Pipeline, n: tl.tensor) -> None:
    signal(pipe.empty.index(stage_of(pipe, n)))


@jit
def copy_rows(
    tile: tl.tensor, starts: tl.tensor, live: tl.tensor, LO: tl.constexpr = 0, HI: tl.constexpr = None
) -> None:
    """Start copying one row from each of `starts`, which are 16-byte aligned and in a layout of `copied_rows`.

    Rows that are not `live` become 0, and so do the columns outside `LO .. HI`.
    """
    column, wanted = gl.arange(0, tile.shape[1], gl.SliceLayout(0, starts.type.layout.parent))[None, :], live[:, None]
    if LO > 0:
        wanted &= column >= LO
    if HI is not None and tile.shape[1] > HI:
        wanted &= column < HI
    AT_ONCE: tl.constexpr = 128 // tile.dtype.primitive_bitwidth
    sources = gl.max_contiguous(gl.multiple_of(starts[:, None] + column, [16, 16]), [1, AT_ONCE])
    copy_async(tile, sources, wanted, cache_modifier=".cg")


@jit
def signal_copies(barrier: tl.tensor) -> None:
    """One arrival for each thread, when its copies have landed."""
    arrive_after_copies(barrier, increment_count=False)


class Ring(NamedTuple):
    """Tiles as a main part and a tail. Without a tail, `tail` repeats `main`.

    A tail may be wider than the rest of the head dim. That of the keys then ends with the head and repeats some of the
    main part, for which the queries have zeros: what lies past the head could be NaN. That of the values runs on, into
    columns of the result that are never stored.
    """

    main: tl.tensor
    tail: tl.tensor
    pipe: Pipeline


@triton.constexpr_function
def stages_of_tile(values: bool, C: Constants) -> int:
    """Part `i` of the `n`-th tile passes through its ring as number `n * stages_of_tile + i`."""
    return 1 if values else C.key_parts.value


@triton.constexpr_function
def tail_start(values: bool, C: Constants) -> int:
    return C.v_main.value if values else C.main_width.value + C.tail_width.value - C.tail_tile.value


@jit
def gather(
    ring: Ring, stage: tl.tensor, starts: tl.tensor, live: tl.tensor, VALUES: tl.constexpr, C: tl.constexpr
) -> None:
    copy_rows(ring.main.index(stage), starts, live)
    if (C.v_tail if VALUES else C.tail_tile) > 0:
        HI: tl.constexpr = C.v_width - C.v_main if VALUES else None
        copy_rows(ring.tail.index(stage), starts + tail_start(VALUES, C), live, 0, HI)


@jit
def expect_tile(ring: Ring, barrier: tl.tensor, VALUES: tl.constexpr, C: tl.constexpr) -> None:
    """One arrival, and the barrier then also waits for TMA to bring a whole tile."""
    WIDTH: tl.constexpr = ring.main.shape[2] + (C.v_tail if VALUES else C.tail_tile)
    mbarrier.expect(barrier, C.block_n * WIDTH * ring.main.dtype.primitive_bitwidth // 8)


@jit
def tma_load_tile(
    ring: Ring,
    stage: tl.tensor,
    tma_descs: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    VALUES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Have TMA load a tile, with one arrival. The `tma_descs` are those of the keys and the values, each with tails."""
    full = ring.pipe.full.index(stage)
    expect_tile(ring, full, VALUES, C)
    tma_load(tma_descs[2 if VALUES else 0], [row, column], full, ring.main.index(stage))
    if (C.v_tail if VALUES else C.tail_tile) > 0:
        tma_load(tma_descs[3 if VALUES else 1], [row, column + tail_start(VALUES, C)], full, ring.tail.index(stage))


@jit
def piece(tiles: tl.tensor, stage: tl.tensor, PANEL: tl.constexpr, number: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """In shared memory a tile is a row of panels, up to 128 bytes wide. This is one's `number`-th piece of `ROWS`."""
    BITS: tl.constexpr = tiles.dtype.primitive_bitwidth
    WIDTH: tl.constexpr = min(tiles.shape[2], 1024 // BITS)
    PANELS: tl.constexpr = tiles.shape[2] // WIDTH
    PIECES: tl.constexpr = tiles.shape[1] // ROWS
    pieces = reinterpret(tiles, tiles.dtype, [tiles.shape[0] * PANELS * PIECES, ROWS, WIDTH], swizzled(WIDTH, BITS))
    return pieces.index((stage * PANELS + PANEL) * PIECES + number)
