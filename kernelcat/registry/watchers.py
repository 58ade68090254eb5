"""What the trace and the shadow mode keep about live calls."""

from __future__ import annotations

import collections
import os
import random
import threading
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelcat.registry.fork_safety import fork_safe
from kernelcat.registry.spec import KernelSpec

if TYPE_CHECKING:
    from kernelcat.registry.selector import Decision

DEFAULT_FOLDER = "kernelcat-failures"


class Served(NamedTuple):
    """`spec` ran `calls` calls, after the specs in `declined` had refused them. That maps their labels to reasons."""

    spec: KernelSpec
    calls: int
    declined: dict[str, tuple[str, ...]]


Route = tuple[KernelSpec, tuple[tuple[str, tuple[str, ...]], ...]]


def route_of(decision: Decision) -> Route:
    assert decision.winner is not None
    return decision.winner, tuple((spec.label, tuple(why)) for spec, why in decision.reasons.items() if why)


class Trace:
    """Which spec served each op, how often, and why no spec ahead of it did. Printing it gives a report."""

    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._calls: dict[Route, list[int]] = {}

    def _tally(self, route: Route) -> list[int]:
        """A cell that holds the route's count. Hashing a spec on every call would take microseconds."""
        with self._lock:
            return self._calls.setdefault(route, [0])

    def _count(self, tally: list[int]) -> None:
        with self._lock:
            tally[0] += 1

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


class Mismatch(NamedTuple):
    """A call on which `spec` differed from the reference. `path` is None if it could not be saved."""

    spec: KernelSpec
    faults: str
    path: Path | None


class Shadow:
    """The outcome of the shadow mode so far. Printing it gives a report.

    Attributes:
        compared: how many calls were compared with the reference.
        failed: how many of them differed.
        mismatches: the first such call of each spec.
        skipped: for each reason, how many sampled calls could not be compared.
    """

    def __init__(self, rate: float, folder: str | os.PathLike[str]) -> None:
        if isinstance(rate, bool) or not isinstance(rate, (int, float)) or not 0 <= rate <= 1:
            raise ValueError(f"expected the share of calls to compare, from 0 to 1, got {rate!r}")
        self.compared = self.failed = 0
        self.mismatches: list[Mismatch] = []
        self.skipped: collections.Counter[str] = collections.Counter()
        self._rate, self._folder = rate, Path(folder).expanduser().absolute()
        # Every n-th call would keep hitting the same layers, and the global generator is the program's.
        self._random = random.Random()
        self._lock = fork_safe(threading.RLock())
        self._messages: dict[KernelSpec, str] = {}

    def _samples(self) -> bool:
        return self._random.random() < self._rate

    def __str__(self) -> str:
        with self._lock:
            lines = [f"{self.compared:,} compared with the reference, {self.failed:,} differed"]
            lines += (f"  - {message}" for message in self._messages.values())
            lines += (f"  - {count:,} skipped: {reason}" for reason, count in self.skipped.items())
        return "\n".join(lines)
