"""Progress on stderr. Importing this loads rich."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str, str], None]]:
    """Yield `begin(subject, step)`, to call before each of `total` steps.

    A terminal shows a bar that vanishes at the end. A log gets one line for each subject.
    """
    console, counter, subjects = Console(stderr=True), itertools.count(), set()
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
