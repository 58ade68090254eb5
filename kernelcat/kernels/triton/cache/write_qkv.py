"""attention.write_paged_kv in one launch. A program takes a share of one token's queries, keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.heads import Rope, Source, head_shape, load_heads, load_scale, store_heads
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.rows import by_heads, strided
from kernelcat.kernels.triton.rope.axes import (
    MAPPED,
    ONE_AXIS,
    axis_map_fault,
    load_positions,
    position_arguments,
    sectioned,
)
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

# The most elements of q, of k or of v that a program takes, and how many of them go to a warp.
_TILE = 4096
_PER_WARP = 1024
_STILL = (0, 0, True)

_ALARM = Alarm("attention.write_paged_kv", "slots", "positions", axis_map="mrope_axis_map")


@triton.jit
def _nan_like(tile: tl.tensor) -> tl.tensor:
    return tl.full(tile.shape, float("nan"), tl.float32)


@triton.jit(
    do_not_specialize=["slot_stride", "slot_count", "capacity", "axis_stride", "token_stride", "table_rows"],
    do_not_specialize_on_alignment=["slots", "positions", "q_scale", "k_scale", "v_scale"],
)
def _write_qkv(
    q: Source,
    k: Source,
    v: Source,
    q_out: tl.tuple,
    k_cache: tl.tuple,
    v_cache: tl.tuple,
    k_block_scales: tl.tuple,
    v_block_scales: tl.tuple,
    q_scale: tl.tensor,
    q_scale_stride: tl.tensor,
    k_scale: tl.tensor,
    k_scale_stride: tl.tensor,
    v_scale: tl.tensor,
    v_scale_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    slot_count: tl.tensor,
    capacity: tl.tensor,
    table: tl.tuple,
    axis_map: tl.tuple,
    positions: tl.tensor,
    axis_stride: tl.tensor,
    token_stride: tl.tensor,
    table_rows: tl.tensor,
    alarm: tl.tensor,
    eps: tl.tensor,
    temperature: tl.tuple,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    AXES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), (tl.program_id(0) % BLOCKS).to(tl.int64)
    slot = tl.load(slots + token * slot_stride, token < slot_count, -1)
    placed: tl.constexpr = K.half > 0 or temperature is not None
    position, fault = load_positions((positions, axis_stride, token_stride, table_rows), token, placed, AXES)
    good = fault == 0
    # A bad position reads row 0, which the op's check makes sure of. A mask on the table would cost 40 registers.
    rope = Rope(table, (position[0] * good, position[1] * good, position[2] * good), axis_map)
    # Every load comes before the first store, which the compiler could not move one past.
    if v is not None:
        values = load_heads(v, token, block, eps, rope, V, AXES)
        if v_scale is not None:
            v_scale = load_scale(v_scale, v_scale_stride, values[0], V)
    keys = load_heads(k, token, block, eps, rope, K, AXES)
    if k_scale is not None:
        k_scale = load_scale(k_scale, k_scale_stride, keys[0], K)
    if q is not None:
        queries = load_heads(q, token, block, eps, rope, Q, AXES)
        if temperature is not None:
            beta, length, offset = temperature
            factor = 1 + beta * tl.log(1 + ((rope.position[0].to(tl.int64) + offset) // length).to(tl.float32))
            queries = queries[0], queries[1] * factor, queries[2] * factor
        if q_scale is not None:
            q_scale = load_scale(q_scale, q_scale_stride, queries[0], Q)
    if AXES.rule == "mapped":
        fault = tl.maximum(fault, axis_map_fault(axis_map, K.half, K.lanes))
    # A key that was not rotated is not stored, since int8 and NVFP4 have no NaN to mark it with.
    slot, slot_fault = checked_slots(tl.where(fault == 0, slot, -1), capacity, "slots")
    fault = tl.maximum(fault, slot_fault)
    if q is not None:
        store_heads(q_out, None, tl.where(fault == 0, token, -1), queries, q_scale, Q)
    store_heads(k_cache, k_block_scales, slot, keys, k_scale, K)
    if v is not None:
        store_heads(v_cache, v_block_scales, slot, values, v_scale, V)
    if fault != 0:
        report(alarm, fault)
        # Also for a bad slot, since attention would miss the token's own key.
        if q is not None:
            store_heads(q_out, None, token, (queries[0], _nan_like(queries[1]), _nan_like(queries[2])), None, Q)


def _pool(cache: Tensor | None, kv_layout: str, gpu: Gpu) -> tuple[Any, ...] | None:
    if cache is None:
        return None
    page, second, third, column = cache.stride()
    return storage(cache, gpu), page, *((second, third) if kv_layout == "NHD" else (third, second)), column


def _scale(scale: float | Tensor | None) -> tuple[Any, int | None]:
    if isinstance(scale, Tensor):
        return scale, scale.stride(0) if scale.numel() > 1 else 0
    return None if scale is None else float(scale), None


def _positions(positions: Tensor | None, table: Tensor | None, unread: Tensor) -> tuple[Any, ...]:
    if positions is None:
        return unread, 0, 0, 0
    return (positions, 0, positions.stride(0), 2**31 - 1) if table is None else position_arguments(positions, table)


@replayable
def write_paged_kv(
    qkv: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    kv_layout: str = "NHD",
    bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    is_neox: bool = True,
    rotate_last: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    mrope_axis_map: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    v_norm: Tensor | None = None,
    q_temperature: float = 0.0,
    temperature_length: int = 1,
    temperature_offset: int = 0,
) -> Tensor:
    device, gpu = slots.device, gpu_of(slots.device)
    page_size, kv_heads = k_cache.shape[1:3] if kv_layout == "NHD" else k_cache.shape[2:0:-1]
    k_dim = k_cache.shape[3] * (1 if k_block_scales is None else 2)
    v_dim = 0 if v_cache is None else v_cache.shape[3] * (1 if v_block_scales is None else 2)
    views: tuple[Any, ...]
    if k is None:
        assert qkv is not None
        heads, q_dim, dtype = (qkv.shape[1] - kv_heads * v_dim) // k_dim - kv_heads, k_dim, qkv.dtype
        tokens, views = qkv.shape[0], (by_heads(qkv, k_dim), by_heads(qkv, k_dim), by_heads(qkv, v_dim))
    else:
        (heads, q_dim), dtype = (0, k_dim) if qkv is None else qkv.shape[1:], k.dtype
        tokens, views = k.shape[0], (strided(qkv), strided(k), strided(v))
    out = empty((tokens, heads, q_dim), dtype if q_scale is None else torch.float8_e4m3fn, device)

    share = max(heads * next_power_of_2(q_dim), kv_heads * next_power_of_2(max(k_dim, v_dim)))
    blocks, half = min(cdiv(share, _TILE), max(heads, kv_heads)), 0 if cos_sin is None else cos_sin.shape[1] // 2

    def shape(count: int, dim: int, start: int, norm: Tensor | None, turns: bool, page: int) -> Any:
        turn = (dim - 2 * half if rotate_last else 0, half, bool(is_neox)) if turns and half else _STILL
        starts = start if k is None else 0, None if bias is None else start
        return head_shape(count, blocks, dim, starts, 0 if norm is None else len(norm), turn, page)

    # Triton cannot hold None in a tuple, so an unread stand-in takes the place of what is absent.
    absent = storage(k_cache, gpu), 0
    biases, axes = strided(bias) or absent, ONE_AXIS if mrope_axis_map is None else MAPPED
    if mrope_section is not None:
        axes = sectioned("interleaved" if mrope_interleaved else "blocks", mrope_section)
    launch(
        _write_qkv,
        (tokens * blocks,),
        device,
        Source(views[0], biases, strided(q_norm) or absent) if heads else None,
        Source(views[1], biases, strided(k_norm) or absent),
        Source(views[2], biases, strided(v_norm) or absent) if v_dim else None,
        (storage(out, gpu), heads * q_dim, 0, q_dim, 1),
        *(_pool(cache, kv_layout, gpu) for cache in (k_cache, v_cache, k_block_scales, v_block_scales)),
        *_scale(q_scale),
        *_scale(k_scale),
        *_scale(v_scale),
        slots,
        slots.stride(0),
        slots.shape[0],
        k_cache.shape[0] * page_size,
        strided(cos_sin) or absent,
        strided(mrope_axis_map) or absent,
        *_positions(positions, cos_sin, slots),
        _ALARM.on(device),
        float(norm_eps),
        (float(q_temperature), int(temperature_length), int(temperature_offset)) if q_temperature else None,
        shape(heads, q_dim, 0, q_norm, True, 1),
        shape(kv_heads, k_dim, heads * q_dim, k_norm, True, page_size),
        shape(kv_heads, v_dim, heads * q_dim + kv_heads * k_dim, v_norm, False, page_size),
        axes,
        blocks,
        num_warps=min(next_power_of_2(cdiv(share, blocks * _PER_WARP)), 8),
    )
    return out
