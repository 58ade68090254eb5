"""`sparse_attention` on the sm90 MLA kernels, for one KV head.

Few heads on rows of 16 bits go through the kernels' own producer, whose number for a key is its position. All other
calls take `mla_decode_sm90` with the producer of `paged_producer_sm90`.
"""

from __future__ import annotations

from dataclasses import replace

import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import Tile, Writer
from kernelcat.kernels.triton.attention.core.layout import QueryRows, row_starts
from kernelcat.kernels.triton.attention.gluon.dialect import jit
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.paged.problem import scales_of
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Kernels, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.sm90.mla_decode import mla_decode_sm90
from kernelcat.kernels.triton.attention.sm90.mla_kernels import Mla
from kernelcat.kernels.triton.common.checks import fault_if, first_of
from kernelcat.kernels.triton.common.tensors import starts
from kernelcat.kernels.triton.sparse.paged import is_aligned, launcher, portable_kernels
from kernelcat.kernels.triton.sparse.paged_problem import (
    SparseProblem,
    Token,
    is_stray,
    list_entries,
    listed_keys,
    positions_of,
    table_entries,
    token_at,
)
from kernelcat.kernels.triton.sparse.paged_producer_sm90 import produce_lists
from kernelcat.kernels.triton.sparse.store_sm90 import store

_TILE = Tile(block_m=64, block_n=64, num_warps=4, prefetch=1, resident=1)
_DECODING_REGISTERS = 96


@jit
def _query_starts(p: SparseProblem, rows: QueryRows) -> tl.tensor:
    return row_starts(p.q, rows.q_row, rows.head)


@jit
def _positions(p: SparseProblem, t: Token, j: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return positions_of(t, list_entries(p, t, t.number * 0, j, listed_keys(p, t.number, t.number >= 0, C), C), j, C)


@jit
def _key_entries(p: SparseProblem, t: Token, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    position, faults = _positions(p, t, j, C)
    return position, table_entries(p, t, position, C)[0], first_of(faults, t.fault)


@jit
def _key_faults(p: SparseProblem, entries: tl.tuple) -> tl.tensor:
    position, page, faults = entries
    return first_of(faults, fault_if(is_stray(p, position, page), "pages"))


@jit
def _list_keys(p: SparseProblem, t: Token, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return _positions(p, t, j, C)[0]


@jit
def _key_rows(
    p: SparseProblem, t: Token, j: tl.tensor, position: tl.tensor, kv_head: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    page, row = table_entries(p, t, position, C)
    latents = starts(p.k, page.to(tl.int32), row, kv_head)
    return latents, latents + C.main_tile, (position >= 0) & ~is_stray(p, position, page)


@jit
def _unchecked(p: SparseProblem, t: Token, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For the consumers, where the producer checks the keys."""
    return j * 0


@jit
def _no_faults(p: SparseProblem, zeros: tl.tensor) -> tl.tensor:
    return zeros


def _is_aligned(p: SparseProblem) -> bool:
    return is_aligned(p.q, p.k)


_LOADER = Loader(token_at, _query_starts, scales_of, _key_entries, _key_faults, _list_keys, _key_rows, fillers=True)
_OWN_LOADER = _LOADER._replace(key_entries=_unchecked, key_faults=_no_faults, producer=produce_lists)
_FEW_HEADS = Mla(_LOADER, _is_aligned)


def _kernels(setup: Setup) -> Kernels:
    if setup.own.row_bytes and not setup.own.aligned_rows:
        return portable_kernels(setup)
    if not setup.own.row_bytes and (setup.dims.heads <= _TILE.block_m // 2 or not setup.dims.shared_kv):
        return _FEW_HEADS(setup)
    loader = _OWN_LOADER._replace(loader_registers=_DECODING_REGISTERS) if setup.own.row_bytes else _OWN_LOADER
    storing = setup._replace(source=replace(setup.source, writer=Writer(store)))
    split = TiledKernel(mla_decode_sm90, storing, _TILE, loader)
    return Kernels(PORTABLE(setup).query_tiled, [split], 1, 1, None if setup.own.row_bytes else _is_aligned)


sparse_attention = launcher(_kernels)
