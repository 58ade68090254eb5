"""How far a spec can be trusted on each card, judged from the stored evidence."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelcat.inventory.evidence import store
from kernelcat.registry.device import CARDS, Device
from kernelcat.registry.spec import KernelBackend, KernelSpec

MEANINGS = {
    "passed": "passed `verify` on that hardware",
    "stand-in": "that card's code passed `verify --as` on a newer card",
    "fits": "compiles and fits",
    "declared": "only declared by its spec",
    "failed": "failed to compile, to fit or to pass",
    "stale": "the kernel has changed since its result was stored",
}
_EARNED_BY: dict[str, store.Command] = {"passed": "verify", "stand-in": "stand-in", "fits": "compile"}
_LEVELS = ("failed", *_EARNED_BY)
"""Of several results, the first of these counts."""


class Result(NamedTuple):
    """What a spec earned with one version of what it needs, such as "triton 3.6.0", and in which setting."""

    level: str
    versions: str
    setting: str

    @property
    def numbers(self) -> str:
        """The versions alone, such as "3.6" or "3.7.1"."""
        numbers = (part.rpartition(" ")[2] for part in self.versions.split(", "))
        return "/".join(re.sub(r"^(\d+\.\d+)\.0$", r"\1", number) for number in numbers)


class Grade(NamedTuple):
    """`results` has each version's fresh result, the oldest first. `stale` is what an outdated result had added."""

    results: tuple[Result, ...] = ()
    stale: str | None = None

    @property
    def level(self) -> str:
        return min((result.level for result in self.results), key=_LEVELS.index, default="declared")

    def __str__(self) -> str:
        if not self.results:
            return f"stale (was {self.stale})" if self.stale else self.level
        words = []
        for level in _LEVELS:
            if numbers := [result.numbers for result in self.results if result.level == level]:
                words.append(f"{level} ({', '.join(filter(None, numbers))})" if any(numbers) else level)
        return ", ".join([*words, f"stale {self.stale}"] if self.stale else words)


def settings_of(grades: Iterable[Grade], level: str) -> str:
    """Where and with what the results of one level were obtained."""
    found = {result.setting for grade in grades for result in grade.results if result.level == level}
    return "; ".join(sorted(filter(None, found)))


class Grader:
    """Reads the results in `folders`, of which the first has the last word."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._stored = {level: store.load(folders, command) for level, command in _EARNED_BY.items()}

    def cards(self) -> list[Device]:
        """The usual cards, and any other that has results."""
        devices = {}
        for name in (*CARDS, *(name for by_card in self._stored.values() for name in by_card)):
            try:
                devices[name] = Device.named(name)
            except ValueError:
                continue  # newer than this release; it is graded where it is present
        return sorted(devices.values(), key=lambda device: (device.gfx, device.sm))

    def grades(self, spec: KernelSpec, devices: Iterable[Device]) -> dict[str, Grade]:
        """By card, leaving out those that the spec does not declare. The reference is the yardstick, and has none."""
        if spec.backend is KernelBackend.REFERENCE:
            return {}
        eligible = [d.card for d in devices if not spec.capabilities or any(c.admits(d) for c in spec.capabilities)]
        name = store.name_of(spec)
        stored = {
            card: {level: by_card.get(card, {}).get(name, []) for level, by_card in self._stored.items()}
            for card in eligible
        }
        source = store.fingerprint(spec) if any(any(records.values()) for records in stored.values()) else None
        return {card: _grade(records, source) for card, records in stored.items()}


def _grade(stored: dict[str, list[store.Evidence]], source: str | None) -> Grade:
    """`stored` has the records that would earn each level, the highest first."""
    results: dict[str, Result] = {}
    stale = None
    for level, records in stored.items():
        # Of two records with the same versions, the first is from the folder that has the last word.
        fresh = {record.versions: record for record in reversed(records) if record.source == source}
        if records and not fresh and not results and not stale:
            stale = level if all(record.ok for record in records if record.source == records[0].source) else "failed"
        for versions, record in fresh.items():
            if versions not in results or (not record.ok and results[versions].level != "failed"):
                results[versions] = Result(level if record.ok else "failed", versions, record.setting)
    ordered = sorted(results.values(), key=lambda result: [int(n) for n in re.findall(r"\d+", result.versions)])
    return Grade(tuple(ordered), stale)
