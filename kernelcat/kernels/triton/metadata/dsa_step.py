"""One kernel for the metadata of every kind of DSA step.

Each request ends in some queries: one in decode, a fixed number in verify, a number of its own in draft extend. One
program scans the requests, one scans the queries, and the others share the queries' table rows.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report_if
from kernelcat.kernels.triton.common.scans import (
    INT32_MAX,
    cells,
    first_cursor,
    locate,
    read,
    row_splits,
    saturated,
    token_programs,
    write,
)
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.pages import copy_pages, tile_for
from kernelcat.kernels.triton.metadata.requests import (
    check_request,
    checked_length,
    pages_to_write,
    sound_sizes,
    write_lengths,
)
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_QUERY_TILE = tl.constexpr(256)
_ROLES = {"pool_rows": "req_pool_indices (where seq_lens is not 0)", "lengths": "seq_lens"}
_DECODE = Alarm("attention.fused_dsa_decode_metadata", **_ROLES)
_VERIFY = Alarm("attention.fused_dsa_target_verify_metadata", **_ROLES)
_EXTEND = Alarm("attention.fused_dsa_draft_extend_metadata", **_ROLES, sizes="extend_seq_lens")


@triton.jit
def _find(
    new_lens: Vector, each: tl.tensor, count: tl.tensor, cursor: tl.tuple, first: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Like `locate`; without `new_lens`, every request has `each` queries."""
    if new_lens is None:
        query = first + tl.arange(0, TILE)
        return query // each, query % each, cursor
    else:
        return locate(read, new_lens, count, cursor, first, TILE)


@triton.jit
def _write_query_lengths(
    visible_lens: Vector,
    selected_lens: Vector,
    selected_offsets: Vector,
    context_lens: Table,
    seq_lens: Vector,
    new_lens: Vector,
    each: tl.tensor,
    added: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    topk: tl.tensor,
    alarm: tl.tensor,
) -> None:
    cursor, before = first_cursor(), tl.cast(0, tl.int64)
    for first in range(0, queries + 1, _QUERY_TILE):
        query = first + tl.arange(0, _QUERY_TILE)
        owner, place, cursor = _find(new_lens, each, count, cursor, first, _QUERY_TILE)
        live = query < queries
        owned = live & (owner < count)
        length = tl.where(owned, checked_length(read(seq_lens, owner, owned), added), -1)
        if new_lens is None:
            cached = length - each
        else:
            cached = length - read(new_lens, owner, owned)
        visible = tl.where(length < 0, -1, tl.maximum(cached + place + 1, 0))
        selected = tl.minimum(visible, topk)
        if visible_lens is not None:
            write(visible_lens, query, visible, live)
        if context_lens is not None:
            tl.store(cells(context_lens, owner, place), length, live)
        write(selected_lens, query, selected, live)
        size = tl.maximum(selected, 0)
        write(selected_offsets, query, saturated(before + tl.cumsum(size, 0) - size), query <= queries)
        before += tl.sum(size, 0)
    report_if(alarm, before > INT32_MAX, "lengths")


@triton.jit(do_not_specialize=["each", "added", "count", "queries", "width", "topk", "rows"])
def _dsa_step(
    lengths: Vector,
    offsets: Vector,
    visible_lens: Vector,
    selected_lens: Vector,
    selected_offsets: Vector,
    context_lens: Table,
    slots: Table,
    pages: Table,
    req_to_token: Table,
    pool_rows: Vector,
    seq_lens: Vector,
    new_lens: Vector,
    each: tl.tensor,
    added: tl.tensor,
    count: tl.tensor,
    queries: tl.tensor,
    width: tl.tensor,
    topk: tl.tensor,
    rows: tl.tensor,
    alarm: tl.tensor,
    PAGE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    PAGE_TILE: tl.constexpr,
) -> None:
    # The queries after these requests' belong to nobody.
    sound = count if new_lens is None else sound_sizes(alarm, new_lens, count, queries, True)
    if tl.program_id(0) == 0:
        if tl.program_id(1) == 0:
            _write_query_lengths(
                visible_lens,
                selected_lens,
                selected_offsets,
                context_lens,
                seq_lens,
                new_lens,
                each,
                added,
                sound,
                queries,
                topk,
                alarm,
            )
    elif tl.program_id(0) == 1:
        if tl.program_id(1) == 0:
            write_lengths(alarm, lengths, offsets, seq_lens, count, added, INT32_MAX)
    else:
        cursor = first_cursor()
        for query in range(tl.program_id(0) - 2, queries, tl.num_programs(0) - 2):
            owners, _, cursor = _find(new_lens, each, sound, cursor, query, 1)
            owner = tl.max(owners, 0)
            pool_row = read(pool_rows, owner, owner < sound)
            length = checked_length(read(seq_lens, owner, owner < sound), added)
            bad = check_request(alarm, length, pool_row, rows) | (owner >= sound)
            used = pages_to_write(tl.where(owner < sound, length, -1), width, 1)
            if slots is not None:
                copy_pages(slots, query, 0, req_to_token, pool_row, 0, used, bad, 1, SLOT_TILE)
            if pages is not None:
                live = tl.cdiv(used, PAGE)
                copy_pages(pages, query, 0, req_to_token, pool_row, 0, live, bad, PAGE, PAGE_TILE, LAST_FIRST=True)


def _refresh(
    alarm: Alarm,
    a: dict[str, Any],
    queries: int,
    width: int,
    *,
    each: int = 0,
    added: int = 0,
    new_lens: Tensor | None = None,
) -> None:
    """`a` holds a launcher's arguments. Requests are `added` longer than `seq_lens` says."""
    device, page, queries, width = a["seq_lens"].device, int(a["real_page_size"]), int(queries), int(width)
    slot_tile, page_tile = tile_for(1), tile_for(page)
    programs = token_programs(device, queries, 1)
    tiles = cdiv(width, page * page_tile if a["page_table_1"] is None else slot_tile)
    launch(
        _dsa_step,
        (2 + programs, row_splits(device, programs, tiles)),
        device,
        vector(a["cache_seqlens"]),
        vector(a["cu_seqlens_k"]),
        vector(a.get("seqlens_expanded")),
        vector(a["dsa_cache_seqlens"]),
        vector(a["dsa_cu_seqlens_k"]),
        table(a.get("paged_mqa_ctx_lens_2d")),
        table(a["page_table_1"]),
        table(a["real_page_table"]) if page > 1 else None,
        table(a["req_to_token"]),
        vector(a["req_pool_indices"]),
        vector(a["seq_lens"]),
        vector(new_lens),
        int(each),
        int(added),
        int(a["bs"]),
        queries,
        width,
        int(a["dsa_index_topk"]),
        a["req_to_token"].shape[0],
        alarm.on(device),
        page,
        slot_tile,
        page_tile,
    )


def fused_dsa_decode_metadata(
    seq_lens: Tensor,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    page_table_1: Tensor | None,
    dsa_cache_seqlens: Tensor,
    dsa_cu_seqlens_k: Tensor,
    real_page_table: Tensor | None,
    bs: int,
    max_len: int,
    dsa_index_topk: int,
    real_page_size: int,
) -> None:
    _refresh(_DECODE, locals(), bs, max_len, each=1)


def fused_dsa_target_verify_metadata(
    seq_lens: Tensor,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    page_table_1: Tensor | None,
    seqlens_expanded: Tensor,
    dsa_cache_seqlens: Tensor,
    dsa_cu_seqlens_k: Tensor,
    real_page_table: Tensor | None,
    bs: int,
    max_seqlen_k: int,
    dsa_index_topk: int,
    real_page_size: int,
    next_n: int,
    paged_mqa_ctx_lens_2d: Tensor | None = None,
) -> None:
    _refresh(_VERIFY, locals(), bs * next_n, max_seqlen_k, each=next_n, added=next_n)


def fused_dsa_draft_extend_metadata(
    seq_lens: Tensor,
    extend_seq_lens: Tensor,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    page_table_1: Tensor | None,
    seqlens_expanded: Tensor,
    dsa_cache_seqlens: Tensor,
    dsa_cu_seqlens_k: Tensor,
    real_page_table: Tensor | None,
    bs: int,
    total_len: int,
    max_seqlen_k: int,
    dsa_index_topk: int,
    real_page_size: int,
    max_extend_len: int,
    max_total_len: int,
    static_extend_len: bool = False,
) -> None:
    _refresh(_EXTEND, locals(), total_len, max_seqlen_k, new_lens=extend_seq_lens)
