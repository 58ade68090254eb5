"""Sparse MLA on the sm90 MLA kernel. Each token is a request, whose list of rows may hold fillers anywhere."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import Guard, guard
from kernelcat.kernels.triton.attention.core.layout import Keys, QueryRows, key_starts, row_starts
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.gluon.work import Request
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.attention.sm90.kernels import aligned
from kernelcat.kernels.triton.attention.sm90.slot_loader import key_rows, list_keys, query_starts
from kernelcat.kernels.triton.common.tensors import Heads, count_of, heads, pack_count, stride_of, varying
from kernelcat.kernels.triton.sparse import mla
from kernelcat.kernels.triton.sparse.common import listed_rows
from kernelcat.kernels.triton.sparse.kernels_sm90 import ListedMla
from kernelcat.kernels.triton.sparse.producer_sm90 import ListReader


class Lists(NamedTuple):
    guard: Guard
    q: Heads
    q_tail: Heads
    cached: Keys
    row_stride_code: tl.tensor
    entries_code: tl.tensor
    scale: tl.tensor
    scoring: Scoring = Scoring()


@jit
def describe(p: Lists, request: tl.tensor) -> Request:
    origin = request.to(tl.int64) * stride_of(p.row_stride_code)
    return Request(request, request, 1, count_of(p.entries_code) - 1, 0, origin)


@jit
def scales(p: Lists, rows: QueryRows, request: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return p.scale, 1.0


@jit
def key_faults(p: Lists, slots: tl.tensor) -> tl.tensor:
    return listed_rows(slots, count_of(p.cached.rows_code), "slots")[1]


@jit
def query_tails(p: Lists, rows: QueryRows) -> tl.tensor:
    return row_starts(p.q_tail, rows.q_row, rows.head)


@jit
def _list_length(p: Lists, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return count_of(p.entries_code)


@jit
def _read_entries(p: Lists, r: Request, j: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gl.load(p.cached.slots + r.origin + j, j < end, -1)


@jit
def _unchanged(p: Lists, r: Request, entries: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return entries


@jit
def _slots(p: Lists, r: Request, entries: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    listed, faults = listed_rows(entries, count_of(p.cached.rows_code), "slots")
    return gl.where(listed, entries.to(gl.int32), -1), faults


@jit
def _latent_starts(p: Lists, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return key_starts(p.cached.k, slot, slot * 0)


_LOADER = Loader(describe, query_starts, scales, list_keys, key_faults, list_keys, key_rows, fillers=True)
_READER = ListReader(_list_length, _read_entries, _unchanged, _slots, _latent_starts)
_KERNELS = ListedMla(_LOADER, _READER, None, query_tails)


def sparse_mla(q_nope: Tensor, q_rope: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512) -> Tensor:
    if not aligned(q_nope, q_rope, kv):
        return mla.sparse_mla(q_nope, q_rope, kv, indices, sm_scale, d_v)
    (tokens, query_heads, v_dim), entries, rows = q_nope.shape, indices.shape[-1], heads(kv)
    counts = varying(indices.stride(0)), pack_count(entries)
    checks = guard(mla.ALARM.on(kv.device), tokens)
    problem = Lists(
        checks, heads(q_nope), heads(q_rope), Keys(rows, rows, pack_count(len(kv)), indices), *counts, float(sm_scale)
    )
    dims = Dims(query_heads, 1, kv.shape[2], v_dim, q_nope.itemsize, kv.itemsize, shared_kv=True, main_width=v_dim)
    plan = plan_for(kv.device, dims, mla.LISTED, Variant(one_token=True, positive_scale=bool(sm_scale > 0)), _KERNELS)
    out = torch.empty(tokens, query_heads, v_dim, dtype=torch.bfloat16, device=kv.device)
    plan.run(problem, destination(out), tokens, tokens, 1, tokens * entries)
    return out[None]
