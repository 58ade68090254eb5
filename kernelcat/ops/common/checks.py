"""The vocabulary of an op's contract. Each failure names the argument, what was expected and what came."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy
import torch

from kernelcat.registry.op import Arguments

SIZE_LIMIT = 2**31
"""Offsets are 64-bit, but kernels count rows, and the elements of a row, in 32 bits."""


def fail(name: str, expected: str, got: object) -> NoReturn:
    raise ValueError(f"{name}: expected {expected}, got {got}")


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _show(value: object) -> str:
    return repr(value) if value is None or isinstance(value, (numbers.Number, str)) else type(value).__name__


@functools.lru_cache(maxsize=1024)
def _parse(shape: str) -> tuple[tuple[bool, str, int], ...]:
    """Each axis as (is a lower bound, name or "", constant): ">=B+1" is (True, "B", 1)."""
    axes = []
    for word in shape.split():
        name, _, extra = word.removeprefix(">=").partition("+")
        axes.append((word.startswith(">="), *(("", int(name)) if name.isdigit() else (name, int(extra or 0)))))
    return tuple(axes)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether a step along one axis lands on an element of another, as in expanded tensors and overlapping rows."""
    axes = sorted((step, n) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1)
    if not axes or tensor.numel() == 0:
        return False
    pairs = itertools.combinations(axes, 2)
    return axes[0][0] == 0 or any(far % near == 0 and far < near * n for (near, n), (far, _) in pairs)


def _check_size(name: str, tensor: torch.Tensor, shape: str | None) -> None:
    """A flat buffer that the contract does not size, such as a list of slots or a packed mask, may have any length."""
    if shape is not None and tensor.dim() == 1 and shape.startswith(("_", ">=")):
        return
    if max(tensor.shape[:-1].numel(), tensor.shape[-1]) >= SIZE_LIMIT:
        fail(name, "a size within the limit of 2^31 - 1 rows, and as many elements in a row", list(tensor.shape))


class Checker:
    """Checks arguments one by one. A named axis takes its size where it first appears, and `checker["B"]` reads it."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._sizes: dict[str, int] = {}

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __setitem__(self, axis: str, size: int) -> None:
        self._sizes[axis] = size

    def value(self, name: str) -> Any:
        """The argument `name`, or with a dot, an attribute of one."""
        holder, _, attribute = name.partition(".")
        value = getattr(self._arguments, holder)
        if attribute and not hasattr(value, attribute):
            fail(holder, f"an object with the attribute {attribute}", _show(value))
        return getattr(value, attribute) if attribute else value

    def tensor(
        self,
        name: str,
        shape: str | None,
        dtypes: torch.dtype | Collection[torch.dtype] | None,
        *,
        optional: bool = False,
        dense_rows: bool = False,
        written: bool = False,
    ) -> Any:
        """Check a tensor and return it.

        Args:
            shape: one word an axis: a number, a name, "B+1", a lower bound such as ">=B+1", or "_" for any size.
            optional: None is allowed.
            dense_rows: the last axis must have stride 1.
            written: no two of its elements may share an address, as those of an expanded tensor do.
        """
        value = self.value(name)
        if value is None and optional:
            return None
        if not isinstance(value, torch.Tensor):
            fail(name, "a tensor", _show(value))
        allowed = (dtypes,) if isinstance(dtypes, torch.dtype) else dtypes
        if allowed is not None and value.dtype not in allowed:
            fail(name, f"dtype {' or '.join(map(_dtype_name, dict.fromkeys(allowed)))}", _dtype_name(value.dtype))
        if value.numel() >= SIZE_LIMIT:
            _check_size(name, value, shape)
        if shape is not None:
            self.shape(name, value, shape)
        if dense_rows and value.numel() and value.shape[-1] > 1 and value.stride(-1) != 1:
            fail(name, "stride 1 in the last axis", f"strides {value.stride()}")
        if written and _overlaps_itself(value):
            fail(name, "a tensor that can be written", f"one whose elements overlap, with strides {value.stride()}")
        return value

    def shape(self, name: str, tensor: torch.Tensor, shape: str) -> None:
        axes, known = _parse(shape), dict(self._sizes)
        fits = len(axes) == tensor.dim()
        for (at_least, axis, extra), size in zip(axes, tensor.shape, strict=False):
            if axis != "_":
                wanted = extra + (self._sizes.setdefault(axis, max(size - extra, 0)) if axis else 0)
                fits &= size >= wanted if at_least else size == wanted
        if not fits:
            given = ", ".join(dict.fromkeys(f"{axis} = {known[axis]}" for _, axis, _ in axes if axis in known))
            fail(name, f"shape [{', '.join(shape.split())}]" + (given and f" with {given}"), list(tensor.shape))

    def integer(self, name: str, least: int | None = None, most: int | None = None, *, optional: bool = False) -> Any:
        value = self.value(name)
        if value is None and optional:
            return None
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            fail(name, "an integer", _show(value))
        number = int(value)
        if least is not None and number < least:
            fail(name, f"at least {least}", number)
        if most is not None and number > most:
            fail(name, f"at most {most}", number)
        return number

    def number(self, name: str, *, optional: bool = False) -> Any:
        value = self.value(name)
        if value is None and optional:
            return None
        if not isinstance(value, numbers.Real) or isinstance(value, bool) or not math.isfinite(value):
            fail(name, "a finite number", _show(value))
        return value

    def flags(self, *names: str) -> None:
        for name in names:
            if not isinstance(value := self.value(name), (numbers.Integral, numpy.bool_)) or value not in (0, 1):
                fail(name, "True or False", _show(value))

    def unused(self, why: str, *names: str) -> None:
        """Refuse arguments that this call would pass over. `why` continues "expected None"."""
        for name in names:
            if (value := self.value(name)) is not None:
                fail(name, f"None {why}", _show(value))

    def together(self, first: str, second: str) -> None:
        """Refuse one half of an option that takes both."""
        for name, other in ((first, second), (second, first)):
            if self.value(name) is None and self.value(other) is not None:
                fail(name, f"a value, since {other} is given", None)

    def groups(self, name: str, heads: str = "Hq", kv_heads: str = "Hkv") -> int:
        """Check that query heads share KV heads evenly, blaming `name`; return how many share each."""
        if self[kv_heads] < 1 or self[heads] < 1 or self[heads] % self[kv_heads]:
            fail(name, f"a head count that divides the {self[heads]} query heads", self[kv_heads])
        return self[heads] // self[kv_heads]


def check_keywords(
    given: Mapping[str, Any], hints: Collection[str], fixed: Mapping[str, Sequence[Any]], prefix: str = ""
) -> None:
    """Check another library's further keywords. `hints` may have any value, and those in `fixed` only one listed."""
    for name, value in given.items():
        if name not in hints and name not in fixed:
            fail(prefix + name, f"no such keyword; the further ones are {', '.join([*hints, *fixed])}", _show(value))
        if name in fixed and (isinstance(value, torch.Tensor) or value not in fixed[name]):
            fail(prefix + name, " or ".join(map(repr, fixed[name])), _show(value))


def check_range(name: str, values: torch.Tensor, least: int | None, most: int | None) -> None:
    """Check index values against inclusive bounds. It reads the tensor, so it belongs in `check_values`."""
    if values.numel():
        low, high = int(values.min()), int(values.max())
        if least is not None and low < least:
            fail(name, f"values of at least {least}", low)
        if most is not None and high > most:
            fail(name, f"values of at most {most}", high)


def check_offsets(name: str, offsets: torch.Tensor, most: int | None) -> None:
    """Check that offsets into a ragged list never decrease and stay within it."""
    check_range(name, offsets, 0, most)
    if offsets.numel() > 1 and int(offsets.diff().min()) < 0:
        fail(name, "offsets that never decrease", f"a step of {int(offsets.diff().min())}")
