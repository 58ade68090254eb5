"""Moving tiles of (token, head) rows between memory and registers, for the kernels that make one pass over them.

A *tensor* is `(base, token stride, head stride, column stride)`. *Rows* are `(pointers, column stride, live)`, whose
pointers and mask broadcast to `[rows, columns]`.
"""

from __future__ import annotations

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.fp8 import narrow, widen


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def by_heads(tensor: Tensor, head_size: int) -> tuple[Any, ...]:
    """A `[tokens, heads * head_size]` tensor, without the host time of a view."""
    token_stride, column_stride = tensor.stride()
    return tensor, token_stride, head_size * column_stride, column_stride


def in_units(*strides: int) -> tuple[int, ...]:
    """`(unit, stride / unit, ...)`, where the unit is the strides' common power of two, up to 16.

    A stride that follows the batch must not be specialised, and then the compiler knows nothing of its alignment.
    Multiplying by a compile-time unit restores that, and with it the wide loads.
    """
    unit = math.gcd(16, *strides)
    return unit, *[stride // unit for stride in strides]


@triton.jit
def tile_rows(
    tile: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token, the head and the mask of each row of a tile, where rows are numbered token by token."""
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token = row // HEADS
    return token, row % HEADS, token < tokens


@triton.jit
def rows_at(tensor: tl.tuple, token: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tuple:
    """`token` and `head` are int64."""
    base, token_stride, head_stride, column_stride = tensor
    return base + (token * token_stride + head * head_stride)[:, None], column_stride, live[:, None]


@triton.jit
def load_columns(rows: tl.tuple, first: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`WIDTH` columns from `first`, as they are stored. Dead rows, and columns from `end`, are 0."""
    pointers, stride, live = rows
    column = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(pointers + column.to(tl.int64) * stride, live & (column < end), other=0.0)


@triton.jit
def load_floats(rows: tl.tuple, first: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return widen(load_columns(rows, first, end, WIDTH), tl.float32)


@triton.jit
def converted(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`values` rounded to `dtype`, or bit for bit if they have it already."""
    if values.dtype == dtype:
        return values
    else:
        return narrow(widen(values, tl.float32), dtype)


@triton.jit
def store_columns(rows: tl.tuple, first: tl.tensor, end: tl.tensor, values: tl.tensor) -> None:
    pointers, stride, live = rows
    column = first + tl.arange(0, values.shape[1])[None, :]
    addresses = pointers + column.to(tl.int64) * stride
    tl.store(addresses, converted(values, addresses.dtype.element_ty), live & (column < end))
