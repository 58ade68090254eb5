"""The LSE merge, for every kernel that combines partial attention results.

A part is an output with the natural log of its softmax denominator. An empty part has the LSE -inf, and its output
may hold anything.
"""

from __future__ import annotations

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def canonical(lse: tl.tensor) -> tl.tensor:
    """FlashAttention marks an empty part with +inf."""
    return tl.where(lse == float("inf"), NEG_INF, lse)


@triton.jit
def pivot(top: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating: the maximum, or 0 where that would give -inf - -inf."""
    return tl.where(top == NEG_INF, 0.0, top)


@triton.jit
def reciprocal(mass: tl.tensor) -> tl.tensor:
    """1 / mass, or 0 where there is nothing to normalise."""
    return tl.where(mass == 0, 0.0, 1.0 / mass)


@triton.jit
def weighted(output: tl.tensor, lse: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Rows of `output` times their weights, with an empty part's rows taken as 0."""
    return tl.where(tl.expand_dims(lse == NEG_INF, -1), 0.0, output) * tl.expand_dims(weight, -1)


@triton.jit
def merge_two(a: tl.tensor, a_lse: tl.tensor, b: tl.tensor, b_lse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge fp32 outputs `[rows, D]` with LSEs `[rows]`, row by row."""
    top = pivot(tl.maximum(a_lse, b_lse))
    a_mass, b_mass = tl.exp(a_lse - top), tl.exp(b_lse - top)
    scale = reciprocal(a_mass + b_mass)
    return weighted(a, a_lse, a_mass * scale) + weighted(b, b_lse, b_mass * scale), top + tl.log(a_mass + b_mass)


@triton.jit
def merge_rows(outputs: tl.tensor, lses: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge the parts `[N, D]` of one query, with LSEs `[N]`, into `[1, D]` and `[1]`."""
    top = pivot(tl.max(lses, 0, keep_dims=True))
    masses = tl.exp(lses - top)
    total = tl.sum(masses, 0, keep_dims=True)
    return tl.sum(weighted(outputs, lses, masses * reciprocal(total)), 0, keep_dims=True), top + tl.log(total)


@triton.jit
def merge_tiles(parts: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Merge any number of pairs like those of `merge_two`, in one step."""
    top = parts[0][1]
    for i in tl.static_range(1, len(parts)):
        top = tl.maximum(top, parts[i][1])
    top, values, total = pivot(top), tl.zeros_like(parts[0][0]), tl.zeros_like(top)
    for i in tl.static_range(len(parts)):
        output, lse = parts[i]
        values, total = values + weighted(output, lse, tl.exp(lse - top)), total + tl.exp(lse - top)
    return values * reciprocal(total)[:, None], top + tl.log(total)
