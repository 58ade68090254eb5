"""Our Triton kernels and their launchers."""

import triton

from kernelcat.kernels.triton import compat

INTERPRETED: bool = triton.knobs.runtime.interpret

compat.apply()
