"""`python -m tests.release.stub` writes kernelcat/ops/__init__.pyi, which gives each op's handle its type."""

import inspect

import kernelcat.ops
from kernelcat.ops.common.catalog import CATALOG
from tests.support import ROOT

STUB = ROOT / "kernelcat/ops/__init__.pyi"

_TEMPLATE = """\
# Written by `python -m tests.release.stub`. Each handle has the signature of its op's reference.
# ruff: noqa: E501, I001
# fmt: off

import collections.abc
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from kernelcat.registry.handle import Kernel
{imports}

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

def _handle(reference: Callable[_Parameters, _Result]) -> Kernel[_Parameters, _Result]: ...

{names}
"""


def _reference(op):
    """Type checkers do not read `__signature__`, so a reference that sets it is spelled out."""
    if "__signature__" not in vars(op.reference):
        return f"from {op.reference.__module__} import {op.reference.__name__} as _{op.short_name}"

    def evaluated(annotation):
        return eval(annotation, op.reference.__globals__) if isinstance(annotation, str) else annotation

    parameters = [p.replace(annotation=evaluated(p.annotation)) for p in op.signature.parameters.values()]
    signature = inspect.Signature(parameters, return_annotation=evaluated(op.signature.return_annotation))
    return f"def _{op.short_name}{signature}: ..."


def text():
    ops = [op for op in CATALOG.ops() if op.reference.__module__.startswith("kernelcat.ops.")]
    imports = [_reference(op) for op in ops]
    names = {op.short_name: f" = _handle(_{op.short_name})" for op in ops}
    names |= {f"can_use_{op.short_name}": ": Callable[..., bool]" for op in ops}
    for name, family in kernelcat.ops._EXPORTED_BY.items():
        if name in vars(family):
            imports.append(f"from {family.__name__} import {name} as {name}")
            names.pop(name, None)
        else:  # imported on demand
            names[name] = ": Any"
    return _TEMPLATE.format(
        imports="\n".join(sorted(imports, key=lambda line: line.startswith("def"))),
        names="\n".join(map("".join, names.items())),
    )


if __name__ == "__main__":
    STUB.write_text(text())
