"""attention.move_paged_kv: moves that all read before any writes, with no copy of what is not in danger.

Three launches. The first checks the moves, and notes which of them writes each place. The second sets aside the sources
that some move writes, and finds the moves that share a destination. The third copies. The notes are never cleared: one
is believed only if the move that it names writes that place.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import fault_if, report, report_if
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector, vector
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NOTES = tl.constexpr(256)
# Bytes of the widest tensor that a program copies at a time, and that a warp does.
_TILE, _PER_WARP = 8192, 2048
_PROGRAMS_PER_SM = 8
# A call whose sources might need more room than this goes through its layers and heads in several passes.
_SCRATCH = 64 << 20
# The bits of a move's flags: its source is overwritten, or another move has its destination.
_IN_DANGER, _CONTESTED = tl.constexpr(1), tl.constexpr(2)

_ALARM = Alarm("attention.move_paged_kv", "sources", "destinations")


@triton.jit
def _move(sources: Vector, destinations: Vector, places: tl.tensor, move: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A move's source and destination, whether it is to be made, and its fault."""
    source, destination = read(sources, move, live), read(destinations, move, live)
    live = live & (source >= 0) & (destination >= 0) & (source != destination)
    fault = tl.maximum(
        fault_if(live & (source >= places), "sources"), fault_if(live & (destination >= places), "destinations")
    )
    return source, destination, live & (fault == 0), fault


@triton.jit(do_not_specialize=["count", "places"])
def _note_writers(
    sources: Vector,
    destinations: Vector,
    writers: tl.tensor,
    flags: tl.tensor,
    count: tl.tensor,
    places: tl.tensor,
    alarm: tl.tensor,
) -> None:
    move = tl.program_id(0) * _NOTES + tl.arange(0, _NOTES)
    _, destination, live, fault = _move(sources, destinations, places, move, move < count)
    tl.store(writers + destination, move, live)
    tl.store(flags + move, 0, move < count)
    report(alarm, fault)


@triton.jit
def _addresses(
    pool: tl.tensor, unit: tl.tensor, row: tl.tensor, column: tl.tensor, POOL: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """A unit, which is a slot or a page, has a row for each layer, slot and head."""
    if C.heads_outside:
        head, slot = row // C.slots % C.heads, row % C.slots
    else:
        head, slot = row % C.heads, row // C.heads % C.slots
    layer, slot = (row // (C.slots * C.heads)).to(tl.int64), slot + unit % C.units
    start = layer * C.layer_strides[POOL] + unit // C.units * C.page_strides[POOL] + slot * C.slot_strides[POOL]
    return pool + start + head.to(tl.int64) * C.head_strides[POOL] + column.to(tl.int64) * C.column_strides[POOL]


@triton.jit
def _copy_tile(
    pools: tl.tuple, spares: tl.tuple, move: tl.tuple, rows: tl.tuple, SET_ASIDE: tl.constexpr, C: tl.constexpr
) -> None:
    """`rows` numbers a tile's rows within the unit, and within the scratch. All loads come before the first store."""
    source, destination, in_danger = move
    stores: tl.tuple = ()
    for index in tl.static_range(len(pools)):
        column = tl.arange(0, C.padded[index])[None, :]
        mask = (rows[0] < C.rows) & (column < C.widths[index])
        origin = _addresses(pools[index], source, rows[0], column, index, C)
        target = spares[index] + rows[1] * C.widths[index] + column
        if not SET_ASIDE:
            origin = tl.where(in_danger, target, origin)
            target = _addresses(pools[index], destination, rows[0], column, index, C)
        stores = stores + ((target, tl.load(origin, mask), mask),)  # noqa: RUF005 (Triton has no unpacking)
    for index in tl.static_range(len(pools)):
        tl.store(stores[index][0], stores[index][1], stores[index][2])


@triton.jit(do_not_specialize=["count", "places", "first", "tiles", "splits"])
def _copy_units(
    pools: tl.tuple,
    spares: tl.tuple,
    sources: Vector,
    destinations: Vector,
    writers: tl.tensor,
    flags: tl.tensor,
    count: tl.tensor,
    places: tl.tensor,
    alarm: tl.tensor,
    first: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    SET_ASIDE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`splits` programs a move take turns at its `tiles` tiles of rows, from the tile `first`."""
    move = tl.program_id(0) // splits
    source, destination, live, _ = _move(sources, destinations, places, move, move < count)
    if SET_ASIDE:
        writer, rival = tl.load(writers + source, live, other=-1), tl.load(writers + destination, live, other=-1)
        _, written, writes, _ = _move(sources, destinations, places, writer, (writer >= 0) & (writer < count))
        in_danger, contested = writes & (written == source), live & (rival != move)
        live = in_danger
        if (tl.program_id(0) % splits == 0) & (in_danger | contested):
            tl.atomic_or(flags + move, tl.where(contested, _CONTESTED, _IN_DANGER), sem="relaxed")
            tl.atomic_or(flags + rival, _CONTESTED, contested, sem="relaxed")
            report_if(alarm, contested, "destinations")
    else:
        flag = tl.load(flags + move)
        in_danger, live = flag == _IN_DANGER, live & (flag < _CONTESTED)
    if live:
        for tile in range(tl.program_id(0) % splits, tiles, splits):
            lane = tl.arange(0, C.tile)[:, None]
            rows = (first + tile) * C.tile + lane, (move.to(tl.int64) * tiles + tile) * C.tile + lane
            _copy_tile(pools, spares, (source, destination, in_danger), rows, SET_ASIDE, C)


def _strides(caches: list[Tensor], kv_layout: str) -> dict[str, Any]:
    """They are constants of the pool. Known to the compiler, they let it move narrow block scales in whole words."""
    axes = ("layer", "page", *(("slot", "head") if kv_layout == "NHD" else ("head", "slot")), "column")
    by_axis = zip(*((0, *cache.stride())[-5:] for cache in caches), strict=True)
    return {f"{axis}_strides": strides for axis, strides in zip(axes, by_axis, strict=True)}


def move_paged_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    sources: Tensor,
    destinations: Tensor,
    *,
    kv_layout: str = "NHD",
    whole_pages: bool = False,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
) -> None:
    device, count = sources.device, sources.shape[0]
    caches = [cache for cache in (k_cache, v_cache, k_block_scales, v_block_scales) if cache is not None]
    layers, pages, second, third, _ = (1, *k_cache.shape)[-5:]
    page_size, heads = (second, third) if kv_layout == "NHD" else (third, second)
    slots = page_size if whole_pages else 1
    rows, widths = layers * slots * heads, tuple(cache.shape[-1] for cache in caches)
    places, alarm = pages * (1 if whole_pages else page_size), _ALARM.on(device)
    if not count * rows * page_size:
        return
    padded = tuple(map(next_power_of_2, widths))
    row_bytes = max(width * cache.element_size() for width, cache in zip(padded, caches, strict=True))
    tile = min(cdiv(_TILE, row_bytes), next_power_of_2(rows))
    shape = {"slots": slots, "units": page_size // slots, "heads": heads, "heads_outside": kv_layout == "HND"}
    fixed = constants(**shape, **_strides(caches, kv_layout), rows=rows, tile=tile, widths=widths, padded=padded)
    warps = min(cdiv(tile * row_bytes, _PER_WARP), 8)

    all_tiles = cdiv(rows, tile)
    tile_bytes = tile * sum(cache.shape[-1] * cache.element_size() for cache in caches)
    at_once = cdiv(all_tiles, cdiv(all_tiles, max(_SCRATCH // (count * tile_bytes), 1)))
    pools = tuple(cache.view(_BITS[cache.element_size()]) for cache in caches)
    spares = tuple(pool.new_empty(count * at_once * tile * width) for pool, width in zip(pools, widths, strict=True))
    writers = torch.empty(places, dtype=torch.int32, device=device)
    moves = vector(sources), vector(destinations), writers, writers.new_empty(count), count, places, alarm
    launch(_note_writers, (cdiv(count, _NOTES.value),), device, *moves)
    # Most sources are not in danger, and a program that finds so still costs time.
    few = cdiv(_PROGRAMS_PER_SM * gpu_of(device).sm_count, count)
    for first in range(0, all_tiles, at_once):
        tiles = min(at_once, all_tiles - first)
        for set_aside, splits in ((True, min(few, tiles)), (False, tiles)):
            arguments = pools, spares, *moves, first, tiles, splits, set_aside, fixed
            launch(_copy_units, (count * splits,), device, *arguments, num_warps=warps)
