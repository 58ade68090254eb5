"""The MLA kernels' partial results, which are kept in 16 bits, and the arithmetic that merges them.

In fp32, one partial result of 64 rows is larger than three tiles of fp8 keys, and writing and reading them back would
take much of a call's time. So the left and the right half of a row each have a *place*, with their values in fp16
and two numbers in fp32: the LSE, and the `unit` that multiplies the values. The unit keeps any values within the range
of fp16, so the rounding is eight times finer than that of a result in bf16.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.common.lse import NEG_INF, pivot, reciprocal

# The two numbers of a place that holds nothing: the LSE -inf and the unit 0.
_EMPTY = tl.constexpr(0xFF800000)


class Partials(NamedTuple):
    """Pointers to all places' values, and to their pairs of numbers."""

    base: tl.tensor
    numbers: tl.tensor


class Running(NamedTuple):
    """The results that have been folded so far: their largest LSE, and their sums with weights relative to that."""

    sums: tl.tensor
    largest: tl.tensor
    total: tl.tensor


def words_of(places: int, v_tile: int) -> int:
    return places * (v_tile // 4 + 2)


@triton.constexpr_function
def merging_layout(warps: int, width: int, run: int) -> object:
    """Each thread has a `run` of consecutive columns, and no row leaves its warp."""
    lanes = min(width // run, 32)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps, 1], [1, 0])


@jit
def partials_at(base: tl.tensor, places: tl.tensor, C: tl.constexpr) -> Partials:
    numbers = base + places.to(gl.int64) * (C.v_tile // 4)
    return Partials(base.to(gl.pointer_type(gl.float16)), numbers.to(gl.pointer_type(gl.int64)))


@jit
def values_at(partials: Partials, place: tl.tensor, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Columns past the left half run on into the next place."""
    return (partials.base + place.to(gl.int64) * (C.v_tile // 2))[:, None] + column[None, :]


@jit
def store_numbers(partials: Partials, place: tl.tensor, live: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    low, high = first.to(gl.uint32, bitcast=True).to(gl.int64), second.to(gl.uint32, bitcast=True).to(gl.int64)
    gl.store(partials.numbers + place, high << 32 | low, live)


@jit
def _unpaired(pair: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return pair.to(gl.int32).to(gl.float32, bitcast=True), (pair >> 32).to(gl.int32).to(gl.float32, bitcast=True)


@jit
def load_partial(partials: Partials, place: tl.tensor, live: tl.tensor, column: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For `fold`. Where `live` is false, it is an empty result."""
    values = gl.load(values_at(partials, place, column, C), live[:, None], 0.0)
    return values, gl.load(partials.numbers + place, live, _EMPTY)


@jit
def _sums_at(partials: Partials, place: tl.tensor, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (partials.base.to(gl.pointer_type(gl.float32)) + place.to(gl.int64) * (C.v_tile // 4))[:, None] + column[
        None, :
    ]


@jit
def load_running(partials: Partials, place: tl.tensor, live: tl.tensor, column: tl.tensor, C: tl.constexpr) -> Running:
    """A running result stays in fp32, and so takes two places. Where `live` is false, nothing has been folded."""
    largest, total = _unpaired(gl.load(partials.numbers + place, live, _EMPTY))
    return Running(gl.load(_sums_at(partials, place, column, C), live[:, None], 0.0), largest, total)


@jit
def store_running(
    partials: Partials, place: tl.tensor, live: tl.tensor, column: tl.tensor, running: Running, C: tl.constexpr
) -> None:
    gl.store(_sums_at(partials, place, column, C), running.sums, live[:, None])
    store_numbers(partials, place, live, running.largest, running.total)


@jit
def fold(running: Running, partial: tl.tuple) -> Running:
    """Add the next partial result, leaving the compiler no choice of roundings. An empty one changes nothing."""
    lse, unit = _unpaired(partial[1])
    largest = gl.maximum(running.largest, lse)
    kept, weight = tl.exp(running.largest - pivot(largest)), tl.exp(lse - pivot(largest))
    sums = tl.fma(running.sums, kept[:, None], partial[0].to(gl.float32) * (weight * unit)[:, None])
    return Running(sums, largest, tl.fma(running.total, kept, weight))


@jit
def nothing_folded(ROWS: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr) -> Running:
    zeros = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
    return Running(gl.zeros([ROWS, WIDTH], gl.float32, LAYOUT), zeros + NEG_INF, zeros)


@jit
def finished(running: Running) -> tuple[tl.tensor, tl.tensor]:
    """The output and the LSE."""
    return running.sums * reciprocal(running.total)[:, None], running.largest + tl.log(running.total)
