"""The multiplying warpgroups of the prefill kernel."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.keys import Span
from kernelcat.kernels.triton.attention.masks import Hull, Mask, key_range, load_bounds, reach
from kernelcat.kernels.triton.attention.output import Output, store, with_sinks
from kernelcat.kernels.triton.attention.queries import rows_at
from kernelcat.kernels.triton.attention.scores import score
from kernelcat.kernels.triton.attention.softmax import State, normalise, scale_values, weigh
from kernelcat.kernels.triton.attention.splits import store_partial
from kernelcat.kernels.triton.checks import nan_if
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from kernelcat.kernels.triton.hopper.pipes import COPY, COPY_ROWS, Ring, product_layout
from kernelcat.kernels.triton.hopper.prefill_work import Work, keys_of, read
from kernelcat.kernels.triton.hopper.registers import SLACK, between, operand, packed, shrunk
from kernelcat.kernels.triton.lse import NEG_INF


@jit
def _start_dots(q: tl.tuple, k_ring: Ring, n: tl.tensor, gathered: tl.tensor, C: tl.constexpr) -> tl.tensor:
    stage = pipes.await_operands(k_ring.pipe, n, gathered)
    blank = gl.zeros([64, C.keys], gl.float32, product_layout(C.keys))
    dots = warpgroup_mma(q[0], k_ring.main.index(stage).permute((1, 0)), blank, use_acc=False, is_async=True)
    if C.tail > 0:
        dots = warpgroup_mma(q[1], k_ring.tail.index(stage).permute((1, 0)), dots, is_async=True)
    return dots


@jit
def _start_values(
    weights: tl.tensor, acc: tl.tensor, v_ring: Ring, n: tl.tensor, gathered: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    stage = pipes.await_operands(v_ring.pipe, n, gathered)
    return warpgroup_mma(operand(weights, v_ring.main.dtype, C.v_tile), v_ring.main.index(stage), acc, is_async=True)


@jit
def _release_keys(rings: tl.tuple, n: tl.tensor, last: tl.tensor) -> None:
    """With the last keys go the queries, so that the next ones arrive while this result is finished."""
    pipes.release(rings[1].pipe, n)
    if last:
        mbarrier.arrive(rings[0].pipe.drained.index(0))


@jit
def _weigh(
    p: tl.tuple, fixed: tl.tuple, tile: tl.tensor, dots: tl.tensor, top: tl.tensor, mass: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    work, rows, scale = fixed
    first, end = keys_of(work, tile, C)
    chunk, right = p.chunk if C.paged else None, p.window_right if C.paged else None
    hull = Hull(work.lo, work.hi, work.clear_lo, work.clear_hi) if C.bounded else None
    mask = Mask(work.prefix, p.window, None, chunk=chunk, window_right=right, hull=hull)
    column = gl.arange(0, C.keys, gl.SliceLayout(0, dots.type.layout))
    s, factor = score(dots, scale, p.scoring, rows, work.prefix + rows.token, column, None, C)
    _lo, _hi, clear_lo, clear_hi = key_range(rows.first_token, rows.last_token, Span(0, 0, 0, end), mask, C.causal)
    if (first < clear_lo) | (first + C.keys > clear_hi):
        # Only the tiles at the edges need each row's bounds, so they take no registers in between.
        bounds = load_bounds(p.bounds, rows.q_row, rows.live) if C.bounded else None
        edges = Mask(work.prefix, p.window, None, chunk=chunk, window_right=right, bounds=bounds)
        oldest, newest = reach(rows, edges, C.causal)
        BOUNDED: tl.constexpr = mask.window is not None or mask.chunk is not None or C.bounded
        s = gl.where(between(first, oldest if BOUNDED else None, gl.minimum(newest, end - 1), s), s, NEG_INF)
    return weigh(top, mass, s, factor, p.q.base.dtype.element_ty, SLACK)


@jit
def _per_value_row(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, product_layout(C.v_tile)), assert_trivial=True)


@jit
def _attend(
    p: tl.tuple, rings: tl.tuple, work: Work, n: tl.tensor, PART: tl.constexpr, MAPPED: tl.constexpr, C: tl.constexpr
) -> State:
    q_ring, k_ring, v_ring = rings
    DTYPE: tl.constexpr = q_ring.main.dtype
    ROWS: tl.constexpr = gl.SliceLayout(1, product_layout(C.keys))
    q = (q_ring.main.index(PART), q_ring.tail.index(PART))
    rows = rows_at(work.first_row, work.tokens, work.kv_head, work.start + 64 * PART, gl.arange(0, 64, ROWS), C)
    scale, v_scale = C.scales(p, rows, work.request, C)
    fixed = (work, rows, gl.full([64], 1.0, gl.float32, ROWS) * scale)
    top, mass = gl.full([64], NEG_INF, gl.float32, ROWS), nan_if(work.spoiled != 0, gl.zeros([64], gl.float32, ROWS))
    acc = gl.zeros([64, C.v_tile], gl.float32, product_layout(C.v_tile))
    dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, n, None, C)])
    _release_keys(rings, n, work.tiles == 1)
    s, shrink, top, mass = _weigh(p, fixed, 0, dots, top, mass, C)
    weights = packed(s, DTYPE)
    for tile in range(1, work.tiles):
        # With maps, TMA loads all but a slot list's keys and the tiles at both ends.
        gathered = (tile <= (1 if C.paged else work.cached_tiles)) | (tile == work.tiles - 1) if MAPPED else None
        # This tile's softmax runs beside the product of the last one's weights and values.
        pending = _start_dots(q, k_ring, n + 1, gathered, C)
        later = _start_values(weights, acc, v_ring, n, gathered, C)
        dots = warpgroup_mma_wait(1, [pending])
        _release_keys(rings, n + 1, tile == work.tiles - 1)
        s, shrink, top, mass = _weigh(p, fixed, tile, dots, top, mass, C)
        # Long since filled. The wait ends a basic block, or ptxas would move the next one above the exponentials.
        pipes.await_tile(v_ring.pipe, n)
        acc, s = warpgroup_mma_wait(0, [later, s])
        pipes.release(v_ring.pipe, n)
        weights, acc = packed(s, DTYPE), shrunk(acc, shrink)
        n += 1
    acc = warpgroup_mma_wait(0, [_start_values(weights, acc, v_ring, n, None, C)])
    pipes.release(v_ring.pipe, n)
    state = State(acc, _per_value_row(top, C), _per_value_row(mass, C))
    return scale_values(state, v_scale) if C.paged else state


@jit
def _let_pass(rings: tl.tuple, work: Work, n: tl.tensor) -> None:
    for tile in range(work.tiles):
        pipes.await_tile(rings[1].pipe, n + tile)
        _release_keys(rings, n + tile, tile == work.tiles - 1)
        pipes.await_tile(rings[2].pipe, n + tile)
        pipes.release(rings[2].pipe, n + tile)


@jit
def _finish(output: Output, scratch: tl.tuple, work: Work, start: tl.tensor, state: State, C: tl.constexpr) -> None:
    values, lse = normalise(state)
    rows = rows_at(work.first_row, work.tokens, work.kv_head, start, gl.arange(0, 64, lse.type.layout), C)
    if len(scratch) > 0 and work.slot >= 0:
        column = gl.arange(0, C.v_tile, gl.SliceLayout(0, values.type.layout))
        store_partial(scratch, work.slot >> 1, work.slot & 1, rows, column, values, lse, C)
    else:
        result, total = with_sinks(output, rows, values, lse, C)
        # A product's layout would store 4 bytes at a time. Passing shared memory for 16 saves 4% of a causal call.
        wide = gl.convert_layout(result.to(output.o.base.dtype.element_ty), COPY)
        places = rows_at(work.first_row, work.tokens, work.kv_head, start, gl.arange(0, 64, COPY_ROWS), C)
        columns = gl.arange(0, C.v_tile, gl.SliceLayout(0, COPY))
        store(output, places, columns, wide, gl.convert_layout(total, COPY_ROWS), C)


@jit
def multiply(
    p: tl.tuple,
    output: Output,
    scratch: tl.tuple,
    rings: tl.tuple,
    note: tl.tensor,
    PART: tl.constexpr,
    MAPPED: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Rows `64 * PART` onwards of each tile of queries. `n` counts tiles of keys, and `turn` tiles of queries."""
    n, turn = 0, 0
    pipes.await_tile(rings[0].pipe, turn)
    work = read(note)
    while work.tiles > 0:
        start = work.start + 64 * PART
        if PART > 0 and start >= work.tokens * C.group:
            _let_pass(rings, work, n)
        else:
            _finish(output, scratch, work, start, _attend(p, rings, work, n, PART, MAPPED, C), C)
        n, turn = n + work.tiles, turn + 1
        pipes.await_tile(rings[0].pipe, turn)
        work = read(note)
