"""Markdown that several of the benchmarks print."""

from __future__ import annotations


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    header_line, *lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([header_line, "|---" * len(header) + "|", *lines])
