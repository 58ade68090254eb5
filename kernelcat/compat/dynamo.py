"""The private names of Dynamo, the part of `torch.compile` that traces. Importing this module imports the compiler."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.source import AttrSource
from torch._subclasses import FakeTensor as FakeTensor


def wrap_backend(wrapper: type[Any]) -> Any:
    """Put `wrapper(backend)` in front of the backend of the graph that is being traced, once, and return it.

    Returns None if no graph is being traced for a backend, as in an export.
    """
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if tracer is None or tracer.export or torch.compiler.is_exporting():
        return None
    if not isinstance(tracer.output.compiler_fn, wrapper):
        tracer.output.compiler_fn = wrapper(tracer.output.compiler_fn)
    return tracer.output.compiler_fn


def fake_mode() -> Any:
    """The mode in which the backend expects its example inputs."""
    return torch._guards.TracingContext.get().fake_mode


def present_value(number: Any) -> int | None:
    """That of a symbolic size, read without a guard. One that depends on data has none."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def copy_source(placeholder: Any, original: Any) -> None:
    """Each input of a graph must say where it comes from, and copying a graph loses that."""
    placeholder._dynamo_source = original._dynamo_source


def set_source_to_base(placeholder: Any, view: Any) -> None:
    """Say that a new input of a graph is the tensor that the input `view` is a view of."""
    placeholder._dynamo_source = AttrSource(view._dynamo_source, "_base")
