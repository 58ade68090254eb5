"""A run as a table, in plain text or Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.results import OURS, Measurement, Run

PEER_NAMES = ("SGLang", "FlashInfer", "cuDNN", "FLA")
_LEGEND = (
    "Times are in µs, each peer in its fastest variant; H rows are host time. A ratio above 1 means that we are "
    "faster. * timed eagerly, since it cannot be captured. ! its output differs from ours."
)


@dataclass(frozen=True)
class Row:
    """Everything measured on one case."""

    op: str
    case: str
    measurements: Sequence[Measurement]

    def fastest(self, *peers: str) -> Measurement | None:
        """A peer whose output differs still counts, so that a ratio never flatters us."""
        timed = [m for m in self.measurements if m.peer in peers and m.seconds]
        return min(timed, key=lambda m: m.seconds or 0, default=None)

    def seconds(self, *peers: str) -> float | None:
        return best.seconds if (best := self.fastest(*peers)) else None

    def speedup(self, *peers: str) -> float | None:
        ours, theirs = self.seconds(OURS), self.seconds(*peers)
        return theirs / ours if ours and theirs else None

    def share(self, run: Run) -> str:
        """Of the limit that binds: memory bandwidth or matmul rate."""
        ours = self.fastest(OURS)
        if not ours or not ours.seconds or ours.timer != "graph":
            return ""
        least, name = max((ours.bytes / run.bytes_per_second, "mem"), (ours.flops / run.flops_per_second, "mma"))
        return f"{least / ours.seconds:.0%} {name}"


def rows_of(run: Run) -> list[Row]:
    """By op; an op's cases keep the order in which they ran."""
    grouped: dict[tuple[str, str], list[Measurement]] = {}
    for measurement in run.measurements:
        grouped.setdefault((measurement.op.removeprefix("attention."), measurement.case), []).append(measurement)
    return sorted((Row(*key, measurements) for key, measurements in grouped.items()), key=lambda row: row.op)


def time_cell(row: Row, peer: str) -> str:
    best = row.fastest(peer)
    if best is None or best.seconds is None:
        return "fails" if any(m.peer == peer for m in row.measurements) else ""
    micros = best.seconds * 1e6
    marks = "*" * (best.timer == "eager") + "!" * bool(best.note)
    return f"{micros:.{0 if micros >= 100 else 1}f}{marks}" + (f" ({best.variant})" if best.variant else "")


def _cells(run: Run, rows: Sequence[Row]) -> list[list[str]]:
    """The header and a line for each row, without the columns that are empty throughout."""
    lines = [["case", "ours", *PEER_NAMES, "vs SGLang", "vs best", "of limit"]]
    for row in rows:
        ratios = [f"{ratio:.2f}" if ratio else "" for ratio in (row.speedup("SGLang"), row.speedup(*PEER_NAMES))]
        lines.append([row.case, *(time_cell(row, peer) for peer in (OURS, *PEER_NAMES)), *ratios, row.share(run)])
    used = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*used, strict=True)]


def notes(rows: Sequence[Row]) -> list[str]:
    """Each failure or difference once, with the cases that it concerns."""
    cases: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        for m in row.measurements:
            if note := m.note or ("ran the PyTorch reference" if m.kernel == "reference" else ""):
                cases.setdefault((row.op, f"{m.peer} {m.variant}".strip(), note), []).append(row.case)
    return [f"{op} ({', '.join(names)}), {who}: {note}" for (op, who, note), names in cases.items()]


def title(run: Run) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in run.packages.items())
    limits = f"{run.bytes_per_second / 1e12:.2f} TB/s and {run.flops_per_second / 1e12:.0f} TFLOP/s"
    return f"{run.card}, measured limits {limits}; {packages}."


def as_text(run: Run) -> str:
    rows = rows_of(run)
    if not rows:
        return title(run)
    cells = _cells(run, rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *body = (
        "  ".join(["", line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in cells
    )
    lines, op = [title(run), "", header], None
    for row, line in zip(rows, body, strict=True):
        lines += [line] if row.op == op else [row.op, line]
        op = row.op
    return "\n".join([*lines, "", _LEGEND, *notes(rows)])


def as_markdown(run: Run) -> str:
    rows = rows_of(run)
    if not rows:
        return title(run)
    header, *body = _cells(run, rows)
    table = [["op", *header], ["---", "---", *["---:"] * (len(header) - 1)]]
    table += ([f"`{row.op}`", *line] for row, line in zip(rows, body, strict=True))
    lines = [f"| {' | '.join(line)} |".replace("*", r"\*") for line in table]
    remarks = [f"- {note}" for note in notes(rows)]
    return "\n".join([title(run), "", *lines, "", _LEGEND.replace("*", r"\*"), "", *remarks]).rstrip()
