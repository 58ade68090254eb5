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
def pivot(largest: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating: the maximum, or 0 where that would give -inf - -inf."""
    return tl.where(largest == NEG_INF, 0.0, largest)


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """1 / total, or 0 where there is nothing to normalise."""
    return tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit
def weighted(output: tl.tensor, lse: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Rows of `output` times their weights, with an empty part's rows taken as 0."""
    return tl.where(tl.expand_dims(lse == NEG_INF, -1), 0.0, output) * tl.expand_dims(weight, -1)


@triton.jit
def merge_two(a: tl.tensor, a_lse: tl.tensor, b: tl.tensor, b_lse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge fp32 outputs `[rows, D]` with LSEs `[rows]`, row by row."""
    largest = pivot(tl.maximum(a_lse, b_lse))
    a_weight, b_weight = tl.exp(a_lse - largest), tl.exp(b_lse - largest)
    scale = reciprocal(a_weight + b_weight)
    return weighted(a, a_lse, a_weight * scale) + weighted(b, b_lse, b_weight * scale), largest + tl.log(
        a_weight + b_weight
    )


@triton.jit
def merge_rows(outputs: tl.tensor, lses: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge the parts `[N, D]` of one query, with LSEs `[N]`, into `[1, D]` and `[1]`."""
    largest = pivot(tl.max(lses, 0, keep_dims=True))
    weights = tl.exp(lses - largest)
    total = tl.sum(weights, 0, keep_dims=True)
    return tl.sum(weighted(outputs, lses, weights * reciprocal(total)), 0, keep_dims=True), largest + tl.log(total)


@triton.jit
def merge_tiles(parts: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Merge any number of pairs like those of `merge_two`, in one step."""
    largest = parts[0][1]
    for i in tl.static_range(1, len(parts)):
        largest = tl.maximum(largest, parts[i][1])
    largest, values, total = pivot(largest), tl.zeros_like(parts[0][0]), tl.zeros_like(largest)
    for i in tl.static_range(len(parts)):
        output, lse = parts[i]
        values, total = values + weighted(output, lse, tl.exp(lse - largest)), total + tl.exp(lse - largest)
    return values * reciprocal(total)[:, None], largest + tl.log(total)
