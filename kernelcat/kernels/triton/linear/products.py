"""Matrix products on 16-bit tensor cores that keep the precision and the range of wider inputs.

An fp32 operand is cut into a high and a low piece, and the three products that matter are summed. They cost half as
much again as one in tf32, and give 16 bits from bf16 pieces or 22 from fp16 ones, against tf32's 11.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _cut(x: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """Rounds on the bits, since a conversion that is followed by its reverse runs at a quarter of the rate."""
    wide = x.to(tl.float32)
    STEP: tl.constexpr = 1 << (23 - PIECE.fp_mantissa_width)
    high = ((wide.to(tl.int32, bitcast=True) + STEP // 2) & -STEP).to(tl.float32, bitcast=True)
    return high.to(PIECE), (wide - high).to(PIECE)


@triton.jit
def _in_pieces(a: tl.tensor, b: tl.tensor, total: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    a_high, a_low = _cut(a, PIECE)
    b_high, b_low = _cut(b, PIECE)
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high, total)))


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, accurate enough for inputs of `DTYPE`. A state would not fit in fp16, so that is cut too."""
    if DTYPE.is_bf16():
        total = tl.dot(a.to(DTYPE), b.to(DTYPE), total)
    else:
        total = _in_pieces(a, b, total, tl.bfloat16)
    return total


@triton.jit
def bounded(rows: tl.tensor) -> tl.tuple:
    """Rows within fp16's range, and the factor that restores them."""
    if rows.dtype.is_fp32():
        size = tl.maximum(tl.max(tl.abs(rows), 1, keep_dims=True), 1e-30)
        rows *= 1 / size
    else:
        size = 1.0
    return rows, size


@triton.jit
def attend(queries: tl.tensor, keys: tl.tensor, values: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + (queries @ keysᵀ * weights) @ values`, for `bounded` queries.

    Scores get the finer pieces: one that nearly cancels may be all there is to a row of output.
    """
    if queries.dtype.is_fp32():
        keys, size = bounded(keys)
        scores = _in_pieces(queries, tl.trans(keys), tl.zeros(weights.shape, tl.float32), tl.float16)
        values *= size
    else:
        scores = tl.dot(queries, tl.trans(keys))
    return product(scores * weights, values, total, queries.dtype)
