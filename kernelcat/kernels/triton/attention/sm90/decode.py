"""Decodes and drafts on Hopper, for up to 64 rows of queries at a time.

Such a call lasts as long as reading its keys, plus the instructions before the first load and after the last. So one
program stays on each SM, with a producer whose loads run ahead across requests, and leaves few partial results.

Each consumer warp holds 16 rows, in the matrix instructions of a single warp. Where the rows need fewer warps than
there are, the warps form *teams*, each of which takes a part of every tile of keys and has a softmax of its own. The
teams' results are merged once for each segment. Between the products, their rows are stacked in one matrix.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch, store_partial
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.kernels import VARYING
from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, for_keys, query_rows_at
from kernelcat.kernels.triton.attention.core.mask import Mask, reach
from kernelcat.kernels.triton.attention.core.scheduler import Served
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, reinterpret, sync_warps
from kernelcat.kernels.triton.attention.gluon.drafts import at_offsets
from kernelcat.kernels.triton.attention.gluon.work import Work, load_work
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem, scales_of
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.decode_combine import leave_partial
from kernelcat.kernels.triton.attention.sm90.decode_producer import Ring, Rings, produce
from kernelcat.kernels.triton.attention.sm90.mla_fp8 import widen_values
from kernelcat.kernels.triton.attention.sm90.pipeline import PRODUCER_THREADS, Pipeline, swizzled
from kernelcat.kernels.triton.attention.sm90.registers import RESCALE_THRESHOLD, between, pinned, rescaled
from kernelcat.kernels.triton.common.checks import nan_if, outside
from kernelcat.kernels.triton.common.lse import NEG_INF, pivot
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads, count_of
from kernelcat.kernels.triton.runtime.launch import Constants
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents
#I

_FLAT = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_PIECE = tl.constexpr(1024)


class DecodeConstants(NamedTuple):
    """This kernel's own part of `C`."""

    warps: int  # of the consumers
    teams: int
    team_rows: int
    key_tile: int  # the head dim, padded
    query_stages: int
    consumer_registers: int
    trigger: int
    lean: bool


@triton.constexpr_function
def _by_team(C: Constants) -> object:
    """Of a product `[teams, rows, columns]`."""
    return gl.NVMMADistributedLayout([2, 0], [C.teams.value, C.warps.value // C.teams.value, 1], [1, 16, 8])


@triton.constexpr_function
def _stacked(C: Constants) -> object:
    """Of the same as `[teams * rows, columns]`."""
    return gl.NVMMADistributedLayout([2, 0], [C.warps.value, 1], [16, 8])


@triton.constexpr_function
def _tile_layout(width: int, run: int, C: Constants) -> object:
    """A tile `[keys, width]` as the right side of a product over its features, of which a thread has `run` in a row.

    With a `run` of 0, the product is over the keys.
    """
    keys, teams, warps = C.block_n.value, C.teams.value, C.warps.value
    down = [[1 << i, 0] for i in range(keys.bit_length() - 1)]
    along = [[0, 1 << i] for i in range(width.bit_length() - 1)]
    own = (keys // teams).bit_length() - 1
    summed, kept = (along, down[:own]) if run else (down[:own], along)
    bits = max(run, 2).bit_length() - 1
    registers = summed[:bits] + summed[bits + 2 :] + kept[3:]
    shared = [[0, 0]] * ((warps // teams).bit_length() - 1)
    return gl.DistributedLinearLayout(registers, summed[bits : bits + 2] + kept[:3], shared + down[own:], [], [keys, width])


@triton.constexpr_function
def _merging_layout(C: Constants) -> object:
    """Of `[teams, rows, features]`, with all the teams in each thread."""
    warps, width = min(C.warps.value, C.block_m.value), C.v_tile.value
    across = min(max(32 * warps // C.block_m.value, 8), width // 4)
    return gl.BlockedLayout([C.teams.value, 1, 4], [1, 32 // across, across], [1, warps, 1], [2, 1, 0])


@jit
def _typed(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_fp8():
        return reinterpret(tile, DTYPE, [tile.shape[0], 2 * tile.shape[1]], swizzled(2 * tile.shape[1], 8))
    else:
        return tile


@jit
def _for_teams(stacked: tl.tensor, LAYOUT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    parts = stacked.reshape([C.teams, stacked.shape[0] // C.teams, stacked.shape[1]])
    return gl.convert_layout(parts, LAYOUT, assert_trivial=True)


@jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`total + left @ right` for each team. The `total` is stacked."""
    sums = mma_v2(left, right, _for_teams(total, _by_team(C), C))
    return gl.convert_layout(sums.reshape(total.shape), total.type.layout, assert_trivial=True)


@jit
def _add_dots(dots: tl.tensor, q: tl.tensor, tile: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    RUN: tl.constexpr = 32 // KEY_TYPE.primitive_bitwidth
    k = _typed(tile, KEY_TYPE).load(_tile_layout(q.shape[2], RUN, C)).to(q.dtype)
    k = k.reshape([C.teams, C.block_n // C.teams, q.shape[2]]).permute((0, 2, 1))
    return _product(q, gl.convert_layout(k, gl.DotOperandLayout(1, _by_team(C), RUN), assert_trivial=True), dots, C)


@jit
def _add_values(accs: tl.tuple, weights: tl.tensor, tile: tl.tensor, C: tl.constexpr, KEY_TYPE: tl.constexpr) -> tl.tuple:
    """For fp8, `accs` holds the even features and the odd ones (see `mla_fp8`)."""
    left = _for_teams(weights.to(tile.dtype), gl.DotOperandLayout(0, _by_team(C), 2), C)
    v = _for_teams(tile.load(_tile_layout(tile.shape[1], 0, C)), gl.DotOperandLayout(1, _by_team(C), 2), C)
    if KEY_TYPE.is_fp8():
        even, odd = widen_values(v, False, KEY_TYPE), widen_values(v, True, KEY_TYPE)
        return _product(left, even, accs[0], C), _product(left, odd, accs[1], C)
    else:
        return (_product(left, v, accs[0], C),)


@jit
def _load_queries(tile: tl.tensor, QUERY_TYPE: tl.constexpr, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Every team's copy of the queries, in 16 bits, and the gain of the stacked rows."""
    LEFT: tl.constexpr = gl.DotOperandLayout(0, _by_team(C), 32 // KEY_TYPE.primitive_bitwidth)
    q = _typed(tile, QUERY_TYPE).load(gl.SliceLayout(0, LEFT))
    q = q.to(gl.float16) if QUERY_TYPE.is_fp8() else q
    query = for_keys(Query(q, q, gl.full([C.team_rows], 1.0, gl.float32, gl.SliceLayout(1, q.type.layout))), KEY_TYPE)
    gain = query.gain[:, None][None, :, :].broadcast_to([C.teams, C.team_rows, 1]).reshape([C.teams * C.team_rows])
    copies = query.main[None, :, :].broadcast_to([C.teams, C.team_rows, C.key_tile])
    return copies, gl.convert_layout(gain, gl.SliceLayout(1, _stacked(C)))


@jit
def _ancestors(p: PagedProblem, rows: QueryRows) -> tl.tensor:
    """The tree's bits for the first 64 tokens, which is as many as a request has here."""
    count = count_of(p.tree_words_code)
    low = gl.load(p.tree + rows.q_row * count, rows.live & (count > 0), -1).to(gl.uint32).to(gl.int64)
    return gl.load(p.tree + rows.q_row * count + 1, rows.live & (count > 1), -1).to(gl.int64) << 32 | low


@jit
def _defused(dots: tl.tensor, q: tl.tensor, tile: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """A hidden draft may hold anything, and a weight of 0 does not cancel a NaN. So a NaN moves from value to score."""
    zeros = gl.full([C.teams, C.team_rows, C.v_tile], 0, q.dtype, q.type.layout)
    marks = _add_dots(gl.zeros_like(dots), zeros, tile, KEY_TYPE, C)
    found = gl.max(gl.max((marks != 0).to(gl.int32), 1))
    if found != 0:
        PIECES: tl.constexpr = C.block_n * C.v_tile // _PIECE
        pieces = reinterpret(tile, KEY_TYPE, [PIECES, _PIECE], _FLAT)
        for i in range(found * PIECES):  # the compiler cannot know that this is 1, and so does not unroll
            v = pieces.index(i).load(gl.BlockedLayout([4], [32], [C.warps], [0])).to(gl.float32)
            pieces.index(i).store(gl.where(gl.abs(v) < float("inf"), v, 0.0).to(KEY_TYPE))
        sync_warps()
    return dots + marks


@jit
def _drafts_seen(
    p: PagedProblem, work: Work, first: tl.tensor, bounds: tl.tuple, ancestors: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Which of its team's keys, from `first` on, each row sees. They may be cached keys, drafts, or past the end."""
    column = gl.arange(0, C.block_n // C.teams, gl.SliceLayout(0, _stacked(C)))
    token = (first - work.prefix)[:, None] + column[None, :]
    depth, is_draft = token, ~outside(token, work.tokens)
    if p.offsets is not None:
        depth = gl.load(p.offsets + work.first_row + token, is_draft, token).to(gl.int32)
    position = work.prefix + depth
    seen = (token < work.tokens) & (position >= bounds[0][:, None]) & (position <= bounds[1][:, None])
    if p.tree is not None:
        seen &= ~is_draft | (ancestors[:, None] >> (token & 63).to(gl.int64) & 1 != 0)
    return seen


@jit
def _attend(p: PagedProblem, rings: Rings, work: Work, n: tl.tensor, place: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The teams' stacked `State` for a segment, and the scale of its values."""
    KEY_TYPE: tl.constexpr = p.k.base.dtype.element_ty
    DRAFTS: tl.constexpr = p.tree is not None or p.offsets is not None
    STACKED: tl.constexpr = _stacked(C)
    lane = gl.arange(0, 16 * C.warps, gl.SliceLayout(1, STACKED))
    rows = query_rows_at(work.first_row, work.tokens, work.kv_head, work.start, lane % C.team_rows, C)
    ancestors = None if p.tree is None else _ancestors(p, rows)
    if p.offsets is not None:
        rows = at_offsets(p, work, rows)
    scale, v_scale = scales_of(p, rows, work.request, C)
    q, gain = _load_queries(rings.q.tiles.index(place), p.q.base.dtype.element_ty, KEY_TYPE, C)
    bounds, ahead = reach(rows, Mask(work.prefix, p.window, p.rule), C.causal), lane // C.team_rows * (C.block_n // C.teams)
    oldest = None if C.one_token or (p.window is None and p.rule.chunk is None) else bounds[0] - ahead
    newest = gl.minimum(bounds[1], work.prefix + work.tokens - 1) - ahead

    row_max, row_sum = gl.full_like(gain, NEG_INF), gl.zeros_like(gain)
    zeros = gl.zeros([16 * C.warps, C.v_tile * KEY_TYPE.primitive_bitwidth // 16], gl.float32, STACKED)
    accs = (zeros, zeros) if KEY_TYPE.is_fp8() else (zeros,)
    #T 7
    for tile in range(work.tiles):
        first, stage = work.new_lo + tile * C.block_n, pipeline.consumer_wait(rings.k.pipe, n + tile)
        #T 8
        dots = gl.zeros([16 * C.warps, C.block_n // C.teams], gl.float32, STACKED)
        dots = _add_dots(dots, q, rings.k.tiles.index(stage), KEY_TYPE, C)
        pipeline.consumer_release(rings.k.pipe, n + tile)
        if DRAFTS and first + C.block_n > work.prefix:
            pipeline.consumer_wait(rings.v.pipe, n + tile)
            dots = _defused(dots, q, rings.v.tiles.index(stage), KEY_TYPE, C)
        s, factor = score(dots, scale * gain, p.scoring, rows, work.prefix + rows.token, None, None, C)
        if DRAFTS and first + C.block_n > work.prefix:
            s = gl.where(_drafts_seen(p, work, pinned(first) + ahead, bounds, ancestors, C), s, NEG_INF)
        else:
            s = gl.where(between(first, oldest, newest, s), s, NEG_INF)
        s, alpha, row_max, row_sum = online_softmax(row_max, row_sum, s, factor, q.dtype, RESCALE_THRESHOLD)
        accs = [rescaled(acc, alpha) for acc in accs]
        pipeline.consumer_wait(rings.v.pipe, n + tile)
        accs = _add_values(accs, s, rings.v.tiles.index(stage), C, KEY_TYPE)
        pipeline.consumer_release(rings.v.pipe, n + tile)
    #T 9
    acc = gl.join(accs[0], accs[1]).reshape([16 * C.warps, C.v_tile]) if KEY_TYPE.is_fp8() else accs[0]
    return State(acc, row_max, row_sum), v_scale


@jit
def _own_rows(stacked: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """As `[teams, rows]` or `[teams, rows, features]`, without the rows that only fill up the matrix instruction."""
    if C.block_m == C.team_rows:
        return stacked.reshape([C.teams, C.block_m] if len(stacked.shape) == 1 else [C.teams, C.block_m, C.v_tile])
    elif len(stacked.shape) == 1:
        return stacked.reshape([C.teams, 2, C.block_m]).permute((0, 2, 1)).split()[0]
    else:
        return stacked.reshape([C.teams, 2, C.block_m, C.v_tile]).permute((0, 2, 3, 1)).split()[0]


@jit
def _merged(state: State, C: tl.constexpr) -> State:
    # As one number, a row's maximum and its sum pass between the warps together.
    high, low = state.row_max.to(gl.int32, bitcast=True), state.row_sum.to(gl.uint32, bitcast=True)
    pairs = _own_rows(high.to(gl.int64) << 32 | low.to(gl.int64), C)
    pairs = gl.convert_layout(pairs, gl.SliceLayout(2, _merging_layout(C)))
    maxima, sums = (pairs >> 32).to(gl.int32).to(gl.float32, bitcast=True), pairs.to(gl.int32).to(gl.float32, bitcast=True)
    largest = gl.max(maxima, 0)
    weights = gl.exp2(maxima - pivot(largest)[None, :])
    acc = gl.sum(gl.convert_layout(_own_rows(state.acc, C), _merging_layout(C)) * weights[:, :, None], 0)
    ROWS: tl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return State(acc, gl.convert_layout(largest, ROWS), gl.convert_layout(gl.sum(sums * weights, 0), ROWS))


@jit
def _consume(p: PagedProblem, output: Output, scratch: Scratch, rings: Rings, C: tl.constexpr) -> None:
    wait_for_previous(C.pdl)
    n, n_work = 0, 0
    place = pipeline.consumer_wait(rings.q.pipe, n_work)
    work = load_work(rings.work.index(place), C.warps)
    if C.trigger == 3:
        gl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r,r", [place], gl.int32, is_pure=False, pack=1)
        gdc_launch_dependents()
    while tl.condition(work.tiles > 0, disable_licm=True):
        #T 6
        state, v_scale = _attend(p, rings, work, n, place, C)
        pipeline.consumer_wait(rings.checked, n_work)
        fault = gl.max(rings.faults.index(place).load(gl.BlockedLayout([4], [32], [C.warps], [0])))
        pipeline.consumer_release(rings.q.pipe, n_work)
        acc, row_max, row_sum = _merged(state, C)
        values, lse = normalise(State(acc * v_scale, row_max, nan_if(fault != 0, row_sum)))
        #T 10
        lane, column = gl.arange(0, C.block_m, lse.type.layout), gl.arange(0, C.v_tile, gl.SliceLayout(0, acc.type.layout))
        rows = query_rows_at(work.first_row, work.tokens, work.kv_head, work.start, lane, C)
        if work.slot < 0:
            write(output, rows, column, values, lse, C)
        elif C.lean:
            leave_partial(scratch, work.slot, rows, column, values, lse, C)
        else:
            store_partial(scratch, work.slot >> 1, work.slot & 1, rows, column, values, lse, C)
        #T 11
        n, n_work = n + work.tiles, n_work + 1
        place = pipeline.consumer_wait(rings.q.pipe, n_work)
        work = load_work(rings.work.index(place), C.warps)


@jit
def _new_ring(
    STAGES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr, ARRIVALS: tl.constexpr
) -> Ring:
    tiles = pipeline.new_tiles(STAGES, ROWS, WIDTH * DTYPE.primitive_bitwidth // 16, gl.float16 if DTYPE.is_fp8() else DTYPE)
    return Ring(tiles, pipeline.new_pipeline(STAGES, ARRIVALS, 1))


@jit(do_not_specialize=[*VARYING, "whole"], do_not_specialize_on_alignment=["lse"])
def decode_sm90(
    p: PagedProblem,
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
    whole: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `attention_split_kv`, with the same scratch, for requests of up to 64 tokens.

    If `whole` is not 0, each split serves so many requests whole, and nothing is left to combine.
    """
    p, served = p, Served(batch, min_q_len, rows // C.group)  # see `core.kernels`
    scratch, output = Scratch(buffer, splits, rows), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    KEY_TYPE: tl.constexpr = p.k.base.dtype.element_ty
    queries = _new_ring(C.query_stages, C.team_rows, C.key_tile, p.q.base.dtype.element_ty, PRODUCER_THREADS + 1)
    rings = Rings(
        queries,
        _new_ring(C.prefetch + 1, C.block_n, C.key_tile, KEY_TYPE, PRODUCER_THREADS),
        _new_ring(C.prefetch + 1, C.block_n, C.v_tile, KEY_TYPE, PRODUCER_THREADS),
        gl.allocate_shared_memory(gl.int32, [C.query_stages, 16], _FLAT),
        gl.allocate_shared_memory(gl.int32, [C.query_stages, 4], _FLAT),
        Pipeline(pipeline.new_barriers(C.query_stages, 1), queries.pipe.empty),
    )
    gl.warp_specialize(
        [(produce, (p, output, scratch, served, whole, rings, C)), (_consume, (p, output, scratch, rings, C))],
        [C.warps],
        [C.consumer_registers],
    )
