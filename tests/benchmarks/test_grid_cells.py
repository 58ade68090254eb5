"""The grid's cells and the draw, and the command's choice among them."""

import collections
import statistics

import pytest

from benchmarks.grid import draw
from benchmarks.grid.calls import layers_to_time
from benchmarks.grid.cells import CONTEXT, MODELS, Paged, Sparse, Vision, grid
from benchmarks.grid.cli import compile_tasks, main, selected


def test_the_grid_keeps_its_cells():
    """Runs are compared across commits, so the drawn lengths must not move."""
    cells = {cell.name: cell for cell in grid() if cell.beside_peers}
    assert collections.Counter(type(cell.layer) for cell in cells.values()) == {Paged: 174, Sparse: 9, Vision: 3}
    turns = [(535, 63), (1415, 80), (4307, 29), (2649, 107), (1445, 94), (830, 48), (2495, 75), (1833, 111)]
    assert cells["llama8b/turns-8"].requests == turns


@pytest.mark.parametrize("seed", range(20))
def test_a_draw_is_of_other_layers_and_within_an_engines_limits(seed):
    cells = draw.drawn(seed)
    assert cells == draw.drawn(seed) != draw.drawn(seed + 1)
    assert len({cell.name for cell in cells}) == 60
    for cell in cells:
        cached, new = zip(*cell.requests, strict=True)
        assert cell.layer not in MODELS.values()
        assert min(cached) >= 0 and min(new) >= 1 and max(map(sum, cell.requests)) <= CONTEXT
        assert sum(new) <= draw.MOST_NEW_TOKENS
        assert len(set(new)) == 1 or not cell.layer.is_mla, "FlashMLA takes equal numbers of new tokens"


def test_drawn_lengths_have_a_heavy_tail():
    batches = [[*map(sum, cell.requests)] for cell in draw.drawn(0) if len(cell.requests) >= 16]
    assert statistics.median(max(lengths) / statistics.median(lengths) for lengths in batches) > 5


def test_small_steps_get_more_layers_unless_memory_forbids():
    layers = {cell.name: layers_to_time(cell) for cell in grid()}
    assert (layers["llama8b/decode-1x1k"], layers["llama8b/decode-1x16k"], layers["llama8b/decode-64"]) == (16, 3, 2)
    assert layers["oss-window/decode-1x16k"] == 16 > layers["oss-full/decode-1x16k"]


def test_cells_are_chosen_by_parts_of_names_and_by_globs():
    names = [cell.name for cell in selected(grid(), ["vision7", "mla?4/decode-1x*"])]
    assert names == ["mla64/decode-1x1k", "mla64/decode-1x16k", "vision72/images"]


def test_each_variant_is_compiled_by_one_task():
    cells = selected(grid(), ["llama8b/", "vision64"])
    tasks = [(len(group), group[0].tree, invariant) for group, invariant in compile_tasks(cells, True)]
    assert tasks == [(13, False, False), (12, False, True), (1, False, False), (2, True, False)]
    assert not any(invariant for _, invariant in compile_tasks(cells, False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt9"], "no cell matches 'gpt9'"),
        (["--json", "absent/a.json"], "no folder"),
        (["--show", "absent"], "absent"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
