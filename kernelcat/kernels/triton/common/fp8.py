"""Reading and writing e4m3 on every card. Before sm89 Triton has no such type, so the kernels handle its bytes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY
from kernelcat.kernels.triton.runtime.hardware import Gpu

# The conversion instruction has an eighth of the usual rate. As the low byte of the fp16 1024, x + 128 counts in ones.
_FOUR_INT8 = tl.constexpr("""{
    .reg .b32 raised, offset;
    xor.b32 raised, $2, 0x80808080;
    mov.b32 offset, 0x64806480;
    prmt.b32 $0, raised, 0x64, 0x4140;
    prmt.b32 $1, raised, 0x64, 0x4342;
    sub.f16x2 $0, $0, offset;
    sub.f16x2 $1, $1, offset;
}""")
# Moved into an fp16's fields, the bits of an e4m3 number are its value times 2^-8, subnormals included. Only NaN's size
# carries into a byte's top bit when 1 is added, and that bit completes the fp16's exponent. The selectors from 0xC on
# fill a byte with an element's sign.
_FOUR_E4M3 = tl.constexpr("""{
    .reg .b32 sizes, codes, gain;
    and.b32 sizes, $2, 0x7F7F7F7F;
    add.u32 codes, sizes, 0x01010101;
    and.b32 codes, codes, 0x80808080;
    or.b32 codes, codes, sizes;
    mov.b32 gain, 0x5C005C00;
    prmt.b32 $0, codes, $2, 0xD1C0;
    prmt.b32 $1, codes, $2, 0xF3E2;
    shl.b32 $0, $0, 7;
    shl.b32 $1, $1, 7;
    and.b32 $0, $0, 0xFF80FF80;
    and.b32 $1, $1, 0xFF80FF80;
    mul.f16x2 $0, $0, gain;
    mul.f16x2 $1, $1, gain;
}""")


def storage(tensor: torch.Tensor, gpu: Gpu) -> torch.Tensor:
    """`tensor` as this card's kernels take it. `widen` and `narrow` read a uint8 tile as e4m3."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn and not gpu.has_e4m3 else tensor


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert a loaded tile of any float type, of int8, or of e4m3 bytes, to `dtype`."""
    if x.dtype == dtype:
        return x
    elif HAS_ASSEMBLY and x.dtype == tl.uint8 and x.numel >= 4:
        return tl.inline_asm_elementwise(_FOUR_E4M3, "=r,=r,r", [x], tl.float16, is_pure=True, pack=4).to(dtype)
    elif x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), half).to(dtype)
    elif HAS_ASSEMBLY and x.dtype == tl.int8:
        return tl.inline_asm_elementwise(_FOUR_INT8, "=r,=r,r", [x], tl.float16, is_pure=True, pack=4).to(dtype)
    elif x.dtype.is_fp8():
        return x.to(tl.float16).to(dtype)
    else:
        return x.to(dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest `dtype`, ties to even, saturating in fp8. uint8 stands for e4m3."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Below 2^-6 the step is 2^-9, which is one unit in the last place of 2^14.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    elif dtype == tl.float8e5:
        # Before sm89 Triton's own conversion rounds ties away from zero and overflows to infinity.
        size = tl.minimum(tl.abs(x), 57344.0)
        binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, 113 << 23)
        # A number whose last place is e5m2's step at this size. The rounded value is then the top byte of its fp16.
        offset = (binade + (21 << 23)).to(tl.float32, bitcast=True)
        code = ((size + offset) - offset).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) >> 8
        code = tl.where(x != x, 0x7F, code) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)
        return code.to(tl.uint8).to(dtype, bitcast=True)
    else:
        return x.to(dtype)
