"""Partial results of requests whose keys were split between programs, and the kernel that merges them.

The keys of a batch are cut into `parts` runs. Only a run's first and last request can be incomplete, so the scratch
has two slots a run, whatever the batch. In order it holds the partial outputs `[slots, rows, width]`, their LSEs
`[slots, rows]`, and one record of four integers for each request that may have been split.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Heads, Rows, load_rows, rows_of
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.launch import cdiv, compile_ahead, constants, launch
from kernelcat.kernels.triton.lse import NEG_INF, merge_rows, merge_two
from kernelcat.kernels.triton.overlap import follow

# The most tasks that a program of the merge takes, and about how many of its warps an SM holds.
_TASKS, _RESIDENT_WARPS = tl.constexpr(16), 32


class Scratch(NamedTuple):
    """`rows` is the number of rows that a request can have for each KV head."""

    base: tl.tensor
    parts: tl.tensor
    rows: tl.tensor


def scratch_size(parts: int, rows: int, kv_heads: int, width: int) -> int:
    return 2 * parts * rows * kv_heads * (width + 1) + 4 * parts


@triton.jit
def _places(
    scratch: Scratch, part: tl.tensor, opens: tl.tensor, kv_head: tl.tensor, row: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a row's output and LSE lie. `opens` picks the slot of the request that begins in the part."""
    place = ((2 * part + opens).to(tl.int64) * C.kv_heads + kv_head) * scratch.rows + row
    count = 2 * scratch.parts.to(tl.int64) * C.kv_heads * scratch.rows
    return scratch.base + place * C.v_tile, scratch.base + count * C.v_tile + place


@triton.jit
def _record(scratch: Scratch, index: tl.tensor, C: tl.constexpr) -> tl.tensor:
    count = 2 * scratch.parts.to(tl.int64) * C.kv_heads * scratch.rows
    return (scratch.base + count * (C.v_tile + 1) + 4 * index).to(tl.pointer_type(tl.int32))


@triton.jit
def store_partial(
    scratch: Scratch,
    part: tl.tensor,
    opens: tl.tensor,
    rows: Rows,
    column: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    C: tl.constexpr,
) -> None:
    row = rows.token * C.group + rows.head % C.group
    outputs, lses = _places(scratch, part, opens, rows.kv_head, row, C)
    live = rows.live & (row < scratch.rows)
    tl.store(outputs[:, None] + column[None, :], values, live[:, None])
    tl.store(lses, lse, live)


@triton.jit
def store_record(
    scratch: Scratch,
    index: tl.tensor,
    first_part: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Note that a request lies in `count` parts. With fewer than two there is nothing to merge."""
    record = _record(scratch, index, C)
    tl.store(record, first_part)
    tl.store(record + 1, count)
    tl.store(record + 2, first_row)
    tl.store(record + 3, tokens)


@triton.jit
def _task_at(scratch: Scratch, task: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A task is a record, a KV head, a row, and the first of `C.merge_width` columns."""
    BLOCKS: tl.constexpr = C.v_tile // C.merge_width
    row, lane = task // BLOCKS % scratch.rows, task // BLOCKS // scratch.rows
    return _record(scratch, lane // C.kv_heads, C), lane % C.kv_heads, row, task % BLOCKS * C.merge_width


@triton.jit
def _merge(output: Output, scratch: Scratch, task: tl.tensor, C: tl.constexpr) -> None:
    record, kv_head, row, first_column = _task_at(scratch, task, C)
    first_part, count = tl.load(record), tl.load(record + 1)
    first_row, tokens = tl.load(record + 2), tl.load(record + 3)
    if (count > 1) & (row < tokens * C.group):
        values, total = tl.zeros([1, C.merge_width], tl.float32), tl.full([1], NEG_INF, tl.float32)
        for start in range(0, count, C.merge_parts):
            index = start + tl.arange(0, C.merge_parts)
            outputs, lses = _places(scratch, first_part + index, index == 0, kv_head, row, C)
            block = load_rows(outputs + first_column, index < count, C.merge_width, C.merge_width)
            more, more_lse = merge_rows(block, tl.load(lses, index < count, NEG_INF))
            values, total = merge_two(values, total, more, more_lse)
        column = first_column + tl.arange(0, C.merge_width)
        write(output, rows_of(first_row, tokens, kv_head, row, 1, C), column, values, total, C)


@triton.jit(
    do_not_specialize=["lse_row_stride", "lse_head_stride", "parts", "rows", "tasks"],
    do_not_specialize_on_alignment=["lse"],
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
    tasks: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The tasks are dealt round. Often no request was split, which a program learns for all its own in one load."""
    scratch, output = Scratch(buffer, parts, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    own = tl.program_id(0) + tl.arange(0, _TASKS) * tl.num_programs(0)
    records, _kv_heads, _rows, _columns = _task_at(scratch, own, C)
    follow(C.overlap, BRIEF=True)
    if tl.max(tl.load(records + 1, own < tasks, 0)) > 1:
        task = tl.program_id(0)
        while task < tasks:
            _merge(output, scratch, task, C)
            task += tl.num_programs(0)


class Merge:
    """Launches `merge_splits`, whose time is mostly latency, in one of two shapes."""

    def __init__(self, device: torch.device, fixed: dict[str, Any]) -> None:
        self._device, self._kv_heads, self._sm_count = device, fixed["kv_heads"], gpu_of(device).sm_count

        def shape(elements: int, widest: int, warps: int) -> tuple[int, dict[str, Any]]:
            width = min(fixed["v_tile"], widest)
            block = constants(**fixed, merge_parts=elements // width, merge_width=width)
            return fixed["v_tile"] // width, {"C": block, "num_warps": warps, "launch_pdl": fixed["overlap"]}

        # The deep shape reads many parts in one step. The shallow one takes a whole row, with as few warps as it can.
        self._deep = shape(4096, 128, 4)
        self._shallow = shape(1024, 128, 1) if fixed["v_tile"] <= 128 else shape(4096, 512, 4)

    def run(self, out: tuple[Any, ...], buffer: Tensor, parts: int, rows: int, batch: int) -> None:
        count = min(batch, parts) * self._kv_heads * rows
        deep = parts > 16 * batch or (self._deep[0] == 1 and count <= 16 * self._sm_count)
        blocks, options = self._deep if deep else self._shallow
        tasks = count * blocks
        turns = min(cdiv(tasks, self._sm_count * _RESIDENT_WARPS // options["num_warps"]), _TASKS.value)
        launch(merge_splits, (cdiv(tasks, turns),), self._device, *out, buffer, parts, rows, tasks, **options)

    def compile(self, out: tuple[Any, ...], buffer: Tensor) -> None:
        for _, options in (self._deep, self._shallow):
            compile_ahead(merge_splits, self._device, *out, buffer, 0, 0, 0, **options)
