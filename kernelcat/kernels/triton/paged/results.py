# mypy: disable-error-code="union-attr"
"""Writing the output in any layout and format, and the rows that belong to no request."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton import nvfp4, quantise
from kernelcat.kernels.triton.attention.output import Output
from kernelcat.kernels.triton.attention.queries import Rows
from kernelcat.kernels.triton.attention.variants.scalars import count_of
from kernelcat.kernels.triton.lse import NEG_INF
from kernelcat.kernels.triton.paged.problem import Factor, Problem, View
from kernelcat.kernels.triton.paged.requests import extent, scaled, token_starts


class Result(NamedTuple):
    """Takes the place of `Output.o`. It begins as a `View`, with `total_code` rows in pages of `rows_code`, or in one.

    Values are divided by `scale` and `factor`. NVFP4 has `block_scales`, whose rows span `scale_tiles` if swizzled.
    """

    base: tl.tensor
    page_bytes: tl.tensor
    row_bytes: tl.tensor
    head_bytes: tl.tensor
    total_code: tl.tensor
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
def _scale_places(o: Result, q_row: tl.tensor, head: tl.tensor, block: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Swizzled, a tile holds 128 rows by 4 columns, and rows that are 32 apart are neighbours in it."""
    if o.scale_tiles is None:
        return token_starts(o.block_scales, o.rows_code, q_row, head) + block
    else:
        column = head * (C.v_width // nvfp4.BLOCK) + block
        tile = q_row // 128 * o.scale_tiles + column // 4
        return o.block_scales.base + (tile * 512 + q_row % 32 * 16 + q_row % 128 // 32 * 4 + column % 4)


@triton.jit
def _store_columns(o: Result, rows: Rows, column: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    starts = token_starts(o, o.rows_code, rows.q_row, rows.head)
    tl.store(starts[:, None] + column[None, :], values, rows.live[:, None] & (column < WIDTH)[None, :])


@triton.jit
def store(output: Output, rows: Rows, column: tl.tensor, values: tl.tensor, lse: tl.tensor, C: tl.constexpr) -> None:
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
def _zero(o: Result, q_row: tl.tensor, scan: tl.tensor, SCALES: tl.constexpr, C: tl.constexpr) -> None:
    """A row of the output, or of its block scales."""
    WIDTH: tl.constexpr = C.v_width // (nvfp4.BLOCK if SCALES else 1 if o.block_scales is None else 2)
    for start in range(0, C.kv_heads * C.group * WIDTH, scan.shape[0]):
        head, column = (start + scan) // WIDTH, (start + scan) % WIDTH
        if SCALES:
            places = _scale_places(o, q_row, head, column, C)
        else:
            places = token_starts(o, o.rows_code, q_row, head) + column
        tl.store(places, 0.0, head < C.kv_heads * C.group)


@triton.jit
def clear(p: Problem, output: Output, batch: tl.tensor, scan: tl.tensor, C: tl.constexpr) -> None:
    """Write this program's share of the rows that no request owns. `scan` counts from 0, in any layout."""
    o = output.o
    first = 0 if p.queries.offsets is None else tl.load(p.queries.offsets + batch).to(tl.int32)
    for q_row in range(first + tl.program_id(0), count_of(o.total_code), tl.num_programs(0)):
        row, padding = q_row + tl.program_id(0).to(tl.int64) * 0, first >= 0
        if p.queries.ranges is not None:
            start, tokens = extent(p.queries, q_row // count_of(o.rows_code), row >= 0)
            padding = (q_row % count_of(o.rows_code) < start) | (q_row % count_of(o.rows_code) >= start + tokens)
        if padding:
            _zero(o, row, scan, False, C)
            if o.block_scales is not None:
                _zero(o, row, scan, True, C)
            if output.lse is not None:
                for head in range(0, C.kv_heads * C.group, scan.shape[0]):
                    tl.store(_lse_places(output, row, head + scan, C), NEG_INF, head + scan < C.kv_heads * C.group)
