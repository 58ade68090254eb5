"""Matrix products on bf16 tensor cores that keep the precision and the range of wider inputs.

An fp32 operand is cut into bf16 pieces of 8 bits each, and the products that matter are summed. Three of them cost
half as much again as one in tf32, and are a hundred times as accurate.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _cut(x: tl.tensor) -> tl.tuple:
    """The nearest bf16, and the rest in fp32. On the bits, since a conversion and its reverse run at a quarter rate."""
    wide = x.to(tl.float32)
    bits = wide.to(tl.uint32, bitcast=True) + 0x8000
    piece = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return piece, wide - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, accurate enough for inputs of `DTYPE`. A state would not fit in fp16, so that is cut too."""
    if DTYPE.is_bf16():
        total = tl.dot(a.to(DTYPE), b.to(DTYPE), total)
    else:
        a_high, a_rest = _cut(a)
        b_high, b_rest = _cut(b)
        a_low, b_low = a_rest.to(tl.bfloat16), b_rest.to(tl.bfloat16)
        total = tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high, total)))
    return total


@triton.jit
def scores(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`queries @ keysᵀ` to fp32's precision: one score that nearly cancels may be all there is to a row of output."""
    if queries.dtype == tl.float32:
        q_high, q_rest = _cut(queries)
        q_middle, q_low = _cut(q_rest)
        k_high, k_rest = _cut(keys)
        k_middle, k_low = _cut(k_rest)
        q_low, k_low = q_low.to(tl.bfloat16), k_low.to(tl.bfloat16)
        total = tl.dot(q_low, tl.trans(k_high))
        total = tl.dot(q_high, tl.trans(k_low), total)
        total = tl.dot(q_middle, tl.trans(k_middle), total)
        total = tl.dot(q_middle, tl.trans(k_high), total)
        total = tl.dot(q_high, tl.trans(k_middle), total)
        total = tl.dot(q_high, tl.trans(k_high), total)
    else:
        total = tl.dot(queries, tl.trans(keys))
    return total
