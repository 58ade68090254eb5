"""Time the steps of real models on paged caches, beside FlashAttention 3, FlashMLA and FlashInfer."""

from __future__ import annotations

import argparse
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks.grid.cells import Cell, grid
from benchmarks.grid.draw import COUNT, drawn
from benchmarks.grid.tables import digest
from benchmarks.results import INVARIANT, OURS, Measurement, Run
from benchmarks.runner import Runner, add_run_options
from benchmarks.table import as_text
from benchmarks.workers import Lost


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grid", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="cells, by a part of MODEL/STEP or a glob (default: all)")
    add("--draw", type=int, metavar="SEED", help=f"time {COUNT} random steps of other models instead")
    add("--batch-invariant", action="store_true", help="also time each paged cell in the batch-invariant mode")
    add("--as", dest="card", metavar="SM", help="run an older card's code on this one, beside FlashInfer's fa2 alone")
    add("--build-flashinfer", action="store_true", help="let FlashInfer compile the modules that it lacks")
    add_run_options(parser)
    add("--list", action="store_true", help="print the cells, and run nothing")
    add("--show", type=Path, metavar="FILE", help="print a saved run, and run nothing")
    return parser


def selected(cells: Sequence[Cell], patterns: Sequence[str]) -> list[Cell]:
    def matches(cell: Cell, pattern: str) -> bool:
        return pattern in cell.name or fnmatch.fnmatchcase(cell.name, pattern)

    for pattern in patterns:
        if not any(matches(cell, pattern) for cell in cells):
            raise ValueError(f"no cell matches {pattern!r}; --list prints them")
    return [cell for cell in cells if not patterns or any(matches(cell, pattern) for pattern in patterns)]


def compile_tasks(cells: Sequence[Cell], with_invariant: bool) -> list[tuple[list[Cell], bool]]:
    """Cells that share their kernels go to one worker, or else several would compile the same."""
    groups: dict[tuple[str, bool, bool], list[Cell]] = {}
    for cell in cells:
        for invariant in (False, True) if with_invariant and cell.in_invariant_mode else (False,):
            groups.setdefault((cell.model, cell.tree, invariant), []).append(cell)
    return [(group, invariant) for (_, _, invariant), group in groups.items()]


def _compile(runner: Runner, cells: Sequence[Cell], options: argparse.Namespace) -> bool:
    """Return whether all went well."""
    tasks, failed = compile_tasks(cells, options.batch_invariant), False
    for ((first, *_), invariant), failure in runner.each(
        "compile_once", tasks, options.card, jobs=max(options.jobs, 1)
    ):
        outcome = failure.reason if isinstance(failure, Lost) else failure
        runner.report((first.model, "tree" * first.tree, INVARIANT * invariant), outcome or "ready")
        failed |= bool(outcome)
    return not failed


def _time(runner: Runner, cells: Sequence[Cell], run: Run, options: argparse.Namespace) -> None:
    for cell, results in runner.each("measure", cells, not options.ours_only, options.batch_invariant, options.card):
        if isinstance(results, Lost):
            results = [Measurement(cell.model, cell.step, note=results.reason)]
        run.measurements += results
        times = (f"{m.peer} " + (f"{m.seconds * 1e6:.1f} µs" if m.seconds else "fails") for m in results)
        runner.report([cell.name], ", ".join(times))
        if options.json:
            run.save(options.json)


def _print(run: Run) -> None:
    print(as_text(run), digest(run), sep="\n\n", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        if options.show:
            _print(Run.load(options.show))
            return 0
        cells = selected(grid() if options.draw is None else drawn(options.draw), options.patterns)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(f"{cell.name:40} {cell.layer}" for cell in cells))
        return 0

    if not options.build_flashinfer:
        os.environ["FLASHINFER_DISABLE_JIT"] = "1"  # a module takes minutes to build
    runner = Runner("benchmarks.grid.measure", options.timeout)
    if options.card is not None:
        runner.ask("pose", options.card)  # a refusal ends the run here, and not once for each cell
    if options.jobs > 0 or options.compile_only:
        compiled = _compile(runner, cells, options)
        if options.compile_only:
            return int(not compiled)
    run, missing = runner.ask("describe_machine", options.card)
    run.seed = options.draw
    if missing and not options.ours_only:
        runner.report([", ".join(missing)], "not installed, and left out")
    try:
        _time(runner, cells, run, options)
    finally:
        _print(run)
    return int(any(m.note or not m.seconds for m in run.measurements if m.peer in (OURS, INVARIANT)))
