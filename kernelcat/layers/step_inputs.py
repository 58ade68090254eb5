"""Checking the integers that describe a step, and bringing them to the device without waiting for it."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Ints = Sequence[int] | Tensor

BAD_SLOT = 2**31 - 1
"""Stands for a bad input that only the GPU can see. No cache has this slot, so `move_paged_kv` skips and reports it."""


def bounded(name: str, value: int | None, least: int, most: int = 2**31 - 1, default: int | None = None) -> int:
    given: Any = default if value is None else value
    if not isinstance(given, numbers.Integral) or not least <= int(given) <= most:
        raise ValueError(f"{name}: expected an integer of at least {least} and at most {most}, got {given!r}")
    return int(given)


def integers(name: str, values: Any, *shapes: tuple[int, ...]) -> Tensor:
    """`values` as a tensor, wherever it lies, of one of `shapes` if any are given."""
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=None if len(values) else torch.int64, device="cpu")
    if values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name}: expected int32 or int64, got {values.dtype}")
    if shapes and values.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name}: expected shape {wanted}, got {list(values.shape)}")
    return values


def check_own_entries(rows: Tensor, starts: Tensor, ends: Tensor, *, cyclic: bool) -> None:
    """Request b stores into the entries `starts[b]:ends[b]` of a row. In a cyclic cache any two spans may collide."""
    real = [row for row in rows.tolist() if row >= 0]
    if len(set(real)) == len(real):
        return
    spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    stored = sorted((row, start, end) for row, start, end in spans if row >= 0 and start < end)
    for (row, _, end), (other, start, _) in itertools.pairwise(stored):
        if row == other and (cyclic or start < end):
            raise ValueError(
                f"rows: expected requests that store into entries of their own, got two in the row {row}; "
                "pad with the row -1"
            )


def on_device(values: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or not values.is_cpu:
        return values.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("a step that is built inside a CUDA graph needs all its inputs on the device")
    # From pageable memory, the copy would wait for all earlier work on the stream.
    return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)
