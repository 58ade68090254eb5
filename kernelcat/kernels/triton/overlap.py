"""Hiding a kernel's start behind the end of the one before it (programmatic dependent launch, from sm90 on)."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(OVERLAP: tl.constexpr, leads: tl.tensor = False) -> None:
    """Wait for the previous kernel, if `OVERLAP`, which is also the launch's `launch_pdl`.

    Every program does so before it touches global memory: CUDA promises to show a kernel earlier ones' writes only
    after this wait, so two of our kernels never run side by side, even if neither needs the other's results.

    A kernel that `leads` lets the next one start at once. Others do so by ending: programs that wait beside a long
    kernel crowd onto the SMs with room, and a short call then takes 15% longer.
    """
    if OVERLAP:
        gdc_wait()
        if leads:
            gdc_launch_dependents()
