"""Coming between one thread's calls of the handles and their kernels."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry import settings
from kernelcat.registry.op import Op
from kernelcat.registry.selector import Decision
from kernelcat.serving.compare_call import keywords
from kernelcat.serving.model_calls import Keywords

_Take = Callable[[Decision, Callable[[], Any], Keywords], Any]


def _replacing(take: _Take) -> contextlib.AbstractContextManager[Any]:
    """`take(decision, run, call)` stands in for each call of this thread, other than those that it makes itself."""
    idle = {threading.get_ident()}

    def wrapper(runner: Callable[..., Any], decision: Decision) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) not in idle:
                return runner(*args, **kwargs)
            idle.remove(thread)
            try:
                call = keywords(decision.op, decision.op.bind(args, kwargs))
                return take(decision, lambda: runner(*args, **kwargs), call)
            finally:
                idle.add(thread)

        return run

    return settings.wrapping(wrapper)


@contextlib.contextmanager
def intercepting(take: Callable[[Op, Keywords], Any]) -> Iterator[None]:
    """Within the block, a handle runs nothing, and returns `take(op, call)`."""
    with _replacing(lambda decision, _, call: take(decision.op, call)), torch.no_grad():
        yield


@contextlib.contextmanager
def preparing(prepare: Callable[[Op, Keywords], None]) -> Iterator[None]:
    """Within the block, `prepare(op, call)` comes before each call that is neither pinned nor being captured."""

    def take(decision: Decision, run: Callable[[], Any], call: Keywords) -> Any:
        if decision.situation.pin is None and decision.can_read_values and not CATALOG.host.capturing():
            prepare(decision.op, call)
            if decision.winner in CATALOG.selector.struck:
                return CATALOG.get_kernel(decision.op.name)(**call)
        return run()

    with _replacing(take):
        yield
