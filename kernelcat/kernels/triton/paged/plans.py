"""What of a call is compiled in: its dims, and the constants of its options."""

from __future__ import annotations

import bisect
import functools
import math
from typing import Any

import torch

from kernelcat.kernels.triton.attention.guards import FARTHEST
from kernelcat.kernels.triton.attention.masks import NARROW
from kernelcat.kernels.triton.attention.plan import Dims, Plan, plan_for
from kernelcat.kernels.triton.attention.variants.tile_rules import short_of_registers
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.paged import body, results
from kernelcat.kernels.triton.paged.problem import Problem, View


def _is_view(values: View, keys: View, narrower: bool) -> bool:
    """Empty tensors all have the address 0. Either answer is right for them, so take a full cache's."""
    address = keys.base.data_ptr()
    return address == values.base.data_ptr() and keys[1:] == values[1:] and (address != 0 or narrower)


def dims_of(p: Problem, heads: int, kv_heads: int) -> Dims:
    head_dim, v_dim = p.q.base.shape[-1], p.v.base.shape[-1] * (1 if p.v_scales is None else 2)
    if p.q_tail is not None:
        head_dim += p.q_tail.base.shape[-1]
    shared = _is_view(p.v, p.k, v_dim < head_dim)
    if p.k_scales is not None and p.v_scales is not None:
        shared = shared and _is_view(p.v_scales, p.k_scales, v_dim < head_dim)
    # Where e4m3 queries are not multiplied as such, they are held in fp16.
    native = p.q.base.dtype == p.k.base.dtype == torch.float8_e4m3fn
    q_bytes = 1 if native else max(p.q.base.itemsize, 2)
    return Dims(heads, kv_heads, head_dim, v_dim, q_bytes, p.k.base.itemsize, shared, p.k.base.dtype == torch.int8)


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


def _blocks(pattern: Any, group: int) -> tuple[int, ...]:
    """The fields of `masks.Blocks`."""
    size, local, stride, step = map(int, pattern)
    return size, min(local, FARTHEST // size), stride, step % stride, min(group, stride // math.gcd(step, stride))


def plan_of(
    a: Any, p: Problem, dims: Dims, kind: Any, one_token: bool, page: int | None, invariant: bool = False
) -> Plan:
    """`a` holds the call's arguments by name. If `invariant`, a token has the same bits however its request is cut."""
    causal = bool(a.causal)
    options: dict[str, Any] = {}
    if a.relative_max_distance:
        options |= _bucket_constants(a.relative_bias.shape[1], int(a.relative_max_distance), not causal)
    if p.k_scales is not None and p.v_scales is not None:
        strides = *p.k_scales[1:], *p.v_scales[1:]
        options["scale_alignment"] = math.gcd(8, dims.head_dim // 16, dims.v_dim // 16, *strides)
        if gpu_of(a.q.device).sm // 10 in (10, 11):
            # Triton cannot pipeline these cards' larger matrix instructions behind `untraced`, which NVFP4 needs.
            options["most_rows"] = 32
    if p.q_tail is not None:
        options["split"] = dims.v_dim, dims.head_dim - dims.v_dim
    ahead = 0 if causal else p.window_right
    band = FARTHEST if p.window is None or ahead is None else p.window + ahead
    # An invariant window keeps the usual tile, and so has the bits of the same window given as key bounds.
    narrow = min(p.chunk or FARTHEST, band) <= NARROW and not invariant
    if p.cos_sin is not None:
        narrow = True
        options |= {"rotary": p.cos_sin.base.shape[1], "neox": bool(a.shift_is_neox), "key_tile": short_of_registers}
        # Quantised keys fit fp16's range, and there the rounding of turned operands costs an eighth of bf16's.
        options["turned_in_fp16"] = dims.kv_bytes == 1 and dims.q_bytes == 2
    return plan_for(
        a.q.device,
        dims,
        body,
        kind=kind,
        one_token=one_token,
        positive_scale=p.scales.dots > 0,
        narrow=narrow,
        # Where every query's keys start at 0, the usual loops are already aligned and in order, and a quarter faster.
        aligned=invariant and any(edge is not None for edge in (p.window, p.chunk, p.bounds)),
        bounded=p.bounds is not None,
        page=page,
        blocks=None if a.block_sparse is None else _blocks(a.block_sparse, dims.heads // dims.kv_heads),
        # A request's only query is its last token, so the diagonal hides nothing.
        causal=causal and not one_token,
        store=results.store,
        fill_row=results.fill_row,
        first_padding=results.first_padding,
        clear=None if p.queries.offsets is None and p.queries.ranges is None else results.clear,
        # What takes shared memory must not shrink the tiles of the calls that do without it.
        extras=tuple(x is not None for x in (p.mask.base, p.bias.base, p.offsets, p.tree, p.k_scales, p.paging.beams)),
        **options,
    )
