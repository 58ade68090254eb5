"""Checks of index values that several ops share. They read tensors, so they belong in `check_values`."""

from __future__ import annotations

import operator

from torch import Tensor

from kernelcat.ops.common.checks import check_range, fail

INT32_MAX = 2**31 - 1


def check_sizes(name: str, sizes: Tensor, total: int, *, exact: bool = False) -> None:
    """Check that sizes are not negative, and that together they fit in `total`, or with `exact`, fill it."""
    check_range(name, sizes, 0, None)
    got = sum(sizes.tolist())  # a tensor's sum could overflow
    if got > total or (exact and got != total):
        fail(name, f"a sum of {'' if exact else 'at most '}{total}", got)


def check_segments(name: str, starts: Tensor, sizes: Tensor, rows: int) -> None:
    """Check that segments lie within `rows`. An empty one may start anywhere."""
    starts, sizes = starts[sizes > 0].long(), sizes[sizes > 0]
    check_range(name, starts, 0, None)
    if len(starts) and (end := max(map(operator.add, starts.tolist(), sizes.tolist()))) > rows:
        fail(name, f"segments that end within {rows} rows", f"one that ends at {end}")


def check_pool_rows(name: str, pool_rows: Tensor, lengths: Tensor, req_to_token: Tensor) -> None:
    """Check rows of `req_to_token`. That of an empty request is never read, so padding may hold anything."""
    check_range(name, pool_rows[lengths > 0], 0, len(req_to_token) - 1)


def check_mapped(name: str, mapping: Tensor, slots: Tensor, live: Tensor) -> None:
    if live.any() and (slot := int(slots[live].max())) >= len(mapping):
        fail(name, f"an entry for slot {slot}", f"{len(mapping)} entries")
