"""The sigmoid of the recurrent layers' activations and gates."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.linear.addressing import LOG2_E


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """In half the instructions of `tl.sigmoid`, whose exponential and division both take care of subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root
