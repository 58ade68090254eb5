"""Which position each lane follows, when a token has one for time, one for height and one for width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import Constants, constants

ONE_AXIS = constants(rule="one")
MAPPED = constants(rule="mapped")


def sectioned(rule: str, sections: Sequence[int]) -> Constants:
    """The rule "blocks", "interleaved" or "alternating", over an op's `mrope_section`."""
    return constants(rule=rule, s0=int(sections[0]), s1=int(sections[1]), s2=int(sections[2]))


def position_arguments(positions: Tensor) -> tuple[Any, ...]:
    """`[T]` or `[3, T]` positions as (base, axis stride, token stride). Both strides may follow the batch."""
    strides = positions.stride()
    return positions, strides[0], strides[-1]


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
def position_addresses(
    positions: tl.tuple, axis_map: tl.tuple, token: tl.tensor, lane: tl.tensor, turns: tl.tensor, AXES: tl.constexpr
) -> tl.tensor:
    """Where the position that each lane follows lies. `turns` says that a lane is in range."""
    base, axis_stride, token_stride = positions
    pointers = base + token * token_stride
    if AXES.rule == "mapped":
        axis = tl.load(axis_map[0] + lane.to(tl.int64) * axis_map[1], turns, other=0)
        pointers = pointers + axis.to(tl.int64) * axis_stride
    elif AXES.rule != "one":
        pointers = pointers + lane_axes(lane, AXES) * axis_stride
    return pointers


@triton.jit
def load_positions(
    positions: tl.tuple, axis_map: tl.tuple, token: tl.tensor, live: tl.tensor, AXES: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tensor:
    """For tokens `[rows]`, their positions: `[rows, 1]` on one axis, and `[rows, lanes]` on three."""
    lane = tl.arange(0, ROTARY.lanes)[None, :]
    return tl.load(
        position_addresses(positions, axis_map, token[:, None], lane, lane < ROTARY.half, AXES), live[:, None], other=0
    )
