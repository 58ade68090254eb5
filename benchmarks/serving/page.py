"""The tables of docs/serving.md, printed from the results in measured/: `python -m benchmarks.serving.page`."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.serving.results import Report
from benchmarks.serving.table import as_markdown

MEASURED = Path(__file__).parent / "measured"
PAGE = Path(__file__).parents[2] / "docs/serving.md"
# The opening comment names the files whose tables stand between it and the closing one.
_BLOCK = re.compile(r"(<!-- printed from (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def printed(page: str) -> str:
    def block(match: re.Match[str]) -> str:
        if not (paths := sorted(MEASURED.glob(match[2]))):
            raise FileNotFoundError(MEASURED / match[2])
        tables = "\n\n".join(as_markdown(Report.load(path)) for path in paths)
        return f"{match[1]}\n{tables}\n\n{match[3]}"

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    PAGE.write_text(printed(PAGE.read_text()))
