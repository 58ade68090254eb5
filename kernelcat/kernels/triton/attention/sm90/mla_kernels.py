"""The sm90 MLA kernels as a plan takes them, with their tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.paged.problem import PagedConstants
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Kernels, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Dims, Setup
from kernelcat.kernels.triton.attention.sm90.mla_decode import mla_decode_sm90
from kernelcat.kernels.triton.attention.sm90.mla_launches import InvariantMla, MlaCombine
from kernelcat.kernels.triton.attention.sm90.mla_pieces import CutConstants
from kernelcat.kernels.triton.attention.sm90.mla_transposed import TransposedConstants, mla_transposed_sm90
from kernelcat.kernels.triton.common.tensors import padded

# Up to so many tokens a request, the MLA kernels' speed outweighs the programs that shorter requests leave idle.
_DRAFTS = 8
# What shared memory has for tiles, beside the barriers and the compiler's own buffers.
_TILE_BYTES = 216 << 10


def _has_tree(setup: Setup) -> bool:
    """Or position offsets. Only a paged cache has either."""
    return isinstance(setup.own, PagedConstants) and any(setup.own.extras[2:4])


def _transposed_constants(rows: int, setup: Setup) -> TransposedConstants:
    """A result of 64 rows and one widened step take 176 registers.

    A second step is up to 6% faster. It fits if the scorer has no keys to widen, tree to mask or pieces to count.
    """
    dims, variant = setup.dims, setup.variant
    scorer_has_room = variant.one_token or not (variant.invariant or _has_tree(setup))
    if rows == 64 and dims.q_bytes == 1 and scorer_has_room:
        return TransposedConstants(dims.kv_bytes, 1, 192, 48, key_steps=2, value_steps=2)
    if rows == 64:
        return TransposedConstants(dims.kv_bytes, 1, 176, 56 if dims.q_bytes == 1 else 48, key_steps=2, value_steps=1)
    query_stages = 2 if rows * dims.q_bytes <= 32 else 1
    return TransposedConstants(dims.kv_bytes, query_stages, 136, 72, key_steps=4, value_steps=2)


def _tile(rows: int, dims: Dims, query_stages: int, other_bytes: int) -> Tile:
    """With as many stages of keys as fit, up to four."""
    room = _TILE_BYTES - other_bytes - query_stages * rows * dims.head_dim * dims.q_bytes
    stages = min(room // (64 * dims.head_dim * dims.kv_bytes), 4)
    return Tile(block_m=rows, block_n=64, num_warps=4, prefetch=stages - 1, resident=1)


def mla_kernel(setup: Setup, loader: Loader, rows: int, cuts: CutConstants | None = None) -> TiledKernel:
    dims, source = setup.dims, setup.source
    if rows == 64:
        # Starting so many rows and storing their results takes as long as two tiles of 16-bit keys, or three of fp8.
        setup = setup._replace(source=replace(source, start_cost=source.start_cost * (4 - dims.kv_bytes)))
    if rows == 64 and dims.kv_bytes == 2:
        kernel = TiledKernel(mla_decode_sm90, setup, _tile(rows, dims, 1, 0), loader, cuts)
    else:
        # Each row also has two tiles of weights in 16 bits, and one of scores in fp32 while they are transposed.
        own = _transposed_constants(rows, setup)
        tile = _tile(rows, dims, own.query_stages, rows * 64 * 8)
        kernel = TiledKernel(mla_transposed_sm90, setup, tile, loader, own, cuts)
    kernel.combine = MlaCombine(setup) if loader.compact else None
    return kernel


def _heights(setup: Setup) -> list[int]:
    """The rows of the tile for decodes, and unless there are only those, of the one for drafts."""
    least = min(padded(setup.shape.group), 64)
    return [least] if setup.variant.one_token or least == 64 else [least, 64]


@dataclass(frozen=True, eq=False)
class Mla:
    """Makes `Kernels` in which decodes and drafts go to the MLA kernels, if their values are a part of their keys."""

    loader: Loader
    suits: Callable[[Any], bool] | None
    query_tails: Any = None  # the producer's function, for a problem whose head dim lies in two parts
    compact: bool = False  # partial results are kept in 16 bits (see `mla_partials`)

    def __call__(self, setup: Setup) -> Kernels:
        if not setup.dims.shared_kv:
            return PORTABLE(setup)
        tails = self.query_tails if setup.dims.main_width else None
        loader = self.loader._replace(query_tails=tails, compact=self.compact)

        def kernels_with(cuts: CutConstants | None) -> list[TiledKernel]:
            return [mla_kernel(setup, loader, rows, cuts) for rows in _heights(setup)]

        if setup.variant.invariant:
            return Kernels(InvariantMla(setup, kernels_with), [], 0, 0, self.suits)
        split, tokens = kernels_with(None), max(64 // setup.shape.group, 1)
        return Kernels(PORTABLE(setup).query_tiled, split, tokens, max(tokens, _DRAFTS), self.suits, prefers_split=True)
