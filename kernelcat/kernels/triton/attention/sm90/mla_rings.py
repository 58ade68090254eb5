"""The shared memory of `mla_transposed_sm90`: its rings of queries, keys and weights."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import (
    gl,
    jit,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, Pipeline

# The scorer widens so many features of the keys at a time.
KEY_STEP = tl.constexpr(64)


class Ring(NamedTuple):
    """A stage is a tile of `tail`, and as many of `main` as hold the latent. An element holds two fp8 features."""

    main: tl.tensor
    tail: tl.tensor
    pipe: Pipeline


class Relay(NamedTuple):
    """From the scorer: each tile's weights and `alpha`. After a piece's last, the result's factor and its LSE."""

    weights: tl.tensor
    factors: tl.tensor
    lses: tl.tensor
    pipe: Pipeline


@triton.constexpr_function
def product_layout(warps: int, width: int, bits: int) -> object:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, 256 // bits])


@jit
def key_base(p: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """A pointer of the cache's dtype. With 16 bits, that is the queries'."""
    if C.key_bytes == 2:
        return p.q.base
    else:
        return (p.k if C.paged else p.cached.k).base


@jit
def _new_ring(
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> Ring:
    main = pipeline.new_tiles(STAGES * PARTS, ROWS, C.main_tile // PARTS * BITS // 16, DTYPE)
    tail = pipeline.new_tiles(STAGES, ROWS, C.tail_tile * BITS // 16, DTYPE) if C.tail_tile > 0 else main
    return Ring(main, tail, pipeline.new_pipeline(STAGES, PRODUCER_THREADS, 1))


@jit
def new_rings(p: tl.tuple, C: tl.constexpr) -> tl.tuple:
    QUERY_TYPE: tl.constexpr = p.q.base.dtype.element_ty
    KEY_TYPE: tl.constexpr = key_base(p, C).dtype.element_ty
    DTYPE: tl.constexpr = gl.float16 if KEY_TYPE.is_fp8() else KEY_TYPE
    QUERY_PARTS: tl.constexpr = 1 if QUERY_TYPE == KEY_TYPE else C.main_tile // KEY_STEP
    queries = _new_ring(C.query_stages, C.block_m, QUERY_PARTS, QUERY_TYPE.primitive_bitwidth, DTYPE, C)
    keys = _new_ring(C.prefetch + 1, C.block_n, 1, KEY_TYPE.primitive_bitwidth, DTYPE, C)
    relay = Relay(
        pipeline.new_tiles(2, C.block_m, C.block_n, DTYPE),
        gl.allocate_shared_memory(gl.float32, [2, C.block_m], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.float32, [2, C.block_m], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        pipeline.new_pipeline(2, 1, 1),
    )
    return queries, keys, relay


@jit
def tiles_at(ring: Ring, stage: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Those of a stage, in the order of their features."""
    PARTS: tl.constexpr = ring.main.shape[0] // ring.pipe.full.shape[0]
    tiles: tl.tuple = ()
    for i in gl.static_range(PARTS):
        tiles += (ring.main.index(stage * PARTS + i),)
    if C.tail_tile > 0:
        tiles += (ring.tail.index(stage),)
    return tiles


@jit
def gather(ring: Ring, n: tl.tensor, starts: tl.tensor, tails: tl.tensor, live: tl.tensor, C: tl.constexpr) -> None:
    stage = pipeline.producer_acquire(ring.pipe, n)
    tiles = tiles_at(ring, stage, C)
    POINTER: tl.constexpr = gl.pointer_type(ring.main.dtype)
    for i in gl.static_range(len(tiles)):
        if C.tail_tile > 0 and i == len(tiles) - 1:
            pipeline.copy_rows(tiles[i], tails.to(POINTER), live)
        else:
            pipeline.copy_rows(tiles[i], starts.to(POINTER) + i * ring.main.shape[2], live)
    pipeline.signal_copies(ring.pipe.full.index(stage))
