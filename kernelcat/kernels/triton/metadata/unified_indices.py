"""Cached and new slots in one ragged list, with programs taking turns at its tiles."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import launch
from kernelcat.kernels.triton.ragged import (
    Vector,
    first_cursor,
    locate,
    read,
    token_programs,
    vector,
    write_scan,
)

_TILE = 256


@triton.jit
def _prefix_lens(offsets: Vector, request: tl.tensor, live: tl.tensor) -> tl.tensor:
    return read(offsets, request + 1, live) - read(offsets, request, live)


@triton.jit
def _sizes(source: tl.tuple, request: tl.tensor, live: tl.tensor) -> tl.tensor:
    prefix_offsets, new_lens = source
    return _prefix_lens(prefix_offsets, request, live) + read(new_lens, request, live)


@triton.jit(do_not_specialize=["count", "room"])
def _unified_indices(
    offsets: Vector,
    slots: tl.tensor,
    prefix_lens: tl.tensor,
    prefix_offsets: Vector,
    prefix_slots: Vector,
    new_starts: Vector,
    new_lens: Vector,
    new_slots: Vector,
    count: tl.tensor,
    room: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    lane = tl.arange(0, TILE)
    if tl.program_id(0) == 0:
        write_scan(offsets, None, _sizes, (prefix_offsets, new_lens), count, count)
    elif tl.program_id(0) == 1:
        for start in range(0, count, TILE):
            request = start + lane
            tl.store(prefix_lens + request, _prefix_lens(prefix_offsets, request, request < count), request < count)
    else:
        cursor = first_cursor()
        first = (tl.program_id(0) - 2).to(tl.int64) * TILE
        while first < room:
            owner, place, cursor = locate(_sizes, (prefix_offsets, new_lens), count, cursor, first, TILE)
            live = (owner < count) & (first + lane < room)
            past_prefix = place - _prefix_lens(prefix_offsets, owner, live)
            slot = read(prefix_slots, read(prefix_offsets, owner, live) + place, live & (past_prefix < 0))
            slot += read(new_slots, read(new_starts, owner, live) + past_prefix, live & (past_prefix >= 0))
            tl.store(slots + first + lane, slot, live)
            # The inputs are often buffers far larger than their contents.
            first = tl.where(tl.max(owner, 0) < count, first + (tl.num_programs(0) - 2) * TILE, room)


def build_unified_kv_indices(
    prefix_kv_indptr: Tensor,
    prefix_kv_indices: Tensor,
    extend_start_loc: Tensor,
    extend_seq_lens: Tensor,
    extend_kv_indices: Tensor,
    bs: int,
) -> tuple[Tensor, Tensor, Tensor]:
    device, bs = prefix_kv_indptr.device, int(bs)
    room = prefix_kv_indices.shape[0] + extend_kv_indices.shape[0]
    offsets = torch.empty(bs + 1, dtype=torch.int64, device=device)
    slots = torch.empty(room, dtype=torch.int64, device=device)
    prefix_lens = prefix_kv_indptr.new_empty(bs)
    launch(
        _unified_indices,
        (2 + token_programs(device, room, _TILE),),
        device,
        vector(offsets),
        slots,
        prefix_lens,
        vector(prefix_kv_indptr),
        vector(prefix_kv_indices),
        vector(extend_start_loc),
        vector(extend_seq_lens),
        vector(extend_kv_indices),
        bs,
        room,
        _TILE,
    )
    return offsets, slots, prefix_lens
