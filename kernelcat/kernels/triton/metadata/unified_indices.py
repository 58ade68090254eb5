"""Cached and new slots in one ragged list, with programs taking turns at its tiles."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import fault_if, first_of, report, report_if
from kernelcat.kernels.triton.common.scans import first_cursor, locate, read, token_programs
from kernelcat.kernels.triton.common.tensors import Vector, vector
from kernelcat.kernels.triton.metadata.requests import beyond
from kernelcat.kernels.triton.runtime.launch import launch

_TILE = 256
_ALARM = Alarm(
    "attention.build_unified_kv_indices",
    "prefix_kv_indptr",
    "extend_seq_lens",
    extend_start_loc="extend_start_loc or extend_seq_lens",
    room="extend_seq_lens or prefix_kv_indptr",
)


@triton.jit
def _parts(source: tl.tuple, request: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The start and size of a request's prefix, those of its new slots, and its fault. A bad size counts as 0."""
    prefix_offsets, new_starts, new_lens, room = source
    start, end = read(prefix_offsets, request, live), read(prefix_offsets, request + 1, live)
    new_start, new = read(new_starts, request, live), read(new_lens, request, live)
    bad_prefix, bad_size = beyond(end, room[0]) | beyond(start, end), beyond(new, room[1])
    fault = first_of(fault_if(bad_prefix, "prefix_kv_indptr"), fault_if(bad_size, "extend_seq_lens"))
    fault = first_of(fault, fault_if((new > 0) & beyond(new_start, room[1] - new), "extend_start_loc"))
    return start, tl.where(bad_prefix, 0, end - start), new_start, tl.where(bad_size, 0, new), fault


@triton.jit
def _sizes(source: tl.tuple, request: tl.tensor, live: tl.tensor) -> tl.tensor:
    _, cached, _, new, _ = _parts(source, request, live)
    return cached + new


@triton.jit
def _write_offsets(
    alarm: tl.tensor,
    offsets: tl.tensor,
    prefix_lens: tl.tensor,
    source: tl.tuple,
    count: tl.tensor,
    room: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    before = tl.cast(0, tl.int64)
    for first in range(0, count + 1, TILE):
        request = first + tl.arange(0, TILE)
        _, cached, _, new, fault = _parts(source, request, request < count)
        report(alarm, fault)
        ends = before + tl.cumsum(cached + new, 0)
        tl.store(offsets + request, tl.minimum(ends - cached - new, room), request <= count)
        tl.store(prefix_lens + request, tl.where((fault != 0) | (ends > room), -1, cached), request < count)
        before += tl.sum(cached + new, 0)
    report_if(alarm, before > room, "room")


@triton.jit(do_not_specialize=["count", "prefix_room", "new_room"])
def _unified_indices(
    offsets: tl.tensor,
    slots: tl.tensor,
    prefix_lens: tl.tensor,
    prefix_offsets: Vector,
    prefix_slots: Vector,
    new_starts: Vector,
    new_lens: Vector,
    new_slots: Vector,
    count: tl.tensor,
    prefix_room: tl.tensor,
    new_room: tl.tensor,
    alarm: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    source = prefix_offsets, new_starts, new_lens, (prefix_room, new_room)
    room = tl.cast(prefix_room, tl.int64) + new_room
    if tl.program_id(0) == 0:
        _write_offsets(alarm, offsets, prefix_lens, source, count, room, TILE)
    else:
        cursor = first_cursor()
        first = (tl.program_id(0) - 1).to(tl.int64) * TILE
        stride, listing = (tl.num_programs(0) - 1) * TILE, first < room
        while listing:
            entry = first + tl.arange(0, TILE)
            owner, place, cursor = locate(_sizes, source, count, cursor, first, TILE)
            live = (owner < count) & (entry < room)
            start, cached, new_start, new, fault = _parts(source, owner, live)
            good = live & (fault == 0) & (entry - place + cached + new <= room)
            slot = read(prefix_slots, start + place, good & (place < cached))
            slot += read(new_slots, new_start + place - cached, good & (place >= cached))
            tl.store(slots + entry, tl.where(good, slot, tl.where(live, -1, 0)), entry < room)
            first += stride
            listing = (tl.max(owner, 0) < count) & (first < room)
        # The inputs are often buffers far larger than their contents.
        for spare in range(first, room, stride):
            tl.store(slots + spare + tl.arange(0, TILE), 0, spare + tl.arange(0, TILE) < room)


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
        (1 + token_programs(device, room, _TILE),),
        device,
        offsets,
        slots,
        prefix_lens,
        vector(prefix_kv_indptr),
        vector(prefix_kv_indices),
        vector(extend_start_loc),
        vector(extend_seq_lens),
        vector(extend_kv_indices),
        bs,
        prefix_kv_indices.shape[0],
        extend_kv_indices.shape[0],
        _ALARM.on(device),
        _TILE,
    )
    return offsets, slots, prefix_lens
