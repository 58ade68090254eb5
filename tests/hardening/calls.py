"""Calls of any op in the catalog, and ways to transform them without knowing the op."""

import copy
import dataclasses
import inspect

import pytest
import torch

from kernelcat import list_kernels
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.errors import MalformedCallError
from kernelcat.verification.verify import refusal, tensors_of, verify
from tests.support import DEVICE

TRITON_SPECS = list_kernels(backend="triton")


def specs_for(*ops):
    return [spec for spec in TRITON_SPECS if spec.op.removeprefix("attention.") in ops]


def each(specs):
    return pytest.mark.parametrize("spec", specs, ids=lambda spec: f"{spec.op.removeprefix('attention.')}-{spec.name}")


def declared(spec):
    op = CATALOG.op(spec.op)
    return op, cases_of(op)


def parameters_of(cases):
    return inspect.signature(cases.build).parameters


def mapped(op, call, change):
    """A copy of `call` with each tensor replaced by `change(path, tensor)`, under the paths of `tensors_of`."""

    def walk(path, value):
        if isinstance(value, torch.Tensor):
            return change(path, value)
        if isinstance(value, (list, tuple)):
            return type(value)(walk(f"{path}[{place}]", item) for place, item in enumerate(value))
        if held := [name for name in op.attributes if isinstance(getattr(value, name, None), torch.Tensor)]:
            value = copy.copy(value)
            vars(value).update({name: change(f"{path}.{name}", getattr(value, name)) for name in held})
        return value

    return {name: walk(name, value) for name, value in call.items()}


def accepts(spec, call, replacements):
    """Whether the contract and `spec` both allow `call` with other tensors, given by path."""
    try:
        return not refusal(spec, mapped(CATALOG.op(spec.op), call, replacements.get))
    except MalformedCallError:
        return False


def verified(spec, parameters, run=None):
    """As `verify`, on the case that `parameters` describe."""
    return verify(spec, dataclasses.replace(declared(spec)[1], tests={"given": parameters}), "given", DEVICE, run)


def covering_cases(spec):
    """The names of a few test cases that `spec` accepts here, which between them pass every tensor that any does."""
    op, cases = declared(spec)
    calls = {name: cases.make(name, DEVICE)[0] for name in cases.tests}
    shown = {
        name: {(path, t.dim()) for path, t in tensors_of(op, call).items() if t.numel()}
        for name, call in calls.items()
        if not refusal(spec, call)
    }
    chosen, missing = [], set().union(*shown.values())
    while missing:
        chosen.append(max(shown, key=lambda name: len(shown[name] & missing)))
        missing -= shown[chosen[-1]]
    return chosen
