"""Our patches of Triton, and our ways round its faults. `kernelcat.compat.patches` says which versions need each."""

import triton

from kernelcat.compat.patches import PATCHES, TESTED_TRITON, is_within

IS_TESTED = is_within(triton.__version__, TESTED_TRITON)


def needs(patch: str) -> bool:
    return PATCHES[patch].applies_to(triton.__version__)


def apply() -> None:
    """Patch the interpreter or the compiler, whichever this process uses."""
    if triton.knobs.runtime.interpret:
        from kernelcat.kernels.triton.compat.interpreter import REPAIRS
    else:
        from kernelcat.kernels.triton.compat.cache_keys import REPAIRS
    for patch, repair in REPAIRS.items():
        if needs(patch):
            repair()
