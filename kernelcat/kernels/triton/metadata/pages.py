"""From slots to pages, and from one table's row to another's."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.checks import report_if
from kernelcat.kernels.triton.common.scans import cells, read, saturated
from kernelcat.kernels.triton.common.tensors import Table, Vector


def tile_for(page_size: int) -> int:
    """Entries that a program copies at a time. With large pages rows are short, and each entry costs a whole sector."""
    return 1024 if page_size < 8 else 128


@triton.jit
def page_of(slot: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """`slot // PAGE` as int32, rounded down so that -1 stays -1. Triton's own division rounds towards zero."""
    negative = (slot < 0).to(slot.dtype)
    return saturated((slot + negative) // PAGE - negative)


@triton.jit
def through(alarm: tl.tensor, mapping: Vector, size: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """`mapping[slot]`, or -1 where the slot is negative. So is one of `size` or more, which is reported as "slots"."""
    report_if(alarm, slot >= size, "slots")
    live = (slot >= 0) & (slot < size)
    return tl.where(live, read(mapping, slot, live), -1)


@triton.jit
def copy_pages(
    target: Table,
    row: tl.tensor,
    start: tl.tensor,
    source: Table,
    source_row: tl.tensor,
    source_start: tl.tensor,
    count: tl.tensor,
    bad: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    LAST_FIRST: tl.constexpr = False,
) -> None:
    """`target[row, start + j] = source[source_row, source_start + j * PAGE] // PAGE` for `j < count`, or -1 if `bad`.

    The programs along grid axis 1 take turns at the tiles. With `LAST_FIRST` the last of them begins, so that a
    second, short copy does not have to wait for the first.
    """
    turn = tl.program_id(1)
    if LAST_FIRST:
        turn = tl.num_programs(1) - 1 - turn
    lane = tl.arange(0, TILE)
    for first in range(turn * TILE, count, tl.num_programs(1) * TILE):
        live = lane < tl.minimum(count - first, TILE).to(tl.int32)
        column = tl.cast(first, tl.int64) + lane
        slot = tl.load(cells(source, source_row, source_start + column * PAGE), live & ~bad, -1)
        tl.store(cells(target, row, start + column), page_of(slot, PAGE), live)
