"""Time kernelcat's benchmark cases beside the peers, or render saved runs."""

from __future__ import annotations

import argparse
import collections
import importlib
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks.results import OURS, Measurement, Run, Task
from benchmarks.runner import Runner, add_run_options
from benchmarks.table import as_markdown, as_text
from benchmarks.workers import Lost


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="ops, by name, part of a name or glob (default: all)")
    add("--case", nargs="+", action="extend", default=[], metavar="NAME", help="only these cases, such as D1 E2")
    add("--draw", type=int, metavar="SEED", help="time 20 random shapes of real models instead of the fixed cases")
    add("--sglang", metavar="DIR", help="an unpacked SGLang wheel (default: the first on the import path)")
    add_run_options(parser)
    add("--markdown", nargs="+", type=Path, metavar="FILE", help="print saved runs as Markdown, and run nothing")
    add("--show", nargs="+", type=Path, metavar="FILE", help="print saved runs as text, and run nothing")
    add("--plot", type=Path, metavar="IMAGE", help="with --markdown or --show, also draw the first run (matplotlib)")
    return parser


def _spread(tasks: Sequence[Task]) -> list[Task]:
    """An op's cases mostly share their kernels, so keep them apart; FLA autotunes for longest and goes first."""
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    turns = {}
    for task in tasks:
        turns[task] = seen[task.op, task.peer]
        seen[task.op, task.peer] += 1
    # Ops with many cases have many kernels too, and would otherwise make a long tail.
    return sorted(tasks, key=lambda task: (task.peer != "FLA", turns[task] / seen[task.op, task.peer]))


def _compile(runner: Runner, tasks: Sequence[Task], jobs: int) -> tuple[dict[Task, str], bool]:
    """Return the tasks that hung or crashed, with the reasons, and whether one of our own failed in any way."""
    lost, ours_failed = {}, False
    for task, failure in runner.each("compile_once", _spread(tasks), jobs=jobs):
        if isinstance(failure, Lost):
            failure = lost[task] = failure.reason
        runner.report(task, failure or "ready")
        ours_failed |= bool(failure) and task.peer == OURS
    return lost, ours_failed


def _time(runner: Runner, tasks: Sequence[Task], run: Run, file: Path | None) -> None:
    for task, result in runner.each("measure", tasks):
        if result is not None:
            result = Measurement.failed(task, result.reason) if isinstance(result, Lost) else result
            run.measurements.append(result)
            runner.report(task, (f"{result.seconds * 1e6:.1f} µs " if result.seconds else "") + result.note)
            if file:
                run.save(file)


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

    if options.draw is not None:
        os.environ["BENCHMARKS_DRAW"] = str(options.draw)
    if options.sglang:
        os.environ["BENCHMARKS_SGLANG"] = options.sglang
    runner = Runner("benchmarks.measure", options.timeout)
    tasks = runner.ask("list_tasks", options.patterns, options.case, options.ours_only)

    lost: dict[Task, str] = {}
    if options.jobs > 0 or options.compile_only:
        lost, ours_failed = _compile(runner, tasks, max(options.jobs, 1))
        if options.compile_only:
            return int(ours_failed)
    run = runner.ask("describe_machine")
    run.seed = options.draw
    run.measurements += (Measurement.failed(task, reason) for task, reason in lost.items())
    try:
        _time(runner, [task for task in tasks if task not in lost], run, options.json)
    finally:
        print(as_text(run), flush=True)
    return int(any(m.peer == OURS and m.seconds is None for m in run.measurements))
