"""The two portable kernels. Both read the lengths on the device, so a captured graph follows them.

`attention_fwd` gives each program a tile of queries with all its keys. `attention_split_kv` gives each an even share
of the batch's keys. They read their `problem` through the functions of its `Source`, and end with `finish_rows`, which
writes the rows of padding and of faulty requests.

Each kernel begins by assigning `problem` to itself. Triton 3.6 loses the value of an integer 1 in a nested tuple
argument, and an assignment rebuilds the tuple with it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.faults import finish_rows
from kernelcat.kernels.triton.attention.core.layout import query_rows
from kernelcat.kernels.triton.attention.core.scheduler import (
    Served,
    find_request,
    record_splits,
    segment_of,
    served_sizes,
    store_result,
    take_range,
)
from kernelcat.kernels.triton.attention.core.softmax import normalise
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads

_SCAN = tl.constexpr(256)

VARYING = ["lse_row_stride", "lse_head_stride", "batch", "min_q_len", "splits", "rows"]


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def attention_fwd(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    min_q_len: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program for each tile of queries and KV head, of the requests with `min_q_len` tokens or more.

    The grid may be longer than the work. Shorter requests fall to a launch of `attention_split_kv`.
    """
    wait_for_previous(C.pdl)
    problem, served = problem, Served(batch, min_q_len, None)
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    kv_head = tl.program_id(0) % C.kv_heads
    # Backwards, so that under a causal mask a request's longest tiles start first.
    unit = (tl.num_programs(0) - 1 - tl.program_id(0)) // C.kv_heads
    if C.head_by_head:
        units = tl.num_programs(0) // C.kv_heads
        kv_head, unit = tl.program_id(0) // units, units - 1 - tl.program_id(0) % units
    if C.one_token:
        TILES: tl.constexpr = (C.group + C.block_m - 1) // C.block_m
        request, start = unit // TILES, unit // TILES * TILES
    else:
        request, start, _ = find_request(problem, served, unit, tl.arange(0, _SCAN), False, C)
    first_row, tokens, key_tiles = served_sizes(served, problem, request, C)
    if tokens > 0:
        rows = query_rows(first_row, tokens, kv_head, (unit - start) * C.block_m, C.block_m, C)
        values, total = normalise(C.body(problem, request, rows, 0, key_tiles, C))
        write(output, rows, tl.arange(0, C.v_tile), values, total, C)
    finish_rows(problem, output, batch, tl.program_id(0) == 0, tl.arange(0, _SCAN), C)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def attention_split_kv(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    min_q_len: tl.tensor,
    buffer: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """For requests of at least `min_q_len` tokens and at most `rows` rows. Their keys are dealt to `splits` splits.

    A request that lies in several splits is finished by `combine_splits`.
    """
    wait_for_previous(C.pdl)
    problem, served = problem, Served(batch, min_q_len, rows // C.group)
    scratch, output = Scratch(buffer, splits, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    work_range = take_range(problem, served, scratch, tl.arange(0, _SCAN), C)
    request, start = work_range.request, work_range.start
    while start < work_range.end:
        segment = segment_of(problem, served, work_range, request, start, C)
        if work_range.first_row < segment.tokens * C.group:
            tile = query_rows(segment.first_row, segment.tokens, work_range.kv_head, work_range.first_row, C.block_m, C)
            values, total = normalise(C.body(problem, request, tile, segment.first_tile, segment.last_tile, C))
            store_result(output, scratch, work_range, segment, tile, tl.arange(0, C.v_tile), values, total, C)
        record_splits(scratch, work_range, request, segment, served, C)
        request, start = request + 1, segment.stop
    # The last split never has more tiles than the others, so it has time to audit.
    finish_rows(problem, output, batch, tl.program_id(0) == tl.num_programs(0) - 1, tl.arange(0, _SCAN), C)
