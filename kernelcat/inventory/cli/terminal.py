"""Results on stdout, fitted to the terminal, or to 80 columns in a pipe."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence

from rich.console import Console
from rich.text import Text

Row = Sequence[str]

_GAPS = ("  ", " ")  # between columns; the narrow one only if the longest words need the room
_COLOURS = {
    "yes": "green",
    "ok": "green",
    "fits": "green",
    "works": "green",
    "BROKEN": "bold red",
    "selected": "green",
    "skipped": "yellow",
    "FAILED": "bold red",
}


def _console() -> Console:
    return Console(soft_wrap=True, markup=False, highlight=False, emoji=False)


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Lines that break between words only, so that a name can always be copied whole."""
    wrapper, lines = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False), []
    for paragraph in text.splitlines():
        wrapper.subsequent_indent = "  " if paragraph.startswith("- ") else indent
        lines += wrapper.wrap(paragraph)
    return lines


def bullets(items: Iterable[str]) -> str:
    """A list, for a table's cell."""
    return "\n".join(f"- {item}" for item in items)


def say(text: str = "", indent: str = "") -> None:
    """Print a paragraph; `indent` starts its lines after the first."""
    console = _console()
    console.print("\n".join(_wrapped(text, console.width, indent)))


def _column_widths(rows: Sequence[Row], count: int, room: int) -> list[int]:
    """Each column's natural width; then the widest give way until all fit, but never below their longest word."""
    columns = [[row[i] for row in rows if i < len(row) - 1 or len(row) == count] for i in range(count)]
    widths = [max((len(line) for cell in cells for line in cell.splitlines()), default=1) for cells in columns]
    least = [max((len(word) for cell in cells for word in cell.split()), default=1) for cells in columns]
    while sum(widths) > room and (loose := [i for i in range(count) if widths[i] > least[i]]):
        widths[max(loose, key=widths.__getitem__)] -= 1
    return widths


def print_table(header: Row, groups: Mapping[str, Sequence[Row]], right: Collection[str] = ()) -> None:
    """Print rows under their groups' titles, which get a line of their own because op names are long.

    Columns named in `right` are aligned right. The last cell of a short row takes the rest of its line.
    """
    console = _console()
    rows = [header, *itertools.chain.from_iterable(groups.values())]
    for gap in _GAPS:
        room = console.width - len(gap) * len(header)
        if sum(widths := _column_widths(rows, len(header), room)) <= room:
            break

    def print_row(row: Row, style: str = "") -> None:
        spans = widths[: len(row) - 1]
        full = len(row) == len(header)
        spans.append(widths[-1] if full else max(console.width - sum(spans) - len(gap) * len(row), 20))
        for cells in itertools.zip_longest(*map(_wrapped, row, spans), fillvalue=""):
            line = Text(style=style)
            for title, cell, span in zip(header, cells, spans, strict=False):
                line.append(
                    gap + (cell.rjust(span) if full and title in right else cell.ljust(span)), _COLOURS.get(cell)
                )
            line.rstrip()
            console.print(line)

    if any(header):
        print_row(header, "dim")
    for title, members in groups.items():
        console.print(title, style="bold")
        for row in members:
            print_row(row)
