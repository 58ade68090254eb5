"""Our Triton kernels and their launchers."""

import triton

from kernelcat.kernels.triton.cache_keys import make_independent_of_addresses, make_independent_of_order

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from kernelcat.kernels.triton.interpreter import repair

    repair()
else:
    make_independent_of_order()
    make_independent_of_addresses()
