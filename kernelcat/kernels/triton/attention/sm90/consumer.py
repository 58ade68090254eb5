"""The consumer warpgroups of the prefill kernel, which multiply and run the softmax.

A warp is held up in issuing a product of weights and values until that is nearly done. So little of its own softmax
runs beside its products, and what counts is how soon it can issue the next ones.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output, store, with_sinks
from kernelcat.kernels.triton.attention.core.fixed_splits import fold, rounded
from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, Span, in_fp16, query_rows_at
from kernelcat.kernels.triton.attention.core.mask import Hull, Mask, key_range, load_bounds, reach
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise
from kernelcat.kernels.triton.attention.core.units import store_rows
from kernelcat.kernels.triton.attention.gluon.dialect import (
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    sync_warps,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.attention.gluon.drafts import at_offsets, hide_drafts, meets_tree
from kernelcat.kernels.triton.attention.gluon.work import PARKED, SPOILED, Work, keys_of, tile_at
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.buffers import Buffers
from kernelcat.kernels.triton.attention.sm90.hidden_keys import move_nans
from kernelcat.kernels.triton.attention.sm90.parking import park, parked
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, Ring, mma_layout, swizzled
from kernelcat.kernels.triton.attention.sm90.queries import copy_own, has_rows
from kernelcat.kernels.triton.attention.sm90.registers import (
    anchored,
    between,
    in_runs,
    operand,
    packed,
    pinned,
    side_by_side,
    thread_sums,
)
from kernelcat.kernels.triton.attention.sm90.weights import all_rescaled, softmax_step, speculative_step
from kernelcat.kernels.triton.attention.sm90.work_queue import take
from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.lse import NEG_INF


@jit
def _start_values(weights: tl.tensor, acc: tl.tuple, v_ring: Ring, stage: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """`acc` has the sums of the values' main part, and those of their tail if they have one."""
    DTYPE: tl.constexpr = v_ring.main.dtype
    if v_ring.main.shape[0] == 1:  # see `_start_dots`
        stage = pinned(stage)
    main = warpgroup_mma(operand(weights, DTYPE, C.v_step), v_ring.main.index(stage), acc[0], is_async=True)
    if C.v_tail > 0:
        return main, warpgroup_mma(operand(weights, DTYPE, C.v_tail), v_ring.tail.index(stage), acc[1], is_async=True)
    else:
        return (main,)


@jit
def _masked(p: tl.tuple, work: Work, rows: QueryRows, tile: tl.tensor, s: tl.tensor, C: tl.constexpr) -> tl.tensor:
    first, end = keys_of(work, tile, C)
    if C.placed:
        clear_lo, clear_hi = work.clear_lo, work.clear_hi
    else:
        hull = Hull(work.lo, work.hi, work.clear_lo, work.clear_hi) if C.bounded else None
        mask = Mask(work.prefix, p.window, p.rule, hull=hull)
        _lo, _hi, clear_lo, clear_hi = key_range(rows.first_token, rows.last_token, Span(0, 0, 0, end), mask, C.causal)
    at_edge = (first < clear_lo) | (first + C.block_n > clear_hi)
    if at_edge | meets_tree(p, work, first, C.block_n) if C.tree else at_edge:
        # Only the tiles at the edges need each row's bounds, so they take no registers in between.
        bounds = load_bounds(p.bounds, rows.q_row, rows.live) if C.bounded else None
        oldest, newest = reach(rows, Mask(work.prefix, p.window, p.rule, bounds=bounds), C.causal)
        BOUNDED: tl.constexpr = p.window is not None or p.rule.chunk is not None or C.bounded
        newest = gl.minimum(newest, end - 1)
        if not C.placed:
            s = gl.where(between(first, oldest if BOUNDED else None, newest, s), s, NEG_INF)
        if C.placed or C.tree:
            s = hide_drafts(p, work, rows, pinned(first), oldest if BOUNDED else None, newest, s, C)
    return s


@jit
def _scores(p: tl.tuple, fixed: tl.tuple, tile: tl.tensor, dots: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """As `score` returns them, and masked."""
    work, rows, scale = fixed
    column = gl.arange(0, C.block_n, gl.SliceLayout(0, dots.type.layout))
    s, factor = score(dots, scale, p.scoring, rows, work.prefix + rows.token, column, None, C)
    return _masked(p, work, rows, tile, s, C), factor


@jit
def _await_tile(ring: Ring, n: tl.tensor, work: Work, tile: tl.tensor, GATHERED: tl.constexpr) -> tl.tensor:
    """The stage of the program's `n`-th tile, which wgmma may then read."""
    if GATHERED == "some":  # TMA loads all but a slot list's keys and the last ones
        return pipeline.consumer_wait_fenced(ring.pipe, n, (tile < work.cached_tiles) | (tile == work.tiles - 1))
    elif GATHERED == "all":
        return pipeline.consumer_wait_fenced(ring.pipe, n)
    else:
        return pipeline.consumer_wait(ring.pipe, n)


@jit
def _start_dots(
    q: Query,
    k_ring: Ring,
    n: tl.tensor,
    work: Work,
    tile: tl.tensor,
    WARPGROUP: tl.constexpr,
    GATHERED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Await the program's `n`-th tile of keys, and start to multiply it. A first of two parts is freed here."""
    stage = _await_tile(k_ring, n * C.key_parts, work, tile, GATHERED)
    # The descriptors of wide queries would otherwise be computed before the loop, and spill.
    own = pinned(stage * 0 + WARPGROUP) if C.main_tile + C.tail_tile > 128 else WARPGROUP
    if C.key_parts > 1:  # So would those of the keys, since each part always has the same stage.
        stage = pinned(stage)
    blank = gl.zeros([64, C.block_n], gl.float32, mma_layout(C.block_n, k_ring.main.dtype.primitive_bitwidth))
    dots = warpgroup_mma(
        q.main.index(own * C.key_parts), k_ring.main.index(stage).permute((1, 0)), blank, use_acc=False, is_async=True
    )
    if C.tail_tile > 0:
        dots = warpgroup_mma(q.tail.index(own), k_ring.tail.index(stage).permute((1, 0)), dots, is_async=True)
    if C.key_parts > 1:
        stage = pinned(_await_tile(k_ring, 2 * n + 1, work, tile, GATHERED))
        dots = warpgroup_mma(q.main.index(2 * own + 1), k_ring.main.index(stage).permute((1, 0)), dots, is_async=True)
        warpgroup_mma_wait(1, [q.gain])
        pipeline.consumer_release(k_ring.pipe, 2 * n)
    return dots


@jit
def _release_keys(buffers: Buffers, n: tl.tensor, last: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr) -> None:
    """With the last keys go the queries."""
    pipeline.consumer_release(buffers.ready[0].pipe, n * C.key_parts + (C.key_parts - 1))
    if last:
        mbarrier.arrive(buffers.queries.pipe.empty.index(WARPGROUP))


@jit
def _end_values(later: tl.tuple, v_ring: Ring, n: tl.tensor, passing: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """Await the sums and free their values. Nothing which uses `passing` comes before that."""
    if len(later) > 1:
        main, tail, passing = warpgroup_mma_wait(0, [later[0], later[1], passing])
    else:
        main, passing = warpgroup_mma_wait(0, [later[0], passing])
    pipeline.consumer_release(v_ring.pipe, n)
    return (main, tail) if len(later) > 1 else (main,), passing


@jit
def _main_loop(
    p: tl.tuple,
    buffers: Buffers,
    q: Query,
    fixed: tl.tuple,
    state: State,
    n: tl.tensor,
    closes: tl.tensor,
    WARPGROUP: tl.constexpr,
    GATHERED: tl.constexpr,
    C: tl.constexpr,
) -> tuple[State, tl.tensor]:
    """Returns the last tile's weights too, which are yet to be multiplied by their values.

    A step multiplies the last tile's weights and this tile's keys. With `VALUES_FIRST` it does one after the other,
    and holds either scores or weights. A speculative softmax needs the weights' registers, so it awaits both.
    """
    k_ring, v_ring = buffers.ready
    DTYPE: tl.constexpr = v_ring.main.dtype
    # A producer that gathers loads in order, so the next keys would wait behind a single stage of values.
    VALUES_FIRST: tl.constexpr = C.values_first or (v_ring.main.shape[0] == 1 and GATHERED == "all")
    acc, row_max, sums = state
    work = fixed[0]
    move_nans(p, buffers.ready, work, 0, n, WARPGROUP, C)
    dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, n, work, 0, WARPGROUP, GATHERED, C)])
    _release_keys(buffers, n, closes & (work.tiles == 1), WARPGROUP, C)
    s, alpha, row_max, sums = softmax_step(*_scores(p, fixed, 0, dots, C), row_max, sums, DTYPE)
    weights = packed(s, DTYPE)
    for tile in range(1, work.tiles):
        move_nans(p, buffers.ready, work, tile, n + 1, WARPGROUP, C)
        if VALUES_FIRST:
            later = _start_values(weights, acc, v_ring, _await_tile(v_ring, n, work, tile - 1, GATHERED), C)
            acc, sums = _end_values(later, v_ring, n, sums)
        elif GATHERED == "all":
            # These values were gathered before these keys, so one fence serves both and delays nothing.
            v_stage = pipeline.consumer_wait(v_ring.pipe, n)
        pending = _start_dots(q, k_ring, n + 1, work, tile, WARPGROUP, GATHERED, C)
        if not VALUES_FIRST:
            if GATHERED != "all":
                v_stage = _await_tile(v_ring, n, work, tile - 1, GATHERED)
            later = _start_values(weights, acc, v_ring, v_stage, C)
        dots = warpgroup_mma_wait(0 if VALUES_FIRST else len(acc), [pending])
        _release_keys(buffers, n + 1, closes & (tile == work.tiles - 1), WARPGROUP, C)
        if C.speculative:
            if not VALUES_FIRST:
                acc, dots = _end_values(later, v_ring, n, dots)
            s, factor = _scores(p, fixed, tile, dots, C)
            weights, acc, row_max, sums = speculative_step(s, factor, acc, row_max, sums, DTYPE)
        else:
            s, alpha, row_max, sums = softmax_step(*_scores(p, fixed, tile, dots, C), row_max, sums, DTYPE)
            if not VALUES_FIRST:
                sums = anchored(sums)
                # Long since filled. This ends a basic block, or ptxas would move the next wait above the exponentials.
                pipeline.consumer_wait(v_ring.pipe, n)
                acc, s = _end_values(later, v_ring, n, s)
            # In the other order, ptxas 13 rounds the weights before that wait, and must then copy them into place.
            acc = all_rescaled(acc, alpha)
            weights = packed(s, DTYPE)
        n += 1
    return State(acc, row_max, sums), weights


@jit
def _in_parts(tiles: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Each tile of queries, cut by columns as the keys are. In shared memory those lie one after the other."""
    if C.key_parts == 1:
        return tiles
    else:
        WIDTH: tl.constexpr = C.main_tile // C.key_parts
        return reinterpret(tiles, tiles.dtype, [tiles.shape[0] * C.key_parts, 64, WIDTH], swizzled(WIDTH, 16))


@jit
def _moved_to_fp16(queries: Ring, WARPGROUP: tl.constexpr, C: tl.constexpr) -> Query:
    """bf16 queries meet widened keys in fp16, as in `layout.for_keys`. They are converted where they lie."""
    q = queries.main.index(WARPGROUP).load(mma_layout(C.main_tile))
    moved = in_fp16(Query(q, q, 1.0))
    tile = reinterpret(queries.main, gl.float16, queries.main.shape, swizzled(C.main_tile, 16))
    tile.index(WARPGROUP).store(moved.main)
    fence_async_shared()
    sync_warps()
    return Query(tile, tile, moved.gain)


@jit
def _attend(
    p: tl.tuple,
    output: Output,
    buffers: Buffers,
    work: Work,
    n: tl.tensor,
    closes: tl.tensor,
    WARPGROUP: tl.constexpr,
    GATHERED: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One pass over the work's keys gives a result and its LSE. The one that `closes` the work frees the queries.

    A whole result has met its sinks, except in the batch-invariant mode, where it is yet to be folded.
    """
    queries, k_ring, v_ring = buffers.queries, buffers.ready[0], buffers.ready[1]
    SCORES: tl.constexpr = mma_layout(C.block_n, k_ring.main.dtype.primitive_bitwidth)
    ROWS: tl.constexpr = gl.SliceLayout(1, SCORES)
    rows = query_rows_at(
        work.first_row, work.tokens, work.kv_head, work.start + 64 * WARPGROUP, gl.arange(0, 64, ROWS), C
    )
    if C.placed:
        rows = at_offsets(p, work, rows)
    scale, v_scale = C.scales(p, rows, work.request, C)
    if queries.main.dtype == k_ring.main.dtype:
        q = Query(_in_parts(queries.main, C), queries.tail, gl.full([64], 1.0, gl.float32, ROWS))
    else:
        q = _moved_to_fp16(queries, WARPGROUP, C)
    fixed = (work, rows, gl.convert_layout(q.gain, ROWS, assert_trivial=True) * scale)
    main = gl.zeros([64, C.v_main], gl.float32, mma_layout(C.v_step))
    acc = (main, gl.zeros([64, C.v_tail], gl.float32, mma_layout(C.v_tail))) if C.v_tail > 0 else (main,)
    sums = nan_if(work.flags & SPOILED != 0, gl.zeros_like(thread_sums(gl.zeros([64, C.block_n], gl.float32, SCORES))))
    state = State(acc, gl.full([64], NEG_INF, gl.float32, ROWS), sums)
    state, weights = _main_loop(p, buffers, q, fixed, state, n, closes, WARPGROUP, GATHERED, C)
    n += work.tiles - 1
    later = _start_values(weights, state.acc, v_ring, _await_tile(v_ring, n, work, work.tiles - 1, GATHERED), C)
    # Each row's factors are gathered while the last product runs, so that its sums are multiplied only once.
    row_sum = gl.convert_layout(gl.sum(state.row_sum, 1), ROWS, assert_trivial=True)
    factor, lse = normalise(State(v_scale if C.paged else 1.0, state.row_max, row_sum))
    if not C.invariant and output.sinks is not None:
        with_sink, total = with_sinks(output, rows, factor, lse, C)
        factor, lse = gl.where(work.slot < 0, with_sink, factor), gl.where(work.slot < 0, total, lse)
    acc, factor = _end_values(later, v_ring, n, gl.sum(factor, 1))
    values = side_by_side(acc[0], acc[1]) if C.v_tail > 0 else acc[0]
    VALUE_ROWS: tl.constexpr = gl.SliceLayout(1, values.type.layout)
    factor = gl.convert_layout(factor, VALUE_ROWS, assert_trivial=True)
    return values * factor[:, None], gl.convert_layout(lse, VALUE_ROWS, assert_trivial=True)


@jit
def _let_pass(p: tl.tuple, rings: tl.tuple, work: Work, n: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr) -> None:
    for step in range(work.tiles * C.passes):
        move_nans(p, rings, work, tile_at(work, step, C)[0], n + step, WARPGROUP, C)
        for ring in gl.static_range(2):
            for part in gl.static_range(pipeline.stages_of_tile(ring, C)):
                number = (n + step) * pipeline.stages_of_tile(ring, C) + part
                pipeline.consumer_wait(rings[ring].pipe, number)
                pipeline.consumer_release(rings[ring].pipe, number)


@jit
def _finish(
    output: Output,
    scratch: tl.tuple,
    work: Work,
    resumes: tl.tensor,
    part: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    WARPGROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`scratch` points at the partial results, and at this program's rows for the one that it has parked."""
    start, row = work.start + 64 * WARPGROUP, 64 * WARPGROUP + gl.arange(0, 64, lse.type.layout)
    rows = query_rows_at(work.first_row, work.tokens, work.kv_head, start, gl.arange(0, 64, lse.type.layout), C)
    first_column = part * C.v_main
    if C.invariant:
        lse = rounded(lse)
        if resumes:
            values, lse = fold(
                *parked(scratch[1], part, work.tokens * C.group - start, values, WARPGROUP, C), values, lse
            )
    if C.invariant and work.slot == PARKED:
        park(scratch[1], part, work.tokens * C.group - start, values, lse, WARPGROUP, C)
    elif work.slot >= 0:
        column = first_column + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
        store_rows(scratch[0], work.slot + row, rows.live, column, values, lse, C)
    else:
        result, total = with_sinks(output, rows, values, lse, C) if C.invariant else (values, lse)
        narrow = result.to(output.o.base.dtype.element_ty)
        # A product's layout would store 4 bytes at a time. Passing shared memory for 16 saves 4% of a causal call.
        # Where the rings leave none, shuffles do it.
        wide = in_runs(narrow) if C.relayed or C.passes > 1 else gl.convert_layout(narrow, COPY)
        WIDE_ROWS: tl.constexpr = gl.SliceLayout(1, wide.type.layout)
        places = query_rows_at(work.first_row, work.tokens, work.kv_head, start, gl.arange(0, 64, WIDE_ROWS), C)
        columns = first_column + gl.arange(0, wide.shape[1], gl.SliceLayout(0, wide.type.layout))
        store(output, places, columns, wide, gl.convert_layout(total, WIDE_ROWS), C)


@jit
def consumer(
    p: tl.tuple,
    output: Output,
    scratch: tl.tuple,
    buffers: Buffers,
    WARPGROUP: tl.constexpr,
    TMA_WARPS: tl.constexpr,
    GATHERED: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Serves 64 rows of each tile of queries. `n` counts the tiles of keys so far, and `n_work` the works."""
    queries = buffers.queries
    n, n_work, resumes = 0, 0, False
    work = take(buffers.queue, n_work)
    copy_own(p, queries, work, WARPGROUP, C)
    while work.tiles > 0:
        pipeline.consumer_wait(queries.pipe, n_work * (C.block_m // 64) + WARPGROUP)
        if not TMA_WARPS and GATHERED != "all":
            fence_async_shared()
        if WARPGROUP > 0 and ~has_rows(work, WARPGROUP, C):
            pipeline.signal(queries.pipe.empty.index(WARPGROUP))
            _let_pass(p, buffers.ready, work, n, WARPGROUP, C)
        else:
            for part in range(C.passes):
                first, closes = n + part * work.tiles, part == C.passes - 1
                values, lse = _attend(p, output, buffers, work, first, closes, WARPGROUP, GATHERED, C)
                _finish(output, scratch, work, resumes, part, values, lse, WARPGROUP, C)
        n, n_work, resumes = n + work.tiles * C.passes, n_work + 1, work.slot == PARKED
        work = take(buffers.queue, n_work)
        if TMA_WARPS and C.passes > 1:
            copy_own(p, queries, work, WARPGROUP, C)
