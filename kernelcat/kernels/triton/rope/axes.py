"""Reading and checking positions, and which of them each lane follows when a token has one for each of three axes.

In a kernel, *positions* are `(base, axis stride, token stride, rows of the table)`. Faults are those of `checks.py`,
with the roles "positions" and "axis_map". Report them after the last load, which would otherwise wait for the store.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.checks import fault_if, nan_if, outside
from kernelcat.kernels.triton.rope.rotation import cos_sin
from kernelcat.kernels.triton.runtime.launch import Constants, constants

ONE_AXIS = constants(rule="one")
MAPPED = constants(rule="mapped")


def sectioned(rule: str, sections: Sequence[int]) -> Constants:
    """The rule "blocks", "interleaved" or "alternating", over an op's `mrope_section`."""
    return constants(rule=rule, s0=int(sections[0]), s1=int(sections[1]), s2=int(sections[2]))


def position_arguments(positions: Tensor, table: Tensor) -> tuple[Any, ...]:
    """`[T]` or `[3, T]` positions as a kernel takes them. No kernel is to be specialised on the three numbers."""
    strides = positions.stride()
    return positions, strides[0], strides[-1], table.shape[0]


@triton.jit
def lane_axes(lane: tl.tensor, AXES: tl.constexpr) -> tl.tensor:
    if AXES.rule == "blocks":
        axis = tl.where(lane < AXES.s0, 0, tl.where(lane < AXES.s0 + AXES.s1, 1, 2))
    elif AXES.rule == "interleaved":
        axis = tl.where(lane // 3 < tl.where(lane % 3 == 1, AXES.s1, AXES.s2), lane % 3, 0)
    else:
        axis = tl.where(lane < AXES.s0 + AXES.s1, 1 + lane % 2, 0)
    return axis.to(tl.int64)


@triton.jit
def load_positions(positions: tl.tuple, token: tl.tensor, live: tl.tensor, AXES: tl.constexpr) -> tl.tuple:
    """The tokens' `(time, height, width)`, which on one axis are the same, and a fault where the table lacks one."""
    base, axis_stride, token_stride, table_rows = positions
    pointers = base + token * token_stride
    time = tl.load(pointers, live, other=0)
    height, width, bad = time, time, outside(time, table_rows)
    if AXES.rule != "one":
        height = tl.load(pointers + axis_stride, live, other=0)
        width = tl.load(pointers + axis_stride + axis_stride, live, other=0)
        bad = bad | outside(height, table_rows) | outside(width, table_rows)
    return (time, height, width), fault_if(bad & live, "positions")


@triton.jit
def _mapped_axes(axis_map: tl.tuple, lane: tl.tensor, turns: tl.tensor) -> tl.tensor:
    return tl.load(axis_map[0] + lane.to(tl.int64) * axis_map[1], turns, other=0)


@triton.jit
def lane_positions(
    position: tl.tuple, axis_map: tl.tuple, lane: tl.tensor, turns: tl.tensor, AXES: tl.constexpr
) -> tl.tensor:
    """Of `(time, height, width)`, the one that each lane follows. `turns` says that a lane is in range."""
    if AXES.rule == "one":
        return position[0]
    else:
        if AXES.rule == "mapped":
            axis = _mapped_axes(axis_map, lane, turns)
        else:
            axis = lane_axes(lane, AXES)
        return tl.where(axis == 0, position[0], tl.where(axis == 1, position[1], position[2]))


@triton.jit
def axis_map_fault(axis_map: tl.tuple, HALF: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """One fault for the whole map, since a lane without an axis spoils every token."""
    lane = tl.arange(0, LANES)
    return tl.max(fault_if(outside(_mapped_axes(axis_map, lane, lane < HALF), 3), "axis_map"), 0)


@triton.jit
def token_angles(
    table: tl.tuple, axis_map: tl.tuple, loaded: tl.tuple, live: tl.tensor, AXES: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tuple:
    """From what `load_positions` gave for tokens `[rows, 1]`: cosines, sines and faults. A fault's cosines are NaN."""
    position, fault = loaded
    lane = tl.arange(0, ROTARY.lanes)[None, :]
    row = lane_positions(position, axis_map, lane, lane < ROTARY.half, AXES)
    cos, sin = cos_sin(table, row, live & (fault == 0), ROTARY)
    if AXES.rule == "mapped":
        fault = tl.maximum(fault, axis_map_fault(axis_map, ROTARY.half, ROTARY.lanes))
        cos = nan_if(fault != 0, cos)
    return cos, sin, fault
