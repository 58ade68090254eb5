"""Loading queries, keys and values in the form in which they are multiplied: NVFP4 decoded, and shifts turned."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.faults import confined
from kernelcat.kernels.triton.attention.core.layout import (
    Query,
    QueryRows,
    Span,
    for_keys,
    in_fp16,
    load_pair,
    load_rows,
    load_split,
)
from kernelcat.kernels.triton.attention.paged.problem import (
    PagedProblem,
    PagedRequest,
    evicted,
    key_places,
    page_faults,
    query_starts,
    query_tails,
    within_cache,
)
from kernelcat.kernels.triton.common import nvfp4
from kernelcat.kernels.triton.common.assembly import untraced
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.tensors import View, starts
from kernelcat.kernels.triton.rope.rotation import rotate

# Turned, the largest e5m2 numbers would not fit fp16.
_HEADROOM = tl.constexpr(2.0)


@triton.jit
def _scale_starts(view: View, page: tl.tensor, row: tl.tensor, head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A row of block scales is too short for Triton to learn its alignment, without which it is not loaded ahead."""
    UNIT: tl.constexpr = C.scale_alignment
    known = View(
        view.base, view.page_bytes // UNIT * UNIT, view.row_bytes // UNIT * UNIT, view.head_bytes // UNIT * UNIT
    )
    return starts(known, page, row, head)


@triton.jit
def _load_nvfp4(
    codes: tl.tensor, scales: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    pairs = load_rows(codes + FIRST // 2, live, WIDTH // 2, PADDED // 2)
    blocks = load_rows(scales + FIRST // nvfp4.BLOCK, live, WIDTH // nvfp4.BLOCK, PADDED // nvfp4.BLOCK)
    return nvfp4.decode(pairs, blocks)


@triton.jit
def _gather(rows: tl.tensor, scales: tl.tensor, column: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Any columns of the rows, in fp32. With block `scales`, the rows are NVFP4."""
    if scales is None:
        return widen(tl.load(rows[:, None] + column, wanted, 0.0), tl.float32)
    else:
        code = tl.load(rows[:, None] + column // 2, wanted, 0) >> (column % 2 * 4)
        return nvfp4.e2m1(code) * widen(tl.load(scales[:, None] + column // nvfp4.BLOCK, wanted, 0.0), tl.float32)


@triton.jit
def _rotated(
    x: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """RoPE on `x`, which holds the columns of `rows` from `FIRST` on. `angles` points at each row's cosines."""
    x = widen(x, tl.float32)
    if C.rotary > FIRST:
        HALF: tl.constexpr = C.rotary // 2
        column = FIRST + tl.arange(0, x.shape[1])[None, :]
        wanted = live[:, None] & (column < C.rotary)
        if C.neox:
            # A feature's partner may lie in the other part of the row, so it is read again.
            lane, triggers_next, partner = (
                column % HALF,
                column < HALF,
                _gather(rows, scales, (column + HALF) % C.rotary, wanted),
            )
        else:
            even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
            lane, triggers_next, partner = (
                column // 2,
                column % 2 == 0,
                untraced(tl.reshape(tl.join(odd, even), x.shape)),
            )
        cos, sin = _gather(angles, None, lane, wanted), _gather(angles, None, HALF + lane, wanted)
        x = tl.where(column < C.rotary, rotate(x, tl.where(triggers_next, partner, -partner), cos, sin)[0], x)
    return x


@triton.jit
def _shifted(
    p: PagedProblem,
    parts: tl.tuple,
    rows: tl.tensor,
    scales: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The main part and the tail of `rows`, turned by `position`, in fp32."""
    angles = starts(p.cos_sin, None, confined(tl.maximum(position, 0), p.angles_code), position * 0)
    main = _rotated(parts[0], rows, scales, angles, live, 0, C)
    if C.tail_tile > 0:
        return main, _rotated(parts[1], rows, scales, angles, live, C.main_width, C)
    else:
        return main, main


@triton.jit
def load_queries(p: PagedProblem, r: PagedRequest, rows: QueryRows, at_sinks: tl.tensor, C: tl.constexpr) -> Query:
    """Under a shift, the queries that meet the sink tokens stand elsewhere than those that meet the other keys."""
    pointers, gain = query_starts(p, rows), tl.full([C.block_m], 1.0, tl.float32)
    main, tail = load_split(pointers, rows.live, C, None if p.q_tail is None else query_tails(p, rows))
    KEY_TYPE: tl.constexpr = p.k.base.dtype.element_ty
    if p.cos_sin is not None:
        q_pos = r.length - r.tokens + rows.token
        turn = q_pos - evicted(p, r)
        if at_sinks is not None:
            turn = tl.where(at_sinks, tl.minimum(q_pos - p.sink_tokens, p.window) + p.sink_tokens, turn)
        main, tail = _shifted(p, (main, tail), pointers, None, turn, rows.live, C)
        if C.rotated_in_fp16:
            return in_fp16(Query(main, tail, gain * _HEADROOM))
        else:
            return Query(main.to(pointers.dtype.element_ty), tail.to(pointers.dtype.element_ty), gain)
    elif main.dtype == tl.uint8 or (main.dtype.is_fp8() and main.dtype != KEY_TYPE):
        # The card has no e4m3, or the cache is e5m2. fp16 holds both exactly.
        return Query(widen(main, tl.float16), widen(tail, tl.float16), gain)
    else:
        return for_keys(Query(main, tail, gain), KEY_TYPE)


@triton.jit
def read(keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The core's reader, for `keys = (problem, request, how far a shift moves the keys back)`."""
    p, r, moved = keys
    present = j < span.hi if inside is None else inside
    listed, row, faults = key_places(p, r, j, inside, C)
    page = within_cache(p, listed)
    k_rows, v_rows = starts(p.k, page, row, kv_head), starts(p.v, page, row, kv_head)
    k_scales = None if p.k_scales is None else _scale_starts(p.k_scales, page, row, kv_head, C)
    if p.k_scales is None:
        tails = None if p.k_tail is None else starts(p.k_tail, page, row, kv_head)
        k, k_tail, v = load_pair(k_rows, v_rows, inside, C.shared_kv, C, tails)
    else:
        k = _load_nvfp4(k_rows, k_scales, inside, 0, C.main_width, C.main_tile)
        k_tail = (
            _load_nvfp4(k_rows, k_scales, inside, C.main_width, C.tail_width, C.tail_tile) if C.tail_tile > 0 else k
        )
        v = (
            k
            if C.shared_kv
            else _load_nvfp4(v_rows, _scale_starts(p.v_scales, page, row, kv_head, C), inside, 0, C.v_width, C.v_tile)
        )
    if p.cos_sin is not None:
        kv_pos, cached = j, r.length - r.tokens
        if p.offsets is not None:
            offset = tl.load(p.offsets + r.first_row + (j - cached), present & (j >= cached), 0).to(tl.int32)
            kv_pos = tl.where(j >= cached, cached + offset, j)
        k, k_tail = _shifted(p, (k, k_tail), k_rows, k_scales, kv_pos - moved, present, C)
        if C.rotated_in_fp16:
            k, k_tail = k * (1 / _HEADROOM), k_tail * (1 / _HEADROOM)
    return k, k_tail, v, present, page_faults(p, listed, faults)
