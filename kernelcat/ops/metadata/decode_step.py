"""attention.normal_decode_set_metadata: the lengths and page tables of a paged decode step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX, check_mapped, check_pool_rows, check_sizes
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import overwrite, page_starts, scan, take
from kernelcat.registry.op import Arguments, Feature

_MAPPING = "token_to_kv_pool.full_to_swa_index_mapping"


def normal_decode_set_metadata(
    cache_seqlens_int32: Tensor,
    cu_seqlens_k: Tensor,
    page_table: Tensor,
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    max_seq_pages: int,
    seq_lens: Tensor,
    seq_len_delta: int,
    page_size: int,
    swa_page_table: Tensor | None = None,
    token_to_kv_pool: Any = None,
    skip_page_table: bool = False,
) -> None:
    """Refresh the lengths and page tables of a decode step in place.

    With `L = seq_lens + seq_len_delta`, `cache_seqlens_int32` `[bs]` gets `L` and `cu_seqlens_k` `[bs + 1]` its scan.
    Unless `skip_page_table`, row `b` of `page_table` gets the pages of the first `L[b]` slots in
    `req_to_token[req_pool_indices[b]]`, at most `max_seq_pages` of them; later columns are untouched. If both
    `swa_page_table` and `token_to_kv_pool` are given, that table gets the pages of the same slots as mapped by
    `token_to_kv_pool.full_to_swa_index_mapping`, where -1 stays -1. As in SGLang, a `swa_page_table` without the pool
    is left as it is, for the caller to fill.
    """
    lengths = seq_lens.long() + seq_len_delta
    cache_seqlens_int32.copy_(lengths)
    cu_seqlens_k[: len(lengths) + 1] = scan(lengths)
    if skip_page_table:
        return
    slots, live = page_starts(req_to_token, req_pool_indices, lengths, page_size, max_seq_pages)
    overwrite(page_table, slots // page_size, live)
    if swa_page_table is not None and token_to_kv_pool is not None:
        mapped = take(token_to_kv_pool.full_to_swa_index_mapping, slots, live=live & (slots >= 0), other=-1)
        overwrite(swa_page_table, mapped // page_size, live)


def _maps_slots(a: Arguments) -> bool:
    return a.swa_page_table is not None and a.token_to_kv_pool is not None and not a.skip_page_table


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("cache_seqlens_int32", "bs", torch.int32, written=True)
    c.tensor("cu_seqlens_k", ">=bs+1", torch.int32, written=True)
    c.tensor("seq_lens", "bs", INDICES)
    c.integer("seq_len_delta", -INT32_MAX, INT32_MAX)
    c.flags("skip_page_table")
    if arguments.skip_page_table:
        return
    c["max_seq_pages"] = c.integer("max_seq_pages", 0)
    c.integer("page_size", 1)
    c.tensor("page_table", ">=bs >=max_seq_pages", torch.int32, written=True)
    c.tensor("req_to_token", "_ _", INDICES)
    c.tensor("req_pool_indices", "bs", INDICES)
    if _maps_slots(arguments):
        c.tensor("swa_page_table", ">=bs >=max_seq_pages", torch.int32, written=True)
        c.tensor(_MAPPING, "_", INDICES)


def _check_values(a: Arguments) -> None:
    check_sizes("seq_lens", a.seq_lens, INT32_MAX - len(a.seq_lens) * a.seq_len_delta)
    check_range("seq_lens", a.seq_lens, max(-a.seq_len_delta, 0), INT32_MAX)
    if a.skip_page_table:
        return
    lengths = (a.seq_lens.long() + a.seq_len_delta).clamp_max(a.max_seq_pages * a.page_size)
    whole_pages = -(-a.req_to_token.shape[1] // a.page_size) * a.page_size
    check_range("seq_lens + seq_len_delta", lengths, None, whole_pages)
    check_pool_rows("req_pool_indices", a.req_pool_indices, lengths, a.req_to_token)
    if _maps_slots(a):
        slots, live = page_starts(a.req_to_token, a.req_pool_indices, lengths, a.page_size, a.max_seq_pages)
        check_mapped(_MAPPING, a.token_to_kv_pool.full_to_swa_index_mapping, slots, live)


declare(
    normal_decode_set_metadata,
    "One launch; only live pages are visited",
    check=_check,
    check_values=_check_values,
    writes=("cache_seqlens_int32", "cu_seqlens_k", "page_table", "swa_page_table"),
    in_place=lambda a: [] if a.seq_len_delta else [("cache_seqlens_int32", "seq_lens")],
    attributes=("full_to_swa_index_mapping",),
    features=[
        Feature("swa_page_table", _maps_slots, {"token_to_kv_pool": None}),
        Feature("skip_page_table", lambda a: bool(a.skip_page_table), {"skip_page_table": False}),
    ],
    honours={"swa_page_table", "skip_page_table"},
)
