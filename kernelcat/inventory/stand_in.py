"""Letting this machine's GPU stand in for an older card: its selection, tiles, shared-memory limit and PTX."""

from __future__ import annotations

import functools

import torch

from kernelcat.compat import gpus
from kernelcat.ops.common.catalog import describe
from kernelcat.registry.device import Device
from kernelcat.registry.errors import cause
from kernelcat.verification.machine import local_device

# From here on, Triton writes PTX for targets such as sm_90a, which no other generation runs.
_FIRST_SPECIFIC = (9, 0)


def refusal(real: Device, other: Device) -> str | None:
    """Why `real` cannot run the code of `other`, or None if it can."""
    if not real.sm:
        return "that needs an NVIDIA GPU"
    if not other.sm:
        return "an NVIDIA GPU runs only NVIDIA's code"
    if other.sm == real.sm:
        return "it is such a card itself, so leave out --as"
    if other.sm > real.sm:
        return f"it lacks the instructions of {other.card}, which is newer"
    if other.sm >= _FIRST_SPECIFIC:
        return f"the code for {other.card} has instructions that only that generation runs"
    if other.shared_bytes > real.shared_bytes:
        return f"it has {real.shared_bytes} bytes of shared memory, and {other.card} has {other.shared_bytes}"
    return None


@functools.cache
def stand_in_for(other: Device) -> Device:
    """Make the GPU pose as `other` for the rest of the process, and return what it really is. Raises ValueError.

    Only Triton's kernels follow. PyTorch and FlashInfer go on running this card's own code.
    """
    real = describe(torch.device(local_device()))
    start = f"{real} cannot stand in for {other.card or other}"
    if reason := refusal(real, other):
        raise ValueError(f"{start}: {reason}")
    try:
        from kernelcat.kernels.triton import INTERPRETED
        from kernelcat.kernels.triton.compat import posing
    except ImportError as error:
        raise ValueError(f"{start} without Triton: {cause(error)}") from None
    if INTERPRETED:
        raise ValueError(f"{start} under TRITON_INTERPRET=1")
    if posing.has_met_the_card():
        raise ValueError(f"{start}: Triton has already used the GPU in this process")
    assert other.sm
    posing.pose_as(10 * other.sm[0] + other.sm[1], other.shared_bytes)
    gpus.report_as(other.sm, other.shared_bytes)
    describe.cache_clear()
    return real
