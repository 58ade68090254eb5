"""MLA decode on Hopper: 64 heads against one read of the latent cache, whose first 512 columns are also the values.

A result of 64 by 512 is more than one warpgroup's registers hold. So the leader forms the scores and the left half,
and passes its weights through shared memory to a follower, which forms the right half. A third warpgroup gathers.
The queries and two tiles of keys fill shared memory. Tiles of 32 keys in four stages, a leader that only scores,
queries in registers, and prefetching into L2 are no faster.

A source of keys supplies the functions that `prefill_load` lists, but in place of `C.look_up` and `C.fetch`:

    C.query_tails(p, rows) -> pointers, or it is None if the tails follow the latent parts
    C.list_keys(p, request, j, C) -> a number for each key, which is read one tile ahead
    C.key_rows(p, request, j, numbers, kv_head, C) -> (pointers to the latents and to the tails, which may be read)

With `C.fillers`, keys with a negative number are skipped.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.guards import finish_rows
from kernelcat.kernels.triton.attention.output import Output
from kernelcat.kernels.triton.attention.queries import Heads, Rows, rows_at
from kernelcat.kernels.triton.attention.schedules import VARYING
from kernelcat.kernels.triton.attention.scores import score
from kernelcat.kernels.triton.attention.shares import Batch, Piece, Run, deliver, piece_of, record, take_run
from kernelcat.kernels.triton.attention.softmax import State, normalise, scale_values, weigh
from kernelcat.kernels.triton.attention.splits import Scratch
from kernelcat.kernels.triton.checks import nan_if, report
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import fence_async_shared, gl, jit, warpgroup_mma, warpgroup_mma_wait
from kernelcat.kernels.triton.hopper.pipes import COPY_ROWS, LOADER_THREADS, SCAN, Pipe, product_layout
from kernelcat.kernels.triton.hopper.prefill_work import EACH_WARP, Request
from kernelcat.kernels.triton.hopper.registers import SLACK, between, operand, packed, shrunk
from kernelcat.kernels.triton.lse import NEG_INF
from kernelcat.kernels.triton.overlap import follow

_HALF = tl.constexpr(256)
_VALUES = tl.constexpr(product_layout(256))
_VALUE_ROWS = tl.constexpr(gl.SliceLayout(1, _VALUES.value))


class Latents(NamedTuple):
    """The left half is needed first and freed first, so it has a pipe of its own. The tail travels with the right."""

    left: tl.tensor
    right: tl.tensor
    tail: tl.tensor
    left_pipe: Pipe
    right_pipe: Pipe


class Relay(NamedTuple):
    """From leader to follower: each tile's weights and `numbers[0]`, its shrink; then the piece's top and mass.

    The follower has the registers to check slots and pages. With a piece's last tile it returns a `verdict`, 0 or NaN.
    """

    weights: tl.tensor
    numbers: tl.tensor
    verdict: tl.tensor
    pipe: Pipe


@jit
def _new_latents(STAGES: tl.constexpr, ROWS: tl.constexpr, DTYPE: tl.constexpr) -> Latents:
    left, right = pipes.new_tiles(STAGES, ROWS, _HALF, DTYPE), pipes.new_tiles(STAGES, ROWS, _HALF, DTYPE)
    tail = pipes.new_tiles(STAGES, ROWS, 64, DTYPE)
    return Latents(
        left, right, tail, pipes.new_pipe(STAGES, LOADER_THREADS, 1), pipes.new_pipe(STAGES, LOADER_THREADS, 1)
    )


@jit
def _gather(ring: Latents, n: tl.tensor, starts: tl.tensor, tails: tl.tensor, live: tl.tensor) -> None:
    stage = pipes.await_room(ring.left_pipe, n)
    pipes.copy_rows(ring.left.index(stage), starts, live)
    pipes.signal_copies(ring.left_pipe.filled.index(stage))
    pipes.await_room(ring.right_pipe, n)
    pipes.copy_rows(ring.right.index(stage), starts + _HALF, live)
    pipes.copy_rows(ring.tail.index(stage), tails, live)
    pipes.signal_copies(ring.right_pipe.filled.index(stage))


@jit
def _rows(run: Run, piece: Piece, LAYOUT: tl.constexpr, C: tl.constexpr) -> Rows:
    return rows_at(piece.first_row, piece.tokens, run.kv_head, run.first_row, gl.arange(0, 64, LAYOUT), C)


@jit
def _load(
    p: tl.tuple, run: Run, scratch: Scratch, batch: Batch, queries: Latents, keys: Latents, C: tl.constexpr
) -> None:
    n, turn, request, start = 0, 0, run.request, run.start
    while start < run.end:
        piece = piece_of(p, batch, run, request, start, C)
        if run.first_row < piece.tokens * C.group:
            r, j = C.describe(p, request), piece.first_tile * C.keys + gl.arange(0, C.keys, COPY_ROWS)
            ahead, rows = C.list_keys(p, r, j, C), _rows(run, piece, COPY_ROWS, C)
            q_starts = C.query_starts(p, rows)
            q_tails = q_starts + 2 * _HALF if C.query_tails is None else C.query_tails(p, rows)
            _gather(queries, turn, q_starts, q_tails, rows.live)
            for _tile in range(piece.first_tile, piece.last_tile):
                starts, tails, live = C.key_rows(p, r, j, ahead, run.kv_head, C)
                j += C.keys
                ahead = C.list_keys(p, r, j, C)
                _gather(keys, n, starts, tails, live)
                n += 1
            turn += 1
        record(scratch, run, request, piece, batch, C)
        request, start = request + 1, piece.stop


@jit
def _start_dots(q: tl.tensor, k: tl.tensor, stage: tl.tensor, dots: tl.tensor, ADD: tl.constexpr) -> tl.tensor:
    return warpgroup_mma(q.index(0), k.index(stage).permute((1, 0)), dots, use_acc=ADD, is_async=True)


@jit
def _lead(
    p: tl.tuple, r: Request, run: Run, piece: Piece, rings: tl.tuple, n: tl.tensor, turn: tl.tensor, C: tl.constexpr
) -> State:
    """The piece `turn`, whose first tile of keys is the program's `n`-th."""
    queries, keys, relay = rings
    SCORES: tl.constexpr = product_layout(C.keys)
    rows, column = _rows(run, piece, gl.SliceLayout(1, SCORES), C), gl.arange(0, C.keys, gl.SliceLayout(0, SCORES))
    top = gl.full([64], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
    mass, acc = gl.zeros_like(top), gl.zeros([64, _HALF], gl.float32, _VALUES)
    scale, last = (mass + 1) * C.scales(p, rows, r.number, C)[0], r.prefix + r.tokens - 1
    newest = gl.minimum(r.prefix + rows.token, last) if C.causal else rows.token * 0 + last
    pipes.await_tile(queries.left_pipe, turn)
    pipes.await_tile(queries.right_pipe, turn)
    for tile in range(piece.first_tile, piece.last_tile):
        if C.fillers:
            present = C.list_keys(p, r, tile * C.keys + column, C) >= 0
        stage = pipes.await_operands(keys.left_pipe, n)
        dots = _start_dots(queries.left, keys.left, stage, gl.zeros([64, C.keys], gl.float32, SCORES), False)
        pipes.await_operands(keys.right_pipe, n)
        dots = _start_dots(queries.right, keys.right, stage, dots, True)
        dots = _start_dots(queries.tail, keys.tail, stage, dots, True)
        pipes.await_room(relay.pipe, n + turn)
        s, factor = score(warpgroup_mma_wait(0, [dots]), scale, p.scoring, rows, r.prefix + rows.token, column, None, C)
        if C.fillers:
            s = gl.where(present[None, :], s, NEG_INF)
        elif (tile + 1) * C.keys > r.prefix + 1:
            s = gl.where(between(tile * C.keys, None, newest, s), s, NEG_INF)
        s, shrink, top, mass = weigh(top, mass, s, factor, keys.left.dtype, SLACK)
        weights = operand(packed(s, keys.left.dtype), keys.left.dtype, _HALF)
        acc = warpgroup_mma(weights, keys.left.index(stage), shrunk(acc, shrink), is_async=True)
        relay.weights.store(weights)
        relay.numbers.index(0).store(shrink)
        fence_async_shared()
        pipes.signal(relay.pipe.filled.index(0))
        acc = warpgroup_mma_wait(0, [acc])
        pipes.release(keys.left_pipe, n)
        n += 1
    pipes.release(queries.left_pipe, turn)
    pipes.release(queries.right_pipe, turn)
    pipes.await_room(relay.pipe, n + turn)
    mass += gl.where(piece.first_tile < piece.last_tile, relay.verdict.load(mass.type.layout), 0.0)
    relay.numbers.index(0).store(top)
    relay.numbers.index(1).store(mass)
    pipes.signal(relay.pipe.filled.index(0))
    return State(acc, gl.convert_layout(top, _VALUE_ROWS), gl.convert_layout(mass, _VALUE_ROWS))


@jit
def _follow(
    p: tl.tuple, r: Request, piece: Piece, rings: tl.tuple, n: tl.tensor, turn: tl.tensor, C: tl.constexpr
) -> State:
    _queries, keys, relay = rings
    acc = gl.zeros([64, _HALF], gl.float32, _VALUES)
    key = gl.arange(0, C.keys, EACH_WARP)
    faults, entries = key * 0, C.key_entries(p, r, piece.first_tile * C.keys + key, C)
    for tile in range(piece.first_tile, piece.last_tile):
        faults = gl.maximum(faults, C.key_faults(p, entries))
        entries = C.key_entries(p, r, (tile + 1) * C.keys + key, C)
        if tile == piece.last_tile - 1:
            fault = gl.max(faults)
            report(p.guard.alarm, fault)
            relay.verdict.store(nan_if(fault != 0, gl.zeros([64], gl.float32, EACH_WARP)))
        # The leader has fenced this tile of keys too, before it passed on the weights.
        stage = pipes.await_tile(keys.right_pipe, n)
        pipes.await_tile(relay.pipe, n + turn)
        acc = shrunk(acc, relay.numbers.index(0).load(_VALUE_ROWS))
        acc = warpgroup_mma(relay.weights, keys.right.index(stage), acc)
        pipes.release(keys.right_pipe, n)
        pipes.release(relay.pipe, n + turn)
        n += 1
    pipes.await_tile(relay.pipe, n + turn)
    state = State(acc, relay.numbers.index(0).load(_VALUE_ROWS), relay.numbers.index(1).load(_VALUE_ROWS))
    pipes.release(relay.pipe, n + turn)
    return state


@jit
def _multiply(
    p: tl.tuple,
    output: Output,
    scratch: Scratch,
    run: Run,
    batch: Batch,
    rings: tl.tuple,
    FIRST_COLUMN: tl.constexpr,
    C: tl.constexpr,
) -> None:
    n, turn, request, start = 0, 0, run.request, run.start
    while start < run.end:
        piece = piece_of(p, batch, run, request, start, C)
        if run.first_row < piece.tokens * C.group:
            if FIRST_COLUMN == 0:
                state = _lead(p, C.describe(p, request), run, piece, rings, n, turn, C)
            else:
                state = _follow(p, C.describe(p, request), piece, rings, n, turn, C)
            rows = _rows(run, piece, _VALUE_ROWS, C)
            values, lse = normalise(scale_values(state, C.scales(p, rows, request, C)[1]))
            column = FIRST_COLUMN + gl.arange(0, _HALF, gl.SliceLayout(0, _VALUES))
            deliver(output, scratch, run, piece, rows, column, values, lse, C)
            n, turn = n + piece.last_tile - piece.first_tile, turn + 1
        request, start = request + 1, piece.stop


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def latent_decode(
    p: tl.tuple,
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
    """Takes the place of the core's `by_keys`, with the same runs and the same merge."""
    follow(C.overlap)
    p, served = p, Batch(batch, fewest, rows // C.group)  # see `schedules`
    DTYPE: tl.constexpr = p.q.base.dtype.element_ty
    scratch, output = Scratch(buffer, parts, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    run = take_run(p, served, scratch, gl.arange(0, 256, SCAN), C)
    queries, keys = _new_latents(1, 64, DTYPE), _new_latents(2, C.keys, DTYPE)
    numbers = gl.allocate_shared_memory(gl.float32, [2, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    verdict = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    relay = Relay(pipes.new_tiles(1, 64, C.keys, DTYPE).index(0), numbers, verdict, pipes.new_pipe(1, 1, 1))
    gl.warp_specialize(
        [
            (_multiply, (p, output, scratch, run, served, (queries, keys, relay), 0, C)),
            (_multiply, (p, output, scratch, run, served, (queries, keys, relay), _HALF, C)),
            (_load, (p, run, scratch, served, queries, keys, C)),
        ],
        [4, 4],
        [200, 72],
    )
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)
