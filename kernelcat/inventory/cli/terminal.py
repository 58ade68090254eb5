"""Results on stdout and progress on stderr, fitted to the terminal, or to 80 columns in a pipe."""

from __future__ import annotations

import contextlib
import itertools
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from kernelcat.registry.spec import KernelSpec

Row = Sequence[str]

DTYPE_NAMES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "e4m3",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2": "e5m2",
}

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


def short_dtype(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return DTYPE_NAMES.get(name, name)


def dtypes_of(spec: KernelSpec) -> list[str]:
    """The common dtypes, then an item for each role that differs: "kv: +e4m3" if it only adds to them."""
    common = spec.format_signature.supported_dtypes
    items = [" ".join(map(short_dtype, common)) or "any"]
    for role, dtypes in spec.format_signature.roles.items():
        adds = bool(common) and set(common) < set(dtypes)
        words = [f"+{short_dtype(d)}" for d in dtypes if d not in common] if adds else map(short_dtype, dtypes)
        if set(dtypes) != set(common):
            items.append(f"{role}: {' '.join(words) or 'any'}")
    return items


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, soft_wrap=True, markup=False, highlight=False, emoji=False)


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


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str, str], None]]:
    """Yield `begin(subject, step)`, to call before each of `total` steps.

    A terminal shows a bar that vanishes at the end. A log gets one line for each subject.
    """
    console, counter, subjects = _console(stderr=True), itertools.count(), set()
    label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = BarColumn(12), MofNCompleteColumn(), TimeElapsedColumn(), label
    bar = Progress(*columns, console=console, transient=True, expand=True, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def begin(subject: str, step: str) -> None:
        done = next(counter)
        bar.update(task, completed=done, description=f"{subject.rpartition('.')[2]} {step}")
        if not console.is_terminal and subject not in subjects:
            subjects.add(subject)
            print(f"[{done + 1}/{total}] {subject}", file=sys.stderr, flush=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield begin
