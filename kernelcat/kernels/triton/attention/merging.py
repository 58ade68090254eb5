"""The kernel that finishes the requests whose keys were split. Its time is latency and instructions, not bytes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Heads, Rows
from kernelcat.kernels.triton.attention.splits import Record, Scratch, load_partial, load_record
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.launch import cdiv, compile_ahead, constants, launch
from kernelcat.kernels.triton.lse import NEG_INF, merge_rows, merge_tiles, merge_two
from kernelcat.kernels.triton.overlap import follow

# About how many programs of the merge an SM holds.
_RESIDENT = 4


@triton.jit
def _merged(
    scratch: Scratch, record: Record, first_row: tl.tensor, column: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A single row's parts are spread over the threads. Of several rows, a thread reads all parts, with no barrier."""
    values, total = tl.zeros([C.merge_rows, C.merge_width], tl.float32), tl.full([C.merge_rows], NEG_INF, tl.float32)
    for start in range(0, record.count, C.merge_parts):
        if C.merge_rows == 1:
            block, lses = load_partial(scratch, record, start + tl.arange(0, C.merge_parts), first_row, column, C)
            more, more_lse = merge_rows(block, lses)
            values, total = merge_two(values, total, more, more_lse)
        else:
            parts, row = [(values, total)], first_row + tl.arange(0, C.merge_rows)
            for i in tl.static_range(C.merge_parts):
                parts += [load_partial(scratch, record, start + i, row, column, C)]
            values, total = merge_tiles(parts)
    return values, total


@triton.jit(
    do_not_specialize=["lse_row_stride", "lse_head_stride", "parts", "rows"], do_not_specialize_on_alignment=["lse"]
)
def merge_splits(
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    buffer: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The grid's second axis is the records. A request's blocks of rows and columns are dealt round the first."""
    HEADS: tl.constexpr = C.kv_heads * C.group
    ACROSS: tl.constexpr = C.v_tile // C.merge_width
    scratch, output = Scratch(buffer, parts, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    follow(C.overlap, leads=True)
    record, block = load_record(scratch, tl.program_id(1), C), tl.program_id(0)
    while block < tl.where(record.count > 1, tl.cdiv(record.tokens * HEADS, C.merge_rows) * ACROSS, 0):
        first, column = block // ACROSS * C.merge_rows, block % ACROSS * C.merge_width + tl.arange(0, C.merge_width)
        values, total = _merged(scratch, record, first, column, C)
        row = first + tl.arange(0, C.merge_rows)
        token, head = row // HEADS, row % HEADS
        own = Rows(None, None, None, token, record.first_row.to(tl.int64) + token, head, token < record.tokens)
        write(output, own, column, values, total, C)
        block += tl.num_programs(0)


class _Shape(NamedTuple):
    """What a program reads in one step, and the options that launch it so."""

    parts: int
    rows: int
    width: int
    options: dict[str, Any]


class Merge:
    """Launches `merge_splits` in a wide shape, or for a few rows in many parts, a deep one."""

    def __init__(self, device: torch.device, fixed: dict[str, Any]) -> None:
        self._device, self._sm_count = device, gpu_of(device).sm_count
        self._kv_heads, self._width = fixed["kv_heads"], fixed["v_tile"]

        def shape(parts: int, rows: int, width: int) -> _Shape:
            block = constants(**fixed, merge_parts=parts, merge_rows=rows, merge_width=width)
            return _Shape(parts, rows, width, {"C": block, "num_warps": 4, "launch_pdl": fixed["overlap"]})

        wide = min(self._width, 128)
        self._wide, self._deep = shape(8, 1024 // wide, wide), shape(64, 1, min(self._width, 64))

    def _blocks(self, shape: _Shape, rows: int) -> int:
        return cdiv(rows * self._kv_heads, shape.rows) * (self._width // shape.width)

    def deep_waves(self, rows: int, records: int) -> int:
        """How often the deep shape would fill the card, at two programs on each SM."""
        return cdiv(self._blocks(self._deep, rows) * records, 2 * self._sm_count)

    def run(self, out: tuple[Any, ...], buffer: Tensor, parts: int, rows: int, batch: int) -> None:
        records, steps = min(batch, parts), cdiv(parts, batch * self._wide.parts)
        # A deep wave takes as long as one and a half steps of the wide shape.
        shape = self._deep if 3 * self.deep_waves(rows, records) <= 2 * (steps - 1) else self._wide
        blocks = self._blocks(shape, rows)
        grid = cdiv(blocks, cdiv(blocks * records, _RESIDENT * self._sm_count)), records
        launch(merge_splits, grid, self._device, *out, buffer, parts, rows, **shape.options)

    def compile(self, out: tuple[Any, ...], buffer: Tensor) -> None:
        for shape in (self._wide, self._deep):
            compile_ahead(merge_splits, self._device, *out, buffer, 0, 0, **shape.options)
