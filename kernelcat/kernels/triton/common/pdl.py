"""Hiding a kernel's start behind the end of the one before it (programmatic dependent launch, from sm90 on)."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous(PDL: tl.constexpr, triggers_next: tl.tensor = False) -> None:
    """Wait for the previous kernel, if `PDL`, which is also the launch's `launch_pdl`.

    Every program does so before it touches global memory: CUDA promises to show a kernel earlier ones' writes only
    after this wait, so two of our kernels never run side by side, even if neither needs the other's results.

    With `triggers_next`, the next kernel may start at once. Otherwise it starts as this one ends: programs that wait
    beside a long kernel crowd onto the SMs with room, and a short call then takes 15% longer.
    """
    if PDL:
        gdc_wait()
        if triggers_next:
            gdc_launch_dependents()
