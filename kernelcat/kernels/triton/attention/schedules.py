"""The two ways in which requests are dealt to programs. Both read the lengths on the device, so graphs follow them.

An op supplies a tuple `problem` and two device functions among the constants `C`:

    C.sizes(problem, request, batch, C) -> Sizes
        for one request or a vector of them; for those past the batch, nothing is read.
    C.body(problem, request, rows, first_tile, last_tile, C) -> State
        the attention of `rows` over the request's key tiles `first_tile .. last_tile`.

Every program ends with `guards.finish_rows`, which writes the rows of faulty requests and of padding.

Each kernel begins by assigning `problem` to itself. Triton 3.6 loses the value of an integer 1 in a nested tuple
argument, and an assignment rebuilds the tuple with it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.guards import finish_rows
from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Heads, rows_of
from kernelcat.kernels.triton.attention.shares import Batch, deliver, locate, piece_of, record, sizes_in, take_run
from kernelcat.kernels.triton.attention.softmax import normalise
from kernelcat.kernels.triton.attention.splits import Scratch
from kernelcat.kernels.triton.overlap import follow

_SCAN = tl.constexpr(256)

VARYING = ["lse_row_stride", "lse_head_stride", "batch", "fewest", "parts", "rows"]


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def by_queries(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    fewest: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program for each tile of queries and KV head, of the requests with `fewest` tokens or more.

    The grid may be longer than the work. Shorter requests fall to a launch of `by_keys`.
    """
    follow(C.overlap)
    problem, served = problem, Batch(batch, fewest, None)
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    kv_head = tl.program_id(0) % C.kv_heads
    # Backwards, so that under a causal mask a request's longest tiles start first.
    unit = (tl.num_programs(0) - 1 - tl.program_id(0)) // C.kv_heads
    if C.one_token:
        TILES: tl.constexpr = (C.group + C.rows - 1) // C.rows
        request, start = unit // TILES, unit // TILES * TILES
    else:
        request, start, _ = locate(problem, served, unit, tl.arange(0, _SCAN), False, C)
    first_row, tokens, key_tiles = sizes_in(served, problem, request, C)
    if tokens > 0:
        rows = rows_of(first_row, tokens, kv_head, (unit - start) * C.rows, C.rows, C)
        values, total = normalise(C.body(problem, request, rows, 0, key_tiles, C))
        write(output, rows, tl.arange(0, C.v_tile), values, total, C)
    finish_rows(problem, output, batch, tl.program_id(0) == 0, tl.arange(0, _SCAN), C)


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def by_keys(
    problem: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    fewest: tl.tensor,
    buffer: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """For requests of at least `fewest` tokens and at most `rows` rows: their keys are cut into `parts` runs.

    A request that lies in several runs is finished by `merge_splits`.
    """
    follow(C.overlap)
    problem, served = problem, Batch(batch, fewest, rows // C.group)
    scratch, output = Scratch(buffer, parts, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    run = take_run(problem, served, scratch, tl.arange(0, _SCAN), C)
    request, start = run.request, run.start
    while start < run.end:
        piece = piece_of(problem, served, run, request, start, C)
        if run.first_row < piece.tokens * C.group:
            tile = rows_of(piece.first_row, piece.tokens, run.kv_head, run.first_row, C.rows, C)
            values, total = normalise(C.body(problem, request, tile, piece.first_tile, piece.last_tile, C))
            deliver(output, scratch, run, piece, tile, tl.arange(0, C.v_tile), values, total, C)
        record(scratch, run, request, piece, served, C)
        request, start = request + 1, piece.stop
    # The last run is never one of the longer ones.
    finish_rows(problem, output, batch, tl.program_id(0) == tl.num_programs(0) - 1, tl.arange(0, _SCAN), C)
