"""Token-level page tables for sliding-window layers, whose rows join two runs of slots."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import check_pool_rows
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import count_up, overwrite, take
from kernelcat.registry.op import Arguments
from kernelcat.registry.results import NewTensor, given_or


def prepare_swa_spec_page_table_triton(
    page_table_dst: Tensor,
    page_table_a: Tensor,
    page_table_b: Tensor,
    seq_len_a: Tensor,
    seq_len_b: Tensor,
    speculative_num_draft_tokens: int,
) -> None:
    """Give each draft token of a speculation tree one page table: its request's context, then its own ancestors.

    With `n` draft tokens a request, row `r` of `page_table_dst` `[bs * n, _]` gets the first `seq_len_a[r // n]`
    entries of `page_table_a[r // n]`, then the first `seq_len_b[r]` of `page_table_b[r]`. The rest is untouched.
    """
    row, column = count_up(len(seq_len_b), seq_len_b)[:, None], count_up(page_table_dst.shape[1], seq_len_b)
    request = row // speculative_num_draft_tokens
    past_context = column - seq_len_a[request]
    in_context, in_draft = past_context < 0, (past_context >= 0) & (past_context < seq_len_b[row])
    overwrite(page_table_dst, take(page_table_a, request, column, live=in_context), in_context)
    overwrite(page_table_dst, take(page_table_b, row, past_context, live=in_draft), in_draft)


def build_pa_page_table(
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    window_size: int,
    bs: int,
    pa_max_len: int,
    device: torch.device | str | None,
    dst_page_table: Tensor | None = None,
    dst_kv_lens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Build the table of prefill-aware sliding-window attention, which keeps the prompt and the latest window.

    Request `b < bs`, in pool row `r = req_pool_indices[b]`, keeps the positions below `seq_lens[b]` that are below
    `prefill_lens[r]` or among the last `window_size`. Returns their slots in order, as far as the table is wide, and
    their number. A `dst_` buffer is written in place and returned whole; otherwise the table is int32
    `[bs, pa_max_len]`, padded with zeros, and the counts are int32 `[bs]`. `device` is None or that of the tensors.
    """
    table = req_to_token.new_zeros(bs, pa_max_len, dtype=torch.int32) if dst_page_table is None else dst_page_table
    kv_lens = req_to_token.new_empty(bs, dtype=torch.int32) if dst_kv_lens is None else dst_kv_lens
    pool_rows, lengths = req_pool_indices[:bs, None], seq_lens[:bs, None].long()
    prompt = take(prefill_lens, pool_rows, live=lengths > 0).clamp_min(0).minimum(lengths)
    dropped = (lengths - prompt - window_size).clamp_min(0)
    column = count_up(table.shape[1], table)
    live = column < lengths - dropped
    overwrite(table, take(req_to_token, pool_rows, column.where(column < prompt, column + dropped), live=live), live)
    kv_lens[:bs] = (lengths - dropped)[:, 0]
    return table, kv_lens


def _check_draft(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("seq_len_a", "bs", INDICES)
    c["drafts"] = c["bs"] * c.integer("speculative_num_draft_tokens", 1)
    c.tensor("seq_len_b", "drafts", INDICES)
    c.tensor("page_table_a", ">=bs _", INDICES)
    c.tensor("page_table_b", ">=drafts _", INDICES)
    c.tensor("page_table_dst", ">=drafts _", torch.int32, written=True)


def _check_draft_values(a: Arguments) -> None:
    check_range("seq_len_a", a.seq_len_a, 0, a.page_table_a.shape[1])
    check_range("seq_len_b", a.seq_len_b, 0, a.page_table_b.shape[1])
    joined = a.seq_len_a.long().repeat_interleave(a.speculative_num_draft_tokens) + a.seq_len_b
    if len(joined) and (longest := int(joined.max())) > a.page_table_dst.shape[1]:
        fail("page_table_dst", f"at least {longest} columns", a.page_table_dst.shape[1])


def _names(device: object, actual: torch.device) -> bool:
    """Whether `device` is a way of writing `actual`; "cuda" stands for any one GPU."""
    if isinstance(device, int):
        return device == actual.index
    return str(device) in (actual.type, f"{actual.type}:{actual.index or 0}")


def _check_prompt(arguments: Arguments) -> None:
    c = Checker(arguments)
    c["bs"] = c.integer("bs", 0)
    device = c.tensor("req_to_token", "R _", INDICES).device
    c.tensor("req_pool_indices", ">=bs", INDICES)
    c.tensor("seq_lens", ">=bs", INDICES)
    c.tensor("prefill_lens", ">=R", INDICES)
    c.integer("window_size", 0)
    c.integer("pa_max_len", 0)
    c.tensor("dst_page_table", ">=bs _", torch.int32, optional=True, written=True)
    c.tensor("dst_kv_lens", ">=bs", torch.int32, optional=True, written=True)
    if arguments.device is not None and not _names(arguments.device, device):
        fail("device", f"None or {device}, where the tensors are", arguments.device)


def _check_prompt_values(a: Arguments) -> None:
    check_range("seq_lens", a.seq_lens[: a.bs], 0, a.req_to_token.shape[1])
    check_pool_rows("req_pool_indices", a.req_pool_indices[: a.bs], a.seq_lens[: a.bs], a.req_to_token)


def _pa_returns(a: Arguments) -> Any:
    table, lengths = NewTensor((a.bs, a.pa_max_len), torch.int32), NewTensor((a.bs,), torch.int32)
    return given_or(a.dst_page_table, table), given_or(a.dst_kv_lens, lengths)


declare(
    prepare_swa_spec_page_table_triton,
    "One launch; only live entries are visited",
    check=_check_draft,
    check_values=_check_draft_values,
    writes=("page_table_dst",),
)
declare(
    build_pa_page_table,
    "One launch, which also pads a new table",
    check=_check_prompt,
    check_values=_check_prompt_values,
    writes=("dst_page_table", "dst_kv_lens"),
    returns=_pa_returns,
)
