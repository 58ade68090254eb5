"""The user's standing choices: context managers and environment variables."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from kernelcat.registry import tuning_file, variables
from kernelcat.registry.fork_safety import fork_safe
from kernelcat.registry.spec import KernelBackend
from kernelcat.registry.tuning import Tuning

Wrapper = Callable[[Callable[..., Any], Any], Callable[..., Any]]
"""Takes the function that runs a call and the selector's `Decision`, and returns the function to run instead."""

_Wrapper = TypeVar("_Wrapper", bound=Wrapper)

_preferred: ContextVar[KernelBackend | None] = ContextVar("kernelcat_backend", default=None)
_invariant: ContextVar[bool] = ContextVar("kernelcat_batch_invariant", default=False)
_tuning: ContextVar[Tuning | None] = ContextVar("kernelcat_tuning", default=None)
_NO_TUNING = Tuning("", "", "", ())
# For the whole process, since a server's calls come from other threads than the one that traces them.
_wrappers: tuple[Wrapper, ...] = ()
_wrappers_lock = fork_safe(threading.Lock())

# `os.environ.get` encodes its key and catches a KeyError on every miss, which costs as much as the rest of a
# dispatch. The dictionary behind it sees the same changes.
_environment: Any = getattr(os.environ, "_data", os.environ)
_read, _present = _environment.get, _environment.keys()
_encoded: Any = str if _environment is os.environ else os.environ.encodekey
_NAMES = ("KERNELCAT_BACKEND", "KERNELCAT_BATCH_INVARIANT", "KERNELCAT_CHECK", "KERNELCAT_TUNING", "TRITON_INTERPRET")
_BACKEND, _INVARIANT, _CHECK, _TUNING, _INTERPRET = map(_encoded, _NAMES)
_wrapper_makers: list[tuple[tuple[str, ...], Callable[..., Wrapper | None]]] = []
_wrapper_keys: list[Any] = []
_TRUE, _FALSE = ("1", "true", "on", "yes", "y"), ("", "0", "false", "off", "no", "n")


class Settings(NamedTuple):
    preferred: KernelBackend | None = None
    batch_invariant: bool = False
    check_values: bool = False
    interpreter: bool = False
    tuning: Tuning | None = None
    wrappers: tuple[Wrapper, ...] = ()
    """The innermost first, which is the oldest."""


def token() -> tuple[Any, ...]:
    """A value that changes whenever `current()` does, and is cheap enough to take on every call."""
    return (
        _preferred.get(),
        _invariant.get(),
        _tuning.get(),
        _wrappers,
        len(_environment),  # so that a misspelt variable is noticed as soon as it is set
        () if _present.isdisjoint(_wrapper_keys) else tuple(map(_read, _wrapper_keys)),
        _read(_BACKEND),
        _read(_INVARIANT),
        _read(_CHECK),
        _read(_TUNING),
        _read(_INTERPRET),
    )


def current() -> Settings:
    variables.refuse_misspelt(list(_environment if _environment is not os.environ else os.environb))
    with _wrappers_lock:  # so that threads agree on the wrappers that the environment asks for
        return _decoded(*token())


def is_batch_invariant() -> bool:
    """`current().batch_invariant`, at almost no cost while the mode is off."""
    return _invariant.get() or (bool(_read(_INVARIANT)) and current().batch_invariant)


@functools.lru_cache(maxsize=64)
def _decoded(
    preferred: KernelBackend | None,
    invariant: bool,
    tuning: Tuning | None,
    wrappers: tuple[Wrapper, ...],
    _count: int,
    wrapper_values: tuple[bytes | str | None, ...],
    *values: bytes | str | None,
) -> Settings:
    pairs = itertools.zip_longest((*_NAMES, *map(os.fsdecode, _wrapper_keys)), (*values, *wrapper_values))
    words = {name: os.fsdecode(value or "").strip() for name, value in pairs}

    def parsed(parse: Callable[..., Any], *names: str) -> Any:
        """None if the first of the variables is unset or empty. It takes the blame for an error."""
        try:
            return parse(*(words[name] for name in names)) if words[names[0]] else None
        except ValueError as error:
            raise ValueError(f"{names[0]}: {error}") from None

    invariant |= bool(parsed(is_on, "KERNELCAT_BATCH_INVARIANT"))
    backend = parsed(KernelBackend, "KERNELCAT_BACKEND")
    tuning = tuning or parsed(_tuning_at, "KERNELCAT_TUNING")
    return Settings(
        preferred or backend,
        invariant,
        bool(parsed(is_on, "KERNELCAT_CHECK")),
        words["TRITON_INTERPRET"].lower() in _TRUE,
        # A tuning chooses by the size of the batch.
        None if invariant or tuning is _NO_TUNING else tuning,
        (*filter(None, (parsed(make, *names) for names, make in _wrapper_makers)), *wrappers),
    )


def is_on(word: str) -> bool:
    """The meaning of a variable that is a switch."""
    if word.lower() not in _TRUE + _FALSE:
        raise ValueError(f"expected 1 or 0, got {word.lower()!r}")
    return word.lower() in _TRUE


_tuning_at = functools.cache(tuning_file.read)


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
    """Within the block, use only kernels that give a request the same bits whatever else is in the batch.

    It holds for this thread or task. `KERNELCAT_BATCH_INVARIANT=1` does the same for the whole process.
    """
    return _setting(_invariant, True)


def use_tuning(path: str | os.PathLike[str] | None) -> contextlib.AbstractContextManager[None]:
    """Obey a file of `kernelcat tune` within the block, in this thread or task; or with None, obey none."""
    return _setting(_tuning, _NO_TUNING if path is None else tuning_file.read(path))


@contextlib.contextmanager
def wrapping(wrapper: _Wrapper) -> Iterator[_Wrapper]:
    """Put `wrapper` round the calls that any thread makes during the block."""
    global _wrappers
    with _wrappers_lock:
        _wrappers += (wrapper,)
    try:
        yield wrapper
    finally:
        with _wrappers_lock:
            _wrappers = tuple(other for other in _wrappers if other is not wrapper)


def wrap_by_variables(make: Callable[..., Wrapper | None], *names: str) -> None:
    """While the first of these environment variables is set, put `make(*their values)` round every call."""
    with _wrappers_lock:
        _wrapper_makers.append((names, make))
        _wrapper_keys.extend(map(_encoded, names))
