"""Checking the integers that describe a step, and bringing them to the device without waiting for it."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Ints = Sequence[int] | Tensor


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


def on_device(values: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or not values.is_cpu:
        return values.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError("a step that is built inside a CUDA graph needs all its inputs on the device")
    # From pageable memory, the copy would wait for all earlier work on the stream.
    return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)
