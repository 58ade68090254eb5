"""What the commands that time kernels share: their options, and the process that hands tasks to the workers."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.workers import Lost, each_result, preload


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", type=new_file, metavar="FILE", help="save the run here, after every measurement")
    add("--ours-only", action="store_true", help="leave out the peers")
    add("--jobs", type=int, default=0, metavar="N", help="first compile everything in N processes")
    add("--compile-only", action="store_true", help="stop after compiling")
    add("--timeout", type=float, default=180, metavar="S", help="seconds for one task, after which it counts as failed")


def new_file(name: str) -> Path:
    """For an option that names where a run is saved, which must not fail only after the run."""
    if not Path(name).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {Path(name).parent}")
    return Path(name)


def _in_worker(module: str, name: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(importlib.import_module(module), name)(*arguments)


class Runner:
    """Calls a module's functions in workers. This process never imports it, and stays clear of PyTorch and the GPU."""

    def __init__(self, module: str, timeout: float) -> None:
        self.module, self.timeout, self.start = module, timeout, time.monotonic()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")
        preload(module, "triton")

    def ask(self, name: str, *arguments: Any) -> Any:
        """Make one call, and end the program if it fails."""
        [(_, answer)] = each_result(functools.partial(_in_worker, self.module, name), [arguments], 1, self.timeout)
        if isinstance(answer, Lost):
            raise SystemExit(f"benchmarks: {answer.reason}")
        return answer

    def each(self, name: str, tasks: Iterable[Any], *more: Any, jobs: int = 1) -> Iterator[tuple[Any, Any]]:
        """Yield each task with `name(task, *more)`, or with `Lost`."""
        function, calls = functools.partial(_in_worker, self.module, name), [(task, *more) for task in tasks]
        for (task, *_), result in each_result(function, calls, jobs, self.timeout):
            yield task, result

    def report(self, words: Iterable[str], outcome: str) -> None:
        subject = " ".join(filter(None, words)).removeprefix("attention.")
        print(f"[{time.monotonic() - self.start:5.1f} s] {subject}: {outcome}", file=sys.stderr, flush=True)
