"""The warpgroup of `mla_transposed_sm90` that turns tiles of keys into weights."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import QueryRows
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.gluon.dialect import (
    fence_async_shared,
    gl,
    jit,
    reinterpret,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.attention.gluon.work import Request
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.mla_fp8 import halves, match_queries, widen_keys
from kernelcat.kernels.triton.attention.sm90.mla_masks import defuse_drafts, masked, place_rows
from kernelcat.kernels.triton.attention.sm90.mla_rings import (
    KEY_STEP,
    Relay,
    product_layout,
    tiles_at,
)
from kernelcat.kernels.triton.attention.sm90.mla_softmax import row_factors, weigh
from kernelcat.kernels.triton.attention.sm90.mla_work import (
    Job,
    first_position,
    has_rows,
    pieces_of,
    rows_at,
    task_at,
    tiles_of,
)
from kernelcat.kernels.triton.common.lse import NEG_INF


@triton.constexpr_function
def _score_layout(rows: int, query_bits: int) -> object:
    """With a row in as few threads as can be. 64 rows of e4m3 queries go on the left, so their scores stay in place."""
    if rows == 64 and query_bits == 8:
        return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32])
    return gl.BlockedLayout([1, rows // 2], [rows // 4, 128 // rows], [4, 1], [1, 0])


@jit
def _typed(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_fp8():
        return reinterpret(tile, DTYPE, [tile.shape[0], 2 * tile.shape[1]], pipeline.swizzled(2 * tile.shape[1], 8))
    else:
        return tile


@jit
def _direct_dots(left: tl.tuple, right: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """Start the product of two lists of tiles, which are multiplied as they lie in shared memory."""
    WIDTH: tl.constexpr = right[0].shape[0]
    dots = gl.zeros([64, WIDTH], gl.float32, product_layout(4, WIDTH, DTYPE.primitive_bitwidth))
    for i in gl.static_range(len(left)):
        a, b = _typed(left[i], DTYPE), _typed(right[i], DTYPE).permute((1, 0))
        dots = warpgroup_mma(a, b, dots, use_acc=i > 0, is_async=True)
    return dots


@jit
def _widened_dots(keys: tl.tuple, queries: tl.tuple, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Start the product of fp8 keys, widened a step at a time, and queries that have a tile for each step."""
    LAYOUT: tl.constexpr = product_layout(4, C.block_m, 16)
    dots = gl.zeros([64, C.block_m], gl.float32, LAYOUT)
    for i in gl.static_range(len(queries)):
        if i == C.main_tile // KEY_STEP:
            steps = (keys[1].load(gl.DotOperandLayout(0, LAYOUT, 2)),)
        elif i % 2 == 0:
            # Shared memory can only be sliced every 128 bytes, which is two steps.
            steps = halves(keys[0].slice(i * KEY_STEP // 2, KEY_STEP, 1).load(gl.DotOperandLayout(0, LAYOUT, 2)))
        if i >= C.key_steps:
            dots = warpgroup_mma_wait(C.key_steps - 1, [dots])
        wide = widen_keys(steps[i % 2], DTYPE)
        dots = warpgroup_mma(wide, queries[i].permute((1, 0)), dots, use_acc=i > 0, is_async=True)
    return dots


@jit
def _pass_on(relay: Relay, n: tl.tensor) -> None:
    pipeline.signal(relay.pipe.full.index(pipeline.stage_of(relay.pipe, n)))


@jit
def _score(
    p: tl.tuple,
    r: Request,
    rows: QueryRows,
    q: tl.tuple,
    scale: tl.tensor,
    tiles: tl.tuple,
    rings: tl.tuple,
    n: tl.tensor,
    n_results: tl.tensor,
    KEY_TYPE: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pass on the weights of a range of `tiles`, whose first is the program's `n`-th. Returns the row max and sum."""
    _queries, keys, relay = rings
    first_tile, last_tile = tiles
    WIDENS: tl.constexpr = p.q.base.dtype.element_ty != KEY_TYPE
    SCORES: tl.constexpr = scale.type.layout.parent
    column, row_max = gl.arange(0, C.block_n, gl.SliceLayout(0, SCORES)), gl.zeros_like(scale) + NEG_INF
    q_pos, row_sum = place_rows(p, r, rows, C)
    # With 64 rows of fp16, both products are long. The weights are then held back until the next tile's scores are
    # under way, so that the values are multiplied during the softmax, when the matrix units would be idle.
    STAGGERED: tl.constexpr = WIDENS and C.block_m == 64
    for tile in tl.range(first_tile, last_tile, disable_licm=STAGGERED):
        if C.fillers:
            present = C.list_keys(p, r, tile * C.block_n + column, C) >= 0
        if WIDENS:
            k = tiles_at(keys, pipeline.consumer_wait(keys.pipe, n), C)
            running = _widened_dots(k, q, KEY_TYPE, C)
        else:
            k = tiles_at(keys, pipeline.consumer_wait_fenced(keys.pipe, n), C)
            running = _direct_dots(q, k, KEY_TYPE) if C.block_m == 64 else _direct_dots(k, q, KEY_TYPE)
        if STAGGERED and tile > first_tile:
            _pass_on(relay, n + n_results - 1)
        dots = warpgroup_mma_wait(0, [running])
        if WIDENS or C.block_m < 64:
            dots = gl.convert_layout(dots.permute((1, 0)), SCORES)
        s, factor = score(defuse_drafts(p, r, tile, dots, k[:1], C), scale, p.scoring, rows, q_pos, column, None, C)
        s = gl.where(present[None, :], s, NEG_INF) if C.fillers else masked(p, r, rows, q_pos, tile, s, C)
        s, alpha, row_max, row_sum = weigh(row_max, row_sum, s, factor, relay.weights.dtype, C)
        stage = pipeline.producer_acquire(relay.pipe, n + n_results)
        relay.weights.index(stage).store(s.to(relay.weights.dtype))
        relay.factors.index(stage).store(alpha)
        fence_async_shared()
        if not STAGGERED:
            _pass_on(relay, n + n_results)
        n += 1
    if STAGGERED and first_tile < last_tile:
        _pass_on(relay, n + n_results - 1)
    return row_max, row_sum


@jit
def score_tasks(p: tl.tuple, job: Job, rings: tl.tuple, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> None:
    queries, _keys, relay = rings
    QUERY_TYPE: tl.constexpr = p.q.base.dtype.element_ty
    SCORES: tl.constexpr = _score_layout(C.block_m, QUERY_TYPE.primitive_bitwidth)
    n, n_tasks, n_results, at = 0, 0, 0, first_position(job, C)
    while tl.condition(at.start < job.share.end, disable_licm=True):
        task, at = task_at(p, job, at, C)
        if has_rows(task, C):
            r, rows = C.describe(p, task.request), rows_at(task, 0, C.block_m, SCORES, C)
            ones = gl.full([C.block_m], 1.0, gl.float32, gl.SliceLayout(1, SCORES))
            scale = C.scales(p, rows, task.request, C)[0]
            q = tiles_at(queries, pipeline.consumer_wait(queries.pipe, n_tasks), C)
            scale *= match_queries(q, ones, QUERY_TYPE) if QUERY_TYPE != KEY_TYPE else ones
            first_piece, last_piece = pieces_of(task, C)
            for piece in tl.range(first_piece, last_piece, disable_licm=True):
                tiles = tiles_of(task, piece, C)
                row_max, row_sum = _score(p, r, rows, q, scale, tiles, rings, n, n_results, KEY_TYPE, C)
                if piece + 1 == last_piece:
                    pipeline.consumer_release(queries.pipe, n_tasks)
                n += tiles[1] - tiles[0]
                factors, lse = row_factors(row_max, row_sum)
                stage = pipeline.producer_acquire(relay.pipe, n + n_results)
                relay.factors.index(stage).store(factors)
                relay.lses.index(stage).store(lse)
                _pass_on(relay, n + n_results)
                n_results += 1
            n_tasks += 1
