"""`kernelcat verify`: every kernel that can run here, against its op's float64 reference."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
import typer

from kernelcat.inventory.cli import options
from kernelcat.inventory.cli.options import Backend, CaseNames, PatternArgument
from kernelcat.inventory.cli.terminal import Row, bullets, print_table, say
from kernelcat.inventory.evidence import store
from kernelcat.inventory.stand_in import stand_in_for
from kernelcat.ops.common.cases import Cases, cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry import settings
from kernelcat.registry.device import Device
from kernelcat.registry.errors import cause
from kernelcat.registry.selector import LOAD_FAILURES, Situation, machine_reasons
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.serving import compare_call, saved_call
from kernelcat.serving.forks import usable_cores
from kernelcat.serving.progress import progress
from kernelcat.serving.saved_call import SUFFIX
from kernelcat.verification.machine import interpret_without_a_gpu, local_device
from kernelcat.verification.verify import still_works, verify


@dataclass
class _Tally:
    """How one spec fared on its op's cases. If `strict`, code that does not load is a fault and no reason to skip."""

    strict: bool = False
    passed: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    refusals: collections.Counter[str] = field(default_factory=collections.Counter)

    def run(self, case: str, check: Callable[..., list[str] | str], *arguments: Any) -> None:
        try:
            outcome = check(*arguments)
        except Exception as error:
            outcome = [f"raised {cause(error)}"]
        if self.strict and isinstance(outcome, str) and outcome.startswith(LOAD_FAILURES):
            self.faults[case] = outcome
        elif isinstance(outcome, str):
            self.refusals.update(outcome.split("; "))
        elif outcome:
            self.faults[case] = "; ".join(outcome)
        else:
            self.passed += 1

    def row(self, spec: KernelSpec, count: int) -> Row:
        if not count:
            return spec.label, "skipped", "the op declares no cases"
        if not self.passed and not self.faults:
            # What rules out every case matters more than what rules out some.
            always = [reason for reason, times in self.refusals.items() if times >= count]
            return spec.label, "skipped", bullets(always or self.refusals)
        notes = [f"{case}: {fault}" for case, fault in self.faults.items()]
        notes += (f"{times} skipped: {reason}" for reason, times in self.refusals.items())
        return spec.label, "FAILED" if self.faults else "ok", f"{self.passed} of {count} cases passed\n{bullets(notes)}"


def _setting(device: str, real: Device | None) -> str:
    if real:
        return f"Verifying the code for {options.device_named(None).card} on {real}, as a stand-in."
    where = "No GPU: verifying on the CPU" if device == "cpu" else f"Verifying on {options.device_named(None)}"
    if settings.current().interpreter:
        return f"{where}, with Triton's interpreter."
    return (
        f"{where}; Triton was imported before its interpreter could be turned on." if device == "cpu" else f"{where}."
    )


def _stand_in(card: str, backend: str | None) -> Device:
    """Pose as the card, and return what the GPU really is."""
    if options.backend_named(backend) not in (None, KernelBackend.TRITON):
        raise options.UsageError("--as runs only Triton's kernels, since the others are built for this card")
    return options.parsed(stand_in_for, options.device_named(card))


def _compile_ahead(steps: Sequence[tuple[KernelSpec, Cases, str]], workers: int) -> None:
    """Most of a first run is compiling, which other cores can do beforehand."""
    here = Situation(options.device_named(None))
    specs = {spec for spec, *_ in steps if spec.backend is KernelBackend.TRITON and not machine_reasons(spec, here)}
    if workers == 1 or not specs or not here.device.card or settings.current().interpreter:
        return
    try:
        from kernelcat.inventory.compile.ahead import Task, compile_ahead
    except ImportError:
        return  # each spec reports that for itself
    tasks = [Task(*step) for step in steps if step[0] in specs]
    with progress(len(tasks)) as begin:
        for task in compile_ahead(tasks, here.device, workers):
            begin(f"{task.spec.op} (compiling)", task.spec.label)


def _record(tallies: dict[KernelSpec, _Tally], real: Device | None) -> None:
    """Store the result of each kernel that ran, with the real card's name and the versions of what it needs."""
    device, records = options.device_named(None), {}
    for spec, tally in tallies.items():
        ran = tally.passed + len(tally.faults)
        if ran and spec.backend is not KernelBackend.REFERENCE and (source := store.fingerprint(spec)):
            versions = store.versions(spec)
            setting = ", ".join(filter(None, [(real or device).name, f"torch {torch.__version__}", versions]))
            records[store.name_of(spec)] = store.Evidence(source, not tally.faults, ran, setting, versions=versions)
    options.record("stand-in" if real else "verify", device.card, records)


def _conclude(groups: dict[str, list[Row]]) -> None:
    say()
    print_table(("kernel", "result", "details"), groups)
    results = collections.Counter(row[1] for rows in groups.values() for row in rows)
    say()
    say(f"Kernels: {results['ok']} passed, {results['FAILED']} failed, {results['skipped']} skipped.")
    if results["FAILED"] or not results["ok"]:
        raise typer.Exit(1)


def _replay(path: str, backend: str | None, strict: bool, real: Device | None) -> None:
    device = local_device()
    interpret_without_a_gpu()
    saved = options.parsed(saved_call.load, path, device)
    op = options.parsed(CATALOG.op, saved.op)
    try:
        compare_call.check_saved(op, saved.arguments)
    except Exception as error:
        raise options.UsageError(f"{path} holds a malformed call: {error}") from None
    specs = options.matching_specs(op.name, backend)[op]
    say(f"Saved from {saved.spec} on {saved.setting}: {saved.faults}.")
    say(_setting(device, real))
    rows = []
    with settings.batch_invariant() if saved.batch_invariant else contextlib.nullcontext():
        # The kernel that failed goes first, lest another one leave the GPU unusable.
        for spec in sorted(specs, key=lambda spec: spec.label != saved.spec):
            (tally := _Tally(strict)).run("the call", compare_call.replay, spec, saved.arguments)
            rows.append(tally.row(spec, 1))
            if tally.faults and not still_works(device):
                break
    if not any(row[0] == saved.spec and row[1] != "skipped" for row in rows):
        say(f"{saved.spec} did not run, so this says nothing about its failure.")
    _conclude({op.name: rows})


def verify_specs(
    pattern: PatternArgument = None,
    backend: Backend = None,
    case: CaseNames = None,
    record: options.RecordFlag = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail a kernel that cannot be imported or built. --record implies it.")
    ] = False,
    card: Annotated[
        str | None, typer.Option("--as", metavar="SM", help="Run an older card's code on this one: 86, a100, ...")
    ] = None,
    workers: options.Workers = None,
) -> None:
    """Check every kernel that can run here against its float64 reference, or replay a saved call (FILE.kcall)."""
    real = None if card is None else _stand_in(card, backend)
    backend = "triton" if real else backend
    if pattern and (pattern.lower().endswith(SUFFIX) or os.path.dirname(pattern)):
        if case or record:
            raise options.UsageError("--case and --record do not apply to a saved call")
        return _replay(pattern, backend, strict, real)
    device = local_device()
    if record and (case or settings.current().interpreter or not options.device_named(None).card):
        raise options.UsageError("--record needs a GPU and every case, without Triton's interpreter")
    interpret_without_a_gpu()
    specs_by_op = options.matching_specs(pattern, backend)
    declared = {op: cases for op in specs_by_op if (cases := cases_of(op))}
    names = options.chosen_cases({op: list(declared[op].tests) if op in declared else [] for op in specs_by_op}, case)
    steps = [(op, spec, name) for op in names for spec in specs_by_op[op] for name in names[op]]
    say(_setting(device, real))
    _compile_ahead([(spec, declared[op], name) for op, spec, name in steps], workers or usable_cores())

    tallies: dict[KernelSpec, _Tally] = collections.defaultdict(lambda: _Tally(strict or record))
    with progress(len(steps)) as begin:
        for op, spec, name in steps:
            begin(op.name, f"{spec.label} {name}")
            tallies[spec].run(name, verify, spec, declared[op], name, device)
            if name in tallies[spec].faults and not still_works(device):
                say(f"{op.name} {spec.label} left the GPU unusable on case {name}: {tallies[spec].faults[name]}")
                if record:
                    _record(tallies, real)
                raise typer.Exit(1)
    if record:
        _record(tallies, real)

    _conclude({op.name: [tallies[spec].row(spec, len(names[op])) for spec in specs_by_op[op]] for op in names})
