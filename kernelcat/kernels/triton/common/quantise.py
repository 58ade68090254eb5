"""Rounding fp32 tiles into a cache's or an output's format, where value = stored * scale."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.fp8 import narrow, widen


@triton.jit
def _divided(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    # Triton's `/` may be off in the last place, which would decide the many exact ties of coarse formats at random.
    x, divisor = tl.broadcast(x, tl.cast(divisor, tl.float32))
    return tl.div_rn(x, divisor)


@triton.jit
def quantised(x: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x / scale` rounded to the nearest `dtype`, ties to even, saturating in 8 bits. `scale` may be None."""
    if scale is not None:
        x = _divided(x, scale)
    if dtype == tl.int8:
        # Added to 1.5 * 2^23, a number is rounded to an integer, whose two's complement is then the low byte.
        x = tl.where(x != x, 0.0, tl.minimum(tl.maximum(x, -128.0), 127.0))
        return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return narrow(x, dtype)


@triton.jit
def nvfp4(x: tl.tensor, scale: tl.tensor, SCALES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x [rows, W]` as e2m1 codes `[rows, W / 2]`, the even feature in the low bits, and block scales `[rows, W / 16]`.

    `SCALES` is e4m3 as the card has it (see `fp8.storage`).
    """
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    if scale is not None:
        x = _divided(x, scale)
    blocks = tl.reshape(x, [rows, width // 16, 16])
    scales = narrow(_divided(tl.max(tl.abs(blocks), 2), 6.0), SCALES)
    step, size = widen(scales, tl.float32)[:, :, None], tl.abs(blocks)
    # Each midpoint times an e4m3 number is exact, so this needs no division. A tie goes to the even code.
    code = (size > 0.25 * step).to(tl.int32) + (size >= 0.75 * step) + (size > 1.25 * step) + (size >= 1.75 * step)
    code += (size > 2.5 * step).to(tl.int32) + (size >= 3.5 * step) + (size > 5.0 * step)
    code = tl.where(step > 0, code + tl.where((blocks < 0) & (code > 0), 8, 0), 0)
    low, high = tl.split(tl.reshape(code, [rows, width // 2, 2]))
    return (low + 16 * high).to(tl.uint8), scales
