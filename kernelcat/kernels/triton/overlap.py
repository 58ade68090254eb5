"""Hiding a kernel's start behind the end of the one before it (programmatic dependent launch, from sm90 on)."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(OVERLAP: tl.constexpr, BRIEF: tl.constexpr = False) -> None:
    """Wait for the previous kernel. With `launch_pdl=OVERLAP`, every program does so before it touches global memory.

    A `BRIEF` kernel lets the next one start at once. Others do so by ending: programs that wait beside a long kernel
    crowd onto the SMs with room, and a short call then takes 15% longer.
    """
    if OVERLAP:
        gdc_wait()
        if BRIEF:
            gdc_launch_dependents()
