"""From a tile's scores to its weights, in the prefill kernel's consumers.

Scores come as `core.scores.score` returns them. Each row's sum is kept as `thread_sums`.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.softmax import online_softmax
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.sm90.registers import (
    RESCALE_THRESHOLD,
    any_too_large,
    packed,
    rescaled,
    thread_sums,
)
from kernelcat.kernels.triton.common.lse import NEG_INF, pivot

# If a thread's weights add up to less, each of them fits fp16.
_LARGEST_SUM = tl.constexpr(32000.0)
_LOWEST = tl.constexpr(-3.4e38)


@jit
def all_rescaled(acc: tl.tuple, alpha: tl.tensor) -> tl.tuple:
    return (rescaled(acc[0], alpha), rescaled(acc[1], alpha)) if len(acc) > 1 else (rescaled(acc[0], alpha),)


@jit
def _for_sums(alpha: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return gl.convert_layout(alpha, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@jit
def softmax_step(
    s: tl.tensor, factor: tl.tensor, row_max: tl.tensor, sums: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax` for weights in `DTYPE`."""
    weights, alpha, row_max, _row_sum = online_softmax(row_max, row_max, s, factor, DTYPE, RESCALE_THRESHOLD)
    return weights, alpha, row_max, sums * _for_sums(alpha, sums) + thread_sums(weights)


@jit
def _weigh(s: tl.tensor, factor: tl.tensor, shift: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    weights = gl.exp2(gl.fma(s, factor[:, None], -shift[:, None]))
    return packed(weights, DTYPE), thread_sums(weights)


@jit
def speculative_step(
    s: tl.tensor, factor: tl.tensor, acc: tl.tuple, row_max: tl.tensor, sums: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tensor, tl.tensor]:
    """Returns the `packed` weights, and the new `acc`, `row_max` and `sums`.

    It takes `row_max` to be still near enough, and learns from the weights' sums whether it was. That spares finding
    the tile's maxima, which is a third of the softmax's time. If it was not, the warp weighs the tile again. Only the
    rows that failed then get a new `row_max`, so a row's bits do not depend on the others.
    """
    # A row that has seen no key fails as soon as it sees one.
    weights, more = _weigh(s, factor, gl.maximum(row_max, _LOWEST), DTYPE)
    if any_too_large(more, _LARGEST_SUM):
        failed = gl.max(gl.where(more < _LARGEST_SUM, 0, 1), 1) != 0
        nothing = gl.full([64], NEG_INF, gl.float32, row_max.type.layout)
        own = online_softmax(nothing, row_max, s, factor, DTYPE, RESCALE_THRESHOLD)[2]
        failed = gl.convert_layout(failed, row_max.type.layout, assert_trivial=True)
        higher = gl.where(failed, gl.maximum(row_max, own), row_max)
        alpha, row_max = gl.exp2(row_max - pivot(higher)), higher
        acc, sums = all_rescaled(acc, alpha), sums * _for_sums(alpha, sums)
        weights, more = _weigh(s, factor, pivot(higher), DTYPE)
    return weights, acc, row_max, sums + more
