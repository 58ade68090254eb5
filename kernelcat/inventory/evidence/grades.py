"""How far a spec can be trusted on each card, judged from the stored evidence."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelcat.inventory.evidence import store
from kernelcat.registry.device import CARDS, Device
from kernelcat.registry.spec import KernelBackend, KernelSpec

MEANINGS = {
    "passed": "passed `verify` on that hardware",
    "fits": "compiles and fits",
    "declared": "only declared by its spec",
    "failed": "failed to compile, to fit or to pass",
    "stale": "the kernel has changed since its result was stored",
}


class Grade(NamedTuple):
    """`level` rests on fresh results alone, obtained in `setting`. `stale` is what an outdated result had added."""

    level: str
    stale: str | None = None
    setting: str | None = None

    def __str__(self) -> str:
        if self.stale is None:
            return self.level
        return f"stale (was {self.stale})" if self.level == "declared" else f"{self.level}, stale {self.stale}"


class Grader:
    """Reads the results in `folders`, of which the first has the last word."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._stored = {"passed": store.load(folders, "verify"), "fits": store.load(folders, "compile")}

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
    earned, stale = [], None
    for level, records in stored.items():
        if fresh := next((record for record in records if record.source == source), None):
            earned.append(Grade(level if fresh.ok else "failed", stale, fresh.setting))
        elif records and not stale:
            stale = level if records[0].ok else "failed"
    failed = [grade for grade in earned if grade.level == "failed"]
    return (failed or earned or [Grade("declared", stale)])[0]
