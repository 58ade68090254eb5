"""RMS norm: the scale, for every kernel that normalises rows, and the op that does nothing else."""

from __future__ import annotations

import functools
import math

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.rows import load_floats, store_columns, strided
from kernelcat.kernels.triton.runtime.launch import cdiv, launch, next_power_of_2

# Elements a warp. One warp takes whole rows where it can, so that their sums need no shared memory.
_TILE = 1024
# A row longer than this is read twice, since it does not fit in registers.
_MAX_WIDTH = 8192


@triton.jit
def rms_scale(squares: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """1 / sqrt(mean(x²) + eps) as `[rows, 1]`, from a tile whose rows add up to the sums of squares."""
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / DIM + eps)


@triton.jit
def weight_row(weight: tl.tuple) -> tl.tuple:
    """`(base, stride)` as rows that broadcast against any tile."""
    return weight[0], weight[1], tl.full([1, 1], True, tl.int1)


@triton.jit
def _store_scaled(rows: tl.tuple, x: tl.tensor, weight: tl.tuple, first: tl.tensor, DIM: tl.constexpr) -> None:
    if weight is not None:
        x *= load_floats(weight_row(weight), first, DIM, x.shape[1])
    store_columns(rows, first, DIM, x)


@triton.jit(do_not_specialize=["count"])
def _rms_normalize(
    x: tl.tensor,
    inner_sizes: tl.tuple,
    strides: tl.tuple,
    column_stride: tl.tensor,
    weight: tl.tuple,
    eps: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, offset = row < count, tl.zeros_like(row)
    for axis in tl.static_range(len(inner_sizes)):
        offset += row % inner_sizes[axis] * strides[axis]
        row //= inner_sizes[axis]
    rows = (x + offset + row * strides[len(inner_sizes)], column_stride, live)

    front = load_floats(rows, 0, DIM, WIDTH)
    squares = front * front
    for first in range(WIDTH, DIM, WIDTH):
        more = load_floats(rows, first, DIM, WIDTH)
        squares += more * more
    scale = rms_scale(squares, eps, DIM)
    _store_scaled(rows, front * scale, weight, 0, DIM)
    for first in range(WIDTH, DIM, WIDTH):
        _store_scaled(rows, load_floats(rows, first, DIM, WIDTH) * scale, weight, first, DIM)


@functools.lru_cache(maxsize=256)
def _merged_axes(sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The fewest axes that walk the same addresses, innermost first: their sizes bar the last, and their strides."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        else:
            axes.append((size, stride))
    return tuple(size for size, _ in axes[:-1]), tuple(stride for _, stride in axes) or (0,)


def rms_normalize(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    *sizes, dim = x.shape
    strides = x.stride()
    count = math.prod(sizes) if dim else 0
    width = min(next_power_of_2(dim), _MAX_WIDTH)
    rows = min(cdiv(_TILE, width), 128)
    launch(
        _rms_normalize,
        (cdiv(count, rows),),
        x.device,
        x,
        *_merged_axes(tuple(sizes), strides[:-1]),
        strides[-1],
        strided(weight),
        float(eps),
        count,
        dim,
        rows,
        width,
        num_warps=cdiv(width, _TILE),
    )
    return x
