"""`kernelcat tune`: time the kernels that could serve a call on this card, and write down which to try first."""

from __future__ import annotations

import dataclasses
import functools
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from kernelcat.inventory import timing
from kernelcat.inventory.cli import options, shapes
from kernelcat.inventory.cli.options import CaseNames, PatternArgument, UsageError
from kernelcat.inventory.cli.terminal import Row, print_table, say
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry import tuning_file
from kernelcat.registry.errors import cause
from kernelcat.registry.op import Call, Op
from kernelcat.registry.selector import Situation, machine_reasons
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.registry.tuning import Entry, Tuning, sizes_of
from kernelcat.serving.progress import progress
from kernelcat.verification.machine import local_device
from kernelcat.verification.verify import refusal, still_works

# A kernel overtakes one that is ahead of it by default only if it is faster by more than timings vary.
_MARGIN = 1.03

Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The tuning file to write or add to.")]


def _fastest_first(seconds: dict[str, float]) -> list[str]:
    left, order = dict(seconds), []
    while left:
        order.append(next(label for label, time in left.items() if time <= _MARGIN * min(left.values())))
        del left[order[-1]]
    return order


def _preference(default: Sequence[str], timed: Sequence[str]) -> list[str]:
    """The fewest labels that, put first, bring the `timed` ones into that order among their own places.

    A kernel that declined the case keeps its rank, since it may take a nearby call, and nothing speaks against it.
    """
    turns = iter(timed)
    order = [next(turns) if label in timed else label for label in default]
    heads = (order[:count] for count in range(len(order) + 1))
    return next(head for head in heads if head + [label for label in default if label not in head] == order)


def _tune(op: Op, specs: Sequence[KernelSpec], case: str, call: dict[str, Any]) -> tuple[Entry | None, list[Row]]:
    eligible = [spec for spec in specs if not refusal(spec, call)]
    if not eligible:
        return None, [(case, "-", "skipped: no kernel takes it")]
    # All by one clock. A kernel that cannot be captured competes only for eager calls.
    timer = timing.graph_time if all(spec.graph_safe for spec in eligible) else timing.event_time
    seconds, failures = {}, []
    for spec in eligible:
        kernel = CATALOG.get_kernel(op.name, spec.backend, name=spec.name)
        try:
            seconds[spec.label] = timer(functools.partial(kernel, **call))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failures.append((case, spec.label, f"FAILED: {textwrap.shorten(cause(error), 200)}"))
    order, described = _fastest_first(seconds), Call.of(op, op.bind((), call))
    notes = {"case": case, "microseconds": {label: round(seconds[label] * 1e6, 1) for label in order}}
    prefer = _preference([spec.label for spec in specs], [*order, *(label for _, label, _ in failures)])
    entry = Entry(op.name, prefer, described.dtypes, described.features, sizes_of(described), notes)
    remarks = {label: "first" + " now" * (label != eligible[0].label) for label in order[:1]}
    rows = [(case, label, f"{seconds[label] * 1e6:.1f}us", remarks.get(label, "")) for label in order]
    return entry if order else None, [*rows, *failures]


def _situation(entry: Entry) -> tuple[Any, ...]:
    return entry.op, entry.dtypes, None if entry.features is None else set(entry.features), entry.sizes


def _existing(output: Path) -> Tuning:
    """Read before anything is timed, so that no work is lost on a file that cannot take it."""
    device = options.device_named(None)
    folder = next(parent for parent in output.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {output}: {folder} is not a folder that you may write in")
    if not output.exists():
        return Tuning(str(output), device.card, device.name, ())
    try:
        tuning = tuning_file.read(output)
    except ValueError as error:
        raise UsageError(f"{error}; mend it, or give another --output") from None
    if misfit := tuning.misfit(device):
        raise UsageError(f"{misfit}; give another --output")
    return tuning


def tune(
    pattern: PatternArgument = None,
    output: Output = Path("kernelcat-tuning.json"),
    case: CaseNames = None,
    dtype: shapes.Dtype = None,
    kv_dtype: shapes.KvDtype = None,
    shape: shapes.ShapeOption = None,
) -> None:
    """Time the ops that have several kernels for this card, and write a file for KERNELCAT_TUNING."""
    ops, given = options.matching_ops(pattern), shapes.overrides(shape, dtype, kv_dtype)
    if not (device := options.device_named(None)).is_gpu:
        raise UsageError("tune needs a GPU, and PyTorch sees none")
    output = output.expanduser()
    tuning = _existing(output)
    kernels = [spec for spec in CATALOG.list_kernels(pattern) if spec.backend is not KernelBackend.REFERENCE]
    runnable = [spec for spec in kernels if not machine_reasons(spec, Situation(device))]
    rivals = {op: specs for op in ops if len(specs := [spec for spec in runnable if spec.op == op.name]) > 1}
    declared = {op: cases for op in rivals if (cases := cases_of(op)) and cases.benchmarks}
    if not declared:
        say(f"Nothing to tune: none of these ops has benchmark cases and more than one kernel for {device}.")
        raise typer.Exit(1)
    names = options.chosen_cases({op: list(cases.benchmarks) for op, cases in declared.items()}, case)
    steps = [(op, name) for op in names for name in names[op]]

    entries: list[Entry] = []
    groups: dict[str, list[Row]] = {}
    with progress(len(steps)) as begin:
        for op, name in steps:
            begin(op.name, name)
            torch.cuda.empty_cache()
            try:
                build = functools.partial(shapes.checked_call, op, declared[op], name, given, local_device())
                entry, rows = _tune(op, rivals[op], name, build())
            except UsageError as error:
                entry, rows = None, [(name, "-", f"skipped: {error}")]
            except torch.OutOfMemoryError:
                entry, rows = None, [(name, "-", "skipped: does not fit in this card's memory")]
            entries += filter(None, [entry])
            groups.setdefault(op.name, []).extend(rows)
            if not still_works(local_device()):
                break

    print_table(("case", "kernel", "time", "tried"), groups, right=("time",))
    say()
    if not entries:
        say("Nothing could be timed, so nothing was written.")
        raise typer.Exit(1)
    replaced = [_situation(entry) for entry in entries]
    kept = [entry for entry in tuning.entries if _situation(entry) not in replaced]
    try:
        tuning_file.write(dataclasses.replace(tuning, entries=(*kept, *entries)))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    say(f"Wrote {len(entries)} entries for {device}, and kept {len(kept)}. To use them: KERNELCAT_TUNING={output}")
    if any(row[-1].startswith("FAILED") for rows in groups.values() for row in rows):
        raise typer.Exit(1)
