"""The consumer warpgroups of the prefill kernels, which multiply and run the softmax."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output, store, with_sinks
from kernelcat.kernels.triton.attention.core.fixed_splits import fold, rounded
from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, Span, in_fp16, query_rows_at
from kernelcat.kernels.triton.attention.core.mask import Hull, Mask, key_range, load_bounds, reach
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax, scale_values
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
from kernelcat.kernels.triton.attention.gluon.work import PARKED, SPOILED, Work, keys_of, load_work, tile_at
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.hidden_keys import move_nans
from kernelcat.kernels.triton.attention.sm90.parking import park, parked
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, Ring, mma_layout, swizzled
from kernelcat.kernels.triton.attention.sm90.registers import (
    RESCALE_THRESHOLD,
    anchored,
    between,
    in_runs,
    operand,
    packed,
    pinned,
    rescaled,
    side_by_side,
    thread_sums,
)
from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.lse import NEG_INF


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
def _release_keys(rings: tl.tuple, n: tl.tensor, last: tl.tensor) -> None:
    """With the last keys go the queries, so that the next ones arrive while this result is finished."""
    pipeline.consumer_release(rings[1].pipe, n)
    if last:
        mbarrier.arrive(rings[0].pipe.empty.index(0))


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
def _softmax_step(
    p: tl.tuple,
    fixed: tl.tuple,
    tile: tl.tensor,
    dots: tl.tensor,
    row_max: tl.tensor,
    sums: tl.tensor,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`online_softmax` for weights in `DTYPE`, with `thread_sums` in place of the rows' sums."""
    work, rows, scale = fixed
    column = gl.arange(0, C.block_n, gl.SliceLayout(0, dots.type.layout))
    s, factor = score(dots, scale, p.scoring, rows, work.prefix + rows.token, column, None, C)
    s = _masked(p, work, rows, tile, s, C)
    weights, alpha, row_max, _row_sum = online_softmax(row_max, row_max, s, factor, DTYPE, RESCALE_THRESHOLD)
    earlier = sums * gl.convert_layout(alpha, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
    return weights, alpha, row_max, earlier + thread_sums(weights)


@jit
def _is_gathered(work: Work, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether this tile or the one before it may be. TMA loads all but a slot list's keys and those at both ends."""
    return (tile <= (1 if C.paged else work.cached_tiles)) | (tile == work.tiles - 1)


@jit
def _overlapped(
    p: tl.tuple,
    rings: tl.tuple,
    q: Query,
    fixed: tl.tuple,
    state: State,
    n: tl.tensor,
    closes: tl.tensor,
    WARPGROUP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    C: tl.constexpr,
) -> State:
    """Each tile's softmax runs beside the product of the last one's weights and values."""
    _q_ring, k_ring, v_ring = rings
    DTYPE: tl.constexpr = v_ring.main.dtype
    acc, row_max, sums = state
    work = fixed[0]
    move_nans(p, rings, work, 0, n, WARPGROUP, C)
    dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, pipeline.consumer_wait_fenced(k_ring.pipe, n), WARPGROUP, C)])
    _release_keys(rings, n, closes & (work.tiles == 1))
    s, alpha, row_max, sums = _softmax_step(p, fixed, 0, dots, row_max, sums, DTYPE, C)
    weights = packed(s, DTYPE)
    for tile in range(1, work.tiles):
        move_nans(p, rings, work, tile, n + 1, WARPGROUP, C)
        if C.relayed:
            k_stage = pipeline.consumer_wait(k_ring.pipe, n + 1)
        elif HAS_TMA:
            k_stage = pipeline.consumer_wait_fenced(k_ring.pipe, n + 1, _is_gathered(work, tile, C))
        else:
            # These values were gathered before these keys, so one fence serves both and delays nothing.
            v_stage = pipeline.consumer_wait(v_ring.pipe, n)
            k_stage = pipeline.consumer_wait_fenced(k_ring.pipe, n + 1)
        pending = _start_dots(q, k_ring, k_stage, WARPGROUP, C)
        if C.relayed:
            v_stage = pipeline.consumer_wait(v_ring.pipe, n)
        elif HAS_TMA:
            v_stage = pipeline.consumer_wait_fenced(v_ring.pipe, n, _is_gathered(work, tile, C))
        later = _start_values(weights, acc, v_ring, v_stage, C)
        dots = warpgroup_mma_wait(len(later), [pending])
        _release_keys(rings, n + 1, closes & (tile == work.tiles - 1))
        s, alpha, row_max, sums = _softmax_step(p, fixed, tile, dots, row_max, sums, DTYPE, C)
        sums = anchored(sums)
        # Long since filled. The wait ends a basic block, or ptxas would move the next one above the exponentials.
        pipeline.consumer_wait(v_ring.pipe, n)
        acc, s = _await_values(later, s)
        pipeline.consumer_release(v_ring.pipe, n)
        weights, acc = packed(s, DTYPE), _all_rescaled(acc, alpha)
        n += 1
    later = _start_values(weights, acc, v_ring, pipeline.consumer_wait_fenced(v_ring.pipe, n), C)
    acc, sums = _await_values(later, sums)
    pipeline.consumer_release(v_ring.pipe, n)
    return State(acc, row_max, sums)


@jit
def _in_sequence(
    p: tl.tuple,
    rings: tl.tuple,
    q: Query,
    fixed: tl.tuple,
    state: State,
    n: tl.tensor,
    WARPGROUP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    C: tl.constexpr,
) -> State:
    """Holds only one tile of scores or weights at a time. That leaves registers for a third consumer."""
    _q_ring, k_ring, v_ring = rings
    DTYPE: tl.constexpr = v_ring.main.dtype
    acc, row_max, sums = state
    work = fixed[0]
    for tile in range(work.tiles):
        move_nans(p, rings, work, tile, n + tile, WARPGROUP, C)
        pipeline.consumer_wait(k_ring.pipe, n + tile)
        stage = pipeline.consumer_wait_fenced(v_ring.pipe, n + tile, _is_gathered(work, tile, C) if HAS_TMA else None)
        dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, pipeline.stage_of(k_ring.pipe, n + tile), WARPGROUP, C)])
        _release_keys(rings, n + tile, tile == work.tiles - 1)
        s, alpha, row_max, sums = _softmax_step(p, fixed, tile, dots, row_max, sums, DTYPE, C)
        weights, acc = packed(s, DTYPE), _all_rescaled(acc, alpha)
        acc, sums = _await_values(_start_values(weights, acc, v_ring, stage, C), sums)
        pipeline.consumer_release(v_ring.pipe, n + tile)
    return State(acc, row_max, sums)


@jit
def _moved_to_fp16(q_ring: Ring, WARPGROUP: tl.constexpr, C: tl.constexpr) -> Query:
    """bf16 queries meet widened keys in fp16, as in `layout.for_keys`. They are converted where they lie."""
    q = q_ring.main.index(WARPGROUP).load(mma_layout(C.main_tile))
    moved = in_fp16(Query(q, q, 1.0))
    tile = reinterpret(q_ring.main, gl.float16, q_ring.main.shape, swizzled(C.main_tile, 16))
    tile.index(WARPGROUP).store(moved.main)
    fence_async_shared()
    sync_warps()
    return Query(tile, tile, moved.gain)


@jit
def _attend(
    p: tl.tuple,
    rings: tl.tuple,
    work: Work,
    n: tl.tensor,
    closes: tl.tensor,
    WARPGROUP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    C: tl.constexpr,
) -> State:
    """One pass over the work's keys. The one that `closes` the work frees the queries."""
    q_ring, k_ring, _v_ring = rings
    SCORES: tl.constexpr = mma_layout(C.block_n, k_ring.main.dtype.primitive_bitwidth)
    ROWS: tl.constexpr = gl.SliceLayout(1, SCORES)
    rows = query_rows_at(
        work.first_row, work.tokens, work.kv_head, work.start + 64 * WARPGROUP, gl.arange(0, 64, ROWS), C
    )
    if C.placed:
        rows = at_offsets(p, work, rows)
    scale, v_scale = C.scales(p, rows, work.request, C)
    if q_ring.main.dtype == k_ring.main.dtype:
        q = Query(q_ring.main, q_ring.tail, gl.full([64], 1.0, gl.float32, ROWS))
    else:
        q = _moved_to_fp16(q_ring, WARPGROUP, C)
    fixed = (work, rows, gl.convert_layout(q.gain, ROWS, assert_trivial=True) * scale)
    main = gl.zeros([64, C.v_main], gl.float32, mma_layout(C.v_step))
    acc = (main, gl.zeros([64, C.v_tail], gl.float32, mma_layout(C.v_tail))) if C.v_tail > 0 else (main,)
    sums = nan_if(work.flags & SPOILED != 0, gl.zeros_like(thread_sums(gl.zeros([64, C.block_n], gl.float32, SCORES))))
    state = State(acc, gl.full([64], NEG_INF, gl.float32, ROWS), sums)
    if C.block_m == 128 or C.block_n < 128:
        acc, row_max, sums = _overlapped(p, rings, q, fixed, state, n, closes, WARPGROUP, HAS_TMA, C)
    else:
        acc, row_max, sums = _in_sequence(p, rings, q, fixed, state, n, WARPGROUP, HAS_TMA, C)
    values = side_by_side(acc[0], acc[1]) if C.v_tail > 0 else acc[0]
    VALUE_ROWS: tl.constexpr = gl.SliceLayout(1, values.type.layout)
    row_sum = gl.convert_layout(gl.sum(sums, 1), VALUE_ROWS, assert_trivial=True)
    result = State(values, gl.convert_layout(row_max, VALUE_ROWS, assert_trivial=True), row_sum)
    return scale_values(result, v_scale) if C.paged else result


@jit
def _let_pass(p: tl.tuple, rings: tl.tuple, work: Work, n: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr) -> None:
    for step in range(work.tiles * C.passes):
        move_nans(p, rings, work, tile_at(work, step, C)[0], n + step, WARPGROUP, C)
        pipeline.consumer_wait(rings[1].pipe, n + step)
        _release_keys(rings, n + step, step == work.tiles * C.passes - 1)
        pipeline.consumer_wait(rings[2].pipe, n + step)
        pipeline.consumer_release(rings[2].pipe, n + step)


@jit
def _finish(
    output: Output,
    scratch: tl.tuple,
    work: Work,
    resumes: tl.tensor,
    part: tl.tensor,
    state: State,
    WARPGROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`scratch` points at the partial results, and at this program's rows for the one that it has parked."""
    values, lse = normalise(state)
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
        result, total = with_sinks(output, rows, values, lse, C)
        # A product's layout would store 4 bytes at a time. Passing shared memory for 16 saves 4% of a causal call.
        # Where the rings leave none, shuffles do it.
        narrow = result.to(output.o.base.dtype.element_ty)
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
    rings: tl.tuple,
    work_smem: tl.tensor,
    WARPGROUP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Serves 64 rows of each tile of queries. `n` counts the tiles of keys so far, and `n_work` those of queries."""
    n, n_work, resumes = 0, 0, False
    pipeline.consumer_wait(rings[0].pipe, n_work)
    work = load_work(work_smem)
    while work.tiles > 0:
        if WARPGROUP > 0 and work.start + 64 * WARPGROUP >= work.tokens * C.group:
            _let_pass(p, rings, work, n, WARPGROUP, C)
        else:
            for part in range(C.passes):
                closes = part == C.passes - 1
                state = _attend(p, rings, work, n + part * work.tiles, closes, WARPGROUP, HAS_TMA, C)
                _finish(output, scratch, work, resumes, part, state, WARPGROUP, C)
        n, n_work, resumes = n + work.tiles * C.passes, n_work + 1, work.slot == PARKED
        pipeline.consumer_wait(rings[0].pipe, n_work)
        work = load_work(work_smem)
