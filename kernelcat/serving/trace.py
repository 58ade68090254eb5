"""The trace: which spec served each call, and why no spec ahead of it did."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from kernelcat.registry import settings
from kernelcat.registry.fork_safety import fork_safe
from kernelcat.registry.selector import Decision
from kernelcat.registry.spec import KernelSpec

# A spec, and the label and reasons of each spec that declined before it.
_Route = tuple[KernelSpec, tuple[tuple[str, tuple[str, ...]], ...]]


class Served(NamedTuple):
    """`spec` ran `calls` calls, after the specs in `declined` had refused them. That maps their labels to reasons."""

    spec: KernelSpec
    calls: int
    declined: dict[str, tuple[str, ...]]


class Trace:
    """Which spec served each op, how often, and why no spec ahead of it did. Printing it gives a report."""

    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._calls: dict[_Route, list[int]] = {}

    def __call__(self, runner: Callable[..., Any], decision: Decision) -> Callable[..., Any]:
        """`runner`, counted."""
        assert decision.winner is not None
        declined = tuple((spec.label, tuple(why)) for spec, why in decision.reasons.items() if why)
        # The count is in a cell, because hashing a spec on every call would take microseconds.
        with self._lock:
            count = self._calls.setdefault((decision.winner, declined), [0])

        def run(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                count[0] += 1
            return runner(*args, **kwargs)

        return run

    @property
    def served(self) -> list[Served]:
        """By op, the most frequent first."""
        with self._lock:
            rows = [Served(spec, calls, dict(why)) for (spec, why), [calls] in self._calls.items() if calls]
        return sorted(rows, key=lambda row: (row.spec.op, -row.calls))

    def __str__(self) -> str:
        lines, previous = [], None
        for spec, calls, declined in self.served:
            lines += [spec.op] * (spec.op != previous)
            lines.append(f"  {spec.label}: {calls:,} call{'s' * (calls != 1)}")
            lines += (f"    - {label} {reason}" for label, reasons in declined.items() for reason in reasons)
            previous = spec.op
        return "\n".join(lines) or "no kernel was called"


def trace() -> AbstractContextManager[Trace]:
    """Count the calls that any thread makes during the block, by the spec that served them and why."""
    return settings.wrapping(Trace())


@functools.cache
def _process_trace() -> Trace:
    calls = Trace()
    atexit.register(lambda: print(f"kernelcat trace:\n{calls}", file=sys.stderr))
    return calls


settings.wrap_by_variables(lambda word: _process_trace() if settings.is_on(word) else None, "KERNELCAT_TRACE")
