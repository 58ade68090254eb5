"""Copying slots within a pool of states of any strides."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import fault_if, first_of, report
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector, vector
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch
from kernelcat.kernels.triton.runtime.replay import replayable

_ALARM = Alarm("attention.copy_states", "sources", "destinations")
_TILE_BYTES = 16384
# Pairs that are compared at a time.
_STEP = tl.constexpr(128)


@triton.jit
def _read_pairs(sources: Vector, destinations: Vector, pair: tl.tensor, pairs: tl.tensor) -> tl.tuple:
    source, destination = read(sources, pair, pair < pairs), read(destinations, pair, pair < pairs)
    return source, destination, (source >= 0) & (destination >= 0) & (source != destination)


@triton.jit
def _uses(sources: Vector, destinations: Vector, pairs: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """How many pairs read or write `slot`."""
    uses = tl.zeros([_STEP], tl.int32)
    for start in range(0, pairs, _STEP):
        source, destination, live = _read_pairs(sources, destinations, start + tl.arange(0, _STEP), pairs)
        uses += (live & ((source == slot) | (destination == slot))).to(tl.int32)
    return tl.sum(uses)


@triton.jit(do_not_specialize=["pairs", "slots"])
def _copy_states(
    states: tl.tensor,
    strides: tl.tuple,
    sources: Vector,
    destinations: Vector,
    pairs: tl.tensor,
    slots: tl.tensor,
    alarm: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`C.SIZES` are a state's axes, innermost first. `strides` are theirs, and then that of the slots."""
    run, tile = tl.program_id(0) // C.TILES, tl.program_id(0) % C.TILES
    element = tile.to(tl.int64) * C.TILE + tl.arange(0, C.TILE)
    addresses = states + element * strides[0]
    for axis in tl.static_range(1, C.AXES):
        addresses += (run % C.SIZES[axis]).to(tl.int64) * strides[axis]
        run //= C.SIZES[axis]
    source, destination, live = _read_pairs(sources, destinations, run, pairs)
    if live:
        inside = element < C.SIZES[0]
        values = tl.load(addresses + source * strides[C.AXES], inside & (source < slots))
        shared = _uses(sources, destinations, pairs, destination) > 1
        fault = first_of(
            fault_if(source >= slots, "sources"), fault_if((destination >= slots) | shared, "destinations")
        )
        if fault == 0:
            tl.store(addresses + destination * strides[C.AXES], values, inside)
        else:
            report(alarm, fault)


def _merged_axes(states: Tensor) -> list[tuple[int, int]]:
    """The (stride, size) of a state's axes, innermost first, with those that continue each other as one."""
    axes: list[tuple[int, int]] = []
    for stride, size in sorted(zip(states.stride()[1:], states.shape[1:], strict=True)):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0], axes[-1][1] * size
        elif size != 1:
            axes.append((stride, size))
    return axes or [(1, 1)]


@replayable
def copy_states(states: Tensor, sources: Tensor, destinations: Tensor) -> None:
    alarm = _ALARM.on(states.device)
    strides, sizes = zip(*_merged_axes(states), strict=True)
    tile = _TILE_BYTES // states.itemsize
    tiles, pairs = cdiv(sizes[0], tile), len(sources)
    shape = constants(SIZES=sizes, AXES=len(sizes), TILES=tiles, TILE=tile)
    args = (*strides, states.stride(0)), vector(sources), vector(destinations), pairs, len(states), alarm
    launch(_copy_states, (pairs * math.prod(sizes[1:]) * tiles,), states.device, states, *args, shape)
