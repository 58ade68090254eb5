"""MLA decode on Hopper: 64 heads against one read of the latent cache, whose first 512 columns are also the values.

A result of 64 by 512 is more than one warpgroup's registers hold. So the leader forms the scores and the left half,
and passes its weights through shared memory to a follower, which forms the right half. A third warpgroup gathers.
The queries and two tiles of keys fill shared memory. Tiles of 32 keys in four stages, a leader that only scores, and
prefetching into L2 are all slower.

An op supplies `C.listed(p, request) -> (slots, length)` and `C.query_rows(p, rows) -> (starts, starts of the tails)`.
With `C.fillers`, negative slots are skipped.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kernelcat.kernels.triton.attention.output import Output
from kernelcat.kernels.triton.attention.queries import Heads, row_starts, rows_at
from kernelcat.kernels.triton.attention.schedules import VARYING
from kernelcat.kernels.triton.attention.scores import score
from kernelcat.kernels.triton.attention.shares import Piece, Run, deliver, piece_of, record, take_run
from kernelcat.kernels.triton.attention.softmax import State, normalise, scale_values, weigh
from kernelcat.kernels.triton.attention.splits import Scratch
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import fence_async_shared, gl, jit, warpgroup_mma, warpgroup_mma_wait
from kernelcat.kernels.triton.hopper.pipes import COPY_ROWS, LOADER_THREADS, Pipe, product_layout
from kernelcat.kernels.triton.lse import NEG_INF

_HALF = tl.constexpr(256)
_VALUES = tl.constexpr(product_layout(256))
_VALUE_ROWS = tl.constexpr(gl.SliceLayout(1, _VALUES.value))
_SCAN = tl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


class Latents(NamedTuple):
    left: tl.tensor
    right: tl.tensor
    tail: tl.tensor
    pipe: Pipe


class Relay(NamedTuple):
    """From leader to follower: each tile's weights and `numbers[0]`, its shrink; then the piece's top and mass."""

    weights: tl.tensor
    numbers: tl.tensor
    pipe: Pipe


@jit
def _new_latents(STAGES: tl.constexpr, ROWS: tl.constexpr, READERS: tl.constexpr, DTYPE: tl.constexpr) -> Latents:
    left, right = pipes.new_tiles(STAGES, ROWS, _HALF, DTYPE), pipes.new_tiles(STAGES, ROWS, _HALF, DTYPE)
    return Latents(
        left, right, pipes.new_tiles(STAGES, ROWS, 64, DTYPE), pipes.new_pipe(STAGES, LOADER_THREADS, READERS)
    )


@jit
def _gather(ring: Latents, n: tl.tensor, starts: tl.tensor, tails: tl.tensor, live: tl.tensor) -> None:
    stage = pipes.await_room(ring.pipe, n)
    pipes.copy_rows(ring.left.index(stage), starts, live)
    pipes.copy_rows(ring.right.index(stage), starts + _HALF, live)
    pipes.copy_rows(ring.tail.index(stage), tails, live)
    pipes.signal_copies(ring.pipe.filled.index(stage))


@jit
def _load(
    p: tl.tuple, run: Run, scratch: Scratch, batch: tl.tensor, queries: Latents, keys: Latents, C: tl.constexpr
) -> None:
    n, request, start = 0, run.request, run.start
    while start < run.end:
        piece = piece_of(p, run, request, start, C)
        slots, length = C.listed(p, request)
        j = piece.first_tile * C.keys + gl.arange(0, C.keys, COPY_ROWS)
        ahead = gl.load(slots + j, j < length, -1)
        rows = rows_at(request, 1, run.kv_head, run.first_row, gl.arange(0, 64, COPY_ROWS), C)
        q_starts, q_tails = C.query_rows(p, rows)
        _gather(queries, request - run.request, q_starts, q_tails, rows.live)
        for _tile in range(piece.first_tile, piece.last_tile):
            starts, live = row_starts(p.cached.k, ahead.to(gl.int32), run.kv_head), ahead >= 0
            j += C.keys
            ahead = gl.load(slots + j, j < length, -1)
            _gather(keys, n, starts, starts + 2 * _HALF, live)
            n += 1
        record(scratch, run, request, piece, batch, C)
        request, start = request + 1, piece.stop


@jit
def _finish(
    p: tl.tuple,
    output: Output,
    scratch: Scratch,
    run: Run,
    piece: Piece,
    state: State,
    FIRST_COLUMN: tl.constexpr,
    C: tl.constexpr,
) -> None:
    values, lse = normalise(scale_values(state, p.v_scale))
    rows = rows_at(piece.first_row, 1, run.kv_head, run.first_row, gl.arange(0, 64, lse.type.layout), C)
    deliver(
        output,
        scratch,
        run,
        piece,
        rows,
        FIRST_COLUMN + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout)),
        values,
        lse,
        C,
    )


@jit
def _start_dots(q: tl.tensor, k: tl.tensor, stage: tl.tensor, dots: tl.tensor, ADD: tl.constexpr) -> tl.tensor:
    return warpgroup_mma(q.index(0), k.index(stage).permute((1, 0)), dots, use_acc=ADD, is_async=True)


@jit
def _lead(
    p: tl.tuple,
    output: Output,
    scratch: Scratch,
    run: Run,
    queries: Latents,
    keys: Latents,
    relay: Relay,
    C: tl.constexpr,
) -> None:
    SCORES: tl.constexpr = product_layout(C.keys)
    lane, column = gl.arange(0, 64, gl.SliceLayout(1, SCORES)), gl.arange(0, C.keys, gl.SliceLayout(0, SCORES))
    n, sent, request, start = 0, 0, run.request, run.start
    while start < run.end:
        piece = piece_of(p, run, request, start, C)
        slots, length = C.listed(p, request)
        rows = rows_at(request, 1, run.kv_head, run.first_row, lane, C)
        top = gl.full([64], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
        mass, acc = gl.zeros_like(top), gl.zeros([64, _HALF], gl.float32, _VALUES)
        pipes.await_tile(queries.pipe, request - run.request)
        for tile in range(piece.first_tile, piece.last_tile):
            present = column < length - tile * C.keys
            if C.fillers:
                present = gl.load(slots + tile * C.keys + column, present, -1) >= 0
            stage = pipes.await_tile(keys.pipe, n)
            fence_async_shared()
            dots = gl.zeros([64, C.keys], gl.float32, SCORES)
            dots = _start_dots(queries.left, keys.left, stage, dots, False)
            dots = _start_dots(queries.right, keys.right, stage, dots, True)
            dots = _start_dots(queries.tail, keys.tail, stage, dots, True)
            dots = warpgroup_mma_wait(0, [dots])
            s, factor = score(
                dots, (mass * 0 + 1) * p.cached_scale, p.scoring, rows, lane * 0 + length - 1, column, None, C
            )
            s, shrink, top, mass = weigh(top, mass, gl.where(present[None, :], s, NEG_INF), factor)
            weights = s.to(keys.left.dtype)

            pipes.await_room(relay.pipe, sent)
            relay.weights.store(weights)
            relay.numbers.index(0).store(shrink)
            fence_async_shared()
            pipes.signal(relay.pipe.filled.index(0))

            acc = acc * gl.convert_layout(shrink, _VALUE_ROWS, assert_trivial=True)[:, None]
            operand = gl.convert_layout(weights, gl.DotOperandLayout(0, _VALUES, 2))
            acc = warpgroup_mma(operand, keys.left.index(stage), acc)
            pipes.release(keys.pipe, n)
            n, sent = n + 1, sent + 1
        pipes.release(queries.pipe, request - run.request)
        pipes.await_room(relay.pipe, sent)
        relay.numbers.index(0).store(top)
        relay.numbers.index(1).store(mass)
        pipes.signal(relay.pipe.filled.index(0))
        state = State(acc, gl.convert_layout(top, _VALUE_ROWS), gl.convert_layout(mass, _VALUE_ROWS))
        _finish(p, output, scratch, run, piece, state, 0, C)
        sent, request, start = sent + 1, request + 1, piece.stop


@jit
def _follow(
    p: tl.tuple, output: Output, scratch: Scratch, run: Run, keys: Latents, relay: Relay, C: tl.constexpr
) -> None:
    n, received, request, start = 0, 0, run.request, run.start
    while start < run.end:
        piece = piece_of(p, run, request, start, C)
        acc = gl.zeros([64, _HALF], gl.float32, _VALUES)
        for _tile in range(piece.first_tile, piece.last_tile):
            stage = pipes.await_tile(keys.pipe, n)
            pipes.await_tile(relay.pipe, received)
            acc = acc * relay.numbers.index(0).load(_VALUE_ROWS)[:, None]
            fence_async_shared()
            acc = warpgroup_mma(relay.weights, keys.right.index(stage), acc)
            pipes.release(keys.pipe, n)
            pipes.release(relay.pipe, received)
            n, received = n + 1, received + 1
        pipes.await_tile(relay.pipe, received)
        state = State(acc, relay.numbers.index(0).load(_VALUE_ROWS), relay.numbers.index(1).load(_VALUE_ROWS))
        pipes.release(relay.pipe, received)
        _finish(p, output, scratch, run, piece, state, _HALF, C)
        received, request, start = received + 1, request + 1, piece.stop


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def latent_decode(
    p: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    buffer: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `by_keys`, with the same runs and the same merge."""
    gdc_launch_dependents()
    p = p  # see `schedules`
    DTYPE: tl.constexpr = p.q.base.dtype.element_ty
    scratch, output = Scratch(buffer, parts, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    run = take_run(p, batch, scratch, gl.arange(0, 256, _SCAN), C)
    queries, keys = _new_latents(1, 64, 1, DTYPE), _new_latents(2, C.keys, 2, DTYPE)
    numbers = gl.allocate_shared_memory(gl.float32, [2, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    relay = Relay(pipes.new_tiles(1, 64, C.keys, DTYPE).index(0), numbers, pipes.new_pipe(1, 1, 1))
    gl.warp_specialize(
        [
            (_lead, (p, output, scratch, run, queries, keys, relay, C)),
            (_follow, (p, output, scratch, run, keys, relay, C)),
            (_load, (p, run, scratch, batch, queries, keys, C)),
        ],
        [4, 4],
        [192, 80],
    )
