"""Checks on the slots of a state pool."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import fail


def check_distinct(name: str, *slots: Tensor) -> None:
    """Check that no slot is written twice. Negative ones are not written at all."""
    written = torch.cat([part[part >= 0].long() for part in slots])
    values, counts = written.unique(return_counts=True)
    if len(values) < len(written):
        fail(name, "distinct slots to write", f"slot {int(values[counts.argmax()])} more than once")
