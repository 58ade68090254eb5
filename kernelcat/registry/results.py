"""What a call returns: described without running it, or taken apart afterwards."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from kernelcat.registry.op import Op


class NewTensor:
    """Stands for a tensor that the op allocates. A size is None if it depends on the values of the arguments."""

    def __init__(self, shape: Sequence[Any], dtype: Any) -> None:
        self.shape = shape
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"NewTensor({tuple(self.shape)}, {self.dtype})"


class TracedNamespace:
    """Stands for a `SimpleNamespace`, which the compiler cannot make."""

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)


def new_like(tensor: Any) -> NewTensor:
    return NewTensor(tensor.shape, tensor.dtype)


def given_or(argument: Any, new: NewTensor) -> Any:
    """For an optional output, which is returned if the caller passed it."""
    return new if argument is None else argument


def parts_of(result: Any) -> list[Any]:
    """A result is one value, a tuple of them, or a namespace of them, which is declared as a dictionary."""
    if isinstance(result, (dict, SimpleNamespace)):
        return list((result if isinstance(result, dict) else vars(result)).values())
    return list(result) if isinstance(result, tuple) else [result]


def with_parts(declared: Any, parts: list[Any]) -> Any:
    """The result that has the form of `declared`, and these parts."""
    if isinstance(declared, dict):
        return TracedNamespace(**dict(zip(declared, parts, strict=True)))
    return tuple(parts) if isinstance(declared, tuple) else parts[0]


def map_parts(function: Callable[[Any], Any], result: Any) -> Any:
    """A finished call's result, with `function` applied to each value in it."""
    if isinstance(result, (tuple, list)):
        return getattr(result, "_make", type(result))([map_parts(function, item) for item in result])
    if not (dataclasses.is_dataclass(result) or isinstance(result, (dict, SimpleNamespace))):
        return function(result)
    mapped: Any = copy.copy(result)
    fields = mapped if isinstance(mapped, dict) else vars(mapped)
    fields.update({name: map_parts(function, item) for name, item in fields.items()})
    return mapped


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (tuple, list)):
        for place, item in enumerate(value):
            yield from _flattened(f"{path}[{place}]", item)
    elif dataclasses.is_dataclass(value) or isinstance(value, (SimpleNamespace, TracedNamespace)):
        for name, item in vars(value).items():
            yield from _flattened(f"{path}.{name}", item)
    else:
        yield path, value


def named_results(op: Op, call: Mapping[str, Any], returned: Any) -> dict[str, Any]:
    """The written arguments of a finished call, then what it returned, as "return", "return[0]" or "return.name"."""
    return {name: call[name] for name in op.writes if call.get(name) is not None} | dict(_flattened("return", returned))
