"""A run as a table, in plain text or Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.markdown import bullets, markdown_table, paragraphs
from benchmarks.notes import ABSENT, sentences
from benchmarks.results import INVARIANT, OURS, Measurement, Run

_LEGEND = (
    "Times are in µs, each peer in its fastest variant. A ratio above 1 means that we are faster. "
    "A * marks a call that was timed eagerly because it cannot be captured, a † the host's time, "
    "and a ! an output that differs from ours or was not compared."
)


@dataclass(frozen=True)
class Row:
    """Everything measured on one case."""

    op: str
    case: str
    measurements: Sequence[Measurement]

    @property
    def peers(self) -> list[str]:
        return peers_of(self.measurements)

    def fastest(self, *peers: str) -> Measurement | None:
        """A peer whose output differs still counts, so that a ratio never flatters us."""
        timed = [m for m in self.measurements if m.peer in peers and m.seconds]
        return min(timed, key=lambda m: m.seconds or 0, default=None)

    def seconds(self, *peers: str) -> float | None:
        return best.seconds if (best := self.fastest(*peers)) else None

    def speedup(self, *peers: str) -> float | None:
        """Against the fastest of these peers, or by default of all."""
        ours, theirs = self.seconds(OURS), self.seconds(*peers or self.peers)
        return theirs / ours if ours and theirs else None

    def share(self, run: Run) -> str:
        """Of the limit that binds: memory bandwidth or matmul rate."""
        ours = self.fastest(OURS)
        if not ours or not ours.seconds or ours.timer != "graph":
            return ""
        least, name = max((ours.bytes / run.bytes_per_second, "mem"), (ours.flops / run.flops_per_second, "mma"))
        return f"{least / ours.seconds:.0%} {name}"


def peers_of(measurements: Iterable[Measurement]) -> list[str]:
    """In the order in which they first ran."""
    return list(dict.fromkeys(m.peer for m in measurements if m.peer not in (OURS, INVARIANT)))


def rows_of(run: Run) -> list[Row]:
    """By op; an op's cases keep the order in which they ran."""
    grouped: dict[tuple[str, str], list[Measurement]] = {}
    for measurement in run.measurements:
        grouped.setdefault((measurement.op.removeprefix("attention."), measurement.case), []).append(measurement)
    return sorted((Row(*key, measurements) for key, measurements in grouped.items()), key=lambda row: row.op)


def time_cell(row: Row, peer: str) -> str:
    best = row.fastest(peer)
    if best is None or best.seconds is None:
        reasons = [m.note for m in row.measurements if m.peer == peer]
        if not reasons:
            return ""
        return "absent" if all(reason.startswith(ABSENT) for reason in reasons) else "fails"
    micros = best.seconds * 1e6
    marks = {"eager": "*", "host": "†"}.get(best.timer, "") + "!" * bool(best.note)
    return f"{micros:.{0 if micros >= 100 else 1}f}{marks}" + (f" ({best.variant})" if best.variant else "")


def ratio_cell(ratio: float | None) -> str:
    return f"{ratio:.2f}" if ratio else ""


def columns(run: Run, rows: Sequence[Row]) -> list[list[str]]:
    """The header and a line for each row, without the columns that are empty throughout."""
    others = [INVARIANT, *peers_of(run.measurements)]
    lines = [["case", "ours", *others, "vs SGLang", "vs best", "of limit"]]
    for row in rows:
        ratios = map(ratio_cell, (row.speedup("SGLang"), row.speedup()))
        lines.append([row.case, *(time_cell(row, peer) for peer in (OURS, *others)), *ratios, row.share(run)])
    used = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*used, strict=True)]


def notes(rows: Sequence[Row]) -> list[str]:
    return sentences([m for row in rows for m in row.measurements])


def title(run: Run) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in run.packages.items())
    limits = f"{run.bytes_per_second / 1e12:.2f} TB/s and {run.flops_per_second / 1e12:.0f} TFLOP/s"
    return f"{run.card}, measured limits {limits}; {packages}" + ("." if run.seed is None else f"; seed {run.seed}.")


def as_text(run: Run) -> str:
    rows = rows_of(run)
    if not rows:
        return title(run)
    cells = columns(run, rows)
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
    header, *body = columns(run, rows)
    lines = [[f"`{row.op}`", *line] for row, line in zip(rows, body, strict=True)]
    return paragraphs(title(run), markdown_table(["op", *header], lines), legend(), bullets(notes(rows)))


def legend() -> str:
    return _LEGEND.replace("*", r"\*")
