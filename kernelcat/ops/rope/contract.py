"""The checks that several RoPE ops share."""

from __future__ import annotations

import numbers

from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INTEGERS


def check_rotary_dim(c: Checker, name: str, head_dim: int | None = None) -> int:
    """Check the argument that counts the rotated features, and call it R."""
    c["R"] = c.integer(name, 0, head_dim)
    if c["R"] % 2:
        fail(name, "an even number", c["R"])
    c["lanes"] = c["R"] // 2
    return c["R"]


def check_table(c: Checker, name: str) -> None:
    c.tensor(name, "P R", FLOATS)


def check_axis_map(c: Checker, name: str) -> None:
    c.tensor(name, "lanes", INTEGERS)


def check_eps(c: Checker, name: str) -> None:
    if c.number(name) < 0:
        fail(name, "a number of at least 0", c.value(name))


def check_sections(c: Checker, total: int | None) -> None:
    sections = c.value("mrope_section")
    is_triple = isinstance(sections, (list, tuple)) and len(sections) == 3
    if not is_triple or not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sections):
        fail("mrope_section", "a list of three lane counts", repr(sections))
    if total is not None and sum(sections) != total:
        fail("mrope_section", f"counts that add up to rotary_dim / 2 = {total}", list(sections))


def check_positions(name: str, positions: Tensor, table: Tensor) -> None:
    """It reads the positions, so it belongs in `check_values`."""
    check_range(name, positions, 0, len(table) - 1)
