"""A call as the kernels receive it, and what they read from it of a request: its queries, its keys, and their places.

Whatever the call does not use is None, and is then compiled out. Numbers that follow the batch are encoded, so that
they cause no compilation (see `common.tensors`); their names end in `_code`. Nothing here assumes a layout.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.faults import Guard, bad_offsets, confined, stray
from kernelcat.kernels.triton.attention.core.layout import QueryRows, entries
from kernelcat.kernels.triton.attention.core.mask import MaskRule, load_bounds, rounded_down
from kernelcat.kernels.triton.common.checks import fault_if, first_of, nan_if, outside, report_if
from kernelcat.kernels.triton.common.tensors import View, count_of, starts, stride_of


class PagedConstants(NamedTuple):
    """This source's own part of `C`."""

    page: int | None  # rows in a page of the cache, if there is one
    blocks: tuple[int, ...] | None = None  # the fields of `mask.Blocks`
    extras: tuple[bool, ...] = ()  # what takes shared memory, so that it does not shrink other calls' tiles
    scale_alignment: int = 1  # of a row of NVFP4 block scales
    rotary: int = 0  # how many features a position shift rotates
    neox: bool = False
    rotated_in_fp16: bool = False


class Extents(NamedTuple):
    """Each request's rows of queries or of keys.

    Packed, they lie between its `offsets`. Padded, they are its page of `rows_code` rows, or the `(start, end)` in it
    that `ranges` gives. In a paged cache, they are the first `lengths` of its pages. `size_code` is the most that an
    offset or a length can be.
    """

    offsets: tl.tensor = None
    rows_code: tl.tensor = None
    ranges: tl.tensor = None
    lengths: tl.tensor = None
    size_code: tl.tensor = None


class Paging(NamedTuple):
    """The block tables, of `pages_code` pages of `C.page` rows, and the beams' choices of their `tables_code` rows.

    A cyclic cache has `fixed` slots that stay in place, and then a `ring` of others.
    """

    tables: tl.tensor = None
    table_stride_code: tl.tensor = None
    pages_code: tl.tensor = None
    beams: tl.tensor = None
    beam_stride_code: tl.tensor = None
    tables_code: tl.tensor = None
    fixed: tl.tensor = None
    ring: tl.tensor = None


class Factor(NamedTuple):
    """A scale on the device: a number for each head, or with a `stride` of 0 one for all.

    With a `request_code`, that is the stride from one request's numbers to the next one's.
    """

    base: tl.tensor = None
    stride: tl.tensor = None
    request_code: tl.tensor = None


class Scales(NamedTuple):
    """The host's scales are multiplied into one for the `dots`, and one for the `sums` of values.

    The queries' factor goes by query head as `q`, or by KV head as `grouped_q`.
    """

    dots: tl.tensor
    sums: tl.tensor
    q: Factor = Factor()
    k: Factor = Factor()
    v: Factor = Factor()
    grouped_q: Factor = Factor()


class PairTable(NamedTuple):
    """A tensor `[requests, heads, queries, keys]`, with strides in elements. Dense keys have no `key_code`."""

    base: tl.tensor = None
    request_code: tl.tensor = None
    head_code: tl.tensor = None
    query_code: tl.tensor = None
    key_code: tl.tensor = None
    columns_code: tl.tensor = None


class PagedProblem(NamedTuple):
    """`scoring` is the core's `Scoring`, less the table `bias`. There are `sink_tokens` only with a `window`.

    `offsets`, `tree` and `bounds` are dense, with a row for each row of queries. `k_scales` and `v_scales` are the
    block scales of NVFP4, and `cos_sin` is the position shift's table, of `angles_code` rows. `slopes_code` is the
    stride between the ALiBi slopes of two requests.

    With `qv`, that is `q` here and the values are `k`, and the op's q and k are their tails.
    """

    guard: Guard
    q: View
    k: View
    v: View
    queries: Extents
    keys: Extents
    paging: Paging
    scales: Scales
    scoring: tl.tuple
    window: tl.tensor = None
    rule: MaskRule = MaskRule()
    sink_tokens: tl.tensor = None
    offsets: tl.tensor = None
    tree: tl.tensor = None
    tree_words_code: tl.tensor = None
    mask: PairTable = PairTable()
    bias: PairTable = PairTable()
    k_scales: View | None = None
    v_scales: View | None = None
    cos_sin: View | None = None
    angles_code: tl.tensor = None
    bounds: tl.tensor = None
    slopes_code: tl.tensor = None
    q_tail: View | None = None
    k_tail: View | None = None


class PagedRequest(NamedTuple):
    """Request `number` has `tokens` queries from `first_row`, and `length` keys.

    Rows of queries count through the whole batch, padding included. Without a paged cache, key 0 is in row `origin`.
    """

    number: tl.tensor
    first_row: tl.tensor
    tokens: tl.tensor
    origin: tl.tensor
    length: tl.tensor


@triton.jit
def extent(extents: Extents, request: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The request's first row in its page, and its number of rows, which is 0 where `live` is false."""
    if extents.lengths is not None:
        return request * 0, tl.load(extents.lengths + request, live, 0).to(tl.int32)
    elif extents.offsets is not None:
        first = tl.load(extents.offsets + request, live, 0).to(tl.int32)
        return first, tl.load(extents.offsets + request + 1, live, 0).to(tl.int32) - first
    elif extents.ranges is not None:
        first = tl.load(extents.ranges + 2 * request, live, 0).to(tl.int32)
        return first, tl.load(extents.ranges + 2 * request + 1, live, 0).to(tl.int32) - first
    else:
        return request * 0, tl.where(live, count_of(extents.rows_code), 0)


@triton.jit
def request_at(p: PagedProblem, request: tl.tensor, live: tl.tensor) -> PagedRequest:
    """For one request or a vector of them. Where `live` is false, nothing is read."""
    first_row, tokens = extent(p.queries, request, live)
    if p.queries.rows_code is not None:
        first_row += request * count_of(p.queries.rows_code)
    origin, length = extent(p.keys, request, live)
    return PagedRequest(request, first_row, tokens, origin, length)


@triton.jit
def needed_keys(p: PagedProblem, r: PagedRequest, sound: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`(sinks, oldest, end)`: no query sees the keys between the first two or from the last on, which may be freed.

    The bounds of a decode count here, so that its visible keys are what is split evenly.
    """
    first = tl.maximum(r.length - r.tokens, 0)
    sinks, oldest, end = first * 0, first * 0, r.length
    if p.window is not None:
        oldest = tl.maximum(first - p.window, 0)
    if p.rule.chunk is not None:
        oldest = tl.maximum(oldest, rounded_down(first, p.rule.chunk))
    if p.sink_tokens is not None:
        sinks = tl.minimum(p.sink_tokens, first if p.offsets is not None or p.tree is not None else r.length)
    oldest = tl.maximum(oldest, sinks)
    if p.bounds is not None:
        own = load_bounds(p.bounds, r.first_row.to(tl.int64), sound & (r.tokens == 1))
        oldest = tl.minimum(tl.maximum(oldest, own[0]), end)
        end = tl.where(r.tokens == 1, tl.maximum(tl.minimum(end, own[1]), oldest), end)
    return sinks, oldest, end


@triton.jit
def evicted(p: PagedProblem, r: PagedRequest) -> tl.tensor:
    """How many tokens lie between the sink tokens and the window of the request's first query."""
    if p.window is None:
        return r.length * 0
    else:
        beyond = tl.maximum(r.length - r.tokens - p.window, 0)
        return beyond if p.sink_tokens is None else tl.maximum(beyond - p.sink_tokens, 0)


@triton.jit
def bad_extent(extents: Extents, request: tl.tensor, batch: tl.tensor, FROM_ZERO: tl.constexpr) -> tl.tensor:
    live = request < batch
    if extents.lengths is not None:
        return outside(tl.load(extents.lengths + request, live, 0), count_of(extents.size_code) + 1)
    elif extents.offsets is not None:
        bad = bad_offsets(extents.offsets, request, batch, count_of(extents.size_code))
        if FROM_ZERO:
            bad |= (request == 0) & (tl.load(extents.offsets + request, live, 0) != 0)
        return bad
    elif extents.ranges is not None:
        first, end = tl.load(extents.ranges + 2 * request, live, 0), tl.load(extents.ranges + 2 * request + 1, live, 0)
        return outside(end, count_of(extents.rows_code) + 1) | (first < 0) | (first > end)
    else:
        return request < 0


@triton.jit
def key_fault(p: PagedProblem, r: PagedRequest, batch: tl.tensor) -> tl.tensor:
    """The fault of a request's number of keys, which its tables must cover."""
    fault = fault_if(bad_extent(p.keys, r.number, batch, True), "lengths")
    if p.mask.base is not None:
        fault = first_of(fault, fault_if(r.length > count_of(p.mask.columns_code), "custom_mask"))
    if p.bias.base is not None:
        fault = first_of(fault, fault_if(r.length > count_of(p.bias.columns_code), "relative_bias"))
    if p.cos_sin is not None:
        fault = first_of(fault, fault_if(r.length - evicted(p, r) > count_of(p.angles_code), "shift_cos_sin"))
    if p.offsets is not None:
        fault = first_of(fault, fault_if((r.length > 0) & (r.length < r.tokens), "position_offsets"))
    return fault


@triton.jit
def key_places(p: PagedProblem, r: PagedRequest, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The page and the row of the keys `j`, and their beams' faults. Nothing is read for those not `inside`.

    The page is as the table has it, so that it can be fetched ahead of its use. `within_cache` makes it safe, and
    `page_faults` judges it.
    """
    paging, faults = p.paging, j * 0
    if paging.tables is None:
        return (r.number if p.keys.offsets is None else 0 * r.number), r.origin + j, faults
    else:
        owner, slot = r.number, j
        if paging.ring is not None:
            slot = tl.where(j < paging.fixed, j, paging.fixed + (j - paging.fixed) % paging.ring)
        if paging.beams is not None:
            beam = entries(paging.beams + r.number * stride_of(paging.beam_stride_code) + slot, inside)
            owner, faults = confined(beam, paging.tables_code), stray(beam, paging.tables_code, "cache_indirection")
        # Unsigned, a division by a power of two is one shift.
        column, row = (slot.to(tl.uint32) // C.page).to(tl.int32), (slot.to(tl.uint32) % C.page).to(tl.int32)
        page = entries(paging.tables + owner * stride_of(paging.table_stride_code) + column, inside)
        return page, row, faults


@triton.jit
def within_cache(p: PagedProblem, page: tl.tensor) -> tl.tensor:
    return page if p.paging.tables is None else confined(page, p.paging.pages_code)


@triton.jit
def page_faults(p: PagedProblem, page: tl.tensor, beam_faults: tl.tensor) -> tl.tensor:
    if p.paging.tables is None:
        return beam_faults
    else:
        return first_of(beam_faults, stray(page, p.paging.pages_code, "pages"))


@triton.jit
def token_starts(view: View, rows_code: tl.tensor, q_row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`starts` for a tensor with a row for each query. `rows_code` is that of the queries' `Extents`."""
    if rows_code is None:
        return starts(view, None, q_row, head)
    else:
        row, count = q_row.to(tl.int32), count_of(rows_code)
        return starts(view, row // count, row % count, head)


@triton.jit
def query_starts(p: PagedProblem, rows: QueryRows) -> tl.tensor:
    return token_starts(p.q, p.queries.rows_code, rows.q_row, rows.head)


@triton.jit
def query_tails(p: PagedProblem, rows: QueryRows) -> tl.tensor:
    return token_starts(p.q_tail, p.queries.rows_code, rows.q_row, rows.head)


@triton.jit
def scaled(value: tl.tensor, factor: Factor, head: tl.tensor, request: tl.tensor = None) -> tl.tensor:
    if factor.base is None:
        return value
    else:
        own = factor.base if factor.request_code is None else factor.base + request * stride_of(factor.request_code)
        return value * tl.load(own + tl.cast(head, tl.int64) * factor.stride).to(tl.float32)


@triton.jit
def _scaled_dots(
    p: PagedProblem, dots: tl.tensor, factor: Factor, at: tl.tuple, ROLE: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The host takes a scale on the device to be positive, and compiles a softmax that relies on it."""
    if factor.base is None:
        return dots
    else:
        number = scaled(1.0, factor, at[0], at[1])
        if C.positive_scale:
            report_if(p.guard.alarm, number < 0, ROLE)
            number = nan_if(number < 0, number)
        return dots * number


@triton.jit
def scales_of(p: PagedProblem, rows: QueryRows, request: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies the dot products, a number or one for each row, and what multiplies the values."""
    dots = _scaled_dots(p, p.scales.dots, p.scales.k, (rows.kv_head, request), "k_scale", C)
    dots = _scaled_dots(p, dots, p.scales.grouped_q, (rows.kv_head, request), "q_scale", C)
    dots = _scaled_dots(p, dots, p.scales.q, (rows.head, request), "q_scale", C)
    return dots, scaled(p.scales.sums, p.scales.v, rows.kv_head, request)
