"""The README and the manual show the stored runs."""

import re

import pytest

from benchmarks.pages import PAGES, SERVING_RUNS, printed
from benchmarks.serving.results import Report


@pytest.fixture(params=PAGES, ids=lambda path: path.name)
def page(request):
    return request.param.read_text(encoding="utf-8")


def test_the_page_is_current(page):
    assert printed(page) == page, "run `python -m benchmarks.pages`"


def test_a_changed_figure_is_printed_back(page):
    changed = re.sub(r"\| (\d+\.\d\d)", r"| 1\1", page)
    assert changed != printed(changed) == page


def test_every_stored_run_is_shown_and_is_of_full_size():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert {path.name for path in SERVING_RUNS.iterdir()} == set(re.findall(r"printed: \S+ (\S+\.json) -->", text))
    assert not any(Report.load(path).tiny for path in SERVING_RUNS.iterdir())
