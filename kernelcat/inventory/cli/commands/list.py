"""`kernelcat list`: every spec, whether a device can run it, and the evidence for it on each card."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from kernelcat.inventory.cli.options import Backend, Json, PatternArgument, Sm, device_named, matching_specs
from kernelcat.inventory.cli.terminal import Row, print_table, say
from kernelcat.inventory.dtype_names import dtypes_of
from kernelcat.inventory.evidence import store
from kernelcat.inventory.evidence.grades import MEANINGS, Grade, Grader, settings_of
from kernelcat.registry.op import Op
from kernelcat.registry.selector import Situation, machine_reasons
from kernelcat.registry.spec import KernelSpec


def _grade_record(grade: Grade) -> dict[str, Any]:
    setting = settings_of([grade], grade.level) or None
    results = [result._asdict() for result in grade.results]
    return {"level": grade.level, "stale": grade.stale, "setting": setting, "results": results}


def _record(spec: KernelSpec, reasons: list[str], grades: dict[str, Grade]) -> dict[str, Any]:
    return {
        "op": spec.op,
        "backend": spec.backend.value,
        "name": spec.name,
        "target": spec.target,
        "description": spec.description,
        "priority": spec.priority,
        "devices": spec.devices,
        "dtypes": spec.format_signature.supported_dtypes,
        "role_dtypes": spec.format_signature.roles,
        "features": sorted(spec.features),
        "requires": spec.requires,
        "rules": [rule.text for rule in spec.can_use],
        "graph_safe": spec.graph_safe,
        "batch_invariant": spec.batch_invariant,
        "runs": not reasons,
        "reasons": reasons,
        "grades": {card: _grade_record(grade) for card, grade in grades.items()},
    }


def _features(op: Op, spec: KernelSpec) -> str:
    if spec is op.reference_spec and spec.features:
        return "all"
    return " ".join(feature.name for feature in op.features if feature.name in spec.features) or "-"


def _by_grade(grades: dict[str, Grade]) -> str:
    cards: dict[str, list[str]] = {}
    for card, grade in grades.items():
        cards.setdefault(str(grade), []).append(card)
    return "; ".join(f"{grade}: {' '.join(names)}" for grade, names in cards.items())


def _explain_grades(grades: list[Grade]) -> None:
    shown = {result.level for grade in grades for result in grade.results} | {grade.level for grade in grades}
    for word, meaning in MEANINGS.items():
        if word in shown or (word == "stale" and any(grade.stale for grade in grades)):
            settings = settings_of(grades, word)
            say(f"{word}: {meaning}" + (f" ({settings})" if settings else ""), indent="    ")


def list_specs(pattern: PatternArgument = None, backend: Backend = None, sm: Sm = None, as_json: Json = False) -> None:
    """Show each op's kernels in the order tried, whether they can run here, and their grade on each card."""
    specs_by_op, device = matching_specs(pattern, backend), device_named(sm)
    reasons = {spec: machine_reasons(spec, Situation(device)) for specs in specs_by_op.values() for spec in specs}
    grader = Grader([store.own_folder(), store.SHIPPED])
    cards = {card.card: card for card in (*(() if sm else grader.cards()), device) if card.card}
    grades = {spec: grader.grades(spec, cards.values()) for spec in reasons}
    if as_json:
        print(json.dumps([_record(spec, why, grades[spec]) for spec, why in reasons.items()], indent=2))
        return

    notes: dict[str, int] = {}

    def rows(op: Op, spec: KernelSpec) -> Iterator[Row]:
        marks = ",".join(str(notes.setdefault(reason, len(notes) + 1)) for reason in reasons[spec])
        runs = f"no[{marks}]" if marks else "yes"
        yield spec.label, spec.devices, runs, "\n".join(dtypes_of(spec)), _features(op, spec)
        if grades[spec]:
            yield "", _by_grade(grades[spec])

    groups = {op.name: [row for spec in specs for row in rows(op, spec)] for op, specs in specs_by_op.items()}
    print_table(("kernel", "devices", "runs", "dtypes", "features"), groups)
    say()
    say(f"Kernels that can run on {device}: {sum(not why for why in reasons.values())} of {len(reasons)}.")
    for reason, number in notes.items():
        say(f"[{number}] {reason}", indent="    ")
    _explain_grades([grade for by_card in grades.values() for grade in by_card.values()])
