"""Telling `torch.compile` in advance which sizes follow the batch, so that it need not learn that by recompiling.

Nothing is marked until the compiler has been imported, which takes seconds.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from kernelcat.compat import pytorch


def mark_rows(*tensors: Tensor) -> None:
    if pytorch.is_compiler_imported():
        for tensor in tensors:
            pytorch.mark_dynamic(tensor, 0)


class Length:
    """A dataclass field that reads as a plain int, and under `torch.compile` as a symbol."""

    def __get__(self, holder: Any, owner: Any = None) -> int:
        if holder is None:
            raise AttributeError("the field has no default")
        return holder._length if torch.compiler.is_compiling() else int(holder._length)

    def __set__(self, holder: Any, value: int) -> None:
        if not torch.compiler.is_compiling() and pytorch.is_compiler_imported():
            value = pytorch.dynamic_int(operator.index(value))
        object.__setattr__(holder, "_length", value)
