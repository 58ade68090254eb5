"""MLA queries and keys to fp8 in one launch, with RoPE on the way."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.rows import load_columns, rows_at, store_columns, strided, tile_rows
from kernelcat.kernels.triton.rope.axes import ONE_AXIS, load_positions, token_angles
from kernelcat.kernels.triton.rope.rotation import load_pairs, rotary, rotate, store_pairs
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2

# Unrotated elements a program.
_TILE = 2048
_WARPS = 4

_ALARM = Alarm("attention.mla_quantize_and_rope_for_fp8", positions="pos_ids")


@triton.jit
def _heads(
    tile: tl.tensor,
    tensors: tl.tuple,
    lookup: tl.tuple,
    HEADS: tl.constexpr,
    ROPE_AT: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    """The rotated features land from column `ROPE_AT` of their output."""
    nope, rope, nope_out, rope_out = tensors
    tokens, positions, table, alarm = lookup
    token, head, live = tile_rows(tile, tokens, HEADS, TILE.rows)
    loaded = load_positions(positions, token[:, None], live[:, None], AXES)
    plain = load_columns(rows_at(nope, token, head, live), 0, TILE.dim, TILE.width)
    a, b = load_pairs(rows_at(rope, token, head, live), ROTARY)
    cos, sin, fault = token_angles(table, None, loaded, live[:, None], AXES, ROTARY)
    a, b = rotate(a, b, cos, sin)
    store_columns(rows_at(nope_out, token, head, live), 0, TILE.dim, plain)
    pointers, stride, mask = rows_at(rope_out, token, head, live)
    store_pairs((pointers + ROPE_AT * stride, stride, mask), a, b, ROTARY)
    report(alarm, fault)


@triton.jit(do_not_specialize=["tokens", "position_stride", "table_rows"], do_not_specialize_on_alignment=["positions"])
def _mla_rope_to_fp8(
    q: tl.tuple,
    k: tl.tuple,
    table: tl.tuple,
    positions: tl.tensor,
    position_stride: tl.tensor,
    table_rows: tl.tensor,
    alarm: tl.tensor,
    tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    tile, k_tiles = tl.program_id(0), tl.cdiv(tokens.to(tl.int64) * K_HEADS, TILE.rows)
    lookup = (tokens, (positions, 0, position_stride, table_rows), table, alarm)
    if tile < k_tiles:
        _heads(tile, k, lookup, K_HEADS, 0, AXES, TILE, ROTARY)
    else:
        _heads(tile - k_tiles, q, lookup, Q_HEADS, TILE.dim, AXES, TILE, ROTARY)


def _with_heads(tensor: Tensor) -> tuple[Any, ...]:
    strides = tensor.stride()
    return tensor, strides[0], strides[1] if len(strides) == 3 else 0, strides[-1]


def mla_rope_to_fp8(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    pos_ids: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, q_heads, dim = q_nope.shape
    k_heads = k_nope.shape[1] if k_nope.dim() == 3 else 1
    device, gpu = q_nope.device, gpu_of(q_nope.device)
    q, nope, rope = (
        torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
        for shape in ((tokens, q_heads, dim + q_rope.shape[2]), k_nope.shape, k_rope.shape)
    )
    q_out, nope_out, rope_out = (_with_heads(storage(tensor, gpu)) for tensor in (q, nope, rope))
    width = next_power_of_2(dim)
    rows = min(cdiv(_TILE, max(width, next_power_of_2(q_rope.shape[2]))), 32)
    launch(
        _mla_rope_to_fp8,
        (cdiv(tokens * q_heads, rows) + cdiv(tokens * k_heads, rows),),
        device,
        (strided(q_nope), strided(q_rope), q_out, q_out),
        (_with_heads(k_nope), _with_heads(k_rope), nope_out, rope_out),
        strided(cos_sin_cache),
        pos_ids,
        pos_ids.stride(0),
        cos_sin_cache.shape[0],
        _ALARM.on(device),
        tokens,
        q_heads,
        k_heads,
        ONE_AXIS,
        constants(dim=dim, width=width, rows=rows),
        rotary(qk_rope_head_dim, is_neox),
        num_warps=_WARPS,
    )
    return q, nope, rope
