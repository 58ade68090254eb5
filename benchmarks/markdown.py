"""Markdown that several of the benchmarks print."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *lines = (f"| {' | '.join(cells)} |".replace("*", r"\*") for cells in (header, *rows))
    return "\n".join([header_line, "|---" * len(header) + "|", *lines])


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def paragraphs(*parts: str) -> str:
    """Those that are not empty."""
    return "\n\n".join(filter(None, parts))
