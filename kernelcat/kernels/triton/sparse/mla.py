"""Sparse MLA on the attention core. Each token is a request, whose keys are the rows that it lists."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import Guard, Sizes, guard
from kernelcat.kernels.triton.attention.core.layout import QueryRows, Span
from kernelcat.kernels.triton.attention.core.mainloop import attend_span
from kernelcat.kernels.triton.attention.core.mask import Mask, MaskRule
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state
from kernelcat.kernels.triton.attention.plan.kernels import Portable
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.common.rows import load_columns, rows_at
from kernelcat.kernels.triton.common.scans import cells
from kernelcat.kernels.triton.common.tensors import Table, count_of, pack_count, size_of, table, varying
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.sparse.common import (
    as_query,
    clamped,
    latent_tile,
    listed_rows,
    listed_source,
    load_heads,
    operand,
    tiles_for,
)
from kernelcat.kernels.triton.sparse.pairs import attend_pairs

ALARM = Alarm("attention.triton_sparse_mla_fwd", slots="indices")


class ListedConstants(NamedTuple):
    in_pairs: bool  # e4m3 rows are read two elements at a time (see `pairs`)


class Listed(NamedTuple):
    guard: Guard
    q_nope: tl.tuple
    q_rope: tl.tuple
    kv: tl.tuple
    rows_code: tl.tensor
    indices: Table
    entries_code: tl.tensor
    scale: tl.tensor
    scoring: Scoring = Scoring()
    seal: None = None


@triton.jit
def _read(p: Listed, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    slot = tl.load(cells(p.indices, span.origin, clamped(j, span.hi)))
    listed, faults = listed_rows(slot, size_of(p.rows_code), "slots")
    rows, present = rows_at(p.kv, slot.to(tl.int64), 0, listed), inside & listed
    latent = load_columns(rows, 0, C.main_width, C.main_tile)
    if C.tail_tile > 0:
        return (
            latent,
            load_columns(rows, C.main_width, C.main_width + C.tail_width, C.tail_tile),
            latent,
            present,
            faults,
        )
    else:
        return latent, latent, latent, present, faults


@triton.jit
def _find_dense(p: Listed, span: Span, kv_head: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    slot = tl.load(cells(p.indices, span.origin, clamped(j, span.hi)))
    listed, faults = listed_rows(slot, size_of(p.rows_code), "slots")
    return p.kv[0] + slot.to(tl.int64) * p.kv[1], listed, faults


@triton.jit
def sizes(p: Listed, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    tiles = request * 0 + tiles_for(count_of(p.entries_code), C)
    return Sizes(request, (request < batch).to(tl.int32), tiles, request * 0, request < 0)


@triton.jit
def body(
    p: Listed, request: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    nope = load_heads(p.q_nope, rows, 0, C.main_width, C.main_tile)
    rope = load_heads(p.q_rope, rows, 0, C.tail_width, C.tail_tile) if C.tail_tile > 0 else nope
    query = as_query(nope, rope, p.kv[0].dtype.element_ty)
    span = Span(request, 0, first_tile * C.block_n, tl.minimum(last_tile * C.block_n, count_of(p.entries_code)))
    if C.in_pairs:
        return attend_pairs(query, rows, p, span, p.scale, p.guard.alarm, _find_dense, C)
    else:
        state, mask = empty_state(C), Mask(0, None, MaskRule())
        return attend_span(state, query, rows, p, span, mask, p.scale, p.scoring, p.guard.alarm, _read, 2, False, C)


LISTED = listed_source(sizes, body)


def _reads_in_pairs(kv: Tensor, v_dim: int) -> bool:
    """Each half of a row must be as wide as a matrix instruction."""
    return kv.itemsize == 1 and v_dim > 16 and kv.stride(2) == 1 and not (kv.data_ptr() | kv.stride(0) | v_dim) & 1


def sparse_mla(q_nope: Tensor, q_rope: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512) -> Tensor:
    (tokens, heads, rotary), v_dim, device = q_rope.shape, int(d_v), kv.device
    gpu, entries, scale = gpu_of(device), indices.shape[-1], float(sm_scale)
    lists = table(indices if indices.dim() == 2 else indices[:, 0])
    operands = operand(q_nope, gpu), operand(q_rope, gpu), operand(kv, gpu)
    problem = Listed(guard(ALARM.on(device), tokens), *operands, varying(len(kv)), lists, pack_count(entries), scale)
    dims = Dims(heads, 1, v_dim + rotary, v_dim, 2, kv.itemsize, shared_kv=True, main_width=v_dim)
    variant = Variant(one_token=True, positive_scale=scale > 0)
    plan = plan_for(device, dims, LISTED, variant, Portable(latent_tile), ListedConstants(_reads_in_pairs(kv, v_dim)))
    out = torch.empty(tokens, heads, v_dim, dtype=torch.bfloat16, device=device)
    plan.run(problem, destination(out), tokens, tokens, 1, tokens * entries)
    return out[None]
