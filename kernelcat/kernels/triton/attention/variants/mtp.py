"""Causal attention on the core over a paged cache that already holds the queries' own keys."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention.keys import Span, load_pair
from kernelcat.kernels.triton.attention.masks import Mask
from kernelcat.kernels.triton.attention.plan import Dims, destination, heads, plan_for
from kernelcat.kernels.triton.attention.queries import Heads, Rows, for_keys, load_query, row_starts
from kernelcat.kernels.triton.attention.scores import Scoring
from kernelcat.kernels.triton.attention.softmax import State, empty_state, scale_values
from kernelcat.kernels.triton.attention.sweep import sweep
from kernelcat.kernels.triton.attention.variants.scalars import stride_of, table_rows, times
from kernelcat.kernels.triton.attention.variants.tile_rules import halved_if_wide
from kernelcat.kernels.triton.fp8 import storage
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.replay import replayable

# In tiles. A part's result, fp32 for every draft and head, weighs as much as several tiles of fp8 keys.
_SHORTEST_PART = 8


class Pages(NamedTuple):
    """`k` and `v` describe page 0. `table` lists each request's pages, and its stride is encoded by `varying`."""

    k: Heads
    k_page_stride: tl.tensor
    v: Heads
    v_page_stride: tl.tensor
    table: tl.tensor
    table_stride: tl.tensor


class Paged(NamedTuple):
    """`lengths` counts each request's keys, and its queries are the last of them. The descales may be None."""

    q: Heads
    q_offsets: tl.tensor
    lengths: tl.tensor
    pages: Pages
    scale: tl.tensor
    k_descale: tl.tensor
    v_descale: tl.tensor


@triton.jit
def _read_pages(
    pages: Pages, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    entries = pages.table + span.origin + j // C.page
    page = (tl.load(entries) if inside is None else tl.load(entries, inside, 0)).to(tl.int32)
    k_starts = row_starts(pages.k, j % C.page, kv_head) + page.to(tl.int64) * pages.k_page_stride
    v_starts = row_starts(pages.v, j % C.page, kv_head) + page.to(tl.int64) * pages.v_page_stride
    k, k_tail, v = load_pair(k_starts, v_starts, inside, False, C)
    return k, k_tail, v, j < span.hi


@triton.jit
def _counts(p: Paged, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request's first row of queries, their number, and the number of its keys."""
    first_row = tl.load(p.q_offsets + request, live, 0).to(tl.int32)
    tokens = tl.load(p.q_offsets + request + 1, live, 0).to(tl.int32) - first_row
    return first_row, tokens, tl.load(p.lengths + request, live, 0).to(tl.int32)


@triton.jit
def sizes(p: Paged, request: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    first_row, tokens, length = _counts(p, request, live)
    return first_row, tokens, tl.cdiv(length, C.keys)


@triton.jit
def body(
    p: Paged, request: tl.tensor, rows: Rows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    _, tokens, length = _counts(p, request, request >= 0)
    query = for_keys(load_query(p.q, rows, C), p.pages.k.base.dtype.element_ty)
    origin = request * stride_of(p.pages.table_stride)
    span = Span(origin, 0, first_tile * C.keys, tl.minimum(last_tile * C.keys, length))
    mask, scale = Mask(length - tokens, None, None), times(p.scale, p.k_descale)
    state = sweep(empty_state(C), query, rows, p.pages, span, mask, scale, Scoring(), _read_pages, 2, True, C)
    return scale_values(state, times(1.0, p.v_descale))


def _paged(cache: Tensor) -> tuple[Heads, int]:
    page_stride, row_stride, head_stride, _ = cache.stride()
    return Heads(storage(cache, gpu_of(cache.device)), row_stride, head_stride), page_stride


def _launcher(split: bool) -> Callable[..., Tensor]:
    @replayable
    def mtp(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        cu_seqlens_q: Tensor,
        seqused_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        softmax_scale: float,
        block_table: Tensor,
        k_descale: Tensor | None,
        v_descale: Tensor | None,
    ) -> Tensor:
        (tokens, query_heads, head_dim), (_, page, kv_heads, v_dim) = q.shape, v.shape
        batch, scale = seqused_k.numel(), float(softmax_scale)
        pages = Pages(*_paged(k), *_paged(v), *table_rows(block_table))
        problem = Paged(heads(q), cu_seqlens_q.contiguous(), seqused_k.contiguous(), pages, scale, k_descale, v_descale)
        dims = Dims(query_heads, kv_heads, head_dim, v_dim, q.itemsize, k.itemsize)
        positive = scale > 0 and k_descale is None
        plan = plan_for(
            q.device,
            dims,
            sys.modules[__name__],
            positive_scale=positive,
            key_tile=halved_if_wide,
            shortest_part=_SHORTEST_PART,
            page=page,
        )
        if split:
            keys = batch * min(int(max_seqlen_k), block_table.shape[1] * page)
            plan.run(problem, destination(out), batch, tokens, int(max_seqlen_q), keys)
        else:
            plan.run_unsplit(problem, destination(out), batch, tokens)
        return out

    return mtp


mtp = _launcher(split=True)
mtp_unsplit = _launcher(split=False)
