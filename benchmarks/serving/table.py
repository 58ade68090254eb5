"""A report as Markdown."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from benchmarks.markdown import markdown_table
from benchmarks.serving.results import Compared, Report, Timed

_MEASURES = (
    "tokens per second",
    "the median time to first token",
    "the 95th percentile of the time to first token",
    "attention's time",
)


def as_markdown(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.packages.items())
    parts = [f"{report.card}; {versions}{'; tiny sizes' if report.tiny else ''}."]
    if report.comparisons:
        header = ["Model", "Peers", "Rows", "kernelcat to each peer", "Between the peers", "Control", "Result"]
        parts.append(markdown_table(header, [_compared(row) for row in report.comparisons]))
    if report.chat:
        header = ["Backend", "Output tokens/s", "First token, median", "First token, 95%", "Attention on the GPU"]
        parts.append(markdown_table(header, [_timed(row) for row in report.chat] + _ratios(report.chat)))
    notes = [f"- {row.name}: {fault}" for row in report.comparisons for fault in row.faults]
    notes += _shortfalls(report.chat)
    notes += [f"- The job {name} failed: {error}" for name, error in report.errors.items()]
    return "\n\n".join([*parts, "\n".join(notes)]).strip()


def summary(reports: Sequence[Report]) -> str:
    """One row for each run of the chat workload, with kernelcat's figures over those of the first other backend."""
    rows = []
    for report in reports:
        _, rate, _, _, attention = _ratios(report.chat)[0]
        engine = f"{report.engine} {report.packages[report.engine]}"
        rows.append([engine, report.chat[1].backend, report.card, rate, attention])
    return markdown_table(["Engine", "Its backend", "Card", "Tokens per second", "Attention's GPU time"], rows)


def _compared(row: Compared) -> list[str]:
    cells = [""] * 4
    if judged := row.judgement:
        ours = ", ".join(f"{distance.overall:.4f}" for distance in judged.ours)
        cells = [
            str(judged.rows),
            ours,
            f"{judged.peers.overall:.4f}",
            f"{judged.control.overall:.3f} ({row.control_is})",
        ]
    return [row.name, ", ".join(row.peers), *cells, "FAILED" if row.faults else "passed"]


def _measures(row: Timed) -> tuple[float, float, float, float]:
    figures = row.figures
    assert figures is not None
    return figures.tokens_per_second, figures.first_token_median, figures.first_token_p95, figures.attention_seconds


def _timed(row: Timed) -> list[str]:
    if not row.figures:
        return [row.backend, "FAILED", "", "", ""]
    rate, median, tail, attention = _measures(row)
    return [
        row.backend,
        f"{rate:,.0f}",
        f"{median * 1e3:.1f} ms",
        f"{tail * 1e3:.1f} ms",
        f"{attention:.2f} s" if attention else "",
    ]


def _ratios(rows: Sequence[Timed]) -> list[list[str]]:
    ours, *peers = rows
    lines = []
    for peer in peers:
        if ours.figures and peer.figures:
            pairs = zip(_measures(ours), _measures(peer), strict=True)
            lines.append([f"{ours.backend} / {peer.backend}", *(f"{a / b:.2f}" if a and b else "" for a, b in pairs)])
    return lines


def _shortfalls(rows: Sequence[Timed]) -> list[str]:
    lines = []
    for peer in rows[1:]:
        if rows[0].figures and peer.figures:
            (our_rate, *our_times), (rate, *times) = _measures(rows[0]), _measures(peer)
            behind = [our_rate < rate, *(ours > theirs > 0 for ours, theirs in zip(our_times, times, strict=True))]
            names = itertools.compress(_MEASURES, behind)
            lines += [f"- {rows[0].backend} is behind {peer.backend} in {name}." for name in names]
    return lines
