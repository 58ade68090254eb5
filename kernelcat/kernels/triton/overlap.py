"""Hiding a kernel's start behind the end of the one before it (programmatic dependent launch, from sm90 on).

Each function does nothing unless `OVERLAP`, which is also the launch's `launch_pdl`.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(OVERLAP: tl.constexpr, leads: tl.tensor = False) -> None:
    """Wait for the previous kernel. Every program does so, or calls `accompany`, before it touches global memory.

    A kernel that `leads` lets the next one start at once. Others do so by ending: programs that wait beside a long
    kernel crowd onto the SMs with room, and a short call then takes 15% longer.
    """
    if OVERLAP:
        gdc_wait()
        if leads:
            gdc_launch_dependents()


@triton.jit
def accompany(OVERLAP: tl.constexpr, beside: tl.tensor) -> None:
    """`follow`, or run `beside` a kernel that leads and whose results are not needed. End with `outlast`.

    All that came before the leader is finished by then. The fence drops what this SM has cached of older values.
    """
    if OVERLAP:
        if beside:
            tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
        else:
            gdc_wait()


@triton.jit
def outlast(OVERLAP: tl.constexpr) -> None:
    """Do not end before the previous kernel does, since the next one waits for this one alone."""
    if tl.program_id(0) == tl.num_programs(0) - 1:
        follow(OVERLAP)
