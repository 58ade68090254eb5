"""The README and the manual show the stored runs."""

import re
import shutil

import pytest

from benchmarks.pages import FIGURES, KERNEL_RUNS, PAGES, ROOT, SERVING_RUNS, printed, refresh
from benchmarks.results import Measurement, Run
from benchmarks.serving.results import Report


@pytest.fixture
def copy(tmp_path):
    """The pages and what they are printed from."""
    for folder in (SERVING_RUNS, KERNEL_RUNS, FIGURES):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def store_grid(root, triton, peer_seconds):
    cell = "llama8b", "turns-8"
    measurements = [Measurement(*cell, seconds=1e-5), Measurement(*cell, "Peer", seconds=peer_seconds)]
    Run("Card", {"triton": triton}, 4e12, 8e14, measurements).save(root / KERNEL_RUNS / f"grid-{triton}.json")


def test_the_pages_and_figures_are_current():
    texts = printed(ROOT)
    stale = [path.name for path, text in texts.items() if path.read_text(encoding="utf-8") != text]
    assert not stale and set((ROOT / FIGURES).iterdir()) <= set(texts), "run `python -m benchmarks.pages`"


@pytest.mark.parametrize("page", PAGES)
def test_a_changed_figure_is_printed_back(copy, page):
    text = (copy / page).read_text(encoding="utf-8")
    changed = re.sub(r"\| (\d+\.\d\d)", r"| 1\1", text)
    (copy / page).write_text(changed, encoding="utf-8")
    assert changed != printed(copy)[copy / page] == text


@pytest.mark.parametrize("folder", [KERNEL_RUNS, SERVING_RUNS])
def test_every_stored_run_is_shown(folder):
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    patterns = [word for request in re.findall(r"printed: \S+ (.+) -->", text) for word in request.split()]
    assert {path for pattern in patterns for path in (ROOT / folder).glob(pattern)} == set((ROOT / folder).iterdir())


def test_the_serving_runs_are_of_full_size():
    assert not any(Report.load(path).tiny for path in (ROOT / SERVING_RUNS).iterdir())


def test_new_runs_replace_the_old_figures_and_the_readme_shows_the_newest_triton(copy):
    for path in (copy / KERNEL_RUNS).iterdir():
        path.unlink()
    store_grid(copy, "3.9.0", 0.5e-5)
    store_grid(copy, "3.10.0", 2e-5)
    refresh(copy)
    readme, manual = ((copy / page).read_text(encoding="utf-8") for page in PAGES)
    assert {path.name for path in (copy / FIGURES).iterdir()} == {"grid-3.9.0.svg", "grid-3.10.0.svg"}
    assert re.findall(r"\((\S+\.svg)\)", readme) == ["docs/figures/grid-3.10.0.svg"]
    assert re.findall(r"\((\S+\.svg)\)", manual) == ["figures/grid-3.10.0.svg", "figures/grid-3.9.0.svg"]
    assert "| 1 of the grid | Card | 3.9.0 | Peer | 0.50 | 0.50, `llama8b/turns-8` | 1 |" in readme
    assert "<!-- printed: ops ops-*.json -->\n\nNo stored run has these figures." in manual


def test_an_unknown_table_is_refused(copy):
    (copy / PAGES[0]).write_text("<!-- printed: nonsense grid-*.json -->\n<!-- end -->")
    with pytest.raises(ValueError, match="no table 'nonsense'"):
        printed(copy)
