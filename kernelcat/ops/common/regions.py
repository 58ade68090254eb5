"""Parts of tensors: indexing any dtype, indices for `Op.defined`, and the search for NaN and Inf within them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import named_results

NOWHERE = slice(0)

_ELEMENTS_AT_ONCE = 1 << 26


def between(offsets: Tensor) -> slice:
    """The rows of a packed batch."""
    return slice(int(offsets[0]), int(offsets[-1])) if len(offsets) else NOWHERE


def rows_from(starts: Tensor, lengths: Tensor) -> Tensor:
    """The rows of sequences that may lie anywhere."""
    lengths = lengths[: len(starts)].long().clamp_min(0)
    shifts = starts[: len(lengths)] - (lengths.cumsum(0) - lengths)
    return torch.arange(int(lengths.sum()), device=starts.device) + shifts.repeat_interleave(lengths)


def live_slots(slots: Tensor) -> Tensor:
    """The slots that are not negative."""
    return slots[slots >= 0].long()


def as_bits(tensor: Tensor) -> Tensor:
    """A view that can be indexed, which fp8 cannot be on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def part(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, also for fp8."""
    return as_bits(tensor)[index].view(tensor.dtype) if tensor.itemsize == 1 else tensor[index]


def _odd_values(tensor: Any, allowed: float | None = None) -> list[str]:
    """Which of NaN, Inf and -Inf it holds."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or not tensor.numel() or tensor.is_meta:
        return []
    tensor, found = torch.atleast_1d(tensor.detach()), set()
    for piece in tensor.split(max(_ELEMENTS_AT_ONCE * len(tensor) // tensor.numel(), 1)):
        values = piece.half() if piece.itemsize == 1 else piece
        if not values.isfinite().all():
            tests = {"NaN": values.isnan(), "Inf": values.isposinf(), "-Inf": values.isneginf()}
            found |= {name for name, where in tests.items() if where.any() and float(name) != allowed}
    return sorted(found, reverse=True)


def non_finite(op: Op, arguments: Arguments, returned: Any) -> str | None:
    """Where a finished call left NaN or Inf that its contract does not explain."""
    call, faults, seen = vars(arguments), [], set()
    defined = op.defined(arguments) if op.defined else {}
    for name, value in named_results(op, call, returned).items():
        # A written argument comes before the results that return it.
        if isinstance(value, Tensor) and id(value) not in seen:
            seen.add(id(value))
            index = defined.get(name, ...)
            if index is not None and (kinds := _odd_values(part(value, index), op.infinities.get(name))):
                faults.append(f"{' and '.join(kinds)} in {name}")
    if not faults:
        return None
    read = [name for name in call if name not in (*op.writes, *op.scratch)]
    if suspects := [name for name in read if _odd_values(call[name])]:
        return f"{', '.join(faults)}; of the arguments that it only reads, these are not finite: {', '.join(suspects)}"
    return f"{', '.join(faults)}; the tensors that it only reads are finite"
