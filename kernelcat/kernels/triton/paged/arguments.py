"""From the keywords that both ops share to a `Problem`, its plan and its results."""

from __future__ import annotations

import bisect
import functools
import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention.plan import Arguments, Dims, Plan, plan_for
from kernelcat.kernels.triton.attention.queries import Heads
from kernelcat.kernels.triton.attention.scores import Scoring
from kernelcat.kernels.triton.attention.variants.scalars import varying
from kernelcat.kernels.triton.attention.variants.tile_rules import short_of_registers
from kernelcat.kernels.triton.fp8 import storage
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.paged import body, results
from kernelcat.kernels.triton.paged.problem import Extents, Factor, Grid, Paging, Problem, Scales, View
from kernelcat.kernels.triton.replay import empty

# Positions are 32-bit, and none is this far from another.
FARTHEST = 2**30
_NARROW = 256
_NO_FACTOR, _NO_GRID = Factor(), Grid()
_NO_BLOCKS = dict.fromkeys(("block_size", "local_blocks", "vertical_stride", "head_step", "columns"))


def view(tensor: Tensor, heads_first: bool) -> View:
    """An axis of one element may have any stride, which must not decide what is compiled."""
    size = tensor.itemsize
    *pages, rows, heads, _ = [size * step * (n > 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    if heads_first:
        rows, heads = heads, rows
    return View(storage(tensor, gpu_of(tensor.device)) if size == 1 else tensor, sum(pages), rows, heads)


def _scale(scale: float | Tensor | None) -> tuple[float, Factor]:
    """A scale as the product of a number on the host and an optional one on the device."""
    if isinstance(scale, Tensor):
        return 1.0, Factor(scale, scale.stride(0) if scale.numel() > 1 else 0)
    return 1.0 if scale is None else float(scale), _NO_FACTOR


def _grid(table: Tensor | None) -> Grid:
    if table is None:
        return _NO_GRID
    *outer, key = (varying(step * (n > 1)) for n, step in zip(table.shape, table.stride(), strict=True))
    return Grid(table, *outer, None if table.shape[3] <= 1 or table.stride(3) == 1 else key)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _limit(count: int, on: bool) -> int | None:
    return min(int(count), FARTHEST) if on else None


def problem_of(
    a: Any, q: View, k: Tensor, v: Tensor, heads_first: bool, where: tuple[Extents, Extents, Paging]
) -> Problem:
    """`a` holds the call's arguments by name."""
    (q_scale, q_factor), (k_scale, k_factor), (v_scale, v_factor) = map(_scale, (a.q_scale, a.k_scale, a.v_scale))
    sm_scale = a.q.shape[-1] ** -0.5 if a.sm_scale is None else float(a.sm_scale)
    table, buckets = a.relative_bias, None
    if a.relative_max_distance:
        table, buckets = None, Heads(table, table.stride(1), table.stride(0))
    shift = a.shift_cos_sin
    return Problem(
        q,
        view(k, heads_first),
        view(v, heads_first),
        *where,
        Scales(sm_scale * q_scale * k_scale, v_scale, q_factor, k_factor, v_factor),
        Scoring(
            cap=float(a.logit_cap) or None,
            logn_length=float(a.logn_length) or None,
            slopes=_dense(a.alibi_slopes),
            buckets=buckets,
        ),
        window=_limit(a.window_left, a.window_left >= 0),
        chunk=_limit(a.chunk_size, a.chunk_size > 0),
        sink_tokens=_limit(a.sink_tokens, a.sink_tokens > 0 and a.window_left >= 0),
        offsets=_dense(a.position_offsets),
        tree=_dense(a.tree_mask),
        tree_words_code=None if a.tree_mask is None else varying(a.tree_mask.shape[-1]),
        mask=_grid(a.custom_mask),
        bias=_grid(table),
        k_scales=None if a.k_block_scales is None else view(a.k_block_scales, heads_first),
        v_scales=None if a.v_block_scales is None else view(a.v_block_scales, heads_first),
        cos_sin=None if shift is None else View(shift, 0, shift.stride(0) * shift.itemsize, 0),
    )


def _is_view(values: View, keys: View, narrower: bool) -> bool:
    """Empty tensors all have the address 0. Either answer is right for them, so take a full cache's."""
    address = keys.base.data_ptr()
    return address == values.base.data_ptr() and keys[1:] == values[1:] and (address != 0 or narrower)


def dims_of(p: Problem, heads: int, kv_heads: int) -> Dims:
    head_dim, v_dim = p.q.base.shape[-1], p.v.base.shape[-1] * (1 if p.v_scales is None else 2)
    shared = _is_view(p.v, p.k, v_dim < head_dim)
    if p.k_scales is not None and p.v_scales is not None:
        shared = shared and _is_view(p.v_scales, p.k_scales, v_dim < head_dim)
    # Where e4m3 queries are not multiplied as such, they are held in fp16.
    native = p.q.base.dtype == p.k.base.dtype == torch.float8_e4m3fn
    q_bytes = 1 if native else max(p.q.base.itemsize, 2)
    return Dims(heads, kv_heads, head_dim, v_dim, q_bytes, p.k.base.itemsize, shared)


@functools.cache
def _bucket_constants(buckets: int, max_distance: int, two_sided: bool) -> dict[str, Any]:
    """T5's wider buckets start at `exact * (max_distance / exact) ** (i / steps)`, found here in whole numbers."""
    side = buckets // 2 if two_sided else buckets
    exact, steps = side // 2, side - side // 2
    starts = tuple(
        bisect.bisect_left(range(FARTHEST), max_distance**i * exact ** (steps - i), key=lambda n: n**steps)
        for i in range(1, steps)
    )
    return {
        "exact_buckets": exact,
        "bucket_starts": starts,
        "bucket_edges": len(starts),
        "buckets_ahead": side * two_sided,
    }


def _block_constants(pattern: Any, group: int) -> dict[str, Any]:
    size, local, stride, step = map(int, pattern)
    columns = min(group, stride // math.gcd(step, stride))
    return dict(zip(_NO_BLOCKS, (size, min(local, FARTHEST // size), stride, step % stride, columns), strict=True))


def plan_of(a: Any, p: Problem, dims: Dims, kind: Any, one_token: bool, page: int | None) -> Plan:
    causal = bool(a.causal)
    options = dict(
        _NO_BLOCKS if a.block_sparse is None else _block_constants(a.block_sparse, dims.heads // dims.kv_heads)
    )
    if a.relative_max_distance:
        options |= _bucket_constants(a.relative_bias.shape[1], int(a.relative_max_distance), not causal)
    if p.k_scales is not None and p.v_scales is not None:
        options["scale_alignment"] = math.gcd(
            8, dims.head_dim // 16, dims.v_dim // 16, *p.k_scales[1:], *p.v_scales[1:]
        )
    narrow = min(p.chunk or FARTHEST, p.window if causal and p.window is not None else FARTHEST) <= _NARROW
    if p.cos_sin is not None:
        narrow = True
        options |= {"rotary": p.cos_sin.base.shape[1], "neox": bool(a.shift_is_neox), "key_tile": short_of_registers}
    return plan_for(
        a.q.device,
        dims,
        body,
        kind=kind,
        one_token=one_token,
        positive_scale=p.scales.dots > 0,
        narrow=narrow,
        page=page,
        # A request's only query is its last token, so the diagonal hides nothing.
        causal=causal and not one_token,
        store=results.store,
        clear=None if p.queries.offsets is None and p.queries.ranges is None else results.clear,
        # What takes shared memory must not shrink the tiles of the calls that do without it.
        extras=tuple(x is not None for x in (p.mask.base, p.bias.base, p.offsets, p.tree, p.k_scales, p.paging.beams)),
        **options,
    )


def results_of(a: Any, p: Problem, v_dim: int, rows: int, heads_first: bool) -> tuple[Tensor, Tensor | None, Arguments]:
    """The output, the LSE if it is asked for, and the kernels' arguments for both. The batch has `rows` rows."""
    q, out, packed = a.q, a.out, a.out_block_scales is not None
    if out is None:
        dtype = torch.uint8 if packed else a.out_dtype or (torch.bfloat16 if q.itemsize == 1 else q.dtype)
        out = empty((*q.shape[:-1], v_dim // 2 if packed else v_dim), dtype, q.device)
    scale, factor = (None, _NO_FACTOR) if a.out_scale is None else _scale(a.out_scale)
    blocks = view(a.out_block_scales, heads_first) if packed else None
    o = results.Result(*view(out, heads_first), varying(rows), p.queries.rows_code, scale, factor, blocks)
    if not a.return_lse:
        return out, None, (o, _dense(a.sinks), None, 0, 0)
    lse = empty(tuple(q.shape[:-1]), torch.float32, q.device)
    strides = lse.stride()[-2:]
    return out, lse, (o, _dense(a.sinks), lse, *(strides[::-1] if heads_first else strides))
