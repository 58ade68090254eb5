"""The steps of the softmax that both MLA kernels take, with the same bits in the layouts of either."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.sm90.registers import RESCALE_THRESHOLD


@jit
def weigh(
    row_max: tl.tensor, row_sum: tl.tensor, s: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """`online_softmax`. In the batch-invariant mode, a row's weights are added in one order whatever their layout."""
    weights, alpha, row_max, new_sum = online_softmax(row_max, row_sum, s, factor, DTYPE, RESCALE_THRESHOLD)
    if C.invariant:
        # In pairs, and first those that a product leaves in one thread.
        sums = gl.sum(weights.reshape([s.shape[0], 2, 2, 2, 2, 2, 2]), 6)
        sums = gl.sum(gl.sum(gl.sum(gl.sum(gl.sum(sums, 3), 2), 1), 2), 1)
        new_sum = tl.fma(row_sum, alpha, gl.convert_layout(sums, row_sum.type.layout, assert_trivial=True))
    return weights, alpha, row_max, new_sum


@jit
def row_factors(row_max: tl.tensor, row_sum: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What normalises each row's sum of values, and its LSE."""
    factors, lse = normalise(State((gl.zeros_like(row_sum) + 1)[:, None], row_max, row_sum))
    return gl.sum(factors, 1), lse
