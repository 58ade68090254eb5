"""The consumer of `decode_sm90`, which attends to each segment and stores its result."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.layout import QueryRows, query_rows_at
from kernelcat.kernels.triton.attention.core.mask import Mask, reach
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax
from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit, reinterpret, sync_warps
from kernelcat.kernels.triton.attention.gluon.drafts import at_offsets
from kernelcat.kernels.triton.attention.gluon.work import Work, load_work
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem, scales_of
from kernelcat.kernels.triton.attention.sm90 import decode_products as products
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.decode_combine import leave_partial
from kernelcat.kernels.triton.attention.sm90.decode_products import STACKED, STACKED_ROWS
from kernelcat.kernels.triton.attention.sm90.decode_rings import FLAT, Ring, Rings, make_ready
from kernelcat.kernels.triton.attention.sm90.registers import RESCALE_THRESHOLD, between, pinned, rescaled
from kernelcat.kernels.triton.common.checks import nan_if, outside, report
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import count_of

_PIECE = tl.constexpr(512)


@jit
def _await_tile(ring: Ring, n: tl.tensor, C: tl.constexpr) -> tl.tensor:
    stage = pipeline.consumer_wait_fenced(ring.pipe, n) if C.teams == 1 else pipeline.consumer_wait(ring.pipe, n)
    return ring.tiles.index(stage)


@jit
def _ancestors(p: PagedProblem, rows: QueryRows) -> tl.tuple:
    """Each row's first two words of the tree, which cover as many tokens as a request can have here."""
    count = count_of(p.tree_words_code)
    return [gl.load(p.tree + rows.q_row * count + i, rows.live & (i < count), -1) for i in (0, 1)]


@jit
def _moved_nans(dots: tl.tensor, values: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """A hidden draft may hold anything, and a weight of 0 does not cancel a NaN. So it moves from a value to a dot."""
    marks = products.nan_marks(values, KEY_TYPE, C)
    found = gl.max((gl.sum(marks, 1) != 0).to(gl.int32))
    if found != 0:
        pieces = reinterpret(values, KEY_TYPE, [C.block_n * C.v_tile // _PIECE, _PIECE], FLAT)
        # The compiler does not know that `found` is 1, and so does not unroll the loop.
        for i in range(found * pieces.shape[0]):
            v = pieces.index(i).load(gl.BlockedLayout([4], [32], [4], [0])).to(gl.float32)
            pieces.index(i).store(gl.where(gl.abs(v) < float("inf"), v, 0.0).to(KEY_TYPE))
        fence_async_shared()
        sync_warps()
    return dots + marks


@jit
def _drafts_seen(
    p: PagedProblem, work: Work, first: tl.tensor, bounds: tl.tuple, ancestors: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """Which of its team's keys, from `first` on, each row sees. They may be cached keys, drafts, or past the end."""
    token = (first - work.prefix)[:, None] + gl.arange(0, C.block_n // C.teams, gl.SliceLayout(0, STACKED))[None, :]
    depth, is_draft = token, ~outside(token, work.tokens)
    if p.offsets is not None:
        depth = gl.load(p.offsets + work.first_row + token, is_draft, token).to(gl.int32)
    seen = token < work.tokens
    if C.causal or p.rule.window_right is not None or p.rule.chunk is not None:
        seen &= work.prefix + depth <= bounds[1][:, None]
    if p.window is not None or p.rule.chunk is not None:
        seen &= work.prefix + depth >= bounds[0][:, None]
    if p.tree is not None:
        word = ancestors[0][:, None]
        if C.block_m // C.group > 32:
            word = gl.where(token < 32, word, ancestors[1][:, None])
        seen &= (token < 0) | (word >> (token & 31) & 1 != 0)
    return seen


@jit
def _attend(p: PagedProblem, rings: Rings, work: Work, n: tl.tensor, place: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The `State` of a segment, and the scale of its values. Its first tile of keys is the program's `n`-th."""
    KEY_TYPE: tl.constexpr = p.k.base.dtype.element_ty
    DRAFTS: tl.constexpr = p.tree is not None or p.offsets is not None
    lane = gl.arange(0, 64, STACKED_ROWS)
    rows = query_rows_at(work.first_row, work.tokens, work.kv_head, work.start, lane % C.team_rows, C)
    ancestors = None if p.tree is None else _ancestors(p, rows)
    if p.offsets is not None:
        rows = at_offsets(p, work, rows)
    scale, v_scale = scales_of(p, rows, work.request, C)
    q, gain = products.take_queries(rings.q.tiles.index(place), p.q.base.dtype.element_ty, KEY_TYPE, C)
    # A row's team takes the keys that begin so far `ahead` of a tile's first.
    ahead = lane // C.team_rows * (C.block_n // C.teams)
    bounds = reach(rows, Mask(work.prefix, p.window, p.rule), C.causal)
    oldest = None if C.one_token or (p.window is None and p.rule.chunk is None) else bounds[0] - ahead
    newest = gl.minimum(bounds[1], work.prefix + work.tokens - 1) - ahead

    sums, row_max, row_sum = products.empty_sums(KEY_TYPE, C), gl.full_like(gain, NEG_INF), gl.zeros_like(gain)
    for tile in range(work.tiles):
        first = work.new_lo + tile * C.block_n
        has_new = first + C.block_n > work.prefix
        keys = _await_tile(rings.k, n + tile, C)
        dots = products.dots_of(q, keys, KEY_TYPE, C)
        pipeline.consumer_release(rings.k.pipe, n + tile)
        if DRAFTS and has_new:
            dots = _moved_nans(dots, _await_tile(rings.v, n + tile, C), KEY_TYPE, C)
        s, factor = score(dots, scale * gain, p.scoring, rows, work.prefix + rows.token, None, None, C)
        if DRAFTS and has_new:
            s = gl.where(_drafts_seen(p, work, pinned(first) + ahead, bounds, ancestors, C), s, NEG_INF)
        elif oldest is not None or has_new:
            s = gl.where(between(first, oldest, newest, s), s, NEG_INF)
        s, alpha, row_max, row_sum = online_softmax(row_max, row_sum, s, factor, q.dtype, RESCALE_THRESHOLD)
        sums = [rescaled(part, alpha) for part in sums]
        sums = products.add_values(sums, s, _await_tile(rings.v, n + tile, C), KEY_TYPE, C)
        pipeline.consumer_release(rings.v.pipe, n + tile)
    return products.merged(sums, row_max, row_sum, C), v_scale


@jit
def _fault(rings: Rings, n_work: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """That of any of a segment's pages or offsets. Each warp looks at all of them, so they agree without a barrier."""
    faults = rings.faults.index(pipeline.consumer_wait(rings.checked, n_work))
    return gl.max(faults.load(gl.BlockedLayout([C.block_n // 32], [32], [4], [0])))


@jit
def consume(p: PagedProblem, output: Output, scratch: Scratch, rings: Rings, C: tl.constexpr) -> None:
    make_ready(rings)
    wait_for_previous(C.pdl)
    n, n_work = 0, 0
    place = pipeline.consumer_wait(rings.q.pipe, n_work)
    work = load_work(rings.work.index(place))
    while tl.condition(work.tiles > 0, disable_licm=True):
        state, v_scale = _attend(p, rings, work, n, place, C)
        fault = _fault(rings, n_work, C)
        scales = gl.full_like(state.row_sum, 1.0)[:, None] * v_scale
        factors, lse = normalise(State(scales, state.row_max, nan_if(fault != 0, state.row_sum)))
        values = state.acc * factors
        row, column = (
            gl.arange(0, C.block_m, lse.type.layout),
            gl.arange(0, C.v_tile, gl.SliceLayout(0, values.type.layout)),
        )
        rows = query_rows_at(work.first_row, work.tokens, work.kv_head, work.start, row, C)
        if work.slot < 0:
            write(output, rows, column, values, lse, C)
        else:
            leave_partial(scratch, work.slot, rows, column, values, lse, C)
        if fault != 0:
            report(p.guard.alarm, fault)
        pipeline.consumer_release(rings.q.pipe, n_work)
        n, n_work = n + work.tiles, n_work + 1
        place = pipeline.consumer_wait(rings.q.pipe, n_work)
        work = load_work(rings.work.index(place))
