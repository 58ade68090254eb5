"""Our Triton kernels and their launchers."""

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from kernelcat.kernels.triton.interpreter import repair

    repair()
