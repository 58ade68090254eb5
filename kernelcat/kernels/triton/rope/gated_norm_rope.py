"""Qwen3.5's attention prologue: Gemma-style norm and partial RoPE on Q and K, and a copy of the gate, in one launch."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.rows import by_heads, load_columns, rows_at, store_columns, strided, tile_rows
from kernelcat.kernels.triton.rope.axes import MAPPED, ONE_AXIS, load_positions, position_arguments, token_angles
from kernelcat.kernels.triton.rope.norm_rope import head_tile, load_head, normalised, rotated, store_head
from kernelcat.kernels.triton.rope.rotation import rotary
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_ALARM = Alarm("attention.fused_qk_gemma_rmsnorm_rope_gate", "positions", axis_map="mrope_axis_map")


@triton.jit
def _heads(
    tile: tl.tensor,
    tensors: tl.tuple,
    lookup: tl.tuple,
    axis_map: tl.tuple,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    tokens, positions, table, alarm = lookup
    token, head, live = tile_rows(tile, tokens, HEADS, TILE.rows)
    source = rows_at(tensors[0], token, head, live)
    x = load_head(source, TILE, ROTARY)
    loaded = load_positions(positions, token[:, None], live[:, None], AXES)
    cos, sin, fault = token_angles(table, axis_map, loaded, live[:, None], AXES, ROTARY)
    if tensors[3] is not None:
        gate = load_columns(source, TILE.dim, 2 * TILE.dim, TILE.width)
    whole, a, b = normalised(x, tensors[1], eps, 1.0, TILE, ROTARY)
    # The model rounds between its norm and its rotation.
    dtype: tl.constexpr = source[0].dtype.element_ty
    y = rotated((whole, a.to(dtype).to(tl.float32), b.to(dtype).to(tl.float32)), cos, sin)
    store_head(rows_at(tensors[2], token, head, live), y, TILE, ROTARY)
    if tensors[3] is not None:
        store_columns(rows_at(tensors[3], token, head, live), 0, TILE.dim, gate)
    report(alarm, fault)


@triton.jit(
    do_not_specialize=["tokens", "axis_stride", "token_stride", "table_rows"],
    do_not_specialize_on_alignment=["positions"],
)
def _gated_norm_rope(
    q: tl.tuple,
    k: tl.tuple,
    table: tl.tuple,
    axis_map: tl.tuple,
    positions: tl.tensor,
    axis_stride: tl.tensor,
    token_stride: tl.tensor,
    table_rows: tl.tensor,
    alarm: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    """`q` and `k` are each (input, weight, output, gate output or None)."""
    tile, k_tiles = tl.program_id(0), tl.cdiv(tokens.to(tl.int64) * K_HEADS, TILE.rows)
    lookup = (tokens, (positions, axis_stride, token_stride, table_rows), table, alarm)
    if tile < k_tiles:
        _heads(tile, k, lookup, axis_map, eps, K_HEADS, AXES, TILE, ROTARY)
    else:
        _heads(tile - k_tiles, q, lookup, axis_map, eps, Q_HEADS, AXES, TILE, ROTARY)


def gated_norm_rope(
    q_gate: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    eps: float,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    has_gate: bool = True,
    mrope_axis_map: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    tokens, q_heads, k_heads, dim = k.shape[0], int(num_q_heads), int(num_kv_heads), int(head_dim)
    q_out, k_out = k.new_empty(tokens, q_heads * dim), k.new_empty(tokens, k_heads * dim)
    gate = k.new_empty(tokens, q_heads, dim) if has_gate else None
    (rows, warps, tile), device = head_tile(dim), k.device
    launch(
        _gated_norm_rope,
        (cdiv(tokens * q_heads, rows) + cdiv(tokens * k_heads, rows),),
        device,
        (by_heads(q_gate, 2 * dim if has_gate else dim), strided(q_weight), by_heads(q_out, dim), strided(gate)),
        (by_heads(k, dim), strided(k_weight), by_heads(k_out, dim), None),
        strided(cos_sin_cache),
        strided(mrope_axis_map),
        *position_arguments(positions, cos_sin_cache),
        _ALARM.on(device),
        tokens,
        float(eps),
        q_heads,
        k_heads,
        ONE_AXIS if mrope_axis_map is None else MAPPED,
        tile,
        rotary(rotary_dim, True),
        num_warps=warps,
    )
    return q_out, k_out, gate
