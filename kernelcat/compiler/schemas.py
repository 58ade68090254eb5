"""An op's signature in the terms of `torch.library`, read from the annotations of its reference.

A schema has neither unions nor objects, so an argument takes one slot for each of its types, and an object one for each
type of each of `Op.attributes`: `k_scale: float | Tensor` becomes `k_scale` and `k_scale_tensor`.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from kernelcat.registry.op import Op

_NONE = type(None)
_EMPTY = inspect.Parameter.empty
_SCALARS: dict[Any, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    Tensor: "tensor",
    torch.dtype: "dtype",
    torch.device: "device",
}
_SEQUENCES: dict[Any, str] = {int: "ints", Tensor: "tensors"}
_SPELLINGS = {
    "int": "SymInt",
    "ints": "SymInt[]",
    "tensor": "Tensor",
    "tensors": "Tensor[]",
    "dtype": "ScalarType",
    "device": "str",  # `opcheck` cannot inspect a Device
}
_DECODERS: dict[str, Any] = {"ints": tuple, "device": torch.device}


class NoSchemaError(Exception):
    """Why an op cannot be a custom op."""


class Slot(NamedTuple):
    name: str
    kind: str
    argument: str
    attribute: str = ""
    optional: bool = True
    default: Any = None


@functools.cache
def _evaluated(annotation: str, module: str) -> Any:
    try:
        return eval(annotation, vars(sys.modules[module]))
    except Exception:  # it names something that is imported for type checkers alone
        return Any


def _alternatives(annotation: Any, op: Op) -> tuple[Any, ...]:
    if isinstance(annotation, str):
        annotation = _evaluated(annotation, inspect.unwrap(op.reference).__module__)
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return typing.get_args(annotation)
    return (_NONE if annotation is None else annotation,)


def _kind(annotation: Any) -> str | None:
    origin, items = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return _SCALARS.get(type(items[0]))
    if origin in (Sequence, list, tuple) and len(set(items) - {...}) == 1:
        return _SEQUENCES.get(items[0])
    return _SCALARS.get(annotation)


def fits(kind: str, value: Any) -> bool:
    if kind == "tensor":
        # The dispatcher would take one meta tensor for a request to compute nothing, and give a wrapper such as
        # DTensor the whole call.
        return isinstance(value, Tensor) and not value.is_meta and not hasattr(type(value), "__tensor_flatten__")
    if kind in ("ints", "tensors"):
        return isinstance(value, (list, tuple)) and all(fits(kind[:-1], item) for item in value)
    if kind == "bool":
        return isinstance(value, bool) or (isinstance(value, int) and value in (0, 1))
    if kind in ("int", "float"):
        numbers = (int, torch.SymInt) if kind == "int" else (int, torch.SymInt, float, torch.SymFloat)
        return isinstance(value, numbers) and not isinstance(value, bool)
    return isinstance(value, str if kind == "str" else torch.dtype if kind == "dtype" else torch.device)


def _slots(op: Op, parameter: inspect.Parameter) -> list[Slot]:
    """No slot at all means that only the default, or None, can be passed."""
    name, default = parameter.name, parameter.default
    if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
        raise NoSchemaError(f"its argument {name} cannot be passed by name")
    if parameter.annotation is _EMPTY:
        raise NoSchemaError(f"its argument {name} has no type annotation")
    alternatives = _alternatives(parameter.annotation, op)
    kinds = [kind for kind in map(_kind, alternatives) if kind]
    if not kinds:
        paths = [(f"{name}_{attribute}", attribute) for attribute in op.attributes]
        pairs = (("", "tensor"), ("_int", "int"))
        return [Slot(path + suffix, kind, name, attribute) for path, attribute in paths for suffix, kind in pairs]
    kinds.sort(key=lambda kind: not fits(kind, default))
    optional = len(alternatives) > 1 or default is None
    plain = kinds[0] in ("bool", "int", "float", "str", "dtype") and fits(kinds[0], default)
    if not (default is None or default is _EMPTY or plain):
        raise NoSchemaError(f"the default of its argument {name} cannot be written in a schema")
    # The compiler takes a keyword `out` for that of PyTorch's own functions, and refuses a strided one.
    first = f"{name}_{kinds[0]}" if name == "out" else name
    return [Slot(first, kinds[0], name, "", optional, default), *(Slot(f"{name}_{k}", k, name) for k in kinds[1:])]


def _count_returned(op: Op) -> int | None:
    """The most tensors that a call can return; None if the annotation does not tell."""
    counts = []
    for alternative in _alternatives(op.signature.return_annotation, op):
        parts = typing.get_args(alternative) if typing.get_origin(alternative) is tuple else (alternative,)
        found = [_alternatives(part, op) for part in parts]
        if not all(kind in (_NONE, *_SCALARS) for kinds in found for kind in kinds):
            return None
        counts.append(sum(Tensor in kinds for kinds in found))
    return max(counts)


class Schema:
    """The slots of an op, required ones first, and how many tensors it returns."""

    def __init__(self, op: Op) -> None:
        parameters = [p for p in op.signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        self.by_argument = {p.name: _slots(op, p) for p in parameters}
        self.defaults = {p.name: p.default for p in parameters if p.default is not _EMPTY}
        self.positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.required = [p.name for p in parameters if p.default is _EMPTY]
        slots = [slot for own in self.by_argument.values() for slot in own]
        self.slots = sorted(slots, key=lambda slot: slot.default is not _EMPTY)
        self.mutated = {*op.writes, *op.scratch}
        self.returned = _count_returned(op)
        written = [slot for slot in slots if slot.argument in self.mutated]
        if self.returned == 1 and written and all(slot.optional for slot in written):
            # Inductor fails on an op that may write, if a call writes nothing and has exactly one result.
            self.returned = 2
        if not any(slot.kind == "tensor" for slot in slots):
            raise NoSchemaError("it takes no tensor, so its result is a constant: call it once, beforehand")
        if op.returns is None and _alternatives(op.signature.return_annotation, op) != (_NONE,):
            raise NoSchemaError("it declares no `returns`, and is not annotated as returning None")
        if self.returned == 0 and not self.mutated:
            raise NoSchemaError("it neither returns a tensor nor declares `writes`, so the compiler would drop it")
        if len({slot.name for slot in slots} | {"backend", "spec"}) < len(slots) + 2:
            raise NoSchemaError("an argument has the name of another slot, such as `backend` or `spec`")
        if self.returned is None and self.mutated:
            raise NoSchemaError("it writes arguments, and its return annotation does not count its tensors")

    def _spelled(self, place: int, slot: Slot) -> str:
        kind = _SPELLINGS.get(slot.kind, slot.kind)
        if slot.argument in self.mutated:
            kind = kind.replace("Tensor", f"Tensor(a{place}!)")
        default = f'"{slot.default}"' if isinstance(slot.default, str) else str(slot.default).removeprefix("torch.")
        return f"{kind}{'?' * slot.optional} {slot.name}" + ("" if slot.default is _EMPTY else f"={default}")

    def __str__(self) -> str:
        arguments = ", ".join(self._spelled(place, slot) for place, slot in enumerate(self.slots))
        returns = "Tensor[]" if self.returned is None else f"({', '.join(['Tensor'] * self.returned)})"
        return f"({arguments}, *, str? backend=None, str? spec=None) -> {returns}"

    def encode(self, given: Mapping[str, Any]) -> dict[str, Any] | str:
        """A call's arguments by slot; or as a string, why they do not fit. The compiler traces this."""
        for name in self.required:
            if name not in given:
                return f"its argument {name} is missing"
        encoded: dict[str, Any] = {}
        for name, value in given.items():
            if name not in self.by_argument:
                return f"its schema has no argument {name}"
            slots = self.by_argument[name]
            if value is None:
                fitted = slots[0].optional if slots else self.defaults.get(name) is None
                encoded.update({slot.name: None for slot in slots})
            else:
                fitted = _fill(encoded, slots, value)
            if not fitted:
                return f"its schema cannot hold this value of {name}"
            if name in self.mutated and isinstance(value, Tensor) and _is_expanded(value):
                return f"the op may write {name}, so the compiler needs it not to be expanded"
        return encoded

    def decode(self, values: Sequence[Any]) -> dict[str, Any]:
        """The keyword arguments of the op, from the leading slots' values."""
        call = dict.fromkeys(self.required)
        for slot, value in zip(self.slots, values, strict=False):
            if not slot.attribute:
                if value is not None:
                    call[slot.argument] = _DECODERS[slot.kind](value) if slot.kind in _DECODERS else value
                elif slot.default is not None:
                    call[slot.argument] = None
            elif value is not None:
                if call.get(slot.argument) is None:
                    names = [other.attribute for other in self.by_argument[slot.argument]]
                    call[slot.argument] = types.SimpleNamespace(**dict.fromkeys(names))
                setattr(call[slot.argument], slot.attribute, value)
        return call


def _is_expanded(tensor: Tensor) -> bool:
    return any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _fill(encoded: dict[str, Any], slots: list[Slot], value: Any) -> bool:
    """Put the value, or each of its attributes, into the first slot that fits, and None into the others."""
    placed: dict[str, bool] = {}
    for slot in slots:
        part = getattr(value, slot.attribute, None) if slot.attribute else value
        encoded[slot.name] = None
        if part is not None and not placed.get(slot.attribute, False):
            placed[slot.attribute] = fits(slot.kind, part)
            if placed[slot.attribute]:
                encoded[slot.name] = bool(part) if slot.kind == "bool" else str(part) if slot.kind == "device" else part
    return len(placed) > 0 and all(placed.values())
