"""How a program of the MLA kernels begins and ends, and how each of its warpgroups walks through its tasks.

The work comes from the core's scheduler, or in the batch-invariant mode from `mla_pieces`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import finish_rows
from kernelcat.kernels.triton.attention.core.layout import QueryRows, query_rows_at
from kernelcat.kernels.triton.attention.core.scheduler import (
    ANY_LENGTH,
    Served,
    segment_of,
    served_requests,
    take_range,
)
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, sync_warps
from kernelcat.kernels.triton.attention.sm90.mla_pieces import piece_start, pieces_at, store_records, take_pieces
from kernelcat.kernels.triton.attention.sm90.pipeline import SCAN
from kernelcat.kernels.triton.common.pdl import wait_for_previous


class Job(NamedTuple):
    """A program's `share` is a `WorkRange` or a `PieceRange`, and its `scratch` a `Scratch` or a `PieceScratch`."""

    output: Output
    scratch: tl.tuple
    batch: Served
    share: tl.tuple


class Task(NamedTuple):
    """A request's tile of rows from `first_row`, with the keys of a `Segment` or of some `Pieces`."""

    request: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor
    segment: tl.tuple


class Position(NamedTuple):
    """A request, and where it starts on the line of the core's scheduler."""

    request: tl.tensor
    start: tl.tensor


@jit
def _start(WORK: tl.constexpr, p: tl.tuple, job: Job, rings: tl.tuple, C: tl.constexpr) -> None:
    """The workers' arguments may take the shared memory of the last reduction, and Triton 3.6 adds no barrier."""
    sync_warps()
    WORK(p, job, rings, C)


@jit
def run_job(
    WORK: tl.constexpr,
    rings: tl.tuple,
    p: tl.tuple,
    output: Output,
    batch: tl.tensor,
    buffer: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Call `WORK(p, job, rings, C)` with this program's share of the batch.

    In the batch-invariant mode, `buffer` is a `PieceScratch`, and `rows` are those of a pass.
    """
    wait_for_previous(C.pdl)
    if C.invariant:
        served = served_requests(p, batch, 1, ANY_LENGTH, gl.arange(0, 256, SCAN), C)
        share = take_pieces(p, served, buffer, splits, rows, gl.arange(0, 256, SCAN), C)
        _start(WORK, p, Job(output, buffer, served, share), rings, C)
        # A small batch leaves the last programs idle, and the very last one audits.
        if gl.program_id(0) == gl.maximum(gl.num_programs(0) - 2, 0):
            store_records(p, served, buffer, share, gl.arange(0, 256, SCAN), C)
    else:
        served, scratch = Served(batch, 1, rows // C.group), Scratch(buffer, splits, rows)
        share = take_range(p, served, scratch, gl.arange(0, 256, SCAN), C)
        _start(WORK, p, Job(output, scratch, served, share), rings, C)
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)


@jit
def first_position(job: Job, C: tl.constexpr) -> tl.tuple:
    """There are tasks while a position's `start` is below the share's `end`."""
    if C.invariant:
        return job.share.first
    else:
        return Position(job.share.request, job.share.start)


@jit
def task_at(p: tl.tuple, job: Job, at: tl.tuple, C: tl.constexpr) -> tuple[Task, tl.tuple]:
    """The task, and the next position."""
    if C.invariant:
        segment, first_row, following = pieces_at(p, job.batch, job.share, at, C)
    else:
        segment, first_row = segment_of(p, job.batch, job.share, at.request, at.start, C), job.share.first_row
        following = Position(at.request + 1, segment.stop)
    return Task(at.request, job.share.kv_head, first_row, segment), following


@jit
def has_rows(task: Task, C: tl.constexpr) -> tl.tensor:
    return task.first_row < task.segment.tokens * C.group


@jit
def pieces_of(task: Task, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The range of the task's pieces, each of which has a result. A `Segment` is one piece."""
    if C.invariant:
        return task.segment.first_piece, task.segment.last_piece
    else:
        return 0, 1


@jit
def tiles_of(task: Task, piece: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if C.invariant:
        return piece_start(piece, C), gl.minimum(piece_start(piece + 1, C), task.segment.last_tile)
    else:
        return task.segment.first_tile, task.segment.last_tile


@jit
def rows_at(task: Task, first: tl.tensor, ROWS: tl.constexpr, LAYOUT: tl.constexpr, C: tl.constexpr) -> QueryRows:
    """So many of the tile's rows from `first`, for a tensor `[rows, columns]` in this layout."""
    lane, segment = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), task.segment
    return query_rows_at(segment.first_row, segment.tokens, task.kv_head, task.first_row + first, lane, C)


@jit
def rows_for(task: Task, first: tl.tensor, x: tl.tensor, C: tl.constexpr) -> QueryRows:
    """`rows_at`, for the shape and the layout of `x`."""
    LAYOUT: tl.constexpr = x.type.layout
    return rows_at(task, first, x.shape[0], LAYOUT, C)
