"""Spares Triton's interpreter the bookkeeping that takes most of its time. No result changes."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def _sizes(shape: Any) -> tuple[int, ...]:
    return tuple([getattr(size, "value", size) for size in getattr(shape, "values", shape)])


def _skip_unused_overflow_tests() -> None:
    """Each 32-bit sum and product is repeated in 64 bits, for an assertion that only debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_numpy_dtypes() -> None:
    plain, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in known:
            known[name] = plain(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype


def _remember_shapes() -> None:
    """Every intermediate value validates its shape and wraps it in constants, several times over."""
    plain_type, plain_tensor = tl.block_type.__init__, tl.tensor.__init__
    types: dict[Any, dict[str, Any]] = {}
    tensors: dict[Any, dict[str, Any]] = {}

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, _sizes(shape))) not in types:
            plain_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if (key := _sizes(type.shape) if type.is_block() else ()) not in tensors:
            plain_tensor(self, None, type)
            tensors[key] = dict(vars(self))
        vars(self).update(tensors[key], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


def _remember_builtins() -> None:
    """Every launch searches the whole language for the functions to patch, which are always the same."""
    names: dict[Any, list[str]] = {}

    def patch_builtins(holder: Any, builder: Any, scope: Any) -> None:
        if holder not in names:
            names[holder] = [name for name, member in inspect.getmembers(holder) if tl.core.is_builtin(member)]
        for name in names[holder]:
            if tl.core.is_builtin(member := getattr(holder, name)):
                interpreter._patch_attr(holder, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtins


def speed_up() -> None:
    _skip_unused_overflow_tests()
    _remember_numpy_dtypes()
    _remember_shapes()
    _remember_builtins()
