"""The user's standing choices: context managers and environment variables."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from kernelcat.registry.spec import KernelBackend

_preferred: ContextVar[KernelBackend | None] = ContextVar("kernelcat_backend", default=None)
_invariant: ContextVar[bool] = ContextVar("kernelcat_batch_invariant", default=False)

# `os.environ.get` encodes its key and catches a KeyError on every miss, which costs as much as the rest of a
# dispatch. The dictionary behind it sees the same changes.
_environment: Any = getattr(os.environ, "_data", os.environ)
_BACKEND, _CHECK, _INTERPRET = (
    os.environ.encodekey(name) if _environment is not os.environ else name
    for name in ("KERNELCAT_BACKEND", "KERNELCAT_CHECK", "TRITON_INTERPRET")
)
_TRUE = ("1", "true", "on", "yes", "y")


class Settings(NamedTuple):
    preferred: KernelBackend | None = None
    batch_invariant: bool = False
    check_values: bool = False
    interpreter: bool = False


def token() -> tuple[Any, ...]:
    """A value that changes whenever `current()` does, and is cheap enough to take on every call."""
    read = _environment.get
    return _preferred.get(), _invariant.get(), read(_BACKEND), read(_CHECK), read(_INTERPRET)


def current() -> Settings:
    return _decoded(*token())


@functools.lru_cache(maxsize=64)
def _decoded(preferred: KernelBackend | None, invariant: bool, *variables: bytes | str | None) -> Settings:
    backend, check, interpret = (os.fsdecode(value or "").strip().lower() for value in variables)
    if preferred is None and backend:
        try:
            preferred = KernelBackend(backend)
        except ValueError as error:
            raise ValueError(f"KERNELCAT_BACKEND: {error}") from None
    return Settings(preferred, invariant, check in _TRUE, interpret in _TRUE)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


def use_backend(backend: KernelBackend | str) -> contextlib.AbstractContextManager[None]:
    """Try `backend` first within the block, in this thread or task. Calls that it declines fall back as usual."""
    return _setting(_preferred, KernelBackend(backend))


def batch_invariant() -> contextlib.AbstractContextManager[None]:
    """Within the block, use only kernels that give a request the same bits whatever else is in the batch."""
    return _setting(_invariant, True)
