"""The metadata of one step of DeepSeek sparse attention (DSA): decode, verify and draft extend."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX, check_pool_rows, check_sizes
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import overwrite, page_starts, scan
from kernelcat.ops.metadata.tokens import causal_lengths
from kernelcat.registry.op import Arguments, Feature


def _refresh(a: Arguments, lengths: Tensor, new_lens: Tensor, queries: int, width: int) -> Tensor:
    """Write what the three ops share, for requests whose `lengths` end in `new_lens` queries.

    Returns the number of keys that each query sees.
    """
    visible, owner, _ = causal_lengths(lengths, new_lens, queries)
    selected = visible.clamp_max(a.dsa_index_topk)
    a.cache_seqlens[: a.bs] = lengths
    a.cu_seqlens_k[: a.bs + 1] = scan(lengths)
    a.dsa_cache_seqlens[:queries] = selected
    a.dsa_cu_seqlens_k[: queries + 1] = scan(selected)
    compact = a.real_page_table if a.real_page_size > 1 else None
    for table, size in ((a.page_table_1, 1), (compact, a.real_page_size)):
        if table is not None:
            slots, live = page_starts(
                a.req_to_token, a.req_pool_indices[owner], lengths[owner], size, -(-width // size)
            )
            overwrite(table, slots // size, live)
    return visible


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
    """Refresh in place the metadata of a DSA decode step, which has one query for each of `bs` requests.

    `cache_seqlens` gets the requests' lengths, and `dsa_cache_seqlens` the number of keys that each query sees, at
    most `dsa_index_topk`; `cu_seqlens_k` and `dsa_cu_seqlens_k` get their scans. A query's row of `page_table_1` gets
    its request's slots, at most `max_len` of them, and its row of `real_page_table` their pages. With pages of 1 only
    `page_table_1` is written; otherwise it may be None. All outputs are int32, and may be larger than what is written.
    """
    arguments = Arguments(**locals())
    lengths = seq_lens[:bs].long()
    _refresh(arguments, lengths, torch.ones_like(lengths), bs, max_len)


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
    """Like `fused_dsa_decode_metadata`, for `next_n` draft tokens a request, which `seq_lens` does not yet include.

    Query `b * next_n + j` sees `seq_lens[b] + j + 1` keys, which also goes to `seqlens_expanded`. Its table rows hold
    the whole request, at most `max_seqlen_k` slots. Row `b` of `paged_mqa_ctx_lens_2d` `[bs, next_n]` is filled with
    `seq_lens[b] + next_n`.
    """
    arguments = Arguments(**locals())
    lengths, queries = seq_lens[:bs].long() + next_n, bs * next_n
    seqlens_expanded[:queries] = _refresh(arguments, lengths, torch.full_like(lengths, next_n), queries, max_seqlen_k)
    if paged_mqa_ctx_lens_2d is not None:
        paged_mqa_ctx_lens_2d.copy_(lengths[:, None])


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
    """Like `fused_dsa_decode_metadata`, for `extend_seq_lens` new tokens, which `seq_lens` already includes.

    There are `total_len` queries, the sum of `extend_seq_lens[:bs]`. Query `j` of request `b` sees
    `max(seq_lens[b] - extend_seq_lens[b] + 1 + j, 0)` keys, which also goes to `seqlens_expanded`. Its table rows hold
    the whole request, at most `max_seqlen_k` slots. The last three arguments are hints that no kernel needs.
    """
    arguments = Arguments(**locals())
    lengths = seq_lens[:bs].long()
    seqlens_expanded[:total_len] = _refresh(arguments, lengths, extend_seq_lens[:bs], total_len, max_seqlen_k)


def _check_step(c: Checker, queries: int, width: str) -> None:
    c["queries"] = queries
    c.tensor("seq_lens", ">=bs", INDICES)
    c.tensor("req_pool_indices", ">=bs", INDICES)
    c.tensor("req_to_token", "_ W", INDICES)
    c[width] = c.integer(width, 0, c["W"])
    c.integer("dsa_index_topk", 0)
    page_size = c.integer("real_page_size", 1)
    c.tensor("cache_seqlens", ">=bs", torch.int32, written=True)
    c.tensor("cu_seqlens_k", ">=bs+1", torch.int32, written=True)
    c.tensor("dsa_cache_seqlens", ">=queries", torch.int32, written=True)
    c.tensor("dsa_cu_seqlens_k", ">=queries+1", torch.int32, written=True)
    c.tensor("page_table_1", f">=queries >={width}", torch.int32, optional=page_size > 1, written=True)
    if page_size > 1:
        c["pages"] = -(-c[width] // page_size)
        c.tensor("real_page_table", ">=queries >=pages", torch.int32, written=True)


def _batch_checker(arguments: Arguments) -> Checker:
    c = Checker(arguments)
    c["bs"] = c.integer("bs", 0)
    return c


def _check_decode(arguments: Arguments) -> None:
    c = _batch_checker(arguments)
    _check_step(c, c["bs"], "max_len")


def _check_verify(arguments: Arguments) -> None:
    c = _batch_checker(arguments)
    c["next_n"] = c.integer("next_n", 1)
    _check_step(c, c["bs"] * c["next_n"], "max_seqlen_k")
    c.tensor("seqlens_expanded", ">=queries", torch.int32, written=True)
    c.tensor("paged_mqa_ctx_lens_2d", "bs next_n", torch.int32, optional=True, written=True)


def _check_extend(arguments: Arguments) -> None:
    c = _batch_checker(arguments)
    _check_step(c, c.integer("total_len", 0, None if c["bs"] else 0), "max_seqlen_k")
    c.tensor("extend_seq_lens", ">=bs", INDICES)
    c.tensor("seqlens_expanded", ">=queries", torch.int32, written=True)
    c.integer("max_extend_len", 0)
    c.integer("max_total_len", 0)
    c.flags("static_extend_len")


def _check_lengths(a: Arguments, new_lens: Tensor | int = 1, added: int = 0) -> None:
    check_sizes("seq_lens", a.seq_lens[: a.bs], INT32_MAX - a.bs * added)
    lengths = a.seq_lens[: a.bs].long() + added
    check_pool_rows("req_pool_indices", a.req_pool_indices[: a.bs], lengths, a.req_to_token)
    new_lens = torch.zeros_like(lengths) + new_lens
    visible = causal_lengths(lengths, new_lens, int(new_lens.sum()))[0]
    if (selected := int(visible.clamp_max(a.dsa_index_topk).sum())) > INT32_MAX:
        fail("seq_lens", f"at most {INT32_MAX} selected keys in all", selected)


def _check_extend_values(a: Arguments) -> None:
    check_sizes("extend_seq_lens", a.extend_seq_lens[: a.bs], a.total_len, exact=True)
    _check_lengths(a, a.extend_seq_lens[: a.bs])


def _unused_table(a: Arguments) -> list[tuple[str, str]]:
    return [("page_table_1", "real_page_table")] if a.real_page_size == 1 else []


def _in_place(a: Arguments) -> list[tuple[str, str]]:
    """For steps that copy the lengths as they are."""
    return [("cache_seqlens", "seq_lens"), *_unused_table(a)]


_DESCRIPTION = "One launch; only live entries are visited"
_WRITES = ("cache_seqlens", "cu_seqlens_k", "page_table_1", "dsa_cache_seqlens", "dsa_cu_seqlens_k", "real_page_table")

declare(
    fused_dsa_decode_metadata,
    _DESCRIPTION,
    check=_check_decode,
    check_values=_check_lengths,
    writes=_WRITES,
    in_place=_in_place,
)
declare(
    fused_dsa_target_verify_metadata,
    _DESCRIPTION,
    check=_check_verify,
    check_values=lambda a: _check_lengths(a, a.next_n, a.next_n),
    writes=(*_WRITES, "seqlens_expanded", "paged_mqa_ctx_lens_2d"),
    in_place=_unused_table,
    features=[Feature("context_lens", lambda a: a.paged_mqa_ctx_lens_2d is not None, {"paged_mqa_ctx_lens_2d": None})],
    honours={"context_lens"},
)
declare(
    fused_dsa_draft_extend_metadata,
    _DESCRIPTION,
    check=_check_extend,
    check_values=_check_extend_values,
    writes=(*_WRITES, "seqlens_expanded"),
    in_place=_in_place,
)
