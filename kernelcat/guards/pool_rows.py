"""Refusing two requests that would store their tokens in the same entries of a request-to-token table."""

from __future__ import annotations

import itertools

from torch import Tensor


def check_own_entries(name: str, rows: Tensor, starts: Tensor, ends: Tensor, *, cyclic: bool) -> None:
    """Request b stores into the entries `starts[b]:ends[b]` of a row. In a cyclic cache any two ranges may collide."""
    real = [row for row in rows.tolist() if row >= 0]
    if len(set(real)) == len(real):
        return
    ranges = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    stored = sorted((row, start, end) for row, start, end in ranges if row >= 0 and start < end)
    for (row, _, end), (other, start, _) in itertools.pairwise(stored):
        if row == other and (cyclic or start < end):
            wanted = "requests that store into entries of their own"
            raise ValueError(f"{name}: expected {wanted}, got two in the row {row}; pad with the row -1")
