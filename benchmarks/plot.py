"""A run as a bar chart: our speed as a multiple of the fastest peer's and of SGLang's, case by case."""

from __future__ import annotations

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.results import Run
from benchmarks.table import rows_of

_TICKS = (0.5, 1, 2, 4, 8, 16)


def save_plot(run: Run, path: Path) -> None:
    rows = sorted((row for row in rows_of(run) if row.speedup("SGLang")), key=lambda row: row.case)
    figure = Figure(figsize=(2 + 0.5 * len(rows), 3.4), layout="constrained")
    axes = figure.subplots()
    for shift, peers, label, colour in (
        (-0.22, ("SGLang",), "against SGLang", "#9db4c8"),
        (0.22, (), "against the fastest peer", "#1f5f94"),
    ):
        ratios = [row.speedup(*peers) or 1 for row in rows]
        places = [place + shift for place in range(len(rows))]
        bars = axes.bar(places, [ratio - 1 for ratio in ratios], 0.42, bottom=1, label=label, color=colour)
        axes.bar_label(bars, [f"{ratio:.{1 if ratio > 2 else 2}f}" for ratio in ratios], fontsize=6, padding=1)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    axes.set_yticks(_TICKS, map(str, _TICKS))
    axes.set_xticks(range(len(rows)), [row.case for row in rows])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=run.card, ylabel="their time / ours")
    axes.legend(frameon=False, loc="upper left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernelcat"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
