"""Decodes and drafts on Hopper, for up to 64 rows of queries at a time.

Such a call lasts as long as reading its keys, plus the instructions before the first load and after the last. So one
program stays on each SM, which leaves few partial results, and its producer's loads run on across requests.

These are no faster: a second program on each SM, a second warpgroup of consumers, a larger ring of tiles, and
prefetching the block tables into L2.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.scheduler import Served
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem
from kernelcat.kernels.triton.attention.sm90.decode_consumer import consume
from kernelcat.kernels.triton.attention.sm90.decode_producer import produce
from kernelcat.kernels.triton.attention.sm90.decode_rings import new_rings
from kernelcat.kernels.triton.common.tensors import Heads

_VARYING = ["lse_row_stride", "lse_head_stride", "batch", "splits", "rows", "whole"]


class DecodeConstants(NamedTuple):
    """This kernel's own part of `C`."""

    lanes: int  # the programs of a split, one for each KV head and tile of rows
    teams: int  # of warps (see `decode_products`)
    team_rows: int
    key_tile: int  # the head dim, padded
    work_stages: int  # how many segments may be under way
    start_units: int  # what starting a request costs, in tiles of keys
    consumer_registers: int


@jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["lse"])
def decode_sm90(
    p: PagedProblem,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    buffer: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    whole: tl.tensor,
    C: tl.constexpr,
) -> None:
    """For requests of at most `rows` rows, which must fit one tile unless they have one token.

    Their keys are dealt to so many `splits`, and `combine_decodes_sm90` must follow. But if `whole` is not 0, each
    split serves so many requests whole.
    """
    p, served = p, Served(batch, 1, rows // C.group)  # see `core.kernels`
    scratch, output = Scratch(buffer, splits, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    rings = new_rings(p, C)
    gl.warp_specialize(
        [(produce, (p, output, scratch, served, whole, rings, C)), (consume, (p, output, scratch, rings, C))],
        [4],
        [C.consumer_registers],
    )
