"""A call of `sparse_attention` as its kernels receive it, and the way from an entry of a list to a row of the cache.

To the attention core, each row of queries is a request of one token, whose keys are those that its list names. The
program finds the row's real request by itself, and checks that request's offsets and length then. Nothing here assumes
a layout, so the portable and the Gluon kernels share it.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import Guard, Sizes, bad_offsets, too_long
from kernelcat.kernels.triton.attention.core.layout import QueryRows, row_starts
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.paged.problem import Scales
from kernelcat.kernels.triton.common.checks import fault_if, first_of, outside, unsigned
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.offsets import UNTANGLED, first_tangled
from kernelcat.kernels.triton.common.scans import owner_in
from kernelcat.kernels.triton.common.tensors import Heads, Vector, View, count_of, stride_of
from kernelcat.kernels.triton.sparse.common import tiles_for


class SparseConstants(NamedTuple):
    """This source's own part of `C`."""

    rows_per_page: int
    gapless_pages: bool  # the rows of all pages are evenly spaced
    keys_per_entry: int
    hides_later_keys: bool
    row_bytes: int  # of FlashMLA's fp8 rows, or 0 for plain caches
    aligned_words: bool  # all pages of fp8 rows begin at multiples of 8 bytes
    aligned_rows: bool  # they and the queries begin at multiples of 16 bytes
    native_e4m3: bool
    reads_pairs: bool  # e4m3 latents are read two elements at a time (see `pairs`)


class Requests(NamedTuple):
    """`room_code` is the most keys that a request can have, in a cache of `pages_code` pages."""

    offsets: tl.tensor
    lengths: tl.tensor
    batch_code: tl.tensor
    room_code: tl.tensor
    tables: tl.tensor
    table_stride_code: tl.tensor
    pages_code: tl.tensor


class Lists(NamedTuple):
    """Dense lists of `entries_code` entries. `counts` may be None. `slots` is scratch for their keys, if needed."""

    base: tl.tensor
    row_code: tl.tensor
    head_code: tl.tensor
    entries_code: tl.tensor
    counts: tl.tensor
    slots: tl.tensor = None
    slots_row_code: tl.tensor = None
    slots_head_code: tl.tensor = None


class SparseProblem(NamedTuple):
    guard: Guard
    q: Heads
    k: View
    v: View
    requests: Requests
    lists: Lists
    scales: Scales
    scoring: Scoring = Scoring()


class Token(NamedTuple):
    """Row `number` of the queries belongs to `request`, which has `length` keys. Its own is before `causal_end`.

    The length is 0 for a row of padding, and if the request has a `fault`. `prefix` and `tokens` are only there because
    the Hopper kernel reads them of any request.
    """

    number: tl.tensor
    request: tl.tensor
    length: tl.tensor
    causal_end: tl.tensor
    fault: tl.tensor
    prefix: tl.tensor
    tokens: tl.tensor


@triton.jit
def listed_keys(p: SparseProblem, row: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tl.tensor:
    entries = row * 0 + count_of(p.lists.entries_code)
    if p.lists.counts is not None:
        entries = tl.minimum(tl.maximum(tl.load(p.lists.counts + row, live, 0), 0), entries).to(tl.int32)
    return entries * C.keys_per_entry


@triton.jit
def sizes(p: SparseProblem, row: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> Sizes:
    return Sizes(row, (row < rows).to(tl.int32), tiles_for(listed_keys(p, row, row < rows, C), C), row * 0, row < 0)


@triton.jit
def first_tangled_row(p: SparseProblem, rows: tl.tensor, scan: tl.tensor) -> tl.tensor:
    """Among tangled offsets `token_at` cannot find any row's request. After one bad offset, padding is in doubt."""
    offsets, batch = p.requests.offsets, count_of(p.requests.batch_code)
    first = first_tangled(offsets, 1, batch, scan)
    if first != UNTANGLED:
        first = tl.where(first < batch, 0, tl.minimum(unsigned(tl.load(offsets + batch)), unsigned(rows)).to(tl.int32))
    return first


@triton.jit
def token_at(p: SparseProblem, row: tl.tensor) -> Token:
    """A row of padding goes with the last request, whose end may be what is wrong."""
    r, batch = p.requests, count_of(p.requests.batch_code)
    # This guess is right for a batch of decodes, and for a single prompt.
    request = tl.minimum(row, batch - 1)
    first, end = tl.load(r.offsets + request), tl.load(r.offsets + request + 1)
    if (first > row) | ((end <= row) & (request < batch - 1)):
        request = owner_in(Vector(r.offsets, 1), batch, row).to(tl.int32)
        first, end = tl.load(r.offsets + request), tl.load(r.offsets + request + 1)
    length = tl.load(r.lengths + request)
    lost = bad_offsets(r.offsets, request, batch, count_of(p.guard.rows_code)) | ((request == 0) & (first != 0))
    fault = first_of(
        too_long(p.guard, (end - first).to(tl.int32)), fault_if(outside(length, count_of(r.room_code) + 1), "lengths")
    )
    fault = first_of(fault_if(lost, "q_offsets"), tl.where(row < end, fault, 0))
    length = tl.where((fault == 0) & (row < end), length, 0).to(tl.int32)
    return Token(row, request, length, length - (end - 1 - row).to(tl.int32), fault, row * 0, row * 0 + 1)


@triton.jit
def list_entries(
    p: SparseProblem, t: Token, kv_head: tl.tensor, j: tl.tensor, end: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The entries that name the token's keys number `j`, and fillers from `end` on."""
    own = p.lists.base + (t.number * stride_of(p.lists.row_code) + kv_head * stride_of(p.lists.head_code))
    return tl.load(own + (j.to(tl.uint32) // C.keys_per_entry).to(tl.int32), j < end, -1)


@triton.jit
def positions_of(t: Token, entries: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The positions of the keys `j`, with -1 for those that the token does not see, and the faults of their entries."""
    blocks = tl.cdiv(t.length, C.keys_per_entry)
    position = entries.to(tl.int32) * C.keys_per_entry + (j.to(tl.uint32) % C.keys_per_entry).to(tl.int32)
    seen = ~outside(entries, blocks) & (position < (t.causal_end if C.hides_later_keys else t.length))
    return tl.where(seen, position, -1), fault_if((entries >= blocks) & (blocks > 0), "indices")


@triton.jit
def table_entries(p: SparseProblem, t: Token, position: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The pages of these positions as the table has them, or 0 for the position -1, and the rows in them."""
    own, place = p.requests.tables + t.request * stride_of(p.requests.table_stride_code), position.to(tl.uint32)
    page = tl.load(own + (place // C.rows_per_page).to(tl.int32), position >= 0, 0)
    return page, (place % C.rows_per_page).to(tl.int32)


@triton.jit
def is_stray(p: SparseProblem, position: tl.tensor, page: tl.tensor) -> tl.tensor:
    return (position >= 0) & outside(page, count_of(p.requests.pages_code))


class Rows(NamedTuple):
    """Takes the place of `Output.o`. It begins as `Heads`, and has the `Requests`' offsets to tell padding by."""

    base: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor
    offsets: tl.tensor
    batch_code: tl.tensor


@triton.jit
def store(
    output: Output, rows: QueryRows, column: tl.tensor, values: tl.tensor, lse: tl.tensor, C: tl.constexpr
) -> None:
    """The core's `store`, except that a row of padding has no sink in its LSE."""
    starts = row_starts(output.o, rows.q_row, rows.head)
    tl.store(starts[:, None] + column[None, :], values, rows.live[:, None] & (column < C.v_width)[None, :])
    store_lse(output, rows, lse)


@triton.jit
def store_lse(output: Output, rows: QueryRows, lse: tl.tensor) -> None:
    if output.lse is not None:
        if output.sinks is not None:
            owned = rows.q_row < tl.load(output.o.offsets + count_of(output.o.batch_code))
            lse = tl.where(owned | (lse != lse), lse, NEG_INF)
        lses = Heads(output.lse, output.lse_row_stride, output.lse_head_stride)
        tl.store(row_starts(lses, rows.q_row, rows.head), lse, rows.live)
