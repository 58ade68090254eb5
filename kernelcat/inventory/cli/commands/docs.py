"""`kernelcat docs`: write the manual's printed pages, or check that they are current."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kernelcat.inventory.cli.options import UsageError
from kernelcat.inventory.cli.terminal import say
from kernelcat.inventory.evidence.pages import printed


def docs(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where the pages are.")] = Path("docs"),
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and fail if a page is out of date.")] = False,
) -> None:
    """Write the op reference, the support table, and the tables of models and of patches."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; name the one that holds the pages")
    outdated = False
    for name, text in printed().items():
        path = folder / name
        try:
            if path.exists() and path.read_text(encoding="utf-8", errors="replace") == text:
                say(f"{path} is current.")
            elif check:
                outdated = True
                say(f"{path} is out of date; run `kernelcat docs`.")
            else:
                path.write_text(text, encoding="utf-8")
                say(f"Wrote {path}.")
        except OSError as error:
            raise UsageError(str(error)) from None
    if outdated:
        raise typer.Exit(1)
