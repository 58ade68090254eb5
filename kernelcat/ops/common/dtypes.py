"""Families of dtypes, and the precision in which references compute."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

HALVES = (torch.float16, torch.bfloat16)
KERNEL_FLOATS = (*HALVES, torch.float32)
FLOATS = (*KERNEL_FLOATS, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, *INDICES)

_oracle: ContextVar[bool] = ContextVar("kernelcat_oracle", default=False)


@contextlib.contextmanager
def oracle() -> Iterator[None]:
    """Within the block, references compute in float64 whatever they are given, and round once on output."""
    previous = _oracle.set(True)
    try:
        yield
    finally:
        _oracle.reset(previous)


def working_dtype(*tensors: torch.Tensor) -> torch.dtype:
    """float32, or float64 if any of `tensors` is, or if the reference is serving as the oracle."""
    return torch.float64 if _oracle.get() or any(t.dtype == torch.float64 for t in tensors) else torch.float32


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in its working dtype. It is the tensor itself if it already has that dtype."""
    return tensor.to(working_dtype(tensor))


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to `dtype`. Into fp8 it saturates, as GPU conversions do; a plain cast gives NaN or infinity."""
    if dtype in FP8 and values.dtype != dtype:
        limit = torch.finfo(dtype).max
        values = widen(values).clamp(-limit, limit)
    return values.to(dtype)
