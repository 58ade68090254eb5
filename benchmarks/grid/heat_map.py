"""A run of the grid as an SVG image. The same run always gives the same text, so a test can compare a stored image."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.grid.cells import Cell, grid
from benchmarks.grid.tables import LOST, by_cell
from benchmarks.results import OURS, Run
from benchmarks.table import Row

# Orange is behind and blue ahead, which most colour-blind readers can tell apart.
_EDGES = (0.8, 0.9, LOST, 1.03, 1.1, 1.25, 1.5)
_FILLS = ("#b8420b", "#ee8a3c", "#fbcf9f", "#eeeeee", "#d5e6f4", "#a4c9e6", "#62a3d2", "#1f66a8")
_INK, _FAINT, _PAPER = "#1f2328", "#656d76", "#ffffff"
_MARGIN, _NAMES, _LABELS, _WIDTH, _HEIGHT = 12, 106, 270, 54, 22


def _text(x: float, y: float, words: str, colour: str = _INK, size: int = 12, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" fill="{colour}" font-size="{size}" text-anchor="{anchor}">{escape(words)}</text>'


def _box(x: float, y: float, words: str, fill: str, size: int = 12) -> str:
    ink = {_FILLS[0]: _PAPER, _FILLS[-1]: _PAPER, _PAPER: _FAINT}.get(fill, _INK)
    box = f'<rect x="{x:g}" y="{y:g}" width="{_WIDTH - 2}" height="{_HEIGHT - 2}" rx="2" fill="{fill}"/>'
    return box + _text(x + _WIDTH / 2 - 1, y + 14, words, ink, size, "middle")


def _cell(x: float, y: float, row: Row) -> str:
    ours = row.fastest(OURS)
    if not ours or ours.note:
        return _box(x, y, "wrong" if ours else "fails", _FILLS[0])
    ratio, best = row.speedup(), row.fastest(*row.peers)
    if not ratio or not best:
        return _box(x, y, "no peer", _PAPER, size=10)
    return _box(x, y, f"{ratio:.2f}" + "!" * bool(best.note), _FILLS[bisect.bisect(_EDGES, ratio)])


def _panels(cells: Sequence[Cell]) -> Iterator[list[Cell]]:
    """Paged, sparse and vision layers take different steps, so each kind has columns of its own."""
    return (list(panel) for _, panel in itertools.groupby(cells, lambda cell: type(cell.layer)))


def heat_map(run: Run) -> str:
    rows, left = by_cell(run), _MARGIN + _LABELS
    caption = f"The fastest peer's time over kernelcat's, on an {run.card} with Triton {run.packages['triton']}"
    parts, y, most_columns = [_text(_MARGIN, 24, caption, size=14)], 36, len(_FILLS)
    for panel in _panels([cell for cell in grid() if cell.beside_peers and (cell.model, cell.step) in rows]):
        steps = list(dict.fromkeys(cell.step for cell in panel))
        most_columns = max(most_columns, len(steps))
        for column, step in enumerate(steps):
            for line, words in enumerate(reversed(step.split("-", 1))):
                parts.append(_text(left + (column + 0.5) * _WIDTH - 1, y + 26 - 12 * line, words, _FAINT, 10, "middle"))
        y += 32
        for (model, layer), own in itertools.groupby(panel, lambda cell: (cell.model, cell.layer)):
            parts += _text(_MARGIN, y + 14, model), _text(_MARGIN + _NAMES, y + 14, str(layer), _FAINT, 10)
            parts += (_cell(left + steps.index(cell.step) * _WIDTH, y, rows[model, cell.step]) for cell in own)
            y += _HEIGHT
    y += _MARGIN
    parts.append(_text(left - 8, y + 14, "Orange is behind, and blue is ahead:", _FAINT, 11, "end"))
    bands = [f"< {_EDGES[0]}", *(f"≥ {edge}" for edge in _EDGES)]
    parts += (_box(left + i * _WIDTH, y, band, _FILLS[i], size=11) for i, band in enumerate(bands))
    width, height = left + most_columns * _WIDTH + _MARGIN, y + _HEIGHT + _MARGIN
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" font-family="sans-serif">'
    # The opaque background keeps it legible on a dark page.
    return "\n".join([opening, f'<rect {size} rx="6" fill="{_PAPER}"/>', *parts, "</svg>\n"])
