"""What a run records, and its JSON file."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

FORMAT = 1
OURS = "kernelcat"
# Our own kernels in the batch-invariant mode. They stand where a peer would, but never count as one.
INVARIANT = "batch-invariant"
# Words in the notes of stored runs, by which the tables tell the causes apart.
NOT_BUILT = "its module is not built"
NO_RESULT = "no result could be compared"
NOT_COMPARED = "not compared with ours"


class Task(NamedTuple):
    """One implementation on one of an op's benchmark cases. In the serving grid, `op` is a model and `case` a step."""

    op: str
    case: str
    peer: str = OURS
    variant: str = ""


@dataclass
class Measurement:
    """The outcome of a task: a time, or the reason why there is none.

    Attributes:
        timer: "graph" (GPU time), "eager" (GPU time and waits for the host) or "host".
        error: a peer's largest relative error in any row, against our output.
        note: why the task failed, or how a peer's output differs from ours.
        kernel, bytes, flops: for our own measurement, the spec that ran and the least work that the case needs.
    """

    op: str
    case: str
    peer: str = OURS
    variant: str = ""
    seconds: float | None = None
    timer: str = "graph"
    error: float | None = None
    note: str = ""
    kernel: str = ""
    bytes: int = 0
    flops: int = 0

    @classmethod
    def failed(cls, task: Task, reason: str) -> Measurement:
        return cls(**task._asdict(), note=reason)


@dataclass
class Run:
    """Measurements from one card in one run. Only ratios within a run mean anything. Drawn shapes have a `seed`."""

    card: str
    packages: dict[str, str]
    bytes_per_second: float
    flops_per_second: float
    measurements: list[Measurement] = field(default_factory=list)
    seed: int | None = None

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a killed run leaves a whole one."""
        draft = path.with_name(f"{path.name}.tmp")
        measurements = [vars(measurement) for measurement in self.measurements]
        draft.write_text(json.dumps({"format": FORMAT, **vars(self), "measurements": measurements}))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Run:
        saved = json.loads(path.read_text())
        if not isinstance(saved, dict) or saved.pop("format", None) != FORMAT:
            raise ValueError(f"{path} is not a benchmark file of format {FORMAT}")
        saved["measurements"] = [Measurement(**fields) for fields in saved["measurements"]]
        return cls(**saved)
