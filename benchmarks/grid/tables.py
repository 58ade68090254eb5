"""Runs of the grid as Markdown. A table leaves out the cells that its run lacks."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.grid.cells import FP8_STEPS, MODELS, STEPS, TREE_MODELS, TREE_SIZES
from benchmarks.markdown import bullets, markdown_table, paragraphs
from benchmarks.results import INVARIANT, OURS, Run
from benchmarks.table import Row, notes, peers_of, ratio_cell, rows_of, time_cell

# A cell is lost below this ratio. Closer to 1, repeats of a run disagree about who is ahead.
LOST = 0.97
# Joins the two cards' names in a run of `--as`, so that every title and caption says what it is.
STAND_IN = " as a stand-in for "


def by_cell(run: Run) -> dict[tuple[str, str], Row]:
    return {(row.op, row.case): row for row in rows_of(run)}


def _speedups(run: Run) -> list[tuple[float, Row]]:
    """The cells that a peer ran too, the worst first."""
    return sorted(((ratio, row) for row in rows_of(run) if (ratio := row.speedup())), key=lambda pair: pair[0])


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    lines = list(lines)
    return markdown_table(header, lines) if lines else ""


def _name(row: Row) -> str:
    return f"`{row.op}/{row.case}`"


def summary(runs: Sequence[Run]) -> str:
    """A line for each run. Where our own call failed there is no ratio, so those cells are counted beside the lost."""
    lines = []
    for run in runs:
        if not (cells := _speedups(run)):
            continue
        ratios = [ratio for ratio, _ in cells]
        failed = sum(m.peer == OURS and bool(m.note or not m.seconds) for m in run.measurements)
        lines.append(
            [
                f"{len(cells)} of the grid" if run.seed is None else f"{len(cells)} drawn, seed {run.seed}",
                run.card,
                run.packages["triton"],
                ", ".join(sorted(peers_of(m for m in run.measurements if m.seconds))),
                f"{statistics.geometric_mean(ratios):.2f}",
                f"{ratios[0]:.2f}, {_name(cells[0][1])}",
                f"{sum(ratio < LOST for ratio in ratios)}" + (f", and {failed} failed" if failed else ""),
            ]
        )
    return _table(["Cells", "Card", "Triton", "Peers", "Geometric mean", "Worst cell", f"Below {LOST}"], lines)


def lost_cells(run: Run) -> str:
    """With every failure and every differing output under the table."""
    cells, lines = _speedups(run), []
    for ratio, row in cells:
        if ratio < LOST and (best := row.fastest(*row.peers)):
            lines.append([_name(row), time_cell(row, OURS), best.peer, time_cell(row, best.peer), f"{ratio:.2f}"])
    table = _table(["Lost cell", "Ours, µs", "Fastest peer", "Its µs", "Ratio"], lines)
    return paragraphs(table or f"No cell is below {LOST}." * bool(cells), bullets(notes(rows_of(run))))


def _beside(base: Row, other: Row | None) -> list[str]:
    """Our time on `other`, and its speed as a multiple of that on `base`."""
    if other is None:
        return ["", ""]
    before, after = base.seconds(OURS), other.seconds(OURS)
    return [time_cell(other, OURS), ratio_cell(before and after and before / after)]


def fp8(run: Run) -> str:
    cells, lines = by_cell(run), []
    for model, steps in FP8_STEPS.items():
        for step in steps:
            base, cache, both = (cells.get((model + suffix, step)) for suffix in ("", "-fp8kv", "-fp8"))
            if base and (cache or both):
                lines.append([_name(base), time_cell(base, OURS), *_beside(base, cache), *_beside(base, both)])
    return _table(["Cell", "bf16, µs", "fp8 cache, µs", "Speed", "fp8 cache and queries, µs", "Speed"], lines)


def trees(run: Run) -> str:
    cells, lines = by_cell(run), []
    for model in TREE_MODELS:
        for size in TREE_SIZES:
            chain, tree = (cells.get((model, f"{kind}-16x{size}")) for kind in ("verify", "tree"))
            if chain and tree:
                lines.append([f"`{model}`", str(size), time_cell(chain, OURS), *_beside(chain, tree)])
    return _table(["Model", "Drafts", "Chain, µs", "Tree, µs", "Speed"], lines)


def wide_heads(run: Run) -> str:
    """No peer runs dim 512, so the rates themselves are the measure."""
    lines = []
    for row in rows_of(run):
        ours = row.fastest(OURS)
        if row.op in MODELS and MODELS[row.op].dim == 512 and ours and ours.seconds:
            rates = f"{ours.flops / ours.seconds / 1e12:.0f}", f"{ours.bytes / ours.seconds / 1e12:.2f}"
            lines.append([_name(row), time_cell(row, OURS), *rates, row.share(run)])
    return _table(["Cell", "µs", "TFLOP/s", "TB/s", "Of the card's limit"], lines)


def invariance(run: Run) -> str:
    """For each step, the time in the batch-invariant mode over that by default."""
    costs = [(cost, row) for row in rows_of(run) if (cost := row.speedup(INVARIANT))]
    groups = {f"`{step}`": [(cost, row) for cost, row in costs if row.case == step] for step in STEPS}
    lines = []
    for name, group in (groups | {"All": costs}).items():
        if group:
            most, row = max(group, key=lambda pair: pair[0])
            mean = statistics.geometric_mean(cost for cost, _ in group)
            lines.append([name, str(len(group)), f"{mean:.2f}", f"{most:.2f}, {_name(row)}"])
    return _table(["Step", "Cells", "Geometric mean", "Worst cell"], lines)


def stand_in_note(run: Run) -> str:
    real, found, other = run.card.partition(STAND_IN)
    return f"These times are a stand-in: our code for {other} ran on an {real}, and not on that card." if found else ""


def digest(run: Run) -> str:
    """Every table that the run has cells for."""
    tables = (table(run) for table in (fp8, trees, wide_heads, invariance, lost_cells))
    return paragraphs(*tables, summary([run]), stand_in_note(run))
