"""Repeating a launcher's work for new tensors with the same metadata, without running its Python again.

Every layer of a model makes the same call on other tensors. The handle knows when a call's metadata and scalars equal
an earlier one's; then only the addresses differ. So the launcher's allocations and launches are recorded once, and
turned into a flat function that fills in addresses.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kernelcat.compat.pytorch import current_stream
from kernelcat.kernels.triton.runtime.launch import Launch, can_launch_directly, ensure_context, recordings

_Launcher = TypeVar("_Launcher", bound=Callable[..., Any])

# Writing the flat function takes about as long as one call of a launcher. The first call may have to compile.
_CALLS_BEFORE_RECORDING = 2
_STALE = object()


class _Allocation(NamedTuple):
    tensor: Tensor


def _noted(tensor: Tensor) -> Tensor:
    if recordings and (steps := recordings.get(get_ident())) is not None:
        steps.append(_Allocation(tensor))
    return tensor


def empty(size: int | tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return _noted(torch.empty(size, dtype=dtype, device=device))


def empty_like(tensor: Tensor) -> Tensor:
    return _noted(torch.empty_like(tensor))


def _is_fixed(value: Any) -> bool:
    """Whether no address is part of `value`."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return not isinstance(value, Tensor) and not hasattr(value, "block_shape")


def _rebased(descriptor: Any, tensor: Tensor | None) -> Any:
    ensure_context()
    moved = copy.copy(descriptor)
    moved.base = tensor
    return moved


@functools.lru_cache(maxsize=1024)
def _code(source: str) -> Any:
    return compile(source, "<replay>", "exec")


class _Script:
    """The source of the flat function. A tensor that is neither an argument nor an allocation raises LookupError.

    Numbers stand in the scope, so calls that differ only in their sizes share one compiled source.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.scope: dict[str, Any] = {"STALE": _STALE, "new": torch.empty_strided, "direct": can_launch_directly}
        self.scope["rebased"] = _rebased
        self.lines: list[str] = []
        self._tensors: dict[int, tuple[str, str]] = {}
        self._first_at: dict[int, str] = {}
        self._guards, self._addresses = [], ["0"]
        sources = [f"args[{place}]" for place in range(len(args))] + [f"kwargs[{name!r}]" for name in kwargs]
        for source, value in zip(sources, (*args, *kwargs.values()), strict=True):
            if isinstance(value, Tensor):
                address = self._name(source, value)
                self._addresses.append(address)
                # The launcher may have relied on two arguments being one tensor, or views of one.
                if (first := self._first_at.setdefault(value.data_ptr(), address)) != address:
                    self._guards.append(f"{first} != {address}")

    def _name(self, source: str, tensor: Tensor) -> str:
        if tensor.data_ptr() % 16:
            raise LookupError("a kernel is compiled for the alignment of its tensors")
        address = f"p{len(self.lines)}"
        self.lines.append(f"{address} = {source}.data_ptr()")
        self._tensors[id(tensor)] = source, address
        return address

    def text(self, value: Any, addresses: bool = True) -> str:
        if isinstance(value, Tensor):
            return self._tensors[id(value)][addresses]
        if isinstance(value, tuple) and not _is_fixed(value):
            return f"({''.join(self.text(item, addresses) + ',' for item in value)})"
        if hasattr(value, "block_shape"):
            return f"rebased({self.constant(_rebased(value, None))}, {self.text(value.base, addresses=False)})"
        return self.constant(value)

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def guard(self, device_index: int) -> None:
        stale = [f"({' | '.join(self._addresses)}) & 15", *self._guards, f"not direct({device_index})"]
        self.lines.append(f"if {' or '.join(stale)}: return STALE")
        self.lines.append(f"stream = {self.constant(current_stream)}({device_index})")

    def allocate(self, tensor: Tensor) -> None:
        if tensor.numel() == 0 and tensor.dim() == 1:  # unused scratch
            self._tensors[id(tensor)] = self.constant(tensor), "0"
            return
        name, kind = (
            f"t{len(self.lines)}",
            f"dtype={self.constant(tensor.dtype)}, device={self.constant(tensor.device)}",
        )
        self.lines.append(f"{name} = new({self.constant(tensor.shape)}, {self.constant(tensor.stride())}, {kind})")
        self._name(name, tensor)

    def launch(self, step: Launch) -> None:
        grid, args = (", ".join(map(self.text, values)) for values in (step.grid, step.args))
        fixed = f"{grid}, stream, {self.constant(step.function)}, {self.constant(step.metadata)}"
        self.lines.append(f"{self.constant(step.run)}({fixed}, None, None, None, {args})")


def _flattened(args: tuple[Any, ...], kwargs: dict[str, Any], steps: list[Any], result: Any) -> Callable[..., Any]:
    script = _Script(args, kwargs)
    script.guard([step for step in steps if isinstance(step, Launch)][0].device_index)  # noqa: RUF015
    for step in steps:
        script.launch(step) if isinstance(step, Launch) else script.allocate(step.tensor)
    script.lines.append(f"return {script.text(result, addresses=False)}")
    exec(_code("def flat(args, kwargs):\n " + "\n ".join(script.lines)), script.scope)
    return script.scope["flat"]


def _specialised(launcher: Callable[..., Any]) -> Callable[..., Any]:
    calls, flat = 0, None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls, flat
        if flat is not None and (result := flat(args, kwargs)) is not _STALE:
            return result
        calls += 1
        if calls != _CALLS_BEFORE_RECORDING:
            return launcher(*args, **kwargs)
        recordings[get_ident()] = []
        try:
            result = launcher(*args, **kwargs)
        finally:
            steps = recordings.pop(get_ident(), [])
        try:
            flat = _flattened(args, kwargs, steps, result)
        except LookupError:
            flat = None
        return result

    return run


def replayable(launcher: _Launcher) -> _Launcher:
    """Mark a launcher that does nothing on the device but `empty`, `empty_like` and `launch`.

    It may copy or view an argument to pass that on; such a call is simply never replayed.
    """
    vars(launcher)["specialised"] = functools.partial(_specialised, launcher)
    return launcher
