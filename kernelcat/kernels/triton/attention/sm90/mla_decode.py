"""MLA decode on Hopper: 64 heads against one read of a 16-bit latent cache, whose first columns are also the values.

A result of 64 by 512 is more than one warpgroup's registers hold. So the leader forms the scores and the left half,
and passes its weights through shared memory to a follower, which forms the right half. A third warpgroup gathers.
The queries and two tiles of keys fill shared memory. Tiles of 32 keys in four stages, a leader that only scores,
queries in registers, and prefetching into L2 are no faster. Fewer heads and fp8 caches go to `mla_transposed`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.kernels import VARYING
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State
from kernelcat.kernels.triton.attention.gluon.dialect import (
    fence_async_shared,
    gl,
    jit,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.attention.gluon.work import EACH_WARP
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.mla_masks import defuse_drafts, masked, place_rows
from kernelcat.kernels.triton.attention.sm90.mla_producer import produce
from kernelcat.kernels.triton.attention.sm90.mla_results import Result, fold_head, put_result
from kernelcat.kernels.triton.attention.sm90.mla_softmax import row_factors, weigh
from kernelcat.kernels.triton.attention.sm90.mla_work import (
    Job,
    Task,
    first_position,
    has_rows,
    pieces_of,
    rows_at,
    rows_for,
    run_job,
    task_at,
    tiles_of,
)
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, Pipeline, mma_layout
from kernelcat.kernels.triton.attention.sm90.registers import operand, packed, rescaled
from kernelcat.kernels.triton.common.checks import nan_if, report
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.tensors import Heads


class Latents(NamedTuple):
    """The left half is needed first and freed first, so it has a pipe of its own. The tail travels with the right.

    A source's own producer sends `marks` with the left half: for each key 0, or what replaces its scores.
    """

    left: tl.tensor
    right: tl.tensor
    tail: tl.tensor
    left_pipe: Pipeline
    right_pipe: Pipeline
    marks: tl.tensor


class Relay(NamedTuple):
    """From leader to follower: each tile's weights, with its `alpha` in `numbers[0]`; at the end the row max and sum.

    The follower has registers to spare, so it checks the slots or pages. With the last tile it returns a `verdict`,
    which is 0 or NaN.
    """

    weights: tl.tensor
    numbers: tl.tensor
    verdict: tl.tensor
    pipe: Pipeline


@jit
def _new_latents(STAGES: tl.constexpr, ROWS: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr) -> Latents:
    HALF: tl.constexpr = C.v_tile // 2
    left, right = pipeline.new_tiles(STAGES, ROWS, HALF, DTYPE), pipeline.new_tiles(STAGES, ROWS, HALF, DTYPE)
    return Latents(
        left,
        right,
        pipeline.new_tiles(STAGES, ROWS, C.tail_tile, DTYPE) if C.tail_tile > 0 else right,
        pipeline.new_pipeline(STAGES, PRODUCER_THREADS, 1),
        pipeline.new_pipeline(STAGES, PRODUCER_THREADS, 1),
        right
        if C.producer is None
        else gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@jit
def _gather(ring: Latents, n: tl.tensor, starts: tl.tensor, tails: tl.tensor, live: tl.tensor, C: tl.constexpr) -> None:
    stage = pipeline.producer_acquire(ring.left_pipe, n)
    pipeline.copy_rows(ring.left.index(stage), starts, live)
    pipeline.signal_copies(ring.left_pipe.full.index(stage))
    pipeline.producer_acquire(ring.right_pipe, n)
    pipeline.copy_rows(ring.right.index(stage), starts + C.v_tile // 2, live)
    if C.tail_tile > 0:
        pipeline.copy_rows(ring.tail.index(stage), tails, live)
    pipeline.signal_copies(ring.right_pipe.full.index(stage))


@jit
def _produce(p: tl.tuple, job: Job, rings: tl.tuple, C: tl.constexpr) -> None:
    if C.producer is None:
        produce(p, job, rings, _gather, C)
    else:
        C.producer(p, job.share, job.scratch, job.batch, rings[0], rings[1], _gather, C)


@jit
def _start_dots(q: tl.tensor, k: tl.tensor, stage: tl.tensor, dots: tl.tensor, ADD: tl.constexpr) -> tl.tensor:
    return warpgroup_mma(q.index(0), k.index(stage).permute((1, 0)), dots, use_acc=ADD, is_async=True)


@jit
def _lead(p: tl.tuple, task: Task, piece: tl.tensor, rings: tl.tuple, counts: tl.tuple, C: tl.constexpr) -> State:
    """The program has `counts` of tiles of keys, of tasks and of results behind it. Pieces share their queries."""
    queries, keys, relay = rings
    n, n_tasks, n_results = counts
    HALF: tl.constexpr = C.v_tile // 2
    SCORES: tl.constexpr = mma_layout(C.block_n)
    first_tile, last_tile = tiles_of(task, piece, C)
    r, rows = C.describe(p, task.request), rows_at(task, 0, C.block_m, SCORES, C)
    column = gl.arange(0, C.block_n, gl.SliceLayout(0, SCORES))
    row_max = gl.full([64], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
    q_pos, row_sum = place_rows(p, r, rows, C)
    acc = gl.zeros([64, HALF], gl.float32, mma_layout(HALF))
    scale = (gl.zeros_like(row_max) + 1) * C.scales(p, rows, r.number, C)[0]
    pipeline.consumer_wait(queries.left_pipe, n_tasks)
    pipeline.consumer_wait(queries.right_pipe, n_tasks)
    # What a tree's mask needs would be hoisted too, and spill. Beside the state of `mla_pieces`, so would anything.
    DRAFTS: tl.constexpr = C.paged and (p.tree is not None or p.offsets is not None)
    for tile in tl.range(first_tile, last_tile, disable_licm=DRAFTS or C.invariant or C.recompute_invariants):
        if C.fillers and C.producer is None:
            present = C.list_keys(p, r, tile * C.block_n + column, C) >= 0
        stage = pipeline.consumer_wait_fenced(keys.left_pipe, n)
        dots = _start_dots(queries.left, keys.left, stage, gl.zeros([64, C.block_n], gl.float32, SCORES), False)
        pipeline.consumer_wait_fenced(keys.right_pipe, n)
        dots = _start_dots(queries.right, keys.right, stage, dots, True)
        if C.tail_tile > 0:
            dots = _start_dots(queries.tail, keys.tail, stage, dots, True)
        pipeline.producer_acquire(relay.pipe, n + n_results)
        values = keys.left.index(stage), keys.right.index(stage)
        s = defuse_drafts(p, r, tile, warpgroup_mma_wait(0, [dots]), values, C)
        s, factor = score(s, scale, p.scoring, rows, q_pos, column, None, C)
        if C.producer is not None:
            marks = keys.marks.index(stage).load(column.type.layout)[None, :]
            s = gl.where(marks == 0, s, marks)
        else:
            s = gl.where(present[None, :], s, NEG_INF) if C.fillers else masked(p, r, rows, q_pos, tile, s, C)
        s, alpha, row_max, row_sum = weigh(row_max, row_sum, s, factor, keys.left.dtype, C)
        weights = operand(packed(s, keys.left.dtype), keys.left.dtype, HALF)
        acc = warpgroup_mma(weights, keys.left.index(stage), rescaled(acc, alpha), is_async=True)
        relay.weights.store(weights)
        relay.numbers.index(0).store(alpha)
        fence_async_shared()
        pipeline.signal(relay.pipe.full.index(0))
        acc = warpgroup_mma_wait(0, [acc])
        pipeline.consumer_release(keys.left_pipe, n)
        n += 1
    if piece + 1 == pieces_of(task, C)[1]:
        pipeline.consumer_release(queries.left_pipe, n_tasks)
        pipeline.consumer_release(queries.right_pipe, n_tasks)
    pipeline.producer_acquire(relay.pipe, n + n_results)
    row_sum += gl.where(first_tile < last_tile, relay.verdict.load(row_sum.type.layout), 0.0)
    relay.numbers.index(0).store(row_max)
    relay.numbers.index(1).store(row_sum)
    pipeline.signal(relay.pipe.full.index(0))
    ROWS: tl.constexpr = gl.SliceLayout(1, mma_layout(HALF))
    return State(acc, gl.convert_layout(row_max, ROWS), gl.convert_layout(row_sum, ROWS))


@jit
def _follow(p: tl.tuple, task: Task, piece: tl.tensor, rings: tl.tuple, counts: tl.tuple, C: tl.constexpr) -> State:
    _queries, keys, relay = rings
    n, _n_tasks, n_results = counts
    first_tile, last_tile = tiles_of(task, piece, C)
    r = C.describe(p, task.request)
    acc = gl.zeros([64, C.v_tile // 2], gl.float32, mma_layout(C.v_tile // 2))
    ROWS: tl.constexpr = gl.SliceLayout(1, acc.type.layout)
    key = gl.arange(0, C.block_n, EACH_WARP)
    faults, entries = key * 0, C.key_entries(p, r, first_tile * C.block_n + key, C)
    for tile in range(first_tile, last_tile):
        faults = gl.maximum(faults, C.key_faults(p, entries))
        entries = C.key_entries(p, r, (tile + 1) * C.block_n + key, C)
        if tile == last_tile - 1:
            fault = gl.max(faults)
            report(p.guard.alarm, fault)
            relay.verdict.store(nan_if(fault != 0, gl.zeros([64], gl.float32, EACH_WARP)))
        # The leader has fenced this tile of keys too, before it passed on the weights.
        stage = pipeline.consumer_wait(keys.right_pipe, n)
        pipeline.consumer_wait(relay.pipe, n + n_results)
        acc = rescaled(acc, relay.numbers.index(0).load(ROWS))
        acc = warpgroup_mma(relay.weights, keys.right.index(stage), acc)
        pipeline.consumer_release(keys.right_pipe, n)
        pipeline.consumer_release(relay.pipe, n + n_results)
        n += 1
    pipeline.consumer_wait(relay.pipe, n + n_results)
    state = State(acc, relay.numbers.index(0).load(ROWS), relay.numbers.index(1).load(ROWS))
    pipeline.consumer_release(relay.pipe, n + n_results)
    return state


@jit
def _multiply(p: tl.tuple, job: Job, rings: tl.tuple, HALF: tl.constexpr, C: tl.constexpr) -> None:
    n, n_tasks, n_results, at = 0, 0, 0, first_position(job, C)
    while tl.condition(at.start < job.share.end, disable_licm=True):  # hoisted pointers would spill
        task, at = task_at(p, job, at, C)
        if has_rows(task, C):
            first_piece, last_piece = pieces_of(task, C)
            for piece in tl.range(first_piece, last_piece, disable_licm=True):
                if HALF == 0:
                    state = _lead(p, task, piece, rings, (n, n_tasks, n_results), C)
                else:
                    state = _follow(p, task, piece, rings, (n, n_tasks, n_results), C)
                value_scale = C.scales(p, rows_for(task, 0, state.acc, C), task.request, C)[1]
                factor, lse = row_factors(state.row_max, state.row_sum)
                result = Result(state.acc, factor, value_scale, lse, 0)
                put_result(job, task, piece, result, HALF * C.v_tile // 2, rings[1].left.dtype, C)
                fold_head(job, task, piece, HALF, 1, C)
                first_tile, last_tile = tiles_of(task, piece, C)
                n, n_results = n + last_tile - first_tile, n_results + 1
            n_tasks += 1


@jit
def _new_rings(p: tl.tuple, C: tl.constexpr) -> tl.tuple:
    DTYPE: tl.constexpr = p.q.base.dtype.element_ty
    queries, keys = _new_latents(1, 64, DTYPE, C), _new_latents(C.prefetch + 1, C.block_n, DTYPE, C)
    numbers = gl.allocate_shared_memory(gl.float32, [2, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    verdict = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    relay = Relay(
        pipeline.new_tiles(1, 64, C.block_n, DTYPE).index(0), numbers, verdict, pipeline.new_pipeline(1, 1, 1)
    )
    return queries, keys, relay


@jit
def _work(p: tl.tuple, job: Job, rings: tl.tuple, C: tl.constexpr) -> None:
    gl.warp_specialize(
        [
            (_multiply, (p, job, rings, 0, C)),
            (_multiply, (p, job, rings, 1, C)),
            (_produce, (p, job, rings, C)),
        ],
        [4, 4],
        [200, C.loader_registers],
    )


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def mla_decode_sm90(
    p: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    buffer: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `attention_split_kv`. `run_job` says what differs in the batch-invariant mode."""
    p, output = p, Output(o, sinks, lse, lse_row_stride, lse_head_stride)  # see `core.kernels`
    run_job(_work, _new_rings(p, C), p, output, batch, buffer, splits, rows, C)
