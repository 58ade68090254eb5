"""The manual's examples run. A page's Python blocks form one program, in order."""

import re

import pytest

from tests.support import ROOT, run_program

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])


def program_of(page):
    """The page with all but its Python blanked, so that a traceback gives the page's own line numbers."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        fence = line.startswith("```")
        inside = line.strip() == "```python" if fence else inside
        lines.append(line if inside and not fence else "")
    return "\n".join(lines)


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page).strip()], ids=lambda page: page.name)
def test_the_python_blocks_run(page, tmp_path):
    run_program(program_of(page), tmp_path / f"{page.stem}_md.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+://)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_times_and_rates_stand_only_in_printed_tables(page):
    typed = re.sub(r"<!-- printed: .*?<!-- end -->", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    assert re.findall(r"[\d.]+ ?(?:µs|us|ms|TB/s|TFLOP/s)\b|\d\u00d7", typed) == []
