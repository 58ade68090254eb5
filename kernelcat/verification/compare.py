"""When two results count as equal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

# The relative error allowed in each row (the last axis), against the float64 answer rounded once. One step in the
# last place of bf16 is up to 7.8e-3, and of fp16 9.8e-4. In fp8 only a few elements of a row may fall the other way.
TOLERANCES = {
    torch.float64: 1e-12,
    torch.complex64: 2e-5,
    torch.float32: 2e-5,
    torch.float16: 1.5e-3,
    torch.bfloat16: 1e-2,
    torch.float8_e4m3fn: 4e-2,
    torch.float8_e5m2: 8e-2,
}

# A row that cancels to nearly nothing is judged against this share of a typical row's norm.
_FLOOR = 0.1
_LARGE = 1 << 24


def tolerance_for(result: torch.dtype, inputs: Iterable[torch.dtype]) -> float:
    """That of the coarsest dtype in play. fp8 inputs do not count, since kernels widen them exactly."""
    return max(TOLERANCES.get(dtype, 0.0) for dtype in (result, *(d for d in inputs if d.itemsize > 1)))


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def relative_error(got: torch.Tensor, want: torch.Tensor, slack: torch.Tensor | float = 0.0) -> float:
    """The largest relative error of any row; infinite if NaN or infinity stand in different places."""
    got, want = (torch.view_as_real(t).flatten(-2) if t.is_complex() else torch.atleast_1d(t) for t in (got, want))
    got, want = got.double(), want.double()
    if not all(torch.equal(kind(got), kind(want)) for kind in (torch.isnan, torch.isposinf, torch.isneginf)):
        return torch.inf
    got, want = got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0)
    errors, norms = ((got - want).abs() - slack).clamp_min(0).norm(dim=-1), want.norm(dim=-1)
    if not errors.any():
        return 0.0
    typical = norms[norms > 0].median() if norms.any() else 0.0
    return float((errors / norms.clamp_min(_FLOOR * typical)).nan_to_num(0, torch.inf).max())


def _unequal_rows(got: torch.Tensor, want: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows whose bits differ. A cache of gigabytes, of which a call writes little, would not fit in float64."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[want.itemsize]
    step = max(_LARGE * len(want) // want.numel(), 1)
    kept = []
    for pair in zip(got.view(integers).split(step), want.view(integers).split(step), strict=True):
        unequal = (pair[0] != pair[1]).any(-1)
        kept.append([piece[unequal] for piece in pair])
    found, wanted = (torch.cat(pieces).view(want.dtype) for pieces in zip(*kept, strict=True))
    return found, wanted


def difference(got: Any, want: Any, tolerance: float, slack: torch.Tensor | float = 0.0) -> str | None:
    """How `got` differs from `want`, or None if it does not. Each element may be off by `slack` at no cost."""
    if not isinstance(want, torch.Tensor):
        return None if type(got) is type(want) and got == want else f"is {got!r}, not {want!r}"
    if not isinstance(got, torch.Tensor):
        return f"is {type(got).__name__}, not a tensor"
    if (got.dtype, got.shape, got.device) != (want.dtype, want.shape, want.device):
        return f"is {got.dtype}{list(got.shape)} on {got.device}, not {want.dtype}{list(want.shape)} on {want.device}"
    count = want.numel()
    if count > _LARGE and want.dim() > 1 and want.itemsize <= 8 and not isinstance(slack, torch.Tensor):
        got, want = _unequal_rows(got, want)
    if not (want.is_floating_point() or want.is_complex()):
        wrong = int((got != want).sum())
        return f"has {wrong} of {count} entries wrong" if wrong else None
    error = relative_error(got, want, slack)
    if error == torch.inf:
        return "has NaN, infinity or zeros in other places"
    return f"has a relative error of {error:.1e}, above {tolerance:.1e}" if error > tolerance else None
