"""Matrix products on bf16 tensor cores that keep the precision and the range of wider inputs.

An fp32 operand is cut into bf16 pieces of 8 bits each, and the products that matter are summed. Three of them cost
half as much again as one in tf32, and are a hundred times as accurate.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _cut(x: tl.tensor) -> tl.tuple:
    piece = x.to(tl.bfloat16)
    return piece, x.to(tl.float32) - piece.to(tl.float32)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, accurate enough for inputs of `DTYPE`. A state would not fit in fp16, so that is cut too."""
    a_high, a_rest = _cut(a)
    b_high, b_rest = _cut(b)
    if not DTYPE.is_bf16():
        total = tl.dot(a_rest.to(tl.bfloat16), b_high, total)
        total = tl.dot(a_high, b_rest.to(tl.bfloat16), total)
    return tl.dot(a_high, b_high, total)


@triton.jit
def scores(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`queries @ keysᵀ` to fp32's precision: one score that nearly cancels may be all there is to a row of output."""
    if queries.dtype == tl.float32:
        q_high, q_rest = _cut(queries)
        q_middle, q_low = _cut(q_rest)
        k_high, k_rest = _cut(keys)
        k_middle, k_low = _cut(k_rest)
        total = tl.dot(q_low.to(tl.bfloat16), tl.trans(k_high))
        total = tl.dot(q_high, tl.trans(k_low.to(tl.bfloat16)), total)
        total = tl.dot(q_middle, tl.trans(k_middle), total)
        total = tl.dot(q_middle, tl.trans(k_high), total)
        total = tl.dot(q_high, tl.trans(k_middle), total)
        total = tl.dot(q_high, tl.trans(k_high), total)
    else:
        total = tl.dot(queries, tl.trans(keys))
    return total
