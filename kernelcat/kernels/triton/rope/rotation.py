"""The rotation, for every kernel that applies RoPE. Tiles are addressed as the *rows* of `rows.py`.

Lane j turns the pair of features (j, j + half) in NeoX style, and (2j, 2j + 1) in adjacent style. Pairs are held as
two fp32 tiles `[rows, lanes]`, whatever the style.
"""

from __future__ import annotations

import functools

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.rows import load_floats, store_columns
from kernelcat.kernels.triton.runtime.launch import Constants, constants, next_power_of_2


@functools.cache
def rotary(dim: int, neox: bool, first: int = 0) -> Constants:
    """The `ROTARY` argument of these functions: `dim` features turn, from feature `first`."""
    dim, first = int(dim), int(first)
    return constants(first=first, end=first + dim, half=dim // 2, lanes=next_power_of_2(dim // 2), neox=bool(neox))


@triton.jit
def rotate(a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def table_lanes(
    table: tl.tuple, position: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tensor:
    """One entry a lane, from column `FIRST` of `table = (base, row stride, column stride)`.

    `position` and `live` are `[rows, 1]`, or `[rows, lanes]` where lanes follow different axes. Where `live` is
    false nothing is read and the entry is NaN, as is then every pair that it turns.
    """
    base, row_stride, column_stride = table
    lane = tl.arange(0, ROTARY.lanes)[None, :]
    pointers = base + position.to(tl.int64) * row_stride + (FIRST + lane).to(tl.int64) * column_stride
    return tl.load(pointers, live & (lane < ROTARY.half), other=float("nan")).to(tl.float32)


@triton.jit
def cos_sin(table: tl.tuple, position: tl.tensor, live: tl.tensor, ROTARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Read a table whose rows hold the cosines and then the sines."""
    return table_lanes(table, position, live, 0, ROTARY), table_lanes(table, position, live, ROTARY.half, ROTARY)


@triton.jit
def load_pairs(rows: tl.tuple, ROTARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    middle: tl.constexpr = ROTARY.first + ROTARY.half
    if ROTARY.neox:
        a = load_floats(rows, ROTARY.first, middle, ROTARY.lanes)
        b = load_floats(rows, middle, ROTARY.end, ROTARY.lanes)
    else:
        # One wide load, parted in registers: two loads of every other feature would each be 2 bytes wide.
        both = load_floats(rows, ROTARY.first, ROTARY.end, 2 * ROTARY.lanes)
        a, b = tl.split(tl.reshape(both, (both.shape[0], ROTARY.lanes, 2)))
    return a, b


@triton.jit
def store_pairs(rows: tl.tuple, a: tl.tensor, b: tl.tensor, ROTARY: tl.constexpr) -> None:
    middle: tl.constexpr = ROTARY.first + ROTARY.half
    if ROTARY.neox:
        store_columns(rows, ROTARY.first, middle, a)
        store_columns(rows, middle, ROTARY.end, b)
    else:
        store_columns(rows, ROTARY.first, ROTARY.end, tl.reshape(tl.join(a, b), (a.shape[0], 2 * ROTARY.lanes)))
