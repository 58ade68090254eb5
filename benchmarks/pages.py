"""Prints the tables of the README and the manual from the stored runs: `python -m benchmarks.pages`."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks import headline
from benchmarks.results import Run
from benchmarks.serving import table as serving
from benchmarks.serving.results import Report

_ROOT = Path(__file__).parents[1]
PAGES = (_ROOT / "README.md", _ROOT / "docs/performance.md")
KERNEL_RUNS = _ROOT / "benchmarks/measured"
SERVING_RUNS = _ROOT / "benchmarks/serving/measured"

# A page asks for a table with `<!-- printed: NAME ARGUMENTS -->`, and gets it between that and `<!-- end -->`.
_BLOCK = re.compile(r"(<!-- printed: ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(request: list[str]) -> str:
    match request:
        case ["kernels", file]:
            return headline.kernels(Run.load(KERNEL_RUNS / file))
        case ["kernel-summary", file, *cases]:
            return headline.summary(Run.load(KERNEL_RUNS / file), cases)
        case ["invariance", default, invariant]:
            return headline.invariance(Run.load(KERNEL_RUNS / default), Run.load(KERNEL_RUNS / invariant))
        case ["serving", file]:
            return serving.as_markdown(Report.load(SERVING_RUNS / file))
        case ["serving-summary", *files]:
            return serving.summary([Report.load(SERVING_RUNS / file) for file in files])
    raise ValueError(f"there is no table {' '.join(request)!r}")


def printed(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{_table(block[2].split())}\n\n{block[3]}", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(printed(path.read_text(encoding="utf-8")), encoding="utf-8")
