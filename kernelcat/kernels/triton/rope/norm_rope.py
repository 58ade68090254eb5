"""RMS norm over a whole head, then RoPE on a part of it: the step that attention prologues share.

A *head* is `(whole, a, b)` in fp32: the `[rows, width]` tile, and once more the pairs that turn. The pairs are loaded
a second time, from the cache, because picking them out of the tile would go through shared memory.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.rows import load_floats, store_columns
from kernelcat.kernels.triton.rope.norm import rms_scale, weight_row
from kernelcat.kernels.triton.rope.rotation import load_pairs, rotate, store_pairs
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, constants, next_power_of_2

# One warp takes whole rows where it can, so that their sums need no shared memory.
_TILE = 512
_MIN_ROWS = 2
_PER_WARP = 1024


def head_tile(dim: int) -> tuple[int, int, Constants]:
    """Rows a program, warps a program, and the `TILE` argument of these functions."""
    width = next_power_of_2(dim)
    rows = min(max(_TILE // width, _MIN_ROWS), 64)
    return rows, min(cdiv(rows * width, _PER_WARP), 8), constants(dim=dim, width=width, rows=rows)


@triton.jit
def load_head(rows: tl.tuple, TILE: tl.constexpr, ROTARY: tl.constexpr) -> tl.tuple:
    a, b = load_pairs(rows, ROTARY)
    return load_floats(rows, 0, TILE.dim, TILE.width), a, b


@triton.jit
def normalised(
    head: tl.tuple, weight: tl.tuple, eps: tl.tensor, BIAS: tl.constexpr, TILE: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tuple:
    """rms(head) · (`BIAS` + weight), where `weight` is `(base, stride)`; or without a weight, rms(head)."""
    whole, a, b = head
    if weight is not None:
        weights = load_head(weight_row(weight), TILE, ROTARY)
    scale = rms_scale(whole * whole, eps, TILE.dim)
    whole, a, b = whole * scale, a * scale, b * scale
    if weight is not None:
        whole, a, b = whole * (BIAS + weights[0]), a * (BIAS + weights[1]), b * (BIAS + weights[2])
    return whole, a, b


@triton.jit
def rotated(head: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    a, b = rotate(head[1], head[2], cos, sin)
    return head[0], a, b


@triton.jit
def store_head(rows: tl.tuple, head: tl.tuple, TILE: tl.constexpr, ROTARY: tl.constexpr) -> None:
    pointers, stride, live = rows
    column = tl.arange(0, TILE.width)[None, :]
    passes_through = (column < ROTARY.first) | (column >= ROTARY.end)
    store_columns((pointers, stride, live & passes_through), 0, TILE.dim, head[0])
    store_pairs(rows, head[1], head[2], ROTARY)
