"""Which of the sm90 MLA kernels serves lists of keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import Tile, Writer
from kernelcat.kernels.triton.attention.gluon.dialect import jit
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Kernels, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.sm90.mla_decode import mla_decode_sm90
from kernelcat.kernels.triton.attention.sm90.mla_kernels import Mla, mla_kernel
from kernelcat.kernels.triton.sparse.producer_sm90 import ListReader, produce_lists
from kernelcat.kernels.triton.sparse.store_sm90 import store

_TILE = Tile(block_m=64, block_n=64, num_warps=4, prefetch=1, resident=1)
_DECODING_REGISTERS = 96
# Up to so many listed keys times heads for each SM, a call is mostly the writing and combining of partial results.
# Tiles of half the heads then fill the card with half the splits.
_SHORT_CALL = 16384


@jit
def _unchecked(p: tl.tuple, r: tl.tuple, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For the consumers, where the producer checks the keys."""
    return j * 0


@jit
def _no_faults(p: tl.tuple, zeros: tl.tensor) -> tl.tensor:
    return zeros


@dataclass(frozen=True, eq=False)
class ListedMla:
    """Makes `Kernels` in which many heads, and FlashMLA's fp8 rows, take `mla_decode_sm90` with `produce_lists`.

    Other calls go through the MLA kernels' own producer.
    """

    loader: Loader
    reader: ListReader
    suits: Callable[[Any], bool] | None
    query_tails: Any = None

    def __call__(self, setup: Setup) -> Kernels:
        dims = setup.dims
        is_large = dims.heads > _TILE.block_m // 2 and dims.shared_kv and (dims.v_dim, dims.kv_bytes) == (512, 2)
        usual = Mla(self.loader, self.suits, self.query_tails)
        if not (is_large or self.reader.decodes_rows):
            return usual(setup)
        loader = self.loader._replace(query_tails=self.query_tails)
        own = loader._replace(key_entries=_unchecked, key_faults=_no_faults, producer=produce_lists)
        if self.reader.decodes_rows:
            own = own._replace(loader_registers=_DECODING_REGISTERS)
        storing = setup._replace(source=replace(setup.source, writer=Writer(store)))
        whole = TiledKernel(mla_decode_sm90, storing, _TILE, own, self.reader)
        if self.reader.decodes_rows:
            return Kernels(PORTABLE(setup).query_tiled, [whole], 1, 1, self.suits)
        half, most = mla_kernel(setup, loader, _TILE.block_m // 2), _SHORT_CALL * setup.gpu.sm_count // dims.heads
        return Kernels(
            PORTABLE(setup).query_tiled, [half, whole], 1, 1, self.suits, lambda keys: half if keys <= most else whole
        )
