"""The sm90 MLA kernels as a plan takes them, with their tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Kernels, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.sm90.mla_decode import mla_decode_sm90
from kernelcat.kernels.triton.attention.sm90.mla_transposed import TransposedConstants, mla_transposed_sm90
from kernelcat.kernels.triton.common.tensors import padded

# Up to so many tokens a request, the MLA kernels' speed outweighs the programs that shorter requests leave idle.
_DRAFTS = 8
# What shared memory has left for the tiles of queries and keys, beside the weights and the barriers.
_TILE_BYTES = 216 << 10
TRY: dict = {}


def _kernel(setup: Setup, loader: Loader, rows: int) -> TiledKernel:
    dims, tile = setup.dims, Tile(block_m=rows, block_n=64, num_warps=4, prefetch=1, resident=1)
    if "start" in TRY:
        setup = setup._replace(source=replace(setup.source, start_cost=TRY["start"]))
    query_bytes, key_bytes = rows * dims.head_dim * dims.q_bytes, tile.block_n * dims.head_dim * dims.kv_bytes
    if rows == 64 and dims.kv_bytes == 2:
        stages = min((_TILE_BYTES - query_bytes) // key_bytes, 4)
        return TiledKernel(mla_decode_sm90, setup, tile._replace(prefetch=stages - 1, one_loop=TRY.get("nolicm", False)), loader)
    own = TransposedConstants(1, 176, 56, 2, 1) if rows == 64 else TransposedConstants(2, 136, 72, 4, 2)
    if rows == 32 and dims.q_bytes == 2:
        own = own._replace(query_stages=1)
    own = own._replace(**TRY.get(rows, {}))
    stages = min((_TILE_BYTES - rows * 512 - own.query_stages * query_bytes) // key_bytes, 4)
    stages = max(stages, 3 if dims.kv_bytes == 1 else 2)
    return TiledKernel(
        mla_transposed_sm90, setup, tile._replace(prefetch=stages - 1), loader, own._replace(key_bytes=dims.kv_bytes)
    )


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

    def __call__(self, setup: Setup) -> Kernels:
        if not setup.dims.shared_kv:
            return PORTABLE(setup)
        loader = self.loader._replace(query_tails=self.query_tails if setup.dims.main_width else None)
        split, tokens = [_kernel(setup, loader, rows) for rows in _heights(setup)], max(64 // setup.shape.group, 1)
        return Kernels(PORTABLE(setup).unsplit, split, tokens, max(tokens, _DRAFTS), self.suits, prefers_split=True)
