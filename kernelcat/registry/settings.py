"""The user's standing choices: context managers and environment variables."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from kernelcat.registry import tuning_file, variables
from kernelcat.registry.fork_safety import fork_safe
from kernelcat.registry.spec import KernelBackend
from kernelcat.registry.tuning import Tuning
from kernelcat.registry.watchers import DEFAULT_FOLDER, Shadow, Trace

_Watcher = TypeVar("_Watcher", Trace, Shadow)

_preferred: ContextVar[KernelBackend | None] = ContextVar("kernelcat_backend", default=None)
_invariant: ContextVar[bool] = ContextVar("kernelcat_batch_invariant", default=False)
_tuning: ContextVar[Tuning | None] = ContextVar("kernelcat_tuning", default=None)
_NO_TUNING = Tuning("", "", "", ())
# For the whole process, since a server's calls come from other threads than the one that watches.
_watchers: tuple[Trace | Shadow, ...] = ()
_watchers_lock = fork_safe(threading.Lock())

# `os.environ.get` encodes its key and catches a KeyError on every miss, which costs as much as the rest of a
# dispatch. The dictionary behind it sees the same changes.
_environment: Any = getattr(os.environ, "_data", os.environ)
_BACKEND, _INVARIANT, _CHECK, _INTERPRET, _TRACE, _SHADOW, _TUNING = (
    os.environ.encodekey(name) if _environment is not os.environ else name
    for name in (
        "KERNELCAT_BACKEND",
        "KERNELCAT_BATCH_INVARIANT",
        "KERNELCAT_CHECK",
        "TRITON_INTERPRET",
        "KERNELCAT_TRACE",
        "KERNELCAT_SHADOW",
        "KERNELCAT_TUNING",
    )
)
_TRUE, _FALSE = ("1", "true", "on", "yes", "y"), ("", "0", "false", "off", "no", "n")


class Settings(NamedTuple):
    preferred: KernelBackend | None = None
    batch_invariant: bool = False
    check_values: bool = False
    interpreter: bool = False
    tuning: Tuning | None = None
    traces: tuple[Trace, ...] = ()
    shadow: Shadow | None = None


def token() -> tuple[Any, ...]:
    """A value that changes whenever `current()` does, and is cheap enough to take on every call."""
    read = _environment.get
    return (
        _preferred.get(),
        _invariant.get(),
        _tuning.get(),
        _watchers,
        len(_environment),  # so that a misspelt variable is noticed as soon as it is set
        read(_BACKEND),
        read(_INVARIANT),
        read(_CHECK),
        read(_INTERPRET),
        read(_TRACE),
        read(_SHADOW),
        read(_TUNING),
    )


def current() -> Settings:
    variables.refuse_misspelt(list(_environment if _environment is not os.environ else os.environb))
    with _watchers_lock:  # so that threads agree on the watchers that the environment asks for
        return _decoded(*token(), _shadow_folder())


@functools.lru_cache(maxsize=64)
def _decoded(
    preferred: KernelBackend | None,
    invariant: bool,
    tuning: Tuning | None,
    watchers: tuple[Trace | Shadow, ...],
    _count: int,
    *values: bytes | str | None,
) -> Settings:
    *words, path, folder = (os.fsdecode(value or "").strip() for value in values)
    backend, always_invariant, check, interpret, tracing, rate = (word.lower() for word in words)
    invariant |= _is_on("KERNELCAT_BATCH_INVARIANT", always_invariant)
    if backend:
        with _blaming("KERNELCAT_BACKEND"):
            named = KernelBackend(backend)
        preferred = preferred or named
    if tuning is None and path:
        with _blaming("KERNELCAT_TUNING"):
            tuning = _tuning_at(path)
    if _is_on("KERNELCAT_TRACE", tracing):
        watchers = (_process_trace(), *watchers)
    if rate not in ("", "0"):
        with _blaming("KERNELCAT_SHADOW"):
            watchers = (_process_shadow(rate, folder), *watchers)
    return Settings(
        preferred,
        invariant,
        _is_on("KERNELCAT_CHECK", check),
        interpret in _TRUE,
        # A tuning chooses by the size of the batch.
        None if invariant or tuning is _NO_TUNING else tuning,
        tuple(watcher for watcher in watchers if isinstance(watcher, Trace)),
        next((watcher for watcher in reversed(watchers) if isinstance(watcher, Shadow)), None),
    )


def _is_on(variable: str, word: str) -> bool:
    if word not in _TRUE and word not in _FALSE:
        raise ValueError(f"{variable}: expected 1 or 0, got {word!r}")
    return word in _TRUE


@contextlib.contextmanager
def _blaming(variable: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None


_tuning_at = functools.cache(tuning_file.read)


def _reported_at_exit(title: str, watcher: _Watcher) -> _Watcher:
    atexit.register(lambda: print(f"kernelcat {title}:\n{watcher}", file=sys.stderr))
    return watcher


@functools.cache
def _process_trace() -> Trace:
    return _reported_at_exit("trace", Trace())


def _shadow_folder() -> str:
    return os.environ.get("KERNELCAT_SHADOW_DIR") or DEFAULT_FOLDER


@functools.cache
def _process_shadow(rate: str, folder: str) -> Shadow:
    share: Any = rate
    with contextlib.suppress(ValueError):
        share = float(rate)
    return _reported_at_exit("shadow mode", Shadow(share, folder))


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
def _watching(watcher: _Watcher) -> Iterator[_Watcher]:
    global _watchers
    with _watchers_lock:
        _watchers += (watcher,)
    try:
        yield watcher
    finally:
        with _watchers_lock:
            _watchers = tuple(other for other in _watchers if other is not watcher)


def trace() -> contextlib.AbstractContextManager[Trace]:
    """Count the calls that any thread makes during the block, by the spec that served them and why."""
    return _watching(Trace())


def shadow(
    rate: float = 0.01, folder: str | os.PathLike[str] = DEFAULT_FOLDER
) -> contextlib.AbstractContextManager[Shadow]:
    """Compare the share `rate` of the calls that any thread makes during the block with the reference.

    A difference gives a `MismatchWarning`, and each spec's first one is saved in `folder` for `kernelcat verify`.
    `KERNELCAT_SHADOW_DIR` replaces the default folder.
    """
    return _watching(Shadow(rate, _shadow_folder() if folder is DEFAULT_FOLDER else folder))
