"""What a run of the serving benchmark records, and its JSON file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.serving.figures import Figures
from benchmarks.serving.judgement import Distance, Judgement

FORMAT, VERSION = "kernelcat-serving", 1


@dataclass(frozen=True)
class Compared:
    """One comparison. It has no judgement if too few of its jobs ran.

    Attributes:
        peers: the backends that the judgement used.
        facts: what the engine reported of kernelcat's run.
    """

    name: str
    peers: list[str]
    control_is: str
    judgement: Judgement | None
    facts: dict[str, Any]

    @property
    def faults(self) -> list[str]:
        return self.judgement.faults if self.judgement else ["too few of its jobs ran"]


@dataclass(frozen=True)
class Timed:
    """One backend on the chat workload. It has no figures if its job failed before the timed pass ended."""

    backend: str
    seed: int
    figures: Figures | None
    facts: dict[str, Any]


@dataclass
class Report:
    """One command's results on one card. `errors` says why jobs failed, by their names."""

    engine: str
    card: str
    packages: dict[str, str]
    tiny: bool
    errors: dict[str, str]
    comparisons: list[Compared] = field(default_factory=list)
    chat: list[Timed] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """A comparison can do without a spare peer, but the chat workload needs all its jobs."""
        return not any(row.faults for row in self.comparisons) and not (self.chat and self.errors)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Report:
        stored = json.loads(path.read_text())
        found = stored.pop("format", None), stored.pop("version", None)
        if found != (FORMAT, VERSION):
            raise ValueError(f"{path}: expected version {VERSION} of {FORMAT}, got version {found[1]} of {found[0]}")
        comparisons = [Compared(**row | {"judgement": _judgement(row["judgement"])}) for row in stored["comparisons"]]
        chat = [Timed(**row | {"figures": row["figures"] and Figures(**row["figures"])}) for row in stored["chat"]]
        return cls(**stored | {"comparisons": comparisons, "chat": chat})


def _judgement(stored: dict[str, Any] | None) -> Judgement | None:
    if stored is None:
        return None
    first, second, peers, control = (Distance(*pair) for pair in (*stored["ours"], stored["peers"], stored["control"]))
    return Judgement(stored["rows"], (first, second), peers, control)
