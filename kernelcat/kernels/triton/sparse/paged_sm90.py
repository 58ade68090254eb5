"""`sparse_attention` on the sm90 MLA kernel, for one KV head. The number that it keeps for a key is its position.

That kernel always multiplies a tail of 64 features. Where the latents have none, each key lends it its first features,
and the queries' tails are zeros.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import QueryRows, row_starts
from kernelcat.kernels.triton.attention.gluon.dialect import jit
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.paged.problem import scales_of
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.attention.sm90.kernels import aligned
from kernelcat.kernels.triton.attention.sm90.mla_kernels import Mla
from kernelcat.kernels.triton.common.checks import fault_if, first_of
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import starts
from kernelcat.kernels.triton.runtime.launch import launch
from kernelcat.kernels.triton.runtime.replay import empty
from kernelcat.kernels.triton.sparse.paged import launcher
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

_TAIL = tl.constexpr(64)


@jit
def _query_starts(p: SparseProblem, rows: QueryRows) -> tl.tensor:
    return row_starts(p.q, rows.q_row, rows.head)


@jit
def _query_tails(p: SparseProblem, rows: QueryRows) -> tl.tensor:
    return p.zeros + rows.head * 0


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
    return latents, latents + (C.main_tile if p.zeros is None else 0), (position >= 0) & ~is_stray(p, position, page)


@triton.jit
def _clear_tail(zeros: tl.tensor) -> None:
    wait_for_previous(True)
    tl.store(zeros + tl.arange(0, _TAIL), 0.0)


def _with_a_tail(p: SparseProblem, dims: Dims) -> tuple[SparseProblem, Dims]:
    if dims.head_dim > dims.v_dim:
        return p, dims
    zeros = empty(_TAIL.value, p.q.base.dtype, p.q.base.device)
    launch(_clear_tail, (1,), zeros.device, zeros, num_warps=1, launch_pdl=True)
    return p._replace(zeros=zeros), dims._replace(main_width=dims.head_dim)


def _is_aligned(p: SparseProblem) -> bool:
    strides = 2 * p.q.row_stride, 2 * p.q.head_stride, *p.k[1:]
    return aligned(p.q.base, p.k.base) and not any(stride % 16 for stride in strides)


_LOADER = Loader(token_at, _query_starts, scales_of, _key_entries, _key_faults, _list_keys, _key_rows, fillers=True)

sparse_attention = launcher(Mla(_LOADER, _is_aligned, _query_tails), _with_a_tail)
