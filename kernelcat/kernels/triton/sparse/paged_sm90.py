"""`sparse_attention` on the sm90 MLA kernels, for one KV head. The `Loader`'s number for a key is its position."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import QueryRows, row_starts
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.paged.problem import scales_of
from kernelcat.kernels.triton.attention.plan.kernels import Kernels
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.common.checks import fault_if, first_of
from kernelcat.kernels.triton.common.tensors import starts
from kernelcat.kernels.triton.sparse.kernels_sm90 import ListedMla
from kernelcat.kernels.triton.sparse.paged import is_aligned, launcher, portable_kernels, slot_starts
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
from kernelcat.kernels.triton.sparse.producer_sm90 import ListReader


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
def _list_length(p: SparseProblem, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return listed_keys(p, row, row >= 0, C)


@jit
def _read_entries(p: SparseProblem, t: Token, j: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return list_entries(p, t, t.number * 0, j, end, C)


@jit
def _look_up(p: SparseProblem, t: Token, entries: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    position, faults = positions_of(t, entries, j, C)
    return position, table_entries(p, t, position, C)[0], faults


@jit
def _slots(p: SparseProblem, t: Token, looked_up: tl.tuple, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    position, page, faults = looked_up
    stray, row = is_stray(p, position, page), (position.to(gl.uint32) % C.rows_per_page).to(gl.int32)
    slot = gl.where((position >= 0) & ~stray, page.to(gl.int32) * C.rows_per_page + row, -1)
    return slot, first_of(first_of(faults, t.fault), fault_if(stray, "pages"))


@jit
def _latent_starts(p: SparseProblem, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return slot_starts(p.k, slot.to(gl.uint32), slot * 0, C)


def _is_aligned(p: SparseProblem) -> bool:
    return is_aligned(p.q, p.k)


_LOADER = Loader(token_at, _query_starts, scales_of, _key_entries, _key_faults, _list_keys, _key_rows, fillers=True)
_READER = ListReader(_list_length, _read_entries, _look_up, _slots, _latent_starts)
_LATENTS = ListedMla(_LOADER, _READER, _is_aligned)
_FP8_ROWS = ListedMla(_LOADER, _READER._replace(decodes_rows=True), None)


def _kernels(setup: Setup) -> Kernels:
    if not setup.own.row_bytes:
        return _LATENTS(setup)
    return _FP8_ROWS(setup) if setup.own.aligned_rows else portable_kernels(setup)


sparse_attention = launcher(_kernels)
