"""The softplus from which recurrent layers get their rates of decay."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.linear.addressing import LOG2_E


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Computed as log(1 + exp(x)), it would lose the slow decays, whose errors add up over a long context."""
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    # log(1 + small) / small, interpolated at Chebyshev's nodes in [0, 1]. The relative error is below 3e-7.
    ratio = 0.17687477 + small * (-0.10685003 + small * (0.0434939 + small * -0.0083711525))
    ratio = 0.99999978 + small * (-0.49997175 + small * (0.33271928 + small * (-0.24474774 + small * ratio)))
    return tl.maximum(x, 0.0) + small * ratio


@triton.jit
def rough_softplus2(x: tl.tensor) -> tl.tensor:
    """log2(1 + 2^x), in the same way but with a relative error of up to 7e-5, for results that go into 16 bits."""
    small = tl.exp2(tl.abs(x) * -1.0)
    ratio = 1.4426039 + small * (-0.71671466 + small * (0.44059903 + small * (-0.22510303 + small * 0.05866494)))
    return tl.maximum(x, 0.0) + small * ratio
