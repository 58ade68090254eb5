"""A call, as the kernels receive it. Whatever the call does not use is None, and is then compiled out.

Triton specialises every integer in a tuple on being 1 and on being a multiple of 16. So the numbers that follow the
batch are encoded by `varying`; their names end in `_code`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.guards import Guard


class View(NamedTuple):
    """A tensor `[pages, rows, heads, width]` whose last axis is dense.

    A padded batch has a page for each request, and a packed one a single page. The strides are in bytes, so that what
    Triton specialises on is the alignment that wide loads need: a width of 72 then does as well as one of 64.
    """

    base: tl.tensor
    page_bytes: tl.tensor
    row_bytes: tl.tensor
    head_bytes: tl.tensor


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


class Grid(NamedTuple):
    """A tensor `[requests, heads, queries, keys]`, with strides in elements. Dense keys have no `key_code`."""

    base: tl.tensor = None
    request_code: tl.tensor = None
    head_code: tl.tensor = None
    query_code: tl.tensor = None
    key_code: tl.tensor = None
    columns_code: tl.tensor = None


class Problem(NamedTuple):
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
    chunk: tl.tensor = None
    sink_tokens: tl.tensor = None
    offsets: tl.tensor = None
    tree: tl.tensor = None
    tree_words_code: tl.tensor = None
    mask: Grid = Grid()
    bias: Grid = Grid()
    k_scales: View | None = None
    v_scales: View | None = None
    cos_sin: View | None = None
    angles_code: tl.tensor = None
    window_right: tl.tensor = None
    bounds: tl.tensor = None
    slopes_code: tl.tensor = None
    q_tail: View | None = None
    k_tail: View | None = None


@triton.jit
def _times(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """In 64 bits. Of two unsigned words that is one instruction; of signed ones, widened outside a loop, it is four."""
    if index.dtype == tl.int32:
        index = index.to(tl.uint32)
    if stride.dtype == tl.int32:
        stride = stride.to(tl.uint32)
    return index.to(tl.int64) * stride.to(tl.int64)


@triton.jit
def starts(view: View, page: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the rows' first elements. `page` may be None for page 0."""
    first = view.base.to(tl.pointer_type(tl.int8)) + _times(head, view.head_bytes) + _times(row, view.row_bytes)
    if page is not None:
        first += _times(page, view.page_bytes)
    return first.to(view.base.dtype)
