"""docs/serving.md shows the stored results."""

from benchmarks.serving.page import MEASURED, PAGE, printed
from benchmarks.serving.results import Report
from benchmarks.serving.table import as_markdown


def test_the_page_has_every_stored_result_and_is_current():
    page, reports = PAGE.read_text(), [Report.load(path) for path in MEASURED.iterdir()]
    assert reports
    assert all(as_markdown(report) in page and not report.tiny for report in reports)
    assert printed(page) == page


def test_a_changed_figure_is_printed_back():
    page = PAGE.read_text()
    changed = page.replace(" ms |", "0 ms |")
    assert changed != printed(changed) == page
