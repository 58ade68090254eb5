"""The consumer warpgroups of the prefill kernels, which multiply and run the softmax."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output, store, with_sinks
from kernelcat.kernels.triton.attention.core.fixed_splits import fold, rounded
from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, Span, in_fp16, query_rows_at
from kernelcat.kernels.triton.attention.core.mask import Hull, Mask, key_range, load_bounds, reach
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax
from kernelcat.kernels.triton.attention.core.units import store_rows
from kernelcat.kernels.triton.attention.gluon.dialect import (
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    sync_warps,
    wait_for_copies,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.attention.gluon.drafts import at_offsets, hide_drafts, meets_tree
from kernelcat.kernels.triton.attention.gluon.work import PARKED, SPOILED, Work, keys_of, tile_at
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.hidden_keys import move_nans
from kernelcat.kernels.triton.attention.sm90.parking import park, parked
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, Ring, mma_layout, swizzled
from kernelcat.kernels.triton.attention.sm90.queries import copy_queries, has_rows
from kernelcat.kernels.triton.attention.sm90.registers import (
    RESCALE_THRESHOLD,
    anchored,
    any_too_large,
    between,
    in_runs,
    operand,
    packed,
    pinned,
    rescaled,
    side_by_side,
    stamp,
    thread_sums,
)
from kernelcat.kernels.triton.attention.sm90.work_queue import WorkQueue, peek, take
from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.lse import NEG_INF, pivot

_LARGEST_SUM = tl.constexpr(32000.0)


@jit
def _start_dots(q: Query, k_ring: Ring, stage: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    # The descriptors of queries 512 wide would otherwise be computed before the loop, and spill.
    own = pinned(stage * 0 + WARPGROUP) if C.passes > 1 else WARPGROUP
    blank = gl.zeros([64, C.block_n], gl.float32, mma_layout(C.block_n, k_ring.main.dtype.primitive_bitwidth))
    dots = warpgroup_mma(
        q.main.index(own), k_ring.main.index(stage).permute((1, 0)), blank, use_acc=False, is_async=True
    )
    if C.tail_tile > 0:
        dots = warpgroup_mma(q.tail.index(own), k_ring.tail.index(stage).permute((1, 0)), dots, is_async=True)
    return dots


@jit
def _start_values(weights: tl.tensor, acc: tl.tuple, v_ring: Ring, stage: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """`acc` has the sums of the values' main part, and those of their tail if they have one."""
    DTYPE: tl.constexpr = v_ring.main.dtype
    main = warpgroup_mma(operand(weights, DTYPE, C.v_step), v_ring.main.index(stage), acc[0], is_async=True)
    if C.v_tail > 0:
        return main, warpgroup_mma(operand(weights, DTYPE, C.v_tail), v_ring.tail.index(stage), acc[1], is_async=True)
    else:
        return (main,)


@jit
def _await_values(later: tl.tuple, s: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """`s` passes through, so that nothing which uses it comes before the wait."""
    if len(later) > 1:
        main, tail, s = warpgroup_mma_wait(0, [later[0], later[1], s])
        return (main, tail), s
    else:
        main, s = warpgroup_mma_wait(0, [later[0], s])
        return (main,), s


@jit
def _all_rescaled(acc: tl.tuple, alpha: tl.tensor) -> tl.tuple:
    return (rescaled(acc[0], alpha), rescaled(acc[1], alpha)) if len(acc) > 1 else (rescaled(acc[0], alpha),)


@jit
def _needs_mask(p: tl.tuple, work: Work, rows: QueryRows, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    first, end = keys_of(work, tile, C)
    if C.placed:
        clear_lo, clear_hi = work.clear_lo, work.clear_hi
    else:
        hull = Hull(work.lo, work.hi, work.clear_lo, work.clear_hi) if C.bounded else None
        mask = Mask(work.prefix, p.window, p.rule, hull=hull)
        _lo, _hi, clear_lo, clear_hi = key_range(rows.first_token, rows.last_token, Span(0, 0, 0, end), mask, C.causal)
    at_edge = (first < clear_lo) | (first + C.block_n > clear_hi)
    return at_edge | meets_tree(p, work, first, C.block_n) if C.tree else at_edge


@jit
def _masked(p: tl.tuple, work: Work, rows: QueryRows, tile: tl.tensor, s: tl.tensor, C: tl.constexpr) -> tl.tensor:
    first, end = keys_of(work, tile, C)
    if _needs_mask(p, work, rows, tile, C):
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
def _softmax_step(
    s: tl.tensor, factor: tl.tensor, row_max: tl.tensor, sums: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax` for weights in `DTYPE`, with `thread_sums` in place of the rows' sums."""
    weights, alpha, row_max, _row_sum = online_softmax(row_max, row_max, s, factor, DTYPE, RESCALE_THRESHOLD)
    earlier = sums * gl.convert_layout(alpha, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
    return weights, alpha, row_max, earlier + thread_sums(weights)


@jit
def _await_tile(ring: Ring, n: tl.tensor, work: Work, tile: tl.tensor, COPIED: tl.constexpr) -> tl.tensor:
    """The stage of the program's `n`-th tile, which wgmma may then read. `COPIED` is one of `pipeline.Copied`."""
    if COPIED == "some":
        return pipeline.consumer_wait_fenced(ring.pipe, n, (tile < work.cached_tiles) | (tile == work.tiles - 1))
    elif COPIED == "all":
        return pipeline.consumer_wait_fenced(ring.pipe, n)
    else:
        return pipeline.consumer_wait(ring.pipe, n)


@jit
def _release_keys(rings: tl.tuple, n: tl.tensor, last: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr) -> None:
    """With the last keys go the queries."""
    pipeline.consumer_release(rings[0].pipe, n)
    if C.qwarp:
        if last:
            mbarrier.arrive(rings[2].pipe.empty.index(WARPGROUP))


@jit
def _settle():
    wait_for_copies(0)
    fence_async_shared()
    sync_warps()


@jit
def _all_but_last_values(
    p: tl.tuple,
    rings: tl.tuple,
    q: Query,
    fixed: tl.tuple,
    state: State,
    n: tl.tensor,
    closes: tl.tensor,
    WARPGROUP: tl.constexpr,
    COPIED: tl.constexpr,
    C: tl.constexpr,
) -> tuple[State, tl.tensor]:
    """The main loop. It leaves the last tile's weights to be multiplied by their values.

    If `C.overlapped`, each tile's softmax runs beside the product of the last one's weights and values. Otherwise only
    one tile of scores or weights is held at a time, which leaves registers for a third consumer.
    """
    k_ring, v_ring, _queries = rings
    DTYPE: tl.constexpr = v_ring.main.dtype
    acc, row_max, sums = state
    work = fixed[0]
    move_nans(p, rings, work, 0, n, WARPGROUP, C)
    k_stage = _await_tile(k_ring, n, work, 0, COPIED)
    stamp(C, WARPGROUP, n, 0)
    dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, k_stage, WARPGROUP, C)])
    stamp(C, WARPGROUP, n, 2)
    _release_keys(rings, n, closes & (work.tiles == 1), WARPGROUP, C)
    s, alpha, row_max, sums = _softmax_step(*_scores(p, fixed, 0, dots, C), row_max, sums, DTYPE)
    weights = packed(s, DTYPE)
    for tile in range(1, work.tiles):
        move_nans(p, rings, work, tile, n + 1, WARPGROUP, C)
        if C.order == 2:
            later = _start_values(weights, acc, v_ring, _await_tile(v_ring, n, work, tile - 1, COPIED), C)
            acc, sums = _await_values(later, sums)
            pipeline.consumer_release(v_ring.pipe, n)
        elif COPIED == "all":
            # These values were gathered before these keys, so one fence serves both and delays nothing.
            v_stage = pipeline.consumer_wait(v_ring.pipe, n)
        k_stage = _await_tile(k_ring, n + 1, work, tile, COPIED)
        stamp(C, WARPGROUP, n + 1, 0)
        pending = _start_dots(q, k_ring, k_stage, WARPGROUP, C)
        if C.order < 2:
            if COPIED != "all":
                v_stage = _await_tile(v_ring, n, work, tile - 1, COPIED)
            later = _start_values(weights, acc, v_ring, v_stage, C)
        stamp(C, WARPGROUP, n + 1, 1)
        dots = warpgroup_mma_wait(len(acc) if C.order < 2 else 0, [pending])
        stamp(C, WARPGROUP, n + 1, 2)
        _release_keys(rings, n + 1, closes & (tile == work.tiles - 1), WARPGROUP, C)
        if C.order == 1:
            acc, dots = _await_values(later, dots)
            pipeline.consumer_release(v_ring.pipe, n)
        s, factor = _scores(p, fixed, tile, dots, C)
        if C.spec:
            guess = gl.exp2(gl.fma(s, factor[:, None], -row_max[:, None]))
            fresh, part = packed(guess, DTYPE), thread_sums(guess)
            careful = any_too_large(part, _LARGEST_SUM)
            if C.order == 0:
                pipeline.consumer_wait(v_ring.pipe, n)
                stamp(C, WARPGROUP, n + 1, 3)
                acc, part = _await_values(later, part)
                stamp(C, WARPGROUP, n + 1, 4)
                pipeline.consumer_release(v_ring.pipe, n)
            weights = fresh + (pinned(n) >> 31) if C.order == 0 else fresh
            if careful:
                stale = gl.max(gl.where(part < _LARGEST_SUM, 0, 1), 1) != 0
                own = online_softmax(gl.full([64], NEG_INF, gl.float32, row_max.type.layout), row_max, s, factor, DTYPE, RESCALE_THRESHOLD)[2]
                higher = gl.where(gl.convert_layout(stale, row_max.type.layout, assert_trivial=True), gl.maximum(row_max, own), row_max)
                shift = pivot(higher)
                alpha, row_max = gl.exp2(row_max - shift), higher
                acc = _all_rescaled(acc, alpha)
                guess = gl.exp2(gl.fma(s, factor[:, None], -shift[:, None]))
                weights, part = packed(guess, DTYPE), thread_sums(guess)
                sums *= gl.convert_layout(alpha, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
            sums += part
        else:
            s, alpha, row_max, sums = _softmax_step(s, factor, row_max, sums, DTYPE)
            if C.order == 0:
                sums = anchored(sums)
                # Long since filled. The wait ends a basic block, or ptxas would move the next one above the exponentials.
                pipeline.consumer_wait(v_ring.pipe, n)
                stamp(C, WARPGROUP, n + 1, 3)
                acc, s = _await_values(later, s)
                stamp(C, WARPGROUP, n + 1, 4)
                pipeline.consumer_release(v_ring.pipe, n)
            if C.late:
                acc = _all_rescaled(acc, alpha)
                weights = packed(s, DTYPE)
            else:
                weights = packed(s, DTYPE)
                acc = _all_rescaled(acc, alpha)
        n += 1
    return State(acc, row_max, sums), weights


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
    shared: tl.tuple,
    work: Work,
    counts: tl.tuple,
    part: tl.tensor,
    WARPGROUP: tl.constexpr,
    COPIED: tl.constexpr,
    C: tl.constexpr,
) -> tuple[State, tl.tensor]:
    """One pass over the work's keys, and the values' scale. The last pass also fetches the next work's queries."""
    queries, rings, queue = shared
    k_ring, v_ring, _queries = rings
    n, n_work = counts[0] + part * work.tiles, counts[1]
    SCORES: tl.constexpr = mma_layout(C.block_n, k_ring.main.dtype.primitive_bitwidth)
    ROWS: tl.constexpr = gl.SliceLayout(1, SCORES)
    rows = query_rows_at(
        work.first_row, work.tokens, work.kv_head, work.start + 64 * WARPGROUP, gl.arange(0, 64, ROWS), C
    )
    if C.placed:
        rows = at_offsets(p, work, rows)
    scale, v_scale = C.scales(p, rows, work.request, C)
    if not C.qwarp and not C.early:
        _settle()
    if queries.main.dtype == k_ring.main.dtype:
        q = Query(queries.main, queries.tail, gl.full([64], 1.0, gl.float32, ROWS))
    else:
        q = _moved_to_fp16(queries, WARPGROUP, C)
    stamp(C, WARPGROUP, n, 6)
    fixed = (work, rows, gl.convert_layout(q.gain, ROWS, assert_trivial=True) * scale)
    main = gl.zeros([64, C.v_main], gl.float32, mma_layout(C.v_step))
    acc = (main, gl.zeros([64, C.v_tail], gl.float32, mma_layout(C.v_tail))) if C.v_tail > 0 else (main,)
    sums = nan_if(work.flags & SPOILED != 0, gl.zeros_like(thread_sums(gl.zeros([64, C.block_n], gl.float32, SCORES))))
    state = State(acc, gl.full([64], NEG_INF, gl.float32, ROWS), sums)
    state, weights = _all_but_last_values(p, rings, q, fixed, state, n, part == C.passes - 1, WARPGROUP, COPIED, C)
    acc, row_max, sums = state
    n += work.tiles - 1
    later = _start_values(weights, acc, v_ring, _await_tile(v_ring, n, work, work.tiles - 1, COPIED), C)
    stamp(C, WARPGROUP, n, 7)
    if not C.qwarp and part == C.passes - 1:
        copy_queries(p, queries, peek(queue, n_work + 1), WARPGROUP, C)
    stamp(C, WARPGROUP, n, 8)
    # Each row's factors are gathered while the last product runs, so that its sums are multiplied only once.
    factor, lse = normalise(State(v_scale if C.paged else 1.0, row_max, gl.convert_layout(gl.sum(sums, 1), ROWS, assert_trivial=True)))
    if not C.invariant and output.sinks is not None:
        own = query_rows_at(work.first_row, work.tokens, work.kv_head, work.start + 64 * WARPGROUP, gl.arange(0, 64, ROWS), C)
        sunk, total = with_sinks(output, own, factor, lse, C)
        factor, lse = gl.where(work.slot < 0, sunk, factor), gl.where(work.slot < 0, total, lse)
    acc, factor = _await_values(later, gl.sum(factor, 1))
    pipeline.consumer_release(v_ring.pipe, n)
    values = side_by_side(acc[0], acc[1]) if C.v_tail > 0 else acc[0]
    VALUE_ROWS: tl.constexpr = gl.SliceLayout(1, values.type.layout)
    factor = gl.convert_layout(factor, VALUE_ROWS, assert_trivial=True)
    return values * factor[:, None], gl.convert_layout(lse, VALUE_ROWS, assert_trivial=True)


@jit
def _let_pass(p: tl.tuple, rings: tl.tuple, work: Work, n: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr) -> None:
    for step in range(work.tiles * C.passes):
        move_nans(p, rings, work, tile_at(work, step, C)[0], n + step, WARPGROUP, C)
        for ring in gl.static_range(2):
            pipeline.consumer_wait(rings[ring].pipe, n + step)
            pipeline.consumer_release(rings[ring].pipe, n + step)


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
        if C.early:
            _settle()
        store_rows(scratch[0], work.slot + row, rows.live, column, values, lse, C)
    else:
        result, total = with_sinks(output, rows, values, lse, C) if C.invariant else (values, lse)
        # A product's layout would store 4 bytes at a time. Passing shared memory for 16 saves 4% of a causal call.
        # Where the rings leave none, shuffles do it.
        narrow = result.to(output.o.base.dtype.element_ty)
        wide = in_runs(narrow) if C.relayed or C.passes > 1 or C.shuffles else gl.convert_layout(narrow, COPY)
        WIDE_ROWS: tl.constexpr = gl.SliceLayout(1, wide.type.layout)
        places = query_rows_at(work.first_row, work.tokens, work.kv_head, start, gl.arange(0, 64, WIDE_ROWS), C)
        columns = first_column + gl.arange(0, wide.shape[1], gl.SliceLayout(0, wide.type.layout))
        if C.early:
            _settle()
        store(output, places, columns, wide, gl.convert_layout(total, WIDE_ROWS), C)


@jit
def consumer(
    p: tl.tuple,
    output: Output,
    scratch: tl.tuple,
    shared: tl.tuple,
    WARPGROUP: tl.constexpr,
    COPIED: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Serves 64 rows of each tile of queries. `n` counts the tiles of keys so far, and `n_work` the works."""
    queries, rings, queue = shared
    n, n_work, resumes = 0, 0, False
    work = take(queue, n_work)
    copy_queries(p, queries, work, WARPGROUP, C)
    if C.qwarp or C.early:
        _settle()
    while work.tiles > 0:
        if C.qwarp:
            pipeline.consumer_wait(queries.pipe, n_work * (C.block_m // 64) + WARPGROUP)
            if COPIED == "some" or COPIED == "queries":
                fence_async_shared()
        stamp(C, WARPGROUP, n, 5)
        if WARPGROUP > 0 and ~has_rows(work, WARPGROUP, C):
            _let_pass(p, rings, work, n, WARPGROUP, C)
            if C.qwarp:
                pipeline.signal(queries.pipe.empty.index(WARPGROUP))
            else:
                copy_queries(p, queries, peek(queue, n_work + 1), WARPGROUP, C)
                if C.early:
                    _settle()
        else:
            for part in range(C.passes):
                values, lse = _attend(p, output, shared, work, (n, n_work), part, WARPGROUP, COPIED, C)
                _finish(output, scratch, work, resumes, part, values, lse, WARPGROUP, C)
        n, n_work, resumes = n + work.tiles * C.passes, n_work + 1, work.slot == PARKED
        stamp(C, WARPGROUP, n - 1, 9)
        work = take(queue, n_work)
