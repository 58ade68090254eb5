"""Coming between a launcher and Triton, so that its kernels are named or compiled but never run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from threading import RLock, get_ident
from typing import Any
from unittest import mock

from triton.runtime import JITFunction, driver

plain_run = JITFunction.run
_patching = RLock()


@contextlib.contextmanager
def _replacing(owner: type, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method for this thread. Others go on launching and compiling."""
    with _patching:
        thread, plain = get_ident(), getattr(owner, method)

        def either(*args: Any, **kwargs: Any) -> Any:
            return (replacement if get_ident() == thread else plain)(*args, **kwargs)

        with mock.patch.object(owner, method, either):
            yield


def replacing_launches(run: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Within the block, `kernel[grid](...)` calls `run(kernel, ..., grid=grid, warmup=False)`."""
    return _replacing(JITFunction, "run", run)


def replacing_compilation(stand_in: Callable[[Any, str], Any]) -> contextlib.AbstractContextManager[None]:
    """Within the block, `stand_in(kernel, specialisation)` is taken for a kernel that has yet to be compiled."""
    return _replacing(JITFunction, "_do_compile", lambda kernel, key, *_, **__: stand_in(kernel, key))


class NotCompiledError(Exception):
    """Triton's disk cache lacks a kernel."""


def only_from_the_cache(kernel: Any) -> contextlib.AbstractContextManager[None]:
    """Within the block, a kernel that has been asked for before raises `NotCompiledError` instead of compiling."""

    def refuse(*_: Any) -> None:
        raise NotCompiledError(kernel.__name__)

    return _replacing(kernel.ASTSource, "make_ir", refuse)


@contextlib.contextmanager
def using_driver(stand_in: Any) -> Iterator[None]:
    before = driver._active  # reading `driver.active` would load the real driver, and there may be none
    driver.set_active(stand_in)
    try:
        yield
    finally:
        driver.set_active(before)
