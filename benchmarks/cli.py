"""Time kernelcat's benchmark cases beside the peers, or render saved runs."""

from __future__ import annotations

import argparse
import collections
import functools
import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import OURS, Measurement, Run, Task
from benchmarks.table import as_markdown, as_text
from benchmarks.workers import Lost, each_result, preload


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="ops, by name, part of a name or glob (default: all)")
    add("--case", nargs="+", action="extend", default=[], metavar="NAME", help="only these cases, such as D1 E2")
    add("--draw", type=int, metavar="SEED", help="time 20 random shapes of real models instead of the fixed cases")
    add("--json", type=Path, metavar="FILE", help="save the run here, after every measurement")
    add("--ours-only", action="store_true", help="leave out the peers")
    add("--sglang", metavar="DIR", help="an unpacked SGLang wheel (default: the first on the import path)")
    add("--jobs", type=int, default=0, metavar="N", help="first compile everything in N processes")
    add("--compile-only", action="store_true", help="stop after compiling")
    add("--timeout", type=float, default=180, metavar="S", help="seconds for one implementation on one case")
    add("--markdown", nargs="+", type=Path, metavar="FILE", help="print saved runs as Markdown, and run nothing")
    add("--show", nargs="+", type=Path, metavar="FILE", help="print saved runs as text, and run nothing")
    add("--plot", type=Path, metavar="IMAGE", help="with --markdown or --show, also draw the first run (matplotlib)")
    return parser


def _in_worker(name: str, *arguments: Any) -> Any:
    """Call a function of `measure`, which this process never imports: it stays clear of PyTorch and the GPU."""
    return getattr(importlib.import_module("benchmarks.measure"), name)(*arguments)


def _apply(call: tuple[Any, ...]) -> Any:
    return _in_worker(*call)


def _ask(timeout: float, *call: Any) -> Any:
    [(_, answer)] = each_result(_apply, [call], 1, timeout)
    if isinstance(answer, Lost):
        raise SystemExit(f"benchmarks: {answer.reason}")
    return answer


def _report(task: Task, outcome: str, start: float) -> None:
    words = " ".join(filter(None, task)).removeprefix("attention.")
    print(f"[{time.monotonic() - start:5.1f} s] {words}: {outcome}", file=sys.stderr, flush=True)


def _spread(tasks: Sequence[Task]) -> list[Task]:
    """An op's cases mostly share their kernels, so keep them apart; FLA autotunes for longest and goes first."""
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    turns = {}
    for task in tasks:
        turns[task] = seen[task.op, task.peer]
        seen[task.op, task.peer] += 1
    # Ops with many cases have many kernels too, and would otherwise make a long tail.
    return sorted(tasks, key=lambda task: (task.peer != "FLA", turns[task] / seen[task.op, task.peer]))


def _compile(tasks: Sequence[Task], jobs: int, timeout: float) -> dict[Task, str]:
    """Return the tasks that hung or crashed, with the reasons."""
    start, lost = time.monotonic(), {}
    for task, failure in each_result(functools.partial(_in_worker, "compile_once"), _spread(tasks), jobs, timeout):
        if isinstance(failure, Lost):
            failure = lost[task] = failure.reason
        _report(task, failure or "ready", start)
    return lost


def _time(tasks: Sequence[Task], run: Run, options: argparse.Namespace) -> None:
    start = time.monotonic()
    for task, result in each_result(functools.partial(_in_worker, "measure"), tasks, 1, options.timeout):
        if result is not None:
            result = Measurement.failed(task, result.reason) if isinstance(result, Lost) else result
            run.measurements.append(result)
            _report(task, (f"{result.seconds * 1e6:.1f} µs " if result.seconds else "") + result.note, start)
            if options.json:
                run.save(options.json)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if files := options.markdown or options.show:
        try:
            runs = [Run.load(file) for file in files]
            for run in runs:
                run.measurements = [m for m in run.measurements if not options.case or m.case in options.case]
            print("\n\n".join(map(as_markdown if options.markdown else as_text, runs)))
            if options.plot:
                importlib.import_module("benchmarks.plot").save_plot(runs[0], options.plot)
        except (OSError, ValueError, ImportError) as error:
            parser.error(str(error))
        return 0
    if options.plot:
        parser.error("--plot draws a saved run; give that with --show")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")

    if options.draw is not None:
        os.environ["BENCHMARKS_DRAW"] = str(options.draw)
    if options.sglang:
        os.environ["BENCHMARKS_SGLANG"] = options.sglang
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    preload("benchmarks.measure", "triton")
    tasks = _ask(options.timeout, "list_tasks", options.patterns, options.case, options.ours_only)

    lost = {}
    if options.jobs > 0 or options.compile_only:
        lost = _compile(tasks, max(options.jobs, 1), options.timeout)
        if options.compile_only:
            return 0
    run = _ask(options.timeout, "describe_machine")
    run.measurements += (Measurement.failed(task, reason) for task, reason in lost.items())
    try:
        _time([task for task in tasks if task not in lost], run, options)
    finally:
        print(as_text(run), flush=True)
    return int(any(m.peer == OURS and m.seconds is None for m in run.measurements))
