"""Reading NVFP4: e2m1 codes, two to a byte with the even element in the low nibble, and an e4m3 scale for each 16."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY, untraced
from kernelcat.kernels.triton.common.fp8 import widen

BLOCK = tl.constexpr(16)

# Four bytes become four pairs of fp16, in a third of the instructions that `e2m1` takes. Only the high byte of such an
# fp16 is set, so `prmt` can look four of them up at once, in a table of the eight sizes.
_EIGHT_CODES = tl.constexpr("""{
    .reg .b32 sizes, even, signs, four;
    and.b32 sizes, $4, 0x77777777;
    shl.b32 even, $4, 4;
    prmt.b32 four, 0x3E3C3800, 0x46444240, sizes;
    prmt.b32 signs, even, $4, 0x5140;
    lop3.b32 four, four, signs, 0x80808080, 0xF8;
    prmt.b32 signs, even, $4, 0x7362;
    prmt.b32 $0, four, 0, 0x1404;
    prmt.b32 $1, four, 0, 0x3424;
    shr.u32 sizes, sizes, 16;
    prmt.b32 four, 0x3E3C3800, 0x46444240, sizes;
    lop3.b32 four, four, signs, 0x80808080, 0xF8;
    prmt.b32 $2, four, 0, 0x1404;
    prmt.b32 $3, four, 0, 0x3424;
}""")


@triton.jit
def e2m1(code: tl.tensor) -> tl.tensor:
    """The fp16 values of the codes in the low nibbles."""
    # Moved into an fp16's fields, the bits are the value times 2^-14, subnormals included.
    bits = code.to(tl.uint16)
    return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def decode(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Bytes `[rows, W / 2]` times their block scales `[rows, W / 16]`, in fp16, which holds every such product."""
    if HAS_ASSEMBLY:
        words = tl.inline_asm_elementwise(_EIGHT_CODES, "=r,=r,=r,=r,r", [pairs], tl.int32, is_pure=True, pack=4)
        both = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    else:
        both = tl.join(e2m1(pairs), e2m1(pairs >> 4))
    values = tl.reshape(both, [scales.shape[0], scales.shape[1], BLOCK]) * widen(scales, tl.float16)[:, :, None]
    return untraced(tl.reshape(values, [pairs.shape[0], 2 * pairs.shape[1]]))
