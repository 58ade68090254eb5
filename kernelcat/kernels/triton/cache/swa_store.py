"""DeepSeek-V4's attention prologue in one launch: norm and RoPE on Q and the shared KV head, and the cache write."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.packed_page import store_packed
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.rows import in_units, rows_at, strided, tile_rows
from kernelcat.kernels.triton.rope.axes import ONE_AXIS, load_positions
from kernelcat.kernels.triton.rope.norm_rope import head_tile, load_head, normalised, rotated, store_head
from kernelcat.kernels.triton.rope.rotation import rotary, table_lanes
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch

_ALARM = Alarm("attention.fused_qk_norm_rope_swa_store", "positions", slots="swa_loc")


@triton.jit
def _angles(lookup: tl.tuple, token: tl.tensor, live: tl.tensor, AXES: tl.constexpr, ROTARY: tl.constexpr) -> tl.tuple:
    """Cosines and sines `[rows, lanes]`, and faults `[rows]`."""
    positions, cos, sin = lookup
    position, fault = load_positions(positions, token, live, AXES)
    row, good = position[0][:, None], (live & (fault == 0))[:, None]
    return table_lanes(cos, row, good, 0, ROTARY), table_lanes(sin, row, good, 0, ROTARY), fault


@triton.jit(
    do_not_specialize=["split_stride", "splits", "position_stride", "table_rows", "slot_stride", "capacity", "tokens"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def _swa_store(
    q: tl.tuple,
    SPLIT_UNIT: tl.constexpr,
    split_stride: tl.tensor,
    splits: tl.tensor,
    q_out: tl.tuple,
    q_weight: tl.tuple,
    q_eps: tl.tensor,
    kv: tl.tuple,
    kv_weight: tl.tuple,
    kv_eps: tl.tensor,
    cos_table: tl.tuple,
    sin_table: tl.tuple,
    positions: tl.tensor,
    position_stride: tl.tensor,
    table_rows: tl.tensor,
    cache: tl.tuple,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    capacity: tl.tensor,
    STORE: tl.constexpr,
    tokens: tl.tensor,
    alarm: tl.tensor,
    HEADS: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    lookup = ((positions, 0, position_stride, table_rows), cos_table, sin_table)
    # The KV programs go first, since theirs is the longer job.
    tile, kv_tiles = tl.program_id(0), tl.cdiv(tokens, TILE.rows)
    if tile < kv_tiles:
        token, head, live = tile_rows(tile, tokens, 1, TILE.rows)
        rows = rows_at(kv, token, head, live)
        x = load_head(rows, TILE, ROTARY)
        cos, sin, fault = _angles(lookup, token, live, AXES, ROTARY)
        if cache is not None:
            slot = tl.load(slots + token * slot_stride, live, other=-1)
            slot, slot_fault = checked_slots(tl.where(fault == 0, slot, -1), capacity, "slots")
            fault = tl.maximum(fault, slot_fault)
        whole, a, b = rotated(normalised(x, kv_weight, kv_eps, 0.0, TILE, ROTARY), cos, sin)
        # The result replaces its input, which other warps of this program may still be to read.
        tl.debug_barrier()
        store_head(rows, (whole, a, b), TILE, ROTARY)
        if cache is not None:
            if STORE.packed:
                rounded = whole.to(kv[0].dtype.element_ty).to(tl.float32)
                store_packed(cache, slot, slot >= 0, (rounded, a, b), STORE.page_size, STORE.e4m3)
            else:
                store_head(
                    rows_at((cache[0], cache[1], 0, cache[2]), slot, head, slot >= 0), (whole, a, b), TILE, ROTARY
                )
        report(alarm, fault)
    else:
        token, head, live = tile_rows(tile - kv_tiles, tokens, HEADS, TILE.rows)
        rows = rows_at(q, token, head, live)
        whole, a, b = load_head(rows, TILE, ROTARY)
        # The KV programs report bad positions.
        cos, sin, _ = _angles(lookup, token, live, AXES, ROTARY)
        if splits is not None:
            for split in range(1, splits):
                offset = tl.cast(split, tl.int64) * SPLIT_UNIT * split_stride
                more = load_head((rows[0] + offset, rows[1], rows[2]), TILE, ROTARY)
                whole, a, b = whole + more[0], a + more[1], b + more[2]
        y = rotated(normalised((whole, a, b), q_weight, q_eps, 0.0, TILE, ROTARY), cos, sin)
        store_head(rows_at(q_out, token, head, live), y, TILE, ROTARY)


def _table(table: Tensor) -> tuple[Any, ...]:
    strides = table.stride()
    return table, strides[0], strides[-1]


def _destination(cache: Tensor | None, slots: Tensor | None, page_size: int, plain_rows: bool) -> tuple[Any, ...]:
    """The kernel's arguments from `cache` to `STORE`."""
    if cache is None or slots is None:
        return None, None, 0, 0, None
    if plain_rows:
        store = constants(packed=False)
    else:
        e4m3 = tl.float8e4nv if gpu_of(cache.device).has_e4m3 else tl.uint8
        store = constants(packed=True, page_size=int(page_size), e4m3=e4m3)
    return strided(cache), slots, slots.stride(0), cache.shape[0] * (1 if plain_rows else int(page_size)), store


def swa_store(
    q: Tensor,
    kv: Tensor,
    q_norm_weight: Tensor | None,
    kv_norm_weight: Tensor | None,
    q_rms_eps: float,
    kv_rms_eps: float,
    rope_head_dim: int,
    cos_cache: Tensor,
    sin_cache: Tensor,
    positions: Tensor,
    swa_cache: Tensor | None = None,
    swa_loc: Tensor | None = None,
    swa_page_size: int = 128,
    q_out: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    bf16_store: bool = False,
    fp8_2buff: bool = False,
    swa_rope_cache: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_rope_out: Tensor | None = None,
) -> Tensor:
    tokens, dim = kv.shape
    heads, device = q.shape[-1] // dim, q.device
    if q_out is None:
        q_out = torch.empty(tokens, heads, dim, dtype=dtype, device=device)
    *split_stride, token_stride, column_stride = q.stride()
    rows, warps, tile = head_tile(dim)
    launch(
        _swa_store,
        (cdiv(tokens, rows) + cdiv(tokens * heads, rows),),
        device,
        (q, token_stride, dim * column_stride, column_stride),
        *((*in_units(split_stride[0], token_stride)[:2], q.shape[0]) if split_stride else (1, 0, None)),
        strided(q_out),
        strided(q_norm_weight),
        float(q_rms_eps),
        (kv, kv.stride(0), 0, kv.stride(1)),
        strided(kv_norm_weight),
        float(kv_rms_eps),
        _table(cos_cache),
        _table(sin_cache),
        positions,
        positions.stride(0),
        cos_cache.shape[0],
        *_destination(swa_cache, swa_loc, swa_page_size, bf16_store),
        tokens,
        _ALARM.on(device),
        heads,
        ONE_AXIS,
        tile,
        rotary(rope_head_dim, False, dim - rope_head_dim),
        num_warps=warps,
    )
    return q_out
