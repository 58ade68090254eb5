"""RoPE on queries and keys, by positions on one axis or three. The heads of a token share one read of the table."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.rows import by_heads, load_columns, rows_at, store_columns, strided
from kernelcat.kernels.triton.rope.axes import (
    MAPPED,
    ONE_AXIS,
    load_positions,
    position_arguments,
    sectioned,
    token_angles,
)
from kernelcat.kernels.triton.rope.rotation import load_pairs, rotary, rotate, store_pairs
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, constants, launch, next_power_of_2

# The most elements of q or of k that a program takes, and how many of them go to a warp.
_TILE = 4096
_PER_WARP = 1024

_ALARM = Alarm("attention.apply_rope", "positions")
_MROPE_ALARM = Alarm("attention.triton_mrope_fused", "positions", "axis_map")
_ERNIE_ALARM = Alarm("attention.triton_ernie45_rope_fused_inplace", "positions")


@triton.jit
def _heads_at(
    tensor: tl.tuple, token: tl.tensor, block: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    head = block * ROWS + tl.arange(0, ROWS)
    return rows_at(tensor, token, head, head < HEADS)


@triton.jit
def _finish(
    source: tl.tuple, target: tl.tuple, pairs: tl.tuple, angles: tl.tuple, ROTARY: tl.constexpr, SHAPE: tl.constexpr
) -> None:
    a, b = rotate(pairs[0], pairs[1], angles[0], angles[1])
    store_pairs(target, a, b, ROTARY)
    if SHAPE.copied > 0:
        end: tl.constexpr = ROTARY.end + SHAPE.copied
        store_columns(target, ROTARY.end, end, load_columns(source, ROTARY.end, end, SHAPE.copy_width))


@triton.jit(
    do_not_specialize=["axis_stride", "token_stride", "table_rows"], do_not_specialize_on_alignment=["positions"]
)
def _apply_rope(
    q: tl.tuple,
    q_out: tl.tuple,
    k: tl.tuple,
    k_out: tl.tuple,
    table: tl.tuple,
    axis_map: tl.tuple,
    positions: tl.tensor,
    axis_stride: tl.tensor,
    token_stride: tl.tensor,
    table_rows: tl.tensor,
    alarm: tl.tensor,
    AXES: tl.constexpr,
    ROTARY: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    token = tl.full([1], tl.program_id(0) // SHAPE.blocks, tl.int64)
    block = (tl.program_id(0) % SHAPE.blocks).to(tl.int64)
    live = tl.full([1, 1], True, tl.int1)
    loaded = load_positions((positions, axis_stride, token_stride, table_rows), token[:, None], live, AXES)
    q_rows = _heads_at(q, token, block, SHAPE.q_heads, SHAPE.q_rows)
    q_pairs = load_pairs(q_rows, ROTARY)
    if k is not None:
        k_rows = _heads_at(k, token, block, SHAPE.k_heads, SHAPE.k_rows)
        k_pairs = load_pairs(k_rows, ROTARY)
    cos, sin, fault = token_angles(table, axis_map, loaded, live, AXES, ROTARY)
    angles = cos, sin
    # A small tile is loaded by several warps, and none may find it already rotated in place.
    tl.debug_barrier()
    _finish(q_rows, _heads_at(q_out, token, block, SHAPE.q_heads, SHAPE.q_rows), q_pairs, angles, ROTARY, SHAPE)
    if k is not None:
        _finish(k_rows, _heads_at(k_out, token, block, SHAPE.k_heads, SHAPE.k_rows), k_pairs, angles, ROTARY, SHAPE)
    report(alarm, fault)


@functools.cache
def _plan(q_heads: int, k_heads: int, rotary_dim: int, copied: int) -> tuple[int, int, Constants]:
    """Programs a token, warps a program, and the kernel's `SHAPE`. `copied` features follow the rotated ones."""
    width = next_power_of_2(rotary_dim + copied)
    blocks = cdiv(max(q_heads, k_heads), max(_TILE // width, 1))
    q_rows, k_rows = (next_power_of_2(cdiv(heads, max(blocks, 1))) for heads in (q_heads, k_heads))
    shape = constants(
        blocks=blocks,
        q_heads=q_heads,
        q_rows=q_rows,
        k_heads=k_heads,
        k_rows=k_rows,
        copied=copied,
        copy_width=next_power_of_2(copied),
    )
    return blocks, min(cdiv(max(q_rows, k_rows) * width, _PER_WARP), 8), shape


def apply_rope(
    q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, *, is_neox: bool = True, inplace: bool = False
) -> tuple[Tensor, Tensor | None]:
    tokens, heads, dim = q.shape
    rotary_dim, device = table.shape[1], q.device
    q_out, k_out = q, k
    if not inplace:
        q_out = torch.empty_like(q, memory_format=torch.contiguous_format)
        k_out = None if k is None else torch.empty_like(k, memory_format=torch.contiguous_format)
    blocks, warps, shape = _plan(heads, 0 if k is None else k.shape[1], rotary_dim, 0 if inplace else dim - rotary_dim)
    launch(
        _apply_rope,
        (tokens * blocks,),
        device,
        strided(q),
        strided(q_out),
        strided(k),
        strided(k_out),
        strided(table),
        None,
        *position_arguments(positions, table),
        _ALARM.on(device),
        ONE_AXIS,
        rotary(rotary_dim, is_neox),
        shape,
        num_warps=warps,
    )
    return q_out, k_out


def _rotate_flat(
    alarm: Alarm,
    q: Tensor,
    k: Tensor,
    table: Tensor,
    positions: Tensor,
    head_size: int,
    turn: Constants,
    axes: Constants,
    axis_map: Tensor | None,
) -> None:
    head_size, device = int(head_size), q.device
    blocks, warps, shape = _plan(q.shape[1] // head_size, k.shape[1] // head_size, table.shape[1], 0)
    queries, keys = by_heads(q, head_size), by_heads(k, head_size)
    launch(
        _apply_rope,
        (q.shape[0] * blocks,),
        device,
        queries,
        queries,
        keys,
        keys,
        strided(table),
        strided(axis_map),
        *position_arguments(positions, table),
        alarm.on(device),
        axes,
        turn,
        shape,
        num_warps=warps,
    )


def mrope(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    mrope_section: Sequence[int],
    head_size: int,
    rotary_dim: int,
    mrope_interleaved: bool,
    mrope_interleaved_glm: bool,
    is_neox_style: bool,
    axis_map: Tensor | None,
) -> None:
    if mrope_interleaved and mrope_interleaved_glm:
        axes = MAPPED
    else:
        axes, axis_map = sectioned("interleaved" if mrope_interleaved else "blocks", mrope_section), None
    turn = rotary(rotary_dim, is_neox_style)
    _rotate_flat(_MROPE_ALARM, q, k, cos_sin_cache, positions, head_size, turn, axes, axis_map)


def ernie_rope(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    mrope_section: Sequence[int],
    head_size: int,
    rotary_dim: int,
    is_neox_style: bool,
) -> None:
    axes, turn = sectioned("alternating", mrope_section), rotary(rotary_dim, is_neox_style)
    _rotate_flat(_ERNIE_ALARM, q, k, cos_sin_cache.to(q.device), positions, head_size, turn, axes, None)
