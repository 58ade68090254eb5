"""The manual's examples run. A page's Python blocks form one program, in order."""

import os
import re
import sys

import pytest

from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def program_of(page):
    """The page with all but its Python blanked, so that a traceback gives the page's own line numbers."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        fence = line.startswith("```")
        inside = line.strip() == "```python" if fence else inside
        lines.append(line if inside and not fence else "")
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page).strip()], ids=lambda page: page.name)
def test_the_python_blocks_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(program_of(page), encoding="utf-8")
    run = python(script, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]))
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+://)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
