"""The main loop of `sparse_attention` for large blocks, where each tile of keys is a run of rows in one page.

A warp looks up 32 tiles at once and keeps them in its lanes, so the loop's only loads are those of the keys and values.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, Span, load_pair
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, accumulate, empty_state, mma, operand
from kernelcat.kernels.triton.common.checks import fault_if, first_of
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.tensors import starts
from kernelcat.kernels.triton.sparse.paged_problem import (
    SparseProblem,
    Token,
    is_stray,
    list_entries,
    positions_of,
    table_entries,
)

_LANES = tl.constexpr(32)


@triton.jit
def look_up_runs(
    p: SparseProblem, t: Token, kv_head: tl.tensor, j: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """For the tiles that begin with the keys `j`: first slots, counts of keys in sight, faults, and positions."""
    position, beyond = positions_of(t, list_entries(p, t, kv_head, j, end, C), j, C)
    page, row = table_entries(p, t, position, C)
    stray = is_stray(p, position, page)
    count = tl.minimum((t.causal_end if C.hides_later_keys else t.length) - position, C.block_n)
    count = tl.where((position >= 0) & ~stray, count, 0)
    return page.to(tl.int32) * C.rows_per_page + row, count, first_of(beyond, fault_if(stray, "pages")), position


@triton.jit
def attend_runs(
    p: SparseProblem, t: Token, query: Query, rows: QueryRows, span: Span, scale: tl.tensor, C: tl.constexpr
) -> tuple[State, tl.tensor]:
    """The state of a span of the token's list, and the fault of any of its keys."""
    DTYPE: tl.constexpr = query.main.dtype
    lane, key = tl.arange(0, _LANES), tl.arange(0, C.block_n)
    state, worst = empty_state(C), lane * 0
    for start in range(span.lo, span.hi, _LANES * C.block_n):
        slots, counts, faults, _ = look_up_runs(p, t, rows.kv_head, start + lane * C.block_n, span.hi, C)
        worst = tl.maximum(worst, faults)
        for tile in tl.range(tl.max(tl.where(counts > 0, lane + 1, 0)), num_stages=C.prefetch + 1):
            slot = tl.sum(tl.where(lane == tile, slots, 0)).to(tl.uint32)
            live = key < tl.sum(tl.where(lane == tile, counts, 0))
            page, row = slot // C.rows_per_page, slot % C.rows_per_page + key
            places = starts(p.k, page, row, rows.kv_head), starts(p.v, page, row, rows.kv_head)
            k, k_tail, v = load_pair(places[0], places[1], live, False, C)
            dots = mma(query.main, tl.trans(operand(k, DTYPE)), tl.zeros([C.block_m, C.block_n], tl.float32))
            if C.tail_tile > 0:
                dots = mma(query.tail, tl.trans(operand(k_tail, DTYPE)), dots)
            s, factor = score(dots, scale * query.gain, p.scoring, rows, rows.token, key, None, C)
            state = accumulate(state, tl.where(live[None, :], s, NEG_INF), factor, operand(v, DTYPE))
    return state, tl.max(worst)
