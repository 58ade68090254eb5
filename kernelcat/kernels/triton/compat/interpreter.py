"""Repairs to Triton's interpreter, so that a kernel gives the same answer there as on a GPU.

Only a process that runs interpreted is changed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# Types that the interpreter stores as raw bits: PyTorch's dtype, and the integer dtype of the same width.
_RAW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"


def _is_raw(value: Any) -> bool:
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar.name in _RAW


def _decoded(handle: Any) -> Any:
    if not _is_raw(handle):
        return handle
    values = torch.from_numpy(handle.data.copy()).view(_RAW[handle.dtype.scalar.name][0])
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


def _encoded(data: np.ndarray, dtype: Any) -> Any:
    if dtype.name not in _RAW:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    real, bits = _RAW[dtype.name]
    values = torch.from_numpy(data.astype(np.float32))
    if real.itemsize == 1:
        values = values.clamp(-torch.finfo(real).max, torch.finfo(real).max)
    return interpreter.TensorHandle(values.to(real).view(bits).numpy(), dtype)


def _repair_floats() -> None:
    """Left alone it adds and multiplies the bit patterns of bf16 values, and truncates where hardware rounds."""
    builder = interpreter.InterpreterBuilder
    plain_binary, plain_dot = builder.binary_op, builder.create_dot

    def convert(plain: Callable[..., Any]) -> Callable[..., Any]:
        def cast(self: Any, source: Any, target: Any, *rounding: Any) -> Any:
            if _is_raw(source) or target.scalar.name in _RAW:
                return _encoded(_decoded(source).data, target.scalar)
            return plain(self, source, target, *rounding)

        return cast

    def binary_op(self: Any, left: Any, right: Any, op: Callable[..., Any]) -> Any:
        result = plain_binary(self, _decoded(left), _decoded(right), op)
        if result.data.dtype == bool:
            # A comparison keeps its operands' type, so broadcasting it would give a mask of integers.
            return interpreter.TensorHandle(result.data, tl.int1)
        return _encoded(result.data, left.dtype.scalar) if _is_raw(left) else result

    builder.cast_impl = convert(builder.cast_impl)
    builder.create_fp_to_fp = convert(builder.create_fp_to_fp)
    builder.binary_op = binary_op
    builder.create_dot = lambda self, a, b, *rest: plain_dot(self, _decoded(a), _decoded(b), *rest)
    builder.get_bf16 = lambda self, value: _encoded(np.array([value]), tl.bfloat16)


def _repair_maximum() -> None:
    builder = interpreter.InterpreterBuilder
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)


def _repair_loops() -> None:
    plain = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        plain(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _repair_calls() -> None:
    """Patch the language once a launch. Doing so at every nested call takes most of a small kernel's time."""
    plain_patch, plain_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[int] = set()

    def patch(function: Any) -> Any:
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return plain_patch(function)

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        # Masked-off lanes divide by zero and subtract infinities, which a GPU does in silence.
        with np.errstate(all="ignore"):
            return plain_launch(self, *args, **kwargs)

    interpreter._patch_lang = patch
    interpreter.GridExecutor.__call__ = launch


def _repair_integers() -> None:
    """An integer from 2^31 to 2^32 is typed int64 but stored as uint32, which spoils arithmetic on it."""
    plain = interpreter._implicit_cvt

    def convert(argument: Any) -> Any:
        value = plain(argument)
        if isinstance(argument, int) and value.dtype == tl.int64:
            value.handle.data = value.handle.data.astype(np.int64)
        return value

    interpreter._implicit_cvt = convert


def _repair_constants() -> None:
    """A constant times a tensor comes out as a constant that wraps the tensor, and `1 << constant` raises."""

    def method(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
        def combine(self: Any, other: Any) -> Any:
            value = other.value if isinstance(other, tl.constexpr) else other
            result = operation(value, self.value) if reflected else operation(self.value, value)
            return result if isinstance(result, tl.tensor) else tl.constexpr(result)

        return combine

    for name in (*_ARITHMETIC, *_COMPARISONS):
        setattr(tl.constexpr, f"__{name}__", method(getattr(operator, f"__{name}__"), reflected=False))
    for name in _ARITHMETIC:
        setattr(tl.constexpr, f"__r{name}__", method(getattr(operator, f"__{name}__"), reflected=True))


REPAIRS = {
    "interpreter-floats": _repair_floats,
    "interpreter-maximum": _repair_maximum,
    "interpreter-constants": _repair_constants,
    "interpreter-integers": _repair_integers,
    "interpreter-loops": _repair_loops,
    "interpreter-calls": _repair_calls,
}
