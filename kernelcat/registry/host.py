"""What the registry asks of the tensor library, and how it summarises a call's arguments."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from kernelcat.registry.device import Device
from kernelcat.registry.errors import MalformedCallError
from kernelcat.registry.op import Arguments, Op

_PLAIN = frozenset({int, float, bool, str, type(None)})


def tensors_in(tensor: type, path: str, value: Any, attributes: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    """Every instance of `tensor` in `value`, with the path that leads to it."""
    if isinstance(value, tensor):
        yield path, value
    elif isinstance(value, (list, tuple, dict)):
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _PLAIN:
                yield from tensors_in(tensor, f"{path}[{place!r}]", item, attributes)
    elif type(value) not in _PLAIN:
        for name in attributes:
            yield from tensors_in(tensor, f"{path}.{name}", getattr(value, name, None))


@dataclass(frozen=True)
class Host:
    """The tensor library, as far as selection needs it.

    Attributes:
        tensor: the tensor class.
        values: other hashable classes whose instances are compared by value, such as dtypes.
        describe: turns a tensor's device, or None for a call without tensors, into a `Device`.
        capturing: whether the current stream is recording a CUDA graph.
        like_a_kernel: wraps a reference, so that it records no gradients and ignores autocast.
        compiling: whether a compiler is tracing the caller.
        traced: takes a handle's `(kernel, args, kwargs)` while it is.
        non_finite: given an op, a finished call's arguments and what it returned, says where it left NaN or Inf.
        unreadable: why a kernel would not find a tensor's values at its address and strides, or None.
        overlap_check: given an op and a call's arguments, bound and as given, the check of such calls' addresses.
        grad_enabled: whether autograd is recording.
        requires_grad: whether any of a call's arguments requires gradients.
        forward_only: takes `(op, launcher, *args, **kwargs)` of such a call, and makes it.
        dual_level: negative unless derivatives are being computed in forward mode.
        refuse_tangents: takes `(op, args, kwargs)` while they are, and raises if an argument has a tangent.
        get_kernel: the function that gives another process its handles.
        raise_reported: raises if a kernel has reported a bad index.
    """

    tensor: type
    values: tuple[type, ...]
    describe: Callable[[Any], Device]
    capturing: Callable[[], bool]
    like_a_kernel: Callable[[Callable[..., Any]], Callable[..., Any]]
    compiling: Callable[[], bool]
    traced: Callable[..., Any]
    non_finite: Callable[[Op, Arguments, Any], str | None]
    unreadable: Callable[[Any], str | None]
    overlap_check: Callable[[Op, Arguments, Mapping[str, Any]], Callable[[Sequence[Any]], None] | None]
    grad_enabled: Callable[[], bool]
    requires_grad: Callable[..., bool]
    forward_only: Callable[..., Any]
    dual_level: Callable[[], int]
    refuse_tangents: Callable[[Op, Sequence[Any], Mapping[str, Any]], None]
    get_kernel: Callable[..., Any]
    raise_reported: Callable[[], None]

    def fingerprint(self, values: Iterable[Any], attributes: Sequence[str]) -> tuple[Any, ...]:
        """All the metadata that a check or a rule can read. Equal fingerprints get equal decisions."""
        tensor: Any = self.tensor
        # A lazily negated tensor is the imaginary part of a conjugate. It has no stride of 1, which is quicker to see.
        return tuple(
            [
                (value.shape, strides := value.stride(), value.dtype, value.device, 1 not in strides and value.is_neg())
                if (kind := type(value)) is tensor
                else (kind, value)
                if kind in _PLAIN
                else self._fingerprint_other(value, attributes)
                for value in values
            ]
        )

    def _fingerprint_other(self, value: Any, attributes: Sequence[str]) -> tuple[Any, ...]:
        kind = type(value)
        if isinstance(value, self.tensor):
            tensor: Any = value
            return kind, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg()
        if isinstance(value, (list, tuple)):
            return kind, self.fingerprint(value, attributes)
        if isinstance(value, Mapping):
            return kind, tuple(value), self.fingerprint(value.values(), attributes)
        if isinstance(value, (numbers.Number, str, bytes, range, Enum, *self.values)):
            return kind, value
        if isinstance(interface := getattr(value, "__array_interface__", None), dict):
            return kind, interface["shape"], interface["typestr"], value.tobytes()
        # Ellipsis tells an attribute that is missing from one that is None.
        read = [getattr(value, name, ...) for name in attributes]
        # A function stands for itself, but a callable layer is judged by its attributes, which may change.
        if callable(value) and kind.__hash__ is not None and all(item is ... for item in read):
            return kind, value
        return kind, self.fingerprint(read, ())

    def tensors(self, path: str, value: Any, attributes: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
        """Every tensor in `value`, with the path that leads to it."""
        return tensors_in(self.tensor, path, value, attributes)

    def check_memory(self, op: Op, arguments: Arguments) -> None:
        """Refuse tensors such as a DTensor, whose elements are elsewhere. A class is part of a call's fingerprint."""
        for name, value in vars(arguments).items():
            if type(value) not in _PLAIN:
                for path, tensor in self.tensors(name, value, op.attributes):
                    if reason := self.unreadable(tensor):
                        raise MalformedCallError(f"{op.name}: {path}: {reason}")

    def device_of(self, op: Op, arguments: Arguments) -> Device:
        """The device that the call's tensors share."""
        first_path, first = "", None
        for name, value in vars(arguments).items():
            if type(value) in _PLAIN or name in op.anywhere:
                continue
            for path, tensor in self.tensors(name, value, op.attributes):
                if path in op.anywhere:
                    continue
                if first is None:
                    first_path, first = path, tensor.device
                elif tensor.device != first:
                    raise MalformedCallError(
                        f"{op.name}: {path}: expected a tensor on {first}, like {first_path}, got {tensor.device}"
                    )
        return self.describe(first)
