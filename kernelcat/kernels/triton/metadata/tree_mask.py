"""A draft tree's flat mask as bits, with a program for each token."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report_if
from kernelcat.kernels.triton.common.scans import cells, read, write
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.requests import STEP, beyond
from kernelcat.kernels.triton.runtime.launch import launch

_ALARM = Alarm("attention.pack_tree_mask", "prefix_lens")


@triton.jit(do_not_specialize=["size", "count"])
def _pack(
    tree_mask: Table,
    position_offsets: Vector,
    mask: Vector,
    prefix_lens: Vector,
    size: tl.tensor,
    count: tl.tensor,
    alarm: tl.tensor,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    request, index, start = token // count, token % count, token * count
    bad = tl.cast(False, tl.int1)
    if prefix_lens is not None:
        # A bad prefix also hides where the later requests' rows begin.
        skipped, faults = tl.zeros([STEP], tl.int64), tl.zeros([STEP], tl.int32)
        for first in range(0, request + 1, STEP):
            other = first + tl.arange(0, STEP)
            prefix = read(prefix_lens, other, other <= request)
            skipped += prefix * tl.where(other < request, count, index + 1)
            faults |= beyond(prefix).to(tl.int32)
        start += tl.sum(skipped, 0)
        bad = tl.max(faults, 0) != 0
        report_if(alarm, bad, "prefix_lens")
    bit, depth = tl.arange(0, 32), -1
    for word in range(tl.cdiv(count, 32)):
        column = 32 * word + bit
        entry = start + column
        listed = read(mask, entry, (column < count) & (entry >= 0) & (entry < size) & ~bad) != 0
        seen = (listed | (column == index)).to(tl.int32)
        tl.store(cells(tree_mask, token, word), tl.sum(seen << bit, 0))
        depth += tl.sum(seen, 0)
    write(position_offsets, token, tl.where(bad, -1, depth))


def pack_tree_mask(
    tree_mask: Tensor, position_offsets: Tensor, mask: Tensor, count: int, prefix_lens: Tensor | None = None
) -> None:
    launch(
        _pack,
        (tree_mask.shape[0],),
        tree_mask.device,
        table(tree_mask),
        *map(vector, (position_offsets, mask, prefix_lens)),
        mask.shape[0],
        int(count),
        _ALARM.on(tree_mask.device),
    )
