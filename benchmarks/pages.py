"""Prints the tables of the README and the manual from the stored runs: `python -m benchmarks.pages`."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

from benchmarks.grid import tables as grid
from benchmarks.grid.heat_map import heat_map
from benchmarks.headline import headline_table
from benchmarks.markdown import paragraphs
from benchmarks.results import Run
from benchmarks.serving import table as serving
from benchmarks.serving.results import Report
from benchmarks.table import as_markdown, title

ROOT = Path(__file__).parents[1]
# These are relative to the root.
PAGES = ("README.md", "docs/performance.md")
KERNEL_RUNS, SERVING_RUNS, FIGURES = "benchmarks/measured", "benchmarks/serving/measured", "docs/figures"

# A page asks for a table with `<!-- printed: NAME FILES -->`, and gets it between that and `<!-- end -->`.
_BLOCK = re.compile(r"(<!-- printed: ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_NO_RUN = "No stored run has these figures."
_GRID_TABLES: dict[str, Callable[[Run], str]] = {
    "lost-cells": grid.lost_cells,
    "fp8": grid.fp8,
    "trees": grid.trees,
    "wide-heads": grid.wide_heads,
    "invariance": grid.invariance,
}


def _kernel_runs(root: Path, patterns: list[str]) -> dict[str, Run]:
    """By the files' stems. Of those that one pattern matches, the runs on the newest Triton come first."""
    runs: dict[str, Run] = {}
    for pattern in patterns:
        found = [(path.stem, Run.load(path)) for path in sorted((root / KERNEL_RUNS).glob(pattern))]
        runs |= sorted(found, key=lambda pair: [-int(n) for n in re.findall(r"\d+", pair[1].packages["triton"])[:3]])
    return runs


def _image(page: str, stem: str) -> str:
    path = Path(os.path.relpath(f"{FIGURES}/{stem}.svg", Path(page).parent)).as_posix()
    return f"![A heat map of the serving grid, by model and step]({path})"


def _table(root: Path, page: str, name: str, files: list[str]) -> str:
    if name == "serving":
        return paragraphs(*(serving.as_markdown(Report.load(root / SERVING_RUNS / file)) for file in files))
    if name == "serving-summary":
        return serving.summary([Report.load(root / SERVING_RUNS / file) for file in files])
    runs = _kernel_runs(root, files)
    match name:
        case "grid-summary":
            return grid.summary(list(runs.values()))
        case "first-heat-map":
            return paragraphs(*(_image(page, stem) for stem in list(runs)[:1]))
        case "heat-maps":
            return paragraphs(*(paragraphs(_image(page, s), title(r), grid.lost_cells(r)) for s, r in runs.items()))
        case "headline":
            return paragraphs(*map(headline_table, runs.values()))
        case "ops":
            return paragraphs(*map(as_markdown, runs.values()))
        case _ if name in _GRID_TABLES:
            tables = [(run, _GRID_TABLES[name](run)) for run in runs.values()]
            return paragraphs(*(paragraphs(title(run), table) for run, table in tables if table))
    raise ValueError(f"there is no table {name!r}")


def _filled(root: Path, page: str, block: re.Match[str]) -> str:
    name, *files = block[2].split()
    return f"{block[1]}\n{_table(root, page, name, files) or _NO_RUN}\n\n{block[3]}"


def printed(root: Path) -> dict[Path, str]:
    """What each page and each figure should hold."""
    texts = {}
    for page in PAGES:
        texts[root / page] = _BLOCK.sub(functools.partial(_filled, root, page), (root / page).read_text("utf-8"))
    for stem, run in _kernel_runs(root, ["*.json"]).items():
        if any(f"/{stem}.svg)" in texts[root / page] for page in PAGES):
            texts[root / FIGURES / f"{stem}.svg"] = heat_map(run)
    return texts


def refresh(root: Path) -> None:
    texts = printed(root)
    for figure in set((root / FIGURES).glob("*.svg")) - set(texts):
        figure.unlink()
    for path, text in texts.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    refresh(ROOT)
