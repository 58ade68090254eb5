"""Writing the output in any layout and format, and the rows that belong to no request."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import Writer
from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.layout import QueryRows
from kernelcat.kernels.triton.attention.paged.problem import (
    Factor,
    PagedProblem,
    bad_extent,
    extent,
    scaled,
    token_starts,
)
from kernelcat.kernels.triton.common import nvfp4, quantise
from kernelcat.kernels.triton.common.checks import outside
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.tensors import View, count_of


class OutputView(NamedTuple):
    """Takes the place of `Output.o`. It begins as a `View`, with its rows in pages of `rows_code`, or in one.

    Values are divided by `scale` and `factor`. NVFP4 has `block_scales`, whose rows span `scale_tiles` if swizzled.
    """

    base: tl.tensor
    page_bytes: tl.tensor
    row_bytes: tl.tensor
    head_bytes: tl.tensor
    rows_code: tl.tensor = None
    scale: tl.tensor = None
    factor: Factor = Factor()
    block_scales: View | None = None
    scale_tiles: tl.tensor = None


@triton.jit
def _lse_places(output: Output, q_row: tl.tensor, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The LSE is contiguous, so a page of it is as long in either layout."""
    row, before = q_row, 0
    if output.o.rows_code is not None:
        row = q_row.to(tl.int32) % count_of(output.o.rows_code)
        before = (q_row - row) * (C.kv_heads * C.group)
    return output.lse + before + row.to(tl.int64) * output.lse_row_stride + head.to(tl.int64) * output.lse_head_stride


@triton.jit
def _scale_places(o: OutputView, q_row: tl.tensor, head: tl.tensor, block: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Swizzled, a tile holds 128 rows by 4 columns, and rows that are 32 apart are neighbours in it."""
    if o.scale_tiles is None:
        return token_starts(o.block_scales, o.rows_code, q_row, head) + block
    else:
        column = head * (C.v_width // nvfp4.BLOCK) + block
        tile = q_row // 128 * o.scale_tiles + column // 4
        place = tile * 512 + q_row % 32 * 16 + q_row % 128 // 32 * 4 + column % 4
        return o.block_scales.base + place  # type: ignore[union-attr]


@triton.jit
def _store_columns(o: OutputView, rows: QueryRows, column: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    starts = token_starts(o, o.rows_code, rows.q_row, rows.head)
    tl.store(starts[:, None] + column[None, :], values, rows.live[:, None] & (column < WIDTH)[None, :])


@triton.jit
def store(
    output: Output, rows: QueryRows, column: tl.tensor, values: tl.tensor, lse: tl.tensor, C: tl.constexpr
) -> None:
    """The core's `store`. Only NVFP4 assumes a layout, and that `column` counts up from a multiple of 16."""
    o = output.o
    scale = None if o.scale is None else scaled(o.scale, o.factor, 0)
    if o.block_scales is None:
        _store_columns(o, rows, column, quantise.quantised(values, scale, o.base.dtype.element_ty), C.v_width)
    else:
        pairs, scales = quantise.nvfp4(values, scale, o.block_scales.base.dtype.element_ty)
        first = 0 if column.shape[0] == C.v_tile else tl.min(column)
        _store_columns(o, rows, first // 2 + tl.arange(0, pairs.shape[1]), pairs, C.v_width // 2)
        block = (first // nvfp4.BLOCK + tl.arange(0, scales.shape[1]))[None, :]
        places = _scale_places(o, rows.q_row[:, None], rows.head[:, None], block, C)
        tl.store(places, scales, rows.live[:, None] & (block < C.v_width // nvfp4.BLOCK))
    if output.lse is not None:
        tl.store(_lse_places(output, rows.q_row, rows.head, C), lse, rows.live)


@triton.jit
def _fill(
    o: OutputView, q_row: tl.tensor, scan: tl.tensor, SCALES: tl.constexpr, NAN: tl.constexpr, C: tl.constexpr
) -> None:
    """A row of the output, or of its block scales. As a byte, 0x7F is NaN in both fp8 formats."""
    WIDTH: tl.constexpr = C.v_width // (nvfp4.BLOCK if SCALES else 1 if o.block_scales is None else 2)
    for start in range(0, C.kv_heads * C.group * WIDTH, scan.shape[0]):
        head, column = (start + scan) // WIDTH, (start + scan) % WIDTH
        if SCALES:
            places = _scale_places(o, q_row, head, column, C)
        else:
            places = token_starts(o, o.rows_code, q_row, head) + column
        if NAN and places.dtype.element_ty.primitive_bitwidth == 8:
            tl.store(places.to(tl.pointer_type(tl.uint8)), 0x7F, head < C.kv_heads * C.group)
        else:
            tl.store(places, float("nan") if NAN else 0.0, head < C.kv_heads * C.group)


@triton.jit
def fill_row(output: Output, row: tl.tensor, scan: tl.tensor, NAN: tl.constexpr, C: tl.constexpr) -> None:
    """With NaN, or as padding. `scan` counts from 0, in any layout."""
    _fill(output.o, row, scan, False, NAN, C)
    if output.o.block_scales is not None:
        _fill(output.o, row, scan, True, NAN, C)
    if output.lse is not None:
        for head in range(0, C.kv_heads * C.group, scan.shape[0]):
            places = _lse_places(output, row, head + scan, C)
            tl.store(places, float("nan") if NAN else NEG_INF, head + scan < C.kv_heads * C.group)


@triton.jit
def first_padding(p: PagedProblem, batch: tl.tensor) -> tl.tensor:
    if p.queries.offsets is None:
        return batch * 0
    else:
        end, rows = tl.load(p.queries.offsets + batch), count_of(p.guard.rows_code)
        return tl.where(outside(end, rows), rows, end).to(tl.int32)


@triton.jit
def clear(p: PagedProblem, output: Output, first: tl.tensor, scan: tl.tensor, C: tl.constexpr) -> None:
    """Write this program's share of the rows from `first` on that no request owns."""
    for q_row in range(first + tl.program_id(0), count_of(p.guard.rows_code), tl.num_programs(0)):
        row, padding = q_row + tl.program_id(0).to(tl.int64) * 0, first >= 0
        if p.queries.ranges is not None:
            request, place = q_row // count_of(p.queries.rows_code), q_row % count_of(p.queries.rows_code)
            start, tokens = extent(p.queries, request, row >= 0)
            padding = ((place < start) | (place >= start + tokens)) & ~bad_extent(
                p.queries, request, request + 1, False
            )
        if padding:
            fill_row(output, row, scan, False, C)


WRITER = Writer(store, fill_row)
PADDED_WRITER = Writer(store, fill_row, first_padding, clear)
