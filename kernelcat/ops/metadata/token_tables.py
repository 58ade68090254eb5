"""DeepSeek-V4's tables, which have one row a token."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX, check_mapped, check_pool_rows
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import count_up, saturated, take
from kernelcat.registry.op import Arguments
from kernelcat.registry.results import NewTensor


def build_page_table_positions(
    *,
    req_to_token: Tensor,
    req_pool_indices_repeated: Tensor,
    seq_lens_casual: Tensor,
    max_seq_len: int,
    page_size: int,
    swa_window: int,
) -> SimpleNamespace:
    """Give each token its position, its window's length and its request's page table.

    Token `t` sees `V = seq_lens_casual[t]` keys of pool row `req_pool_indices_repeated[t]`. Returns an object with
    the int32 tensors `seq_lens_casual` (`V`; the input itself if that is int32), `positions_casual` (`V - 1`),
    `swa_topk_lengths` (`min(V, swa_window)`) and `page_table`. The last holds the page of every `page_size`-th slot
    among the pool row's first `max_seq_len`, whatever `V` is.
    """
    visible = seq_lens_casual.int()
    slots = req_to_token[:, :max_seq_len:page_size][req_pool_indices_repeated]
    return SimpleNamespace(
        seq_lens_casual=visible,
        positions_casual=visible - 1,
        swa_topk_lengths=visible.clamp_max(swa_window),
        page_table=saturated(slots // page_size),
    )


def _window(
    req_to_token: Tensor, pool_rows: Tensor, visible: Tensor, window: int, columns: int
) -> tuple[Tensor, Tensor]:
    """Each token's latest slots, newest first, `[tokens, columns]`, and which of them lie in its window."""
    age = count_up(columns, visible)
    live = age < visible.clamp_max(window)[:, None]
    return take(req_to_token, pool_rows[:, None], visible[:, None] - 1 - age, live=live), live


def build_causal_swa_page_indices(
    *,
    req_to_token: Tensor,
    full_to_swa_mapping: Tensor,
    req_pool_indices_repeated: Tensor,
    seq_lens_casual: Tensor,
    swa_window: int,
    page_index_aligned_size: int,
) -> Tensor:
    """List the sliding-window cache slots that each token attends to, newest first, then -1.

    Token `t` sees the last `swa_window` of the first `seq_lens_casual[t]` slots in pool row
    `req_pool_indices_repeated[t]`, as mapped by `full_to_swa_mapping`. The result is int32, with `swa_window` columns
    rounded up to a multiple of `page_index_aligned_size`. Its values are slots, not pages.
    """
    columns = -(-swa_window // page_index_aligned_size) * page_index_aligned_size
    slots, live = _window(req_to_token, req_pool_indices_repeated, seq_lens_casual, swa_window, columns)
    return saturated(take(full_to_swa_mapping, slots, live=live & (slots >= 0), other=-1))


def _token_checker(arguments: Arguments) -> Checker:
    c = Checker(arguments)
    c.tensor("req_to_token", "_ _", INDICES)
    c.tensor("req_pool_indices_repeated", "T", INDICES)
    c.tensor("seq_lens_casual", "T", INDICES)
    c.integer("swa_window", 0, INT32_MAX)
    return c


def _check_positions(arguments: Arguments) -> None:
    c = _token_checker(arguments)
    c.integer("max_seq_len", 0)
    c.integer("page_size", 1)


def _check_position_values(a: Arguments) -> None:
    check_range("req_pool_indices_repeated", a.req_pool_indices_repeated, 0, len(a.req_to_token) - 1)
    check_range("seq_lens_casual", a.seq_lens_casual, 0, INT32_MAX)


def _check_window(arguments: Arguments) -> None:
    c = _token_checker(arguments)
    c.tensor("full_to_swa_mapping", "_", INDICES)
    c.integer("page_index_aligned_size", 1)


def _check_window_values(a: Arguments) -> None:
    check_range("seq_lens_casual", a.seq_lens_casual, 0, a.req_to_token.shape[1])
    check_pool_rows("req_pool_indices_repeated", a.req_pool_indices_repeated, a.seq_lens_casual, a.req_to_token)
    slots, live = _window(a.req_to_token, a.req_pool_indices_repeated, a.seq_lens_casual, a.swa_window, a.swa_window)
    check_mapped("full_to_swa_mapping", a.full_to_swa_mapping, slots, live)


def _window_returns(a: Arguments) -> Any:
    columns = -(-a.swa_window // a.page_index_aligned_size) * a.page_index_aligned_size
    return NewTensor((a.seq_lens_casual.shape[0], columns), torch.int32)


def _positions_returns(a: Arguments) -> Any:
    each = NewTensor(a.seq_lens_casual.shape, torch.int32)
    pages = -(-torch.sym_min(a.max_seq_len, a.req_to_token.shape[1]) // a.page_size)
    return {
        "seq_lens_casual": a.seq_lens_casual if a.seq_lens_casual.dtype == torch.int32 else each,
        "positions_casual": each,
        "swa_topk_lengths": each,
        "page_table": NewTensor((a.req_pool_indices_repeated.shape[0], pages), torch.int32),
    }


declare(
    build_page_table_positions,
    "One launch; neighbouring tokens of a request share their reads",
    check=_check_positions,
    check_values=_check_position_values,
    returns=_positions_returns,
)
declare(
    build_causal_swa_page_indices,
    "One launch",
    check=_check_window,
    check_values=_check_window_values,
    returns=_window_returns,
)
