"""What the workers of every benchmark do with their GPU."""

from __future__ import annotations

import contextlib
import importlib.metadata
import time
from collections.abc import Callable, Iterable

import torch

import kernelcat
from benchmarks.peers.base import NotApplicable
from benchmarks.results import Run
from benchmarks.workers import Last, one_line
from kernelcat.inventory import timing

_ATTEMPTS_WHEN_MEMORY_IS_SHORT = 5


def empty_run(peers: Iterable[str]) -> Run:
    """The card, its limits, and the versions of our own packages and of those among `peers` that are installed."""
    if not torch.cuda.is_available():
        raise RuntimeError("the benchmarks need a CUDA device")
    packages = {"kernelcat": kernelcat.__version__, "torch": torch.__version__.partition("+")[0]}
    packages["triton"] = importlib.import_module("triton").__version__  # the one that runs, if there are several
    for name in peers:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return Run(torch.cuda.get_device_name(), packages, *timing.limits())


def context_is_alive() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def run_to_compile(work: Callable[[], object]) -> str | Last | None:
    """Run something once, which fills Triton's disk cache. Return why that failed, if it did."""
    failure = None
    for attempt in range(_ATTEMPTS_WHEN_MEMORY_IS_SHORT):
        time.sleep(attempt)  # the other workers' cases come and go
        short = False
        try:
            work()
            torch.cuda.synchronize()
            failure = None
        except NotApplicable:
            pass
        except Exception as error:
            failure, short = one_line(error), isinstance(error, torch.OutOfMemoryError)
        if not context_is_alive():
            return Last(failure)
        torch.cuda.empty_cache()
        if not short:
            break
    return failure
