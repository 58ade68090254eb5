"""Inline PTX, which Triton's interpreter and AMD's cards lack."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.runtime.amd import OnNvidia

HAS_ASSEMBLY = OnNvidia()


@triton.jit
def untraced(x: tl.tensor) -> tl.tensor:
    """A 16-bit or 32-bit `x`, by way of an instruction that Triton cannot see through.

    Triton lays out a matrix operand for the narrowest load that it can trace it to, and a layout for bytes cannot use
    the instructions that move and transpose 16-bit tiles. Past a `join` it takes bytes for nibbles, whose layout spans
    32 columns: a product over only 16 then comes out wrong.
    """
    if HAS_ASSEMBLY:
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=PACK)
    return x
