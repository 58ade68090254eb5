"""MLA decode on Hopper with the latent on the left of its products, for fp8 caches and for few heads.

The left side of a product has 64 rows and may come from registers, and the right side can be as narrow as the heads
are few. So 16 heads waste nothing, and an fp8 latent is widened in registers, with no second copy in shared memory.
The weights stay in 16 bits (see `core.mainloop`), so only the scores of e4m3 queries use the fp8 instructions.

Tiles pass through three stages, which run side by side. A producer warpgroup gathers them. A scorer turns them into
weights, which it leaves in shared memory. Two more warpgroups hold the result, as `[features, rows]`.

Shared memory leaves little L1 cache, so a spilled register costs a trip to L2, and 80 of them cost each request 4 us.
That is why nothing is hoisted out of the loops over requests. Starting the next scores before the softmax, and a
second buffer for 64 rows of queries, are no faster.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import finish_rows
from kernelcat.kernels.triton.attention.core.kernels import VARYING
from kernelcat.kernels.triton.attention.core.layout import QueryRows
from kernelcat.kernels.triton.attention.core.scheduler import (
    Segment,
    Served,
    WorkRange,
    segment_of,
    store_result,
    take_range,
)
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax
from kernelcat.kernels.triton.attention.gluon.dialect import (
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.attention.gluon.work import Request
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.mla_fp8 import halves, interleaved, match_queries, widen_keys, widen_values
from kernelcat.kernels.triton.attention.sm90.mla_masks import defuse_drafts, masked, place_rows, row_factors, weigh
from kernelcat.kernels.triton.attention.sm90.mla_producer import produce
from kernelcat.kernels.triton.attention.sm90.mla_results import Result, fold_head, put_result
from kernelcat.kernels.triton.attention.sm90.mla_work import Job, Task, run_job, first_position, has_rows, pieces_of, rows_at, rows_for, task_at, tiles_of
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, SCAN, Pipeline
from kernelcat.kernels.triton.attention.sm90.registers import RESCALE_THRESHOLD, pinned
from kernelcat.kernels.triton.common.checks import nan_if, report
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads

# So many features are widened at a time: of the keys by the scorer, and of the values by the two other warpgroups.
_KEY_STEP, _VALUE_STEP = tl.constexpr(64), tl.constexpr(256)
_VALUE_WARPS = tl.constexpr(8)
# The pointers of more rows would not fit the registers beside the result.
_STORED_ROWS = tl.constexpr(16)
_CHECKED_KEYS = tl.constexpr(1024)


class TransposedConstants(NamedTuple):
    """This kernel's own part of `C`. The scorer has the registers that the others leave."""

    key_bytes: int
    query_stages: int
    value_registers: int
    producer_registers: int
    # A widened step holds its 16 registers until its product ends. So many steps may be running.
    key_steps: int
    value_steps: int


class Ring(NamedTuple):
    """A stage is a tile of `tail`, and as many of `main` as hold the latent. An element holds two fp8 features."""

    main: tl.tensor
    tail: tl.tensor
    pipe: Pipeline


class Relay(NamedTuple):
    """From the scorer: each tile's weights and `alpha`. After a segment's last, the result's factor and its LSE."""

    weights: tl.tensor
    factors: tl.tensor
    lses: tl.tensor
    pipe: Pipeline


@triton.constexpr_function
def _product_layout(warps: int, width: int, bits: int) -> object:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, 256 // bits])


@triton.constexpr_function
def _swizzled(width: int, bits: int) -> object:
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits, rank=2)


@triton.constexpr_function
def _score_layout(rows: int, query_bits: int) -> object:
    """With a row in as few threads as can be. 64 rows of e4m3 queries go on the left, so their scores stay in place."""
    if rows == 64 and query_bits == 8:
        return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32])
    return gl.BlockedLayout([1, rows // 2], [rows // 4, 128 // rows], [4, 1], [1, 0])


@triton.constexpr_function
def _result_layout(rows: int, width: int, run: int) -> object:
    """Where the product leaves a result `[rows, width]` whose threads have `run` consecutive features."""
    along = [[0, 1 << i] for i in range(width.bit_length() - 1)]
    down = [[1 << i, 0] for i in range(rows.bit_length() - 1)]
    own, along = along[: run - 1], along[run - 1 :]
    registers = [*own, along[3], *along[7:], down[0], *down[3:]]
    return gl.DistributedLinearLayout(registers, down[1:3] + along[:3], along[4:7], [], [rows, width])


@jit
def _new_ring(
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> Ring:
    main = pipeline.new_tiles(STAGES * PARTS, ROWS, C.main_tile // PARTS * BITS // 16, DTYPE)
    TAIL: tl.constexpr = C.tail_tile * BITS // 16
    tail = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, TAIL], _swizzled(TAIL, 16)) if TAIL > 0 else main
    return Ring(main, tail, pipeline.new_pipeline(STAGES, PRODUCER_THREADS, 1))


@jit
def _tiles(ring: Ring, stage: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Those of a stage, in the order of their features."""
    PARTS: tl.constexpr = ring.main.shape[0] // ring.pipe.full.shape[0]
    tiles: tl.tuple = ()
    for i in gl.static_range(PARTS):
        tiles += (ring.main.index(stage * PARTS + i),)
    if C.tail_tile > 0:
        tiles += (ring.tail.index(stage),)
    return tiles


@jit
def _gather(ring: Ring, n: tl.tensor, starts: tl.tensor, tails: tl.tensor, live: tl.tensor, C: tl.constexpr) -> None:
    stage = pipeline.producer_acquire(ring.pipe, n)
    tiles = _tiles(ring, stage, C)
    POINTER: tl.constexpr = gl.pointer_type(ring.main.dtype)
    for i in gl.static_range(len(tiles)):
        if C.tail_tile > 0 and i == len(tiles) - 1:
            pipeline.copy_rows(tiles[i], tails.to(POINTER), live)
        else:
            pipeline.copy_rows(tiles[i], starts.to(POINTER) + i * ring.main.shape[2], live)
    pipeline.signal_copies(ring.pipe.full.index(stage))


@jit
def _produce(p: tl.tuple, job: Job, rings: tl.tuple, C: tl.constexpr) -> None:
    produce(p, job, rings, _gather, C)


@jit
def _typed(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_fp8():
        return reinterpret(tile, DTYPE, [tile.shape[0], 2 * tile.shape[1]], _swizzled(2 * tile.shape[1], 8))
    else:
        return tile


@jit
def _direct_dots(left: tl.tuple, right: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """Start the product of two lists of tiles, which are multiplied as they lie in shared memory."""
    WIDTH: tl.constexpr = right[0].shape[0]
    dots = gl.zeros([64, WIDTH], gl.float32, _product_layout(4, WIDTH, DTYPE.primitive_bitwidth))
    for i in gl.static_range(len(left)):
        a, b = _typed(left[i], DTYPE), _typed(right[i], DTYPE).permute((1, 0))
        dots = warpgroup_mma(a, b, dots, use_acc=i > 0, is_async=True)
    return dots


@jit
def _widened_dots(keys: tl.tuple, queries: tl.tuple, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Start the product of fp8 keys, widened a step at a time, and queries that have a tile for each step."""
    LAYOUT: tl.constexpr = _product_layout(4, C.block_m, 16)
    dots = gl.zeros([64, C.block_m], gl.float32, LAYOUT)
    for i in gl.static_range(len(queries)):
        if i == C.main_tile // _KEY_STEP:
            steps = (keys[1].load(gl.DotOperandLayout(0, LAYOUT, 2)),)
        elif i % 2 == 0:
            # Shared memory can only be sliced every 128 bytes, which is two steps.
            steps = halves(keys[0].slice(i * _KEY_STEP // 2, _KEY_STEP, 1).load(gl.DotOperandLayout(0, LAYOUT, 2)))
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
            k = _tiles(keys, pipeline.consumer_wait(keys.pipe, n), C)
            running = _widened_dots(k, q, KEY_TYPE, C)
        else:
            k = _tiles(keys, pipeline.consumer_wait_fenced(keys.pipe, n), C)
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
def _score_all(p: tl.tuple, job: Job, rings: tl.tuple, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> None:
    queries, _keys, relay = rings
    QUERY_TYPE: tl.constexpr = p.q.base.dtype.element_ty
    SCORES: tl.constexpr = _score_layout(C.block_m, QUERY_TYPE.primitive_bitwidth)
    n, n_work, n_results, at = 0, 0, 0, first_position(job, C)
    while tl.condition(at.start < job.share.end, disable_licm=True):
        task, at = task_at(p, job, at, C)
        if has_rows(task, C):
            r, rows = C.describe(p, task.request), rows_at(task, 0, C.block_m, SCORES, C)
            ones = gl.full([C.block_m], 1.0, gl.float32, gl.SliceLayout(1, SCORES))
            scale = C.scales(p, rows, task.request, C)[0]
            q = _tiles(queries, pipeline.consumer_wait(queries.pipe, n_work), C)
            scale *= match_queries(q, ones, QUERY_TYPE) if QUERY_TYPE != KEY_TYPE else ones
            first_piece, last_piece = pieces_of(task, C)
            for piece in tl.range(first_piece, last_piece, disable_licm=True):
                tiles = tiles_of(task, piece, C)
                row_max, row_sum = _score(p, r, rows, q, scale, tiles, rings, n, n_results, KEY_TYPE, C)
                if piece + 1 == last_piece:
                    pipeline.consumer_release(queries.pipe, n_work)
                n += tiles[1] - tiles[0]
                factors, lse = row_factors(row_max, row_sum)
                stage = pipeline.producer_acquire(relay.pipe, n + n_results)
                relay.factors.index(stage).store(factors)
                relay.lses.index(stage).store(lse)
                _pass_on(relay, n + n_results)
                n_results += 1
            n_work += 1


@jit
def _has_bad_keys(p: tl.tuple, r: Request, segment: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Check and report all of a segment's slots or pages, while its first tile is on its way."""
    key = gl.arange(0, _CHECKED_KEYS, gl.BlockedLayout([1], [32], [_VALUE_WARPS], [0]))
    faults, end = key * 0, segment.last_tile * C.block_n
    for first in range(segment.first_tile * C.block_n, end, _CHECKED_KEYS):
        faults = gl.maximum(faults, C.key_faults(p, C.key_entries(p, r, gl.minimum(first + key, end - 1), C)))
    fault = gl.max(faults)
    report(p.guard.alarm, fault)
    return fault != 0


@jit
def _rescaled(accs: tl.tuple, alpha: tl.tensor) -> tl.tuple:
    """`alpha` lies in shared memory. Each warp looks at all of it, so that they agree without a barrier."""
    EACH_WARP: tl.constexpr = gl.BlockedLayout([2], [32], [_VALUE_WARPS], [0])
    if gl.max((alpha.load(EACH_WARP) != 1).to(gl.int32)) != 0:
        factors = alpha.load(gl.SliceLayout(0, accs[0].type.layout))[None, :]
        accs = [acc * factors for acc in accs]
    return accs


@jit
def _add_values(
    accs: tl.tuple, latent: tl.tensor, weights: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """For fp8, `accs` holds each step's even features and then its odd ones."""
    if KEY_TYPE.is_fp8():
        sums: tl.tuple = ()
        running: tl.tuple = ()
        for i in gl.static_range(len(accs)):
            if i % 2 == 0:
                part = latent.slice(i // 2 * _VALUE_STEP // 2, _VALUE_STEP // 2, 1).permute((1, 0))
                pairs = part.load(gl.DotOperandLayout(0, accs[i].type.layout, 2))
            if i >= C.value_steps:
                sums += (warpgroup_mma_wait(C.value_steps - 1, [running[i - C.value_steps]]),)
            running += (warpgroup_mma(widen_values(pairs, i % 2, KEY_TYPE), weights, accs[i], is_async=True),)
        for i in gl.static_range(len(sums), len(accs)):
            sums += (warpgroup_mma_wait(0, [running[i]]),)
        return sums
    else:
        return (warpgroup_mma_wait(0, [warpgroup_mma(latent.permute((1, 0)), weights, accs[0], is_async=True)]),)


@jit
def _upper_and_lower(tile: tl.tensor) -> tl.tuple:
    return tile.reshape([2, tile.shape[0] // 2, tile.shape[1]]).permute((1, 2, 0)).split()


@jit
def _result(accs: tl.tuple, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """As `[rows, features]`, in parts of `_STORED_ROWS`. No number leaves its thread."""
    acc = interleaved(accs[0], accs[1]) if KEY_TYPE.is_fp8() else accs[0]
    if len(accs) == 4:
        acc = gl.join(acc, interleaved(accs[2], accs[3])).permute((2, 0, 1)).reshape([C.v_tile, C.block_m])
    parts: tl.tuple = _upper_and_lower(acc.permute((1, 0))) if C.block_m > _STORED_ROWS else (acc.permute((1, 0)),)
    if C.block_m > 2 * _STORED_ROWS:
        parts = _upper_and_lower(parts[0]) + _upper_and_lower(parts[1])
    LAYOUT: tl.constexpr = _result_layout(_STORED_ROWS, C.v_tile, 16 // KEY_TYPE.primitive_bitwidth)
    return [gl.convert_layout(part, LAYOUT, assert_trivial=True) for part in parts]


@jit
def _accumulate(p: tl.tuple, job: Job, rings: tl.tuple, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> None:
    _queries, keys, relay = rings
    STEP: tl.constexpr = _VALUE_STEP // 2 if KEY_TYPE.is_fp8() else C.v_tile
    n, n_results, at = 0, 0, first_position(job, C)
    while tl.condition(at.start < job.share.end, disable_licm=True):
        task, at = task_at(p, job, at, C)
        if has_rows(task, C):
            spoiled = _has_bad_keys(p, C.describe(p, task.request), task.segment, C)
            first_piece, last_piece = pieces_of(task, C)
            for piece in tl.range(first_piece, last_piece, disable_licm=True):
                accs: tl.tuple = ()
                for _part in gl.static_range(C.v_tile // STEP):
                    accs += (gl.zeros([STEP, C.block_m], gl.float32, _product_layout(_VALUE_WARPS, C.block_m, 16)),)
                first_tile, last_tile = tiles_of(task, piece, C)
                for _tile in range(first_tile, last_tile):
                    # The scorer has fenced this tile of keys too, before it passed on the weights.
                    latent = keys.main.index(pipeline.consumer_wait(keys.pipe, n))
                    stage = pipeline.consumer_wait(relay.pipe, n + n_results)
                    accs = _rescaled(accs, relay.factors.index(stage))
                    accs = _add_values(accs, latent, relay.weights.index(stage).permute((1, 0)), KEY_TYPE, C)
                    pipeline.consumer_release(keys.pipe, n)
                    mbarrier.arrive(relay.pipe.empty.index(stage))  # the warps have just met
                    n += 1
                parts, stage = _result(accs, KEY_TYPE, C), pipeline.consumer_wait(relay.pipe, n + n_results)
                ROWS: tl.constexpr = gl.SliceLayout(1, parts[0].type.layout)
                value_scale = C.scales(p, rows_for(task, 0, parts[0], C), task.request, C)[1]
                for i in gl.static_range(len(parts)):
                    factor = relay.factors.index(stage).slice(i * _STORED_ROWS, _STORED_ROWS).load(ROWS)
                    lse = relay.lses.index(stage).slice(i * _STORED_ROWS, _STORED_ROWS).load(ROWS)
                    first = pinned(n * 0 + i * _STORED_ROWS)
                    result = Result(parts[i], nan_if(spoiled, factor), value_scale, nan_if(spoiled, lse), first)
                    put_result(job, task, piece, result, 0, KEY_TYPE, C)
                pipeline.consumer_release(relay.pipe, n + n_results)
                fold_head(job, task, piece, 0, 2, C)
                n_results += 1


@jit
def _work(p: tl.tuple, job: Job, C: tl.constexpr) -> None:
    QUERY_TYPE: tl.constexpr = p.q.base.dtype.element_ty
    KEY_TYPE: tl.constexpr = QUERY_TYPE if C.key_bytes == 2 else (p.k if C.paged else p.cached.k).base.dtype.element_ty
    DTYPE: tl.constexpr = gl.float16 if KEY_TYPE.is_fp8() else KEY_TYPE
    QUERY_PARTS: tl.constexpr = 1 if QUERY_TYPE == KEY_TYPE else C.main_tile // _KEY_STEP
    queries = _new_ring(C.query_stages, C.block_m, QUERY_PARTS, QUERY_TYPE.primitive_bitwidth, DTYPE, C)
    keys = _new_ring(C.prefetch + 1, C.block_n, 1, KEY_TYPE.primitive_bitwidth, DTYPE, C)
    relay = Relay(
        pipeline.new_tiles(2, C.block_m, C.block_n, DTYPE),
        gl.allocate_shared_memory(gl.float32, [2, C.block_m], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.float32, [2, C.block_m], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        pipeline.new_pipeline(2, 1, 1),
    )
    gl.warp_specialize(
        [
            (_score_all, (p, job, (queries, keys, relay), KEY_TYPE, C)),
            (_accumulate, (p, job, (queries, keys, relay), KEY_TYPE, C)),
            (_produce, (p, job, (queries, keys), C)),
        ],
        [_VALUE_WARPS, 4],
        [C.value_registers, C.producer_registers],
    )


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def mla_transposed_sm90(
    p: tl.tuple,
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
    """Takes the place of the core's `attention_split_kv`, with the same splits and the same scratch."""
    p, output = p, Output(o, sinks, lse, lse_row_stride, lse_head_stride)  # see `core.kernels`
    run_job(_work, p, output, batch, min_q_len, buffer, splits, rows, C)
