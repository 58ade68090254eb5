"""Whether a peer computed what we did."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch

from benchmarks.results import NO_RESULT
from kernelcat.ops.common.dtypes import FP8
from kernelcat.verification.compare import relative_error, tolerance_for

# Both sides carry rounding errors, and the worst of up to a million rows decides.
_SLACK = 4
# Peers may multiply fp32 inputs in tf32.
_TF32_TOLERANCE = 1e-2
# On an fp8 cache SGLang also rounds queries and softmax weights to fp8.
_FP8_TOLERANCE = 0.15


def _error(theirs: Any, ours: Any) -> float:
    if not isinstance(ours, torch.Tensor):
        return 0.0 if not isinstance(theirs, torch.Tensor) and theirs == ours else math.inf
    if not isinstance(theirs, torch.Tensor) or theirs.numel() != ours.numel():
        return math.inf
    return relative_error(theirs.to(ours.device).reshape(ours.shape), ours)


def compare(theirs: dict[str, Any], ours: dict[str, Any], inputs: Collection[torch.dtype]) -> tuple[float | None, str]:
    """The largest relative error of the results that both name (None if infinite), and which of them differ."""
    errors = {name: _error(theirs[name], ours[name]) for name in ours if name in theirs}
    if not errors:
        return None, NO_RESULT
    faults = []
    for name, error in errors.items():
        tolerance = 0.0
        if isinstance(ours[name], torch.Tensor) and (ours[name].is_floating_point() or ours[name].is_complex()):
            least = _FP8_TOLERANCE if {*FP8} & {*inputs} else _TF32_TOLERANCE
            tolerance = max(_SLACK * tolerance_for(ours[name].dtype, inputs), least)
        if error > tolerance:
            faults.append(f"{name} differs " + (f"by {error:.1e}" if error < math.inf else "in size, NaNs or zeros"))
    worst = max(errors.values())
    return worst if worst < math.inf else None, "; ".join(faults)
