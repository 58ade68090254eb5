"""The shadow mode: a share of live calls is compared with the reference, and a call that differs is saved."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import random
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry import settings
from kernelcat.registry.errors import MismatchWarning, cause, warn_caller
from kernelcat.registry.fork_safety import fork_safe
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.selector import Decision
from kernelcat.registry.spec import KernelSpec
from kernelcat.serving import compare_call

DEFAULT_FOLDER = "kernelcat-failures"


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

    def __call__(self, runner: Callable[..., Any], decision: Decision) -> Callable[..., Any]:
        """`runner`, with a share of its calls compared. Of nested shadow modes only the latest does that."""
        op, spec = decision.op, decision.winner
        assert spec is not None
        latest = [wrapper for wrapper in decision.situation.settings.wrappers if isinstance(wrapper, Shadow)][-1]
        if latest is not self or spec is op.reference_spec or not decision.can_read_values:
            return runner

        def run(*args: Any, **kwargs: Any) -> Any:
            # Nothing can be read back while a graph is being captured.
            if self._random.random() >= self._rate or CATALOG.host.capturing():
                return runner(*args, **kwargs)
            return self._compared(op, spec, op.bind(args, kwargs), functools.partial(runner, *args, **kwargs))

        return run

    def _compared(self, op: Op, spec: KernelSpec, arguments: Arguments, launch: Callable[[], Any]) -> Any:
        """The result of `launch()`, with a warning if it is wrong. A failure to compare never reaches the caller."""
        try:
            for rule in op.reference_rules:
                if not rule.holds(arguments):
                    raise NotImplementedError(f"the reference needs {rule.text}")
            # A wild index would make the reference fault on the device.
            op.enforce(op.check_values, arguments)
            call = compare_call.keywords(op, arguments)
            before, twin = compare_call.private(op, call), compare_call.private(op, call)
        except Exception as error:
            self._skip(op, error)
            twin = None
        if twin is None:
            return launch()
        returned = launch()
        try:
            faults = "; ".join(compare_call.faults_of(op, spec, call, returned, twin))
        except Exception as error:
            self._skip(op, error)
            return returned
        with self._lock:
            self.compared += 1
            self.failed += bool(faults)
            if faults and spec not in self._messages:
                self._save(op, spec, faults, before, twin)
        if faults:
            warn_caller(self._messages[spec], MismatchWarning)
        return returned

    def _skip(self, op: Op, error: Exception) -> None:
        short = isinstance(error, torch.OutOfMemoryError)
        reason = "too little free memory" if short else re.sub(r"\b\d+\b", "N", cause(error))[:200]
        with self._lock:
            self.skipped[f"{op.name}: {reason}"] += 1

    def _save(self, op: Op, spec: KernelSpec, faults: str, before: dict[str, Any], twin: dict[str, Any]) -> None:
        try:
            path = compare_call.save(self._folder, op, spec, faults, before, twin)
            sequel = f"replay it with `kernelcat verify {path}`"
        except Exception as error:
            path, sequel = None, f"the call could not be saved: {cause(error)}"
        self.mismatches.append(Mismatch(spec, faults, path))
        self._messages[spec] = f"{op.name}: {spec.label} differs from the reference: {faults}; {sequel}"

    def __str__(self) -> str:
        with self._lock:
            lines = [f"{self.compared:,} compared with the reference, {self.failed:,} differed"]
            lines += (f"  - {message}" for message in self._messages.values())
            lines += (f"  - {count:,} skipped: {reason}" for reason, count in self.skipped.items())
        return "\n".join(lines)


def shadow(
    rate: float = 0.01, folder: str | os.PathLike[str] = DEFAULT_FOLDER
) -> contextlib.AbstractContextManager[Shadow]:
    """Compare the share `rate` of the calls that any thread makes during the block with the reference.

    A difference gives a `MismatchWarning`, and each spec's first one is saved in `folder` for `kernelcat verify`.
    `KERNELCAT_SHADOW_DIR` replaces the default folder.
    """
    if folder is DEFAULT_FOLDER:
        folder = os.environ.get("KERNELCAT_SHADOW_DIR") or DEFAULT_FOLDER
    return settings.wrapping(Shadow(rate, folder))


@functools.cache
def _process_shadow(rate: str, folder: str) -> Shadow | None:
    if rate == "0":
        return None
    share: Any = rate
    with contextlib.suppress(ValueError):
        share = float(rate)
    outcome = Shadow(share, folder or DEFAULT_FOLDER)
    atexit.register(lambda: print(f"kernelcat shadow mode:\n{outcome}", file=sys.stderr))
    return outcome


settings.wrap_by_variables(_process_shadow, "KERNELCAT_SHADOW", "KERNELCAT_SHADOW_DIR")
