"""`kernelcat compile`: whether the Triton kernels compile and fit on a card, which need not be present."""

from __future__ import annotations

import collections
import functools
import json
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelcat.inventory.cli import options, shapes
from kernelcat.inventory.cli.options import CaseNames, Json, PatternArgument, UsageError
from kernelcat.inventory.cli.terminal import Row, bullets, print_table, say
from kernelcat.inventory.evidence import store
from kernelcat.ops.common.cases import cases_of
from kernelcat.registry.device import CARDS, Device
from kernelcat.registry.errors import cause
from kernelcat.registry.op import Op
from kernelcat.serving.forks import usable_cores
from kernelcat.serving.progress import progress

if TYPE_CHECKING:
    from kernelcat.inventory.compile.cross_compile import Fit


def _devices(words: list[str] | None) -> list[Device]:
    names = [name for word in words or () for name in (CARDS if word == "all" else word.split(","))]
    devices = list(dict.fromkeys(map(options.device_named, names))) or [options.device_named(None)]
    if not all(device.card for device in devices):
        raise UsageError("kernels are compiled for a GPU; name one, as in --sm 86, or use --sm all")
    return devices


def _load_the_compiler() -> Any:
    # Triton reads this once, on import, which loading an op's cases may cause.
    if sys.modules.get("triton") is None:
        os.environ.pop("TRITON_INTERPRET", None)
    try:
        from kernelcat.inventory.compile import cross_compile
    except ImportError as error:
        raise UsageError(f"compile needs Triton: {cause(error)}") from None
    if cross_compile.aot.INTERPRETED:
        raise UsageError("Triton has been imported with its interpreter on, and cannot compile in this process")
    return cross_compile


def _result(fit: Fit) -> str:
    return "FAILED" if fit.faults else "skipped" if fit.refusals else "fits"


def _rows(fit: Fit) -> Iterable[Row]:
    start: Row = fit.spec.label, fit.device.card, _result(fit)
    notes = [*fit.refusals, *(f"{case}: {fault}" for case, fault in fit.faults.items())]
    if used := [usage for key, usage in fit.kernels.items() if key not in fit.replaced]:
        shared, registers, spilled = (max(column) for column in list(zip(*used, strict=True))[1:4])
        yield *start, f"{shared}/{fit.device.shared_bytes}", str(registers), str(spilled)
        start = ("",)
    if notes:
        yield *start, bullets(notes)


def _as_json(fit: Fit) -> dict[str, Any]:
    return {
        "op": fit.spec.op,
        "backend": fit.spec.backend.value,
        "name": fit.spec.name,
        "card": fit.device.card,
        "result": _result(fit).lower(),
        "shared_limit": fit.device.shared_bytes,
        "cases": fit.cases,
        "kernels": [usage._asdict() for key, usage in fit.kernels.items() if key not in fit.replaced],
        "skipped": fit.refusals,
        "failed": fit.faults,
    }


def _record(fits: Iterable[Fit], setting: str) -> None:
    by_card: dict[str, dict[str, store.Evidence]] = collections.defaultdict(dict)
    for fit in fits:
        if not fit.refusals and (source := store.fingerprint(fit.spec)):
            kernels = {key: list(usage) for key, usage in sorted(fit.kernels.items())}
            record = store.Evidence(source, not fit.faults, len(fit.cases), setting, kernels, store.versions(fit.spec))
            by_card[fit.device.card][store.name_of(fit.spec)] = record
    for card, records in by_card.items():
        options.record("compile", card, records)


def _stored_kernels(setting: str) -> Iterable[tuple[tuple[str, str], list[Any]]]:
    for card, specs in store.load([store.SHIPPED, store.own_folder()], "compile").items():
        for record in (record for records in specs.values() for record in records if record.setting == setting):
            yield from (((card, key), usage) for key, usage in (record.kernels or {}).items())


def compile_specs(
    pattern: PatternArgument = None,
    sm: Annotated[
        list[str] | None, typer.Option("--sm", metavar="SM,...", help="Cards: 86, 90, gfx942, ... or all. Repeatable.")
    ] = None,
    case: CaseNames = None,
    all_cases: Annotated[bool, typer.Option("--all-cases", help="Every case, not just a covering sample.")] = False,
    dtype: shapes.Dtype = None,
    kv_dtype: shapes.KvDtype = None,
    shape: shapes.ShapeOption = None,
    workers: options.Workers = None,
    record: options.RecordFlag = False,
    reuse: Annotated[bool, typer.Option("--reuse", help="Take unchanged kernels' figures from the records.")] = False,
    as_json: Json = False,
) -> None:
    """Compile Triton kernels for a card, present or not, and say whether they fit."""
    devices, given = _devices(sm), shapes.overrides(shape, dtype, kv_dtype)
    if record and (case or given):
        raise UsageError("--record needs the ops' own cases; leave out --case, --shape and the dtypes")
    cross_compile = _load_the_compiler()
    specs_by_op = options.matching_specs(pattern, "triton")
    declared = {op: cases for op in specs_by_op if (cases := cases_of(op))}
    available = {op: [*declared[op].benchmarks, *declared[op].tests] if op in declared else [] for op in specs_by_op}
    names = options.chosen_cases(available, case)

    @functools.cache
    def calls_of(op: Op) -> dict[str, dict[str, Any]]:
        cases = declared[op]
        chosen = names[op] if case or all_cases or not given else [next(iter(cases.tests))]
        # A launcher may read a small case's values on the host.
        small = () if shape else cases.tests
        return {name: shapes.checked_call(op, cases, name, given, "cpu" if name in small else None) for name in chosen}

    setting = cross_compile.aot.COMPILER
    known = {key: cross_compile.Usage(*usage) for key, usage in _stored_kernels(setting)} if reuse else {}
    fits = [cross_compile.Fit(spec, device) for device in devices for op in names for spec in specs_by_op[op]]
    finished = []
    try:
        with progress(len(fits)) as step:
            sample = not (case or all_cases)
            for fit in cross_compile.survey(fits, calls_of, known, sample=sample, workers=workers or usable_cores()):
                finished.append(fit)
                step(f"{fit.spec.op} on {fit.device.card}", fit.spec.label)
    finally:
        if record:  # also when interrupted, so that `--reuse` goes on from there
            _record(finished, setting)

    results = collections.Counter(map(_result, fits))
    if as_json:
        print(json.dumps([_as_json(fit) for fit in fits], indent=2))
    else:
        ordered = {op.name: [fit for spec in specs_by_op[op] for fit in fits if fit.spec is spec] for op in names}
        groups = {name: [row for fit in members for row in _rows(fit)] for name, members in ordered.items()}
        header = "kernel", "card", "result", "shared/limit", "registers", "spills"
        print_table(header, groups, right=header[3:])
        say()
        say(f"With {setting}: {results['fits']} fit, {results['FAILED']} failed, {results['skipped']} skipped.")
    if results["FAILED"]:
        raise typer.Exit(1)
