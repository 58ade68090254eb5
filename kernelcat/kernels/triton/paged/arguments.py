"""From the keywords that both ops share to a `Problem` and its results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention.guards import FARTHEST, Guard
from kernelcat.kernels.triton.attention.plan import Arguments
from kernelcat.kernels.triton.attention.queries import Heads
from kernelcat.kernels.triton.attention.scores import Scoring
from kernelcat.kernels.triton.attention.variants.scalars import pack_count, table_rows, varying
from kernelcat.kernels.triton.fp8 import storage
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.paged import results
from kernelcat.kernels.triton.paged.problem import Extents, Factor, Grid, Paging, Problem, Scales, View
from kernelcat.kernels.triton.replay import empty

_NO_FACTOR, _NO_GRID = Factor(), Grid()


def view(tensor: Tensor, heads_first: bool) -> View:
    """An axis of one element may have any stride, which must not decide what is compiled."""
    size, shape, strides = tensor.itemsize, tensor.shape, tensor.stride()
    pages = size * strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    rows, heads = size * strides[-3] if shape[-3] > 1 else 0, size * strides[-2] if shape[-2] > 1 else 0
    if heads_first:
        rows, heads = heads, rows
    return View(storage(tensor, gpu_of(tensor.device)) if size == 1 else tensor, pages, rows, heads)


def _scale(scale: float | Tensor | None) -> tuple[float, Factor]:
    """A scale as the product of a number on the host and an optional one on the device."""
    if isinstance(scale, Tensor):
        stride = scale.stride(-1) if scale.dim() and scale.shape[-1] > 1 else 0
        return 1.0, Factor(scale, stride, varying(scale.stride(0)) if scale.dim() == 2 else None)
    return 1.0 if scale is None else float(scale), _NO_FACTOR


def _grid(table: Tensor | None) -> Grid:
    if table is None:
        return _NO_GRID
    request, head, query, key = (varying(step * (n > 1)) for n, step in zip(table.shape, table.stride(), strict=True))
    dense = table.shape[3] <= 1 or table.stride(3) == 1
    return Grid(table, request, head, query, None if dense else key, pack_count(table.shape[3]))


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _limit(count: int, on: bool) -> int | None:
    return min(int(count), FARTHEST) if on else None


def pages_of(
    tables: Tensor,
    lengths: Tensor,
    pages: int,
    page: int,
    beams: Tensor | None = None,
    capacity: int = 0,
    fixed: int = 0,
) -> tuple[Extents, Paging]:
    """Where the keys lie in a cache of `pages` pages. With a `capacity`, all but its `fixed` slots form a ring."""
    room = tables.shape[1] * page if pages and len(tables) else 0
    paging = Paging(*table_rows(tables), pack_count(pages))
    if beams is not None:
        room = min(room, beams.shape[1])
        paging = Paging(*paging[:3], *table_rows(beams), pack_count(len(tables)))
    if 0 < capacity < 2 * FARTHEST:
        room, paging = FARTHEST if capacity <= room else room, paging._replace(fixed=fixed, ring=capacity - fixed)
    return Extents(lengths=lengths.contiguous(), size_code=pack_count(min(room, FARTHEST))), paging


def problem_of(
    a: Any, guard: Guard, k: Tensor, v: Tensor, heads_first: tuple[bool, bool], where: tuple[Extents, Extents, Paging]
) -> Problem:
    """`a` holds the call's arguments by name. `heads_first` is the layout of the queries, and of the keys."""
    q_first, kv_first = heads_first
    (q_scale, q_factor), (k_scale, k_factor), (v_scale, v_factor) = map(_scale, (a.q_scale, a.k_scale, a.v_scale))
    grouped = q_factor.stride and a.q_scale.shape[-1] != a.q.shape[-3 if q_first else -2]
    q_factor, grouped_q = (_NO_FACTOR, q_factor) if grouped else (q_factor, _NO_FACTOR)
    width = a.q.shape[-1] + (0 if a.qv is None else a.qv.shape[-1])
    sm_scale = width**-0.5 if a.sm_scale is None else float(a.sm_scale)
    bias, shift, slopes = a.relative_bias, a.shift_cos_sin, a.alibi_slopes
    queries, keys, values = view(a.q, q_first), view(k, kv_first), view(v, kv_first)
    return Problem(
        guard,
        queries if a.qv is None else view(a.qv, q_first),
        keys if a.qv is None else values,
        values,
        *where,
        Scales(sm_scale * q_scale * k_scale, v_scale, q_factor, k_factor, v_factor, grouped_q),
        Scoring(
            cap=float(a.logit_cap) or None,
            logn_length=float(a.logn_length) or None,
            slopes=_dense(slopes),
            buckets=Heads(bias, bias.stride(1), bias.stride(0)) if a.relative_max_distance else None,
        ),
        window=_limit(a.window_left, a.window_left >= 0),
        chunk=_limit(a.chunk_size, a.chunk_size > 0),
        sink_tokens=_limit(a.sink_tokens, a.sink_tokens > 0 and a.window_left >= 0),
        offsets=_dense(a.position_offsets),
        tree=_dense(a.tree_mask),
        tree_words_code=None if a.tree_mask is None else pack_count(a.tree_mask.shape[-1]),
        mask=_grid(a.custom_mask),
        bias=_grid(None if a.relative_max_distance else bias),
        k_scales=None if a.k_block_scales is None else view(a.k_block_scales, kv_first),
        v_scales=None if a.v_block_scales is None else view(a.v_block_scales, kv_first),
        cos_sin=None if shift is None else View(shift, 0, shift.stride(0) * shift.itemsize, 0),
        angles_code=None if shift is None else pack_count(len(shift)),
        window_right=_limit(a.window_right, 0 <= a.window_right < FARTHEST and not a.causal),
        bounds=_dense(a.key_bounds),
        slopes_code=varying(slopes.shape[1]) if slopes is not None and slopes.dim() == 2 else None,
        q_tail=None if a.qv is None else queries,
        k_tail=None if a.qv is None else keys,
    )


def results_of(a: Any, p: Problem, v_dim: int, heads_first: bool) -> tuple[Tensor, Tensor | None, Arguments]:
    """The output, the LSE if it is asked for, and the kernels' arguments for both."""
    q, out, packed = a.q, a.out, a.out_block_scales is not None
    if out is None:
        dtype = torch.uint8 if packed else a.out_dtype or (torch.bfloat16 if q.itemsize == 1 else q.dtype)
        out = empty((*q.shape[:-1], v_dim // 2 if packed else v_dim), dtype, q.device)
    scale, factor = (None, _NO_FACTOR) if a.out_scale is None else _scale(a.out_scale)
    blocks, tiles = None, None
    if a.out_scales_swizzled:
        blocks, tiles = View(storage(a.out_block_scales, gpu_of(q.device)), 0, 0, 0), a.out_block_scales.shape[1] // 4
    elif packed:
        blocks = view(a.out_block_scales, heads_first)
    o = results.Result(*view(out, heads_first), p.queries.rows_code, scale, factor, blocks, tiles)
    if not a.return_lse:
        return out, None, (o, _dense(a.sinks), None, 0, 0)
    lse = empty(tuple(q.shape[:-1]), torch.float32, q.device)
    strides = lse.stride()[-2:]
    return out, lse, (o, _dense(a.sinks), lse, *(strides[::-1] if heads_first else strides))
