"""Checking the slots that a kernel is to write. A negative slot is padding, and is skipped without a report."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import fault_if


@triton.jit
def checked_slots(slot: tl.tensor, capacity: tl.tensor, ROLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The slots as int64, with -1 for those from `capacity` on, and their faults."""
    slot = slot.to(tl.int64)
    beyond = slot >= capacity
    return tl.where(beyond, -1, slot), fault_if(beyond, ROLE)
