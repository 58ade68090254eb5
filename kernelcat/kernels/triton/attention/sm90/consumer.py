"""The consumer warpgroups of the prefill kernels, which multiply and run the softmax."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output, store, with_sinks
from kernelcat.kernels.triton.attention.core.fixed_splits import fold, rounded
from kernelcat.kernels.triton.attention.core.layout import Span, query_rows_at
from kernelcat.kernels.triton.attention.core.mask import Hull, Mask, key_range, load_bounds, reach
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax, scale_values
from kernelcat.kernels.triton.attention.core.units import load_rows, store_rows
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from kernelcat.kernels.triton.attention.gluon.work import PARKED, Work, keys_of, load_work
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY, COPY_ROWS, Ring, mma_layout
from kernelcat.kernels.triton.attention.sm90.registers import RESCALE_THRESHOLD, between, operand, packed, rescaled
from kernelcat.kernels.triton.common.checks import nan_if
from kernelcat.kernels.triton.common.lse import NEG_INF


@jit
def _start_dots(q: tl.tuple, k_ring: Ring, n: tl.tensor, gathered: tl.tensor, C: tl.constexpr) -> tl.tensor:
    stage = pipeline.consumer_wait_fenced(k_ring.pipe, n, gathered)
    blank = gl.zeros([64, C.block_n], gl.float32, mma_layout(C.block_n))
    dots = warpgroup_mma(q[0], k_ring.main.index(stage).permute((1, 0)), blank, use_acc=False, is_async=True)
    if C.tail_tile > 0:
        dots = warpgroup_mma(q[1], k_ring.tail.index(stage).permute((1, 0)), dots, is_async=True)
    return dots


@jit
def _start_values(
    weights: tl.tensor, acc: tl.tensor, v_ring: Ring, n: tl.tensor, gathered: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    stage = pipeline.consumer_wait_fenced(v_ring.pipe, n, gathered)
    return warpgroup_mma(operand(weights, v_ring.main.dtype, C.v_tile), v_ring.main.index(stage), acc, is_async=True)


@jit
def _release_keys(rings: tl.tuple, n: tl.tensor, last: tl.tensor) -> None:
    """With the last keys go the queries, so that the next ones arrive while this result is finished."""
    pipeline.consumer_release(rings[1].pipe, n)
    if last:
        mbarrier.arrive(rings[0].pipe.empty.index(0))


@jit
def _softmax_step(
    p: tl.tuple,
    fixed: tl.tuple,
    tile: tl.tensor,
    dots: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    work, rows, scale = fixed
    first, end = keys_of(work, tile, C)
    hull = Hull(work.lo, work.hi, work.clear_lo, work.clear_hi) if C.bounded else None
    mask = Mask(work.prefix, p.window, p.rule, hull=hull)
    column = gl.arange(0, C.block_n, gl.SliceLayout(0, dots.type.layout))
    s, factor = score(dots, scale, p.scoring, rows, work.prefix + rows.token, column, None, C)
    _lo, _hi, clear_lo, clear_hi = key_range(rows.first_token, rows.last_token, Span(0, 0, 0, end), mask, C.causal)
    if (first < clear_lo) | (first + C.block_n > clear_hi):
        # Only the tiles at the edges need each row's bounds, so they take no registers in between.
        bounds = load_bounds(p.bounds, rows.q_row, rows.live) if C.bounded else None
        edges = Mask(work.prefix, p.window, p.rule, bounds=bounds)
        oldest, newest = reach(rows, edges, C.causal)
        BOUNDED: tl.constexpr = mask.window is not None or p.rule.chunk is not None or C.bounded
        s = gl.where(between(first, oldest if BOUNDED else None, gl.minimum(newest, end - 1), s), s, NEG_INF)
    return online_softmax(row_max, row_sum, s, factor, p.q.base.dtype.element_ty, RESCALE_THRESHOLD)


@jit
def _per_value_row(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, mma_layout(C.v_tile)), assert_trivial=True)


@jit
def _attend(
    p: tl.tuple,
    rings: tl.tuple,
    work: Work,
    n: tl.tensor,
    WARPGROUP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    C: tl.constexpr,
) -> State:
    q_ring, k_ring, v_ring = rings
    DTYPE: tl.constexpr = q_ring.main.dtype
    ROWS: tl.constexpr = gl.SliceLayout(1, mma_layout(C.block_n))
    q = (q_ring.main.index(WARPGROUP), q_ring.tail.index(WARPGROUP))
    rows = query_rows_at(
        work.first_row, work.tokens, work.kv_head, work.start + 64 * WARPGROUP, gl.arange(0, 64, ROWS), C
    )
    scale, v_scale = C.scales(p, rows, work.request, C)
    fixed = (work, rows, gl.full([64], 1.0, gl.float32, ROWS) * scale)
    row_max, row_sum = (
        gl.full([64], NEG_INF, gl.float32, ROWS),
        nan_if(work.spoiled != 0, gl.zeros([64], gl.float32, ROWS)),
    )
    acc = gl.zeros([64, C.v_tile], gl.float32, mma_layout(C.v_tile))
    dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, n, None, C)])
    _release_keys(rings, n, work.tiles == 1)
    s, alpha, row_max, row_sum = _softmax_step(p, fixed, 0, dots, row_max, row_sum, C)
    weights = packed(s, DTYPE)
    for tile in range(1, work.tiles):
        # With descriptors, TMA loads all but a slot list's keys and the tiles at both ends.
        gathered = (tile <= (1 if C.paged else work.cached_tiles)) | (tile == work.tiles - 1) if HAS_TMA else None
        # This tile's softmax runs beside the product of the last one's weights and values.
        pending = _start_dots(q, k_ring, n + 1, gathered, C)
        later = _start_values(weights, acc, v_ring, n, gathered, C)
        dots = warpgroup_mma_wait(1, [pending])
        _release_keys(rings, n + 1, tile == work.tiles - 1)
        s, alpha, row_max, row_sum = _softmax_step(p, fixed, tile, dots, row_max, row_sum, C)
        # Long since filled. The wait ends a basic block, or ptxas would move the next one above the exponentials.
        pipeline.consumer_wait(v_ring.pipe, n)
        acc, s = warpgroup_mma_wait(0, [later, s])
        pipeline.consumer_release(v_ring.pipe, n)
        weights, acc = packed(s, DTYPE), rescaled(acc, alpha)
        n += 1
    acc = warpgroup_mma_wait(0, [_start_values(weights, acc, v_ring, n, None, C)])
    pipeline.consumer_release(v_ring.pipe, n)
    state = State(acc, _per_value_row(row_max, C), _per_value_row(row_sum, C))
    return scale_values(state, v_scale) if C.paged else state


@jit
def _let_pass(rings: tl.tuple, work: Work, n: tl.tensor) -> None:
    for tile in range(work.tiles):
        pipeline.consumer_wait(rings[1].pipe, n + tile)
        _release_keys(rings, n + tile, tile == work.tiles - 1)
        pipeline.consumer_wait(rings[2].pipe, n + tile)
        pipeline.consumer_release(rings[2].pipe, n + tile)


@jit
def _finish(
    output: Output,
    scratch: tl.tuple,
    work: Work,
    resumes: tl.tensor,
    state: State,
    WARPGROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`scratch` points at the partial results, and at this program's rows for the one that it has parked."""
    values, lse = normalise(state)
    start, row = work.start + 64 * WARPGROUP, 64 * WARPGROUP + gl.arange(0, 64, lse.type.layout)
    rows = query_rows_at(work.first_row, work.tokens, work.kv_head, start, gl.arange(0, 64, lse.type.layout), C)
    column = gl.arange(0, C.v_tile, gl.SliceLayout(0, values.type.layout))
    if C.invariant:
        lse = rounded(lse)
        if resumes:
            values, lse = fold(*load_rows(scratch[1], row, rows.live, column, C), values, lse)
    if work.slot != -1:
        base = gl.where(work.slot == PARKED, scratch[1], scratch[0]) if C.invariant else scratch[0]
        store_rows(base, gl.maximum(work.slot, 0) + row, rows.live, column, values, lse, C)
    else:
        result, total = with_sinks(output, rows, values, lse, C)
        # A product's layout would store 4 bytes at a time. Passing shared memory for 16 saves 4% of a causal call.
        wide = gl.convert_layout(result.to(output.o.base.dtype.element_ty), COPY)
        places = query_rows_at(work.first_row, work.tokens, work.kv_head, start, gl.arange(0, 64, COPY_ROWS), C)
        columns = gl.arange(0, C.v_tile, gl.SliceLayout(0, COPY))
        store(output, places, columns, wide, gl.convert_layout(total, COPY_ROWS), C)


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
            _let_pass(rings, work, n)
        else:
            state = _attend(p, rings, work, n, WARPGROUP, HAS_TMA, C)
            _finish(output, scratch, work, resumes, state, WARPGROUP, C)
        n, n_work, resumes = n + work.tiles, n_work + 1, work.slot == PARKED
        pipeline.consumer_wait(rings[0].pipe, n_work)
        work = load_work(work_smem)
