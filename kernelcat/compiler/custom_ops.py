"""Each tensor op as `torch.ops.kernelcat.<name>`, through which a handle is called under `torch.compile`.

The custom op selects its kernel when it runs, as an eager call does, so a compiled graph holds no choice that could go
stale. It returns only the tensors that the op allocates; `traced` puts them together with what else the op returns.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelcat.compat import pytorch
from kernelcat.compiler.schemas import NoSchemaError, Schema
from kernelcat.guards import gradients
from kernelcat.registry.errors import cause
from kernelcat.registry.handle import Kernel
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor, parts_of, with_parts
from kernelcat.registry.targets import resolve

NAMESPACE = "kernelcat"


class _LazyArguments:
    """The compiler guards on every value that is read, and starts over for a float, so defaults are read on demand."""

    def __init__(self, given: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._given, self._defaults = given, defaults

    def __getattr__(self, name: str) -> Any:
        if name not in self._given and name not in self._defaults:
            raise AttributeError(name)
        return self._given[name] if name in self._given else self._defaults[name]


class CustomOp:
    """An op's registration with PyTorch, which lasts as long as this object."""

    def __init__(self, op: Op, name: str, get_kernel: Callable[..., Kernel]) -> None:
        self.op, self.name, self.schema = op, name, Schema(op)
        self._get_kernel = get_kernel
        self.library = torch.library.Library(NAMESPACE, "FRAGMENT")
        self.library.define(f"{name}{self.schema}", tags=(torch.Tag.pt2_compliant_tag,))
        self.library.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", self._fake, lib=self.library)
        # The handle deals with inputs that require gradients, as in an eager call.
        self.library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        self.overload = getattr(getattr(torch.ops, NAMESPACE), name).default

    def planned(self, call: dict[str, Any]) -> Any:
        """The op's declared result."""
        return self.op.returns(self._arguments(call)) if self.op.returns else None

    def writes_floats(self, call: dict[str, Any]) -> bool:
        """Whether the call leaves a result that could have a gradient in one of its arguments."""
        written = [call.get(name) for name in self.op.written(self._arguments(call))]
        return any(isinstance(tensor, Tensor) and tensor.is_floating_point() for tensor in written)

    def _arguments(self, call: dict[str, Any]) -> Any:
        defaults = self.schema.defaults
        return _LazyArguments(call, defaults) if torch.compiler.is_dynamo_compiling() else Arguments(**defaults | call)

    def _run(self, *values: Any, backend: str | None = None, spec: str | None = None) -> Any:
        call = self.schema.decode(values)
        result = self._get_kernel(self.op.name, backend, name=spec)._run((), call)
        if self.schema.returned == 0:
            return None
        pairs = zip(parts_of(self.planned(call)), parts_of(result), strict=True)
        return self._packed([_dense(tensor) for plan, tensor in pairs if isinstance(plan, NewTensor)], call)

    def _fake(self, *values: Any, backend: str | None = None, spec: str | None = None) -> Any:
        call = self.schema.decode(values)
        resolve("kernelcat.compiler.tracing:note_call")(self.op, Arguments(**self.schema.defaults | call))
        tensors = []
        for plan in parts_of(self.planned(call)):
            if isinstance(plan, NewTensor):
                shape = [torch.library.get_ctx().new_dynamic_size() if n is None else n for n in plan.shape]
                tensors.append(self._first_tensor(call).new_empty(shape, dtype=plan.dtype))
        return self._packed(tensors, call)

    def _first_tensor(self, call: dict[str, Any]) -> Tensor:
        return next(v for name, v in call.items() if isinstance(v, Tensor) and name not in self.op.anywhere)

    def _packed(self, tensors: list[Tensor], call: dict[str, Any]) -> Any:
        """A schema fixes the number of results, so empty tensors stand in for those that this call lacks."""
        count = self.schema.returned
        if count is None:
            return tensors
        tensors += [self._first_tensor(call).new_empty(0, dtype=torch.uint8) for _ in range(count - len(tensors))]
        return tuple(tensors) if count > 1 else tensors[0] if count else None


def _dense(tensor: Tensor) -> Tensor:
    """In the layout that the fake implementation promises."""
    if tensor.is_contiguous() and not tensor.storage_offset():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


CUSTOM_OPS: dict[str, CustomOp | str] = {}
"""By the op's name: its custom op, or why it has none."""


def define(op: Op, get_kernel: Callable[..., Kernel]) -> None:
    if isinstance(earlier := CUSTOM_OPS.get(op.name), CustomOp):
        if earlier.op is op:
            return
        pytorch.unregister(earlier.library)  # of a plug-in that failed after it had registered the op
    try:
        CUSTOM_OPS[op.name] = CustomOp(op, re.sub(r"\W", "_", op.name.removeprefix("attention.")), get_kernel)
    except NoSchemaError as error:
        CUSTOM_OPS[op.name] = str(error)
    except Exception as error:  # the op is still good for eager calls
        CUSTOM_OPS[op.name] = f"no schema can be made of its name and signature: {cause(error)}"


def encoded(custom: CustomOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """A call's arguments by name, and by slot or else why they do not fit."""
    given = {**dict(zip(custom.schema.positional, args, strict=False)), **kwargs}
    if len(given) != len(args) + len(kwargs):
        return given, "it has too many arguments"
    return given, custom.schema.encode(given)


def traced(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the compiler sees of a handle's call."""
    custom = CUSTOM_OPS.get(kernel.op.name, "it was not registered by `register_op`")
    if isinstance(custom, str):
        return _outside_the_graph(f"{kernel.op.name} is not a custom op: {custom}", kernel, args, kwargs)
    given, slots = encoded(custom, args, kwargs)
    if isinstance(slots, str):
        return _outside_the_graph(f"this call of {kernel.op.name} cannot be compiled: {slots}", kernel, args, kwargs)
    if pytorch.dual_level() >= 0:  # a custom op would drop the tangents before the handle could see them
        gradients.refuse_tangents(kernel.op, args, kwargs)
    planned, recording = custom.planned(given), torch.is_grad_enabled()
    values = [item for value in slots.values() for item in (value if isinstance(value, (list, tuple)) else [value])]
    learning = [value for value in values if isinstance(value, Tensor) and value.requires_grad] if recording else []
    # Only a graph that runs uncompiled can mark a written tensor without copying it. See `tracing.note_call`.
    marks_here = len(learning) > 0 and not custom.writes_floats(given)
    with torch.set_grad_enabled(recording and not marks_here):
        made = custom.overload(**slots, backend=kernel._pin_name, spec=kernel._name)
    tensors = list(made) if isinstance(made, (tuple, list)) else [] if made is None else [made]
    if marks_here:
        tensors = [gradients.refusing_backward(tensor, kernel.op.name, learning) for tensor in tensors]
    return with_parts(planned, [tensors.pop(0) if isinstance(plan, NewTensor) else plan for plan in parts_of(planned)])


def _outside_the_graph(reason: str, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    pytorch.break_graph(reason)
    return _eagerly(kernel, args, kwargs)


@pytorch.never_compiled
def _eagerly(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kernel._run(*pytorch.tree_map_only(numpy.ndarray, _as_number, (args, kwargs)))


def _as_number(array: Any) -> Any:
    """The compiler turns a NumPy scalar that it computed, such as `1 / numpy.sqrt(dim)`, into an array without axes."""
    return array if array.ndim else array[()]
