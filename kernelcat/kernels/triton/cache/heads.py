"""What happens to a token's heads between the projection and attention: a bias, RMS norm, RoPE and quantisation.

A head is held whole, in its stored order, as one or two fp32 tiles (576 is 512 + 64), because NVFP4's blocks of 16
pay no heed to rotary pairs. Each feature's partner is loaded a second time, from the cache.

A row that all heads share is loaded in the tile's shape where it is contiguous. That costs no more loads, and spares it
a trip through shared memory into the tile's layout.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.quantise import nvfp4, quantised
from kernelcat.kernels.triton.common.rows import store_columns
from kernelcat.kernels.triton.common.tensors import padded, split_width
from kernelcat.kernels.triton.rope.axes import lane_positions
from kernelcat.kernels.triton.rope.norm import rms_scale
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, constants, next_power_of_2


class Source(NamedTuple):
    """`x` is `(base, token stride, head stride, column stride)`; `bias` and `norm` are `(base, stride)`."""

    x: tl.tuple
    bias: tl.tuple
    norm: tl.tuple


class Rope(NamedTuple):
    """`position` is the token's `(time, height, width)`, each of which is a row of the table."""

    table: tl.tuple
    position: tl.tuple
    axis_map: tl.tuple


@functools.cache
def head_shape(
    heads: int,
    blocks: int,
    dim: int,
    starts: tuple[int, int | None],
    normed: int,
    turn: tuple[int, int, bool],
    page_size: int,
) -> Constants:
    """The argument `H` of these functions, for `blocks` programs a token.

    `starts` is the column of the first head in the projection and in the bias, if any. `normed` counts the features
    under the norm. `turn` is (the first rotated feature, the number of pairs, whether they are NeoX's).
    """
    main, tail = split_width(dim)
    return constants(
        heads=heads,
        rows=next_power_of_2(cdiv(heads, blocks)),
        dim=dim,
        main=padded(main),
        tail=tail and padded(tail),
        start=starts[0],
        biased=starts[1] is not None,
        bias_start=starts[1],
        normed=normed,
        norm_width=padded(normed),
        **dict(zip(("first", "half", "neox"), turn, strict=True)),
        lanes=next_power_of_2(turn[1]),
        end=turn[0] + 2 * turn[1],
        page_size=page_size,
    )


@triton.jit
def _floats(vector: tl.tuple, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    return widen(tl.load(vector[0] + index.to(tl.int64) * vector[1], live, other=0.0), tl.float32)


@triton.jit
def _biased(source: Source, at: tl.tuple, column: tl.tensor, wanted: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """`at` is a token and heads `[rows, 1]`; `column` and `wanted` are `[1, columns]`."""
    token, head = at
    base, token_stride, head_stride, column_stride = source.x
    live = (head < H.heads) & wanted
    x = _floats((base + token * token_stride + head * head_stride, column_stride), column + H.start, live)
    if H.biased:
        x += _floats(source.bias, head * H.dim + column + H.bias_start, live)
    return x


@triton.jit
def _normed(
    source: Source, at: tl.tuple, column: tl.tensor, wanted: tl.tensor, scale: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    x = _biased(source, at, column, wanted, H)
    if H.normed > 0:
        under = column < H.normed
        x = tl.where(under, x * scale * _floats(source.norm, tl.broadcast_to(column, x.shape), wanted & under), x)
    return x


@triton.jit
def _part(
    source: Source,
    at: tl.tuple,
    scale: tl.tensor,
    rope: Rope,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    H: tl.constexpr,
    AXES: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, WIDTH)[None, :] + FIRST
    x = _normed(source, at, column, column < H.dim, scale, H)
    if H.half > 0 and H.first < FIRST + WIDTH and H.end > FIRST:
        turns = (column >= H.first) & (column < H.end)
        if H.neox:
            triggers_next = column < H.first + H.half
            lane = column - tl.where(triggers_next, H.first, H.first + H.half)
        else:
            triggers_next, lane = (column - H.first) & 1 == 0, (column - H.first) >> 1
        if H.neox or H.first % 2:
            reach: tl.constexpr = H.half if H.neox else 1
            partner = _normed(source, at, column + tl.where(triggers_next, reach, -reach), turns, scale, H)
        else:
            even, odd = tl.split(tl.reshape(x, [H.rows, WIDTH // 2, 2]))
            partner = tl.reshape(tl.join(odd, even), [H.rows, WIDTH])
        position = lane_positions(rope.position, rope.axis_map, lane, turns, AXES)
        if H.neox and AXES.rule == "one":
            lane = tl.broadcast_to(lane, x.shape)
        row = rope.table[0] + position.to(tl.int64) * rope.table[1], rope.table[2]
        cos, sin = _floats(row, lane, turns), _floats(row, lane + H.half, turns)
        x = tl.where(turns, x * cos + partner * tl.where(triggers_next, -sin, sin), x)
    return x


@triton.jit
def load_heads(
    source: Source, token: tl.tensor, block: tl.tensor, eps: tl.tensor, rope: Rope, H: tl.constexpr, AXES: tl.constexpr
) -> tl.tuple:
    """A program's share of a token's heads, ready to store: their numbers `[rows, 1]`, and the two tiles."""
    head = (block * H.rows + tl.arange(0, H.rows))[:, None]
    scale = 1.0
    if H.normed > 0:
        column = tl.arange(0, H.norm_width)[None, :]
        x = _biased(source, (token, head), column, column < H.normed, H)
        scale = rms_scale(x * x, eps, H.normed)
    main = _part(source, (token, head), scale, rope, 0, H.main, H, AXES)
    if H.tail > 0:
        return head, main, _part(source, (token, head), scale, rope, H.main, H.tail, H, AXES)
    else:
        return head, main, main


@triton.jit
def _rows(pool: tl.tuple, slot: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """`pool` is `(base, page stride, slot stride, head stride, column stride)`."""
    # Unsigned, since a live slot is never negative and signed division costs more.
    page, place = (slot.to(tl.uint64) // H.page_size).to(tl.int64), (slot.to(tl.uint64) % H.page_size).to(tl.int64)
    return pool[0] + page * pool[1] + place * pool[2] + head * pool[3], pool[4], (slot >= 0) & (head < H.heads)


@triton.jit
def _store_part(
    pool: tl.tuple,
    block_scales: tl.tuple,
    at: tl.tuple,
    x: tl.tensor,
    scale: tl.tensor,
    FIRST: tl.constexpr,
    H: tl.constexpr,
) -> None:
    if block_scales is None:
        store_columns(_rows(pool, at[0], at[1], H), FIRST, H.dim, quantised(x, scale, pool[0].dtype.element_ty))
    else:
        codes, scales = nvfp4(x, scale, block_scales[0].dtype.element_ty)
        store_columns(_rows(pool, at[0], at[1], H), FIRST // 2, H.dim // 2, codes)
        store_columns(_rows(block_scales, at[0], at[1], H), FIRST // 16, H.dim // 16, scales)


@triton.jit
def load_scale(scale: tl.tensor, stride: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """A scale is a number if it has no stride, and otherwise a tensor over the heads."""
    if stride is None:
        return scale
    else:
        return tl.load(scale + head * stride, head < H.heads, other=1.0).to(tl.float32)


@triton.jit
def store_heads(
    pool: tl.tuple, block_scales: tl.tuple, slot: tl.tensor, heads: tl.tuple, scale: tl.tensor, H: tl.constexpr
) -> None:
    _store_part(pool, block_scales, (slot, heads[0]), heads[1], scale, 0, H)
    if H.tail > 0:
        _store_part(pool, block_scales, (slot, heads[0]), heads[2], scale, H.main, H)
