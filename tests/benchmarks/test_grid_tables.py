"""A run of the grid as tables and as a heat map."""

from xml.etree import ElementTree

import pytest

from benchmarks.grid import tables
from benchmarks.grid.cli import main
from benchmarks.grid.heat_map import heat_map
from benchmarks.results import INVARIANT, OURS, Measurement, Run


def cell(name, ours, **others):
    """Times are in µs."""
    times = {OURS: ours} | {INVARIANT if peer == "invariant" else peer: time for peer, time in others.items()}
    work = {"flops": 4 * 10**10, "bytes": 10**8}
    return [Measurement(*name.split("/"), peer, seconds=time and time / 1e6, **work) for peer, time in times.items()]


@pytest.fixture
def run():
    cells = [
        cell("llama8b/decode-64", 100, A=400, B=800, invariant=110),
        cell("llama8b/prefill-2k", 100, A=300, B=50, invariant=20),
        cell("llama8b/verify-16x4", 100, A=98),
        cell("llama8b/tree-16x4", 125),
        cell("llama8b-fp8kv/prefill-2k", 200),
        cell("llama8b-fp8/prefill-2k", 80),
        cell("gemma4-global/decode-64", 100, invariant=440),
        cell("vision72/images", None, A=10),
    ]
    return Run("Card", {"triton": "3.6.0"}, 4e12, 8e14, [m for measurements in cells for m in measurements])


def body(table):
    return table.splitlines()[2:]


def test_the_summary_is_over_the_cells_with_a_peer_and_hides_no_failure(run):
    mean = (4 * 0.5 * 0.98) ** (1 / 3)
    assert body(tables.summary([run])) == [
        f"| 3 of the grid | Card | 3.6.0 | A, B | {mean:.2f} | 0.50, `llama8b/prefill-2k` | 1, and 1 failed |"
    ]
    run.seed = 0
    assert "| 3 drawn, seed 0 |" in tables.summary([run])


def test_lost_cells_name_the_peer_that_won(run):
    assert body(tables.lost_cells(run)) == ["| `llama8b/prefill-2k` | 100 | B | 50.0 | 0.50 |"]


def test_our_own_forms_are_compared_on_the_same_step(run):
    assert body(tables.fp8(run)) == ["| `llama8b/prefill-2k` | 100 | 200 | 0.50 | 80.0 | 1.25 |"]
    assert body(tables.trees(run)) == ["| `llama8b` | 4 | 100 | 125 | 0.80 |"]
    assert body(tables.wide_heads(run)) == ["| `gemma4-global/decode-64` | 100 | 400 | 1.00 | 50% mma |"]
    assert body(tables.invariance(run)) == [
        "| `decode-64` | 2 | 2.20 | 4.40, `gemma4-global/decode-64` |",
        "| `prefill-2k` | 1 | 0.20 | 0.20, `llama8b/prefill-2k` |",
        "| All | 3 | 0.99 | 4.40, `gemma4-global/decode-64` |",
    ]


def test_a_run_without_cells_prints_no_table(run):
    run.measurements = []
    assert tables.digest(run) == ""


def test_the_heat_map_puts_each_cell_under_its_step_and_colours_losses_orange(run):
    elements = list(ElementTree.fromstring(heat_map(run)))
    places = {element.text: index for index, element in enumerate(elements)}

    def warmth(words):
        red, _, blue = bytes.fromhex(elements[places[words] - 1].get("fill")[1:])
        return red - blue

    assert warmth("0.50") > warmth("0.98") == 0 > warmth("4.00")
    assert warmth("fails") > warmth("no peer") == 0
    for words, model, step in (("4.00", "llama8b", "64"), ("0.50", "llama8b", "2k"), ("fails", "vision72", "images")):
        assert elements[places[words]].get("x") == elements[places[step]].get("x")
        assert elements[places[words]].get("y") == elements[places[model]].get("y")


def test_the_heat_map_shows_no_ratio_for_a_wrong_output_and_marks_a_differing_peer(run):
    run.measurements[0].note = run.measurements[6].note = "differs"
    words = [element.text for element in ElementTree.fromstring(heat_map(run))]
    assert "wrong" in words and "0.50!" in words and "4.00" not in words


def test_a_saved_run_is_shown_with_every_time(run, tmp_path, capsys):
    run.save(tmp_path / "run.json")
    assert main(["--show", str(tmp_path / "run.json")]) == 0
    shown = capsys.readouterr().out
    assert "decode-64 100 110 400 800 4.00" in " ".join(shown.split())
    assert tables.summary([run]) in shown
