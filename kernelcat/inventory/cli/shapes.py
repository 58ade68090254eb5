"""The options that change a case's sizes and dtypes, and the calls that result."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer

from kernelcat.inventory.cli.options import UsageError, unknown
from kernelcat.inventory.dtype_names import DTYPE_NAMES
from kernelcat.ops.common.cases import Cases
from kernelcat.registry.errors import MalformedCallError, cause
from kernelcat.registry.op import Op

Dtype = Annotated[str | None, typer.Option("--dtype", metavar="DTYPE", help="Of the activations: bf16, ...")]
KvDtype = Annotated[str | None, typer.Option("--kv-dtype", metavar="DTYPE", help="Of the cache: e4m3, ...")]
ShapeOption = Annotated[
    list[str] | None, typer.Option("--shape", metavar="K=V,...", help="Sizes and options: heads=32,causal=false.")
]

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def dtype_named(word: str) -> torch.dtype:
    long_names = {short: long for long, short in DTYPE_NAMES.items()} | {"int8": "int8", "nvfp4": "uint8"}
    name = word.lower().removeprefix("torch.")
    if not isinstance(dtype := vars(torch).get(long_names.get(name, name)), torch.dtype):
        raise unknown("dtype", word, long_names)
    return dtype


class _LowerCaseConstants(ast.NodeTransformer):
    """Reads true, false, none and null, in any case, as Python's constants."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        word = node.id.lower()
        return ast.Constant(_CONSTANTS[word]) if word in _CONSTANTS else node


def _assigned(flag: str, text: str) -> dict[str, Any]:
    try:
        call = _LowerCaseConstants().visit(ast.parse(f"shape({text})", mode="eval").body)
        if isinstance(call, ast.Call) and not call.args and all(keyword.arg for keyword in call.keywords):
            return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        pass
    words = "a word needs quotes that the shell leaves alone, as in \"kv_layout='HND'\""
    raise UsageError(f"{flag}: expected names and numbers such as heads=32,head_dim=128, got {text!r}; {words}")


def assignments(flag: str, texts: list[str] | None) -> dict[str, Any]:
    """The values in texts such as "heads=32,lengths=[5,9]"."""
    return {key: value for text in texts or () for key, value in _assigned(flag, text).items()}


def overrides(shape: list[str] | None, dtype: str | None, kv_dtype: str | None) -> dict[str, Any]:
    """The parameters that the three options give to a case's builder."""
    dtypes = {"dtype": dtype, "kv_dtype": kv_dtype}
    return assignments("--shape", shape) | {key: dtype_named(word) for key, word in dtypes.items() if word is not None}


def _blame_unknown_parameter(cases: Cases, given: dict[str, Any]) -> None:
    """For after a failure: a builder may hand on names that it does not list, so none can be refused beforehand."""
    listed = list(inspect.signature(cases.build).parameters.values())[1:]
    names = [parameter.name for parameter in listed if parameter.kind is not parameter.VAR_KEYWORD]
    names += (name for case in (*cases.tests.values(), *cases.benchmarks.values()) for name in case)
    for name in given:
        if name not in names:
            raise unknown("parameter", name, names)


def _build(cases: Cases, name: str, parameters: dict[str, Any], devices: Sequence[str]) -> dict[str, Any]:
    """The case on the first of `devices` where it builds."""
    for device in devices:
        try:
            return cases.make(name, device, **parameters)[0]
        except Exception as error:
            failure = cause(error)
    raise UsageError(f"case {name} cannot be built with these parameters: {failure}")


def checked_call(op: Op, cases: Cases, name: str, given: dict[str, Any], device: str | None = None) -> dict[str, Any]:
    """A well-formed call: the case `name` with the parameters `given`. Without a `device`, large tensors are empty."""
    # Some small cases compute values, which "meta" cannot.
    devices = [device] if device else ["meta", "cpu"] if name in cases.tests else ["meta"]
    try:
        call = _build(cases, name, given, devices)
        op.enforce(op.check, op.bind((), call))
    except (UsageError, MalformedCallError) as error:
        _blame_unknown_parameter(cases, given)
        raise UsageError(str(error)) from None
    return call
