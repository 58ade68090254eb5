"""Reading NVFP4: e2m1 codes, two to a byte with the even element in the low nibble, and an e4m3 scale for each 16."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.fp8 import widen

BLOCK = tl.constexpr(16)


@triton.jit
def e2m1(code: tl.tensor) -> tl.tensor:
    """The fp16 values of the codes in the low nibbles."""
    # Moved into an fp16's fields, the bits are the value times 2^-14, subnormals included.
    bits = code.to(tl.uint16)
    return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def decode(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Bytes `[rows, W / 2]` times their block scales `[rows, W / 16]`, in fp16, which holds every such product."""
    values = tl.reshape(tl.join(e2m1(pairs), e2m1(pairs >> 4)), [scales.shape[0], scales.shape[1], BLOCK])
    return tl.reshape(values * widen(scales, tl.float16)[:, :, None], [pairs.shape[0], 2 * pairs.shape[1]])
