"""From the positions that a sparse indexer chose to the slots that attention reads."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.declare import declare, exact_kernel, exact_op
from kernelcat.ops.metadata.ragged import count_up, saturated, take
from kernelcat.registry.op import Arguments, Feature
from kernelcat.registry.results import NewTensor, given_or
from kernelcat.registry.spec import Rule


def _slots(page_table: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
    chosen = (positions >= 0) & (positions < page_table.shape[1])
    return saturated(take(page_table, rows[:, None], positions, live=chosen, other=-1))


def transform_index_page_table_decode(
    page_table: Tensor, topk_indices: Tensor, result: Tensor | None = None, page_size: int = 1
) -> Tensor:
    """Turn chosen positions into KV-cache slots: `out[t, i] = page_table[t, topk_indices[t, i]]`.

    `page_table` is `[T, C]` and `topk_indices` `[T, k]`. A position that is negative, or `C` or more, gives -1.
    Returns `result`, int32 `[T, k]`, or a new tensor if it is None. `page_size` must be 1.
    """
    slots = _slots(page_table, count_up(len(topk_indices), topk_indices), topk_indices)
    return slots if result is None else result.copy_(slots)


def transform_index_page_table_prefill(
    page_table: Tensor,
    topk_indices: Tensor,
    extend_lens_cpu: Sequence[int],
    page_size: int = 1,
    output_num_tokens: int | None = None,
    page_table_is_expanded: bool = False,
    cu_seqlens_q: Tensor | None = None,
) -> Tensor:
    """Like `transform_index_page_table_decode`, for a packed batch with `extend_lens_cpu[b]` queries in request `b`.

    `page_table` has one row a request, or with `page_table_is_expanded` one a query. Returns a new int32 tensor of
    `output_num_tokens` rows, by default as many as `topk_indices`; the rows after the last query are -1.
    `cu_seqlens_q`, the scan of `extend_lens_cpu` on the device, never changes the result. It saves a transfer, and
    without it only a call with an expanded table can be captured in a CUDA graph.
    """
    queries = sum(extend_lens_cpu)
    rows = torch.arange(queries)
    if not page_table_is_expanded:
        rows = torch.repeat_interleave(torch.tensor(extend_lens_cpu, dtype=torch.int64))
    tokens = len(topk_indices) if output_num_tokens is None else output_num_tokens
    out = topk_indices.new_full((tokens, topk_indices.shape[1]), -1, dtype=torch.int32)
    out[:queries] = _slots(page_table, rows.to(out.device), topk_indices[:queries])
    return out


def prepare_trtllm_nope_sparse_metadata(page_table: Tensor) -> Tensor:
    """Count each query's slots for a sparse kernel that cannot take an empty row.

    `page_table` is int32 `[T, k]`, with negative entries for none. A row without a slot is given slot 0 in its first
    column, in place. Returns the counts after that, as int32 `[T]`.
    """
    counts = (page_table >= 0).sum(1)
    page_table[:, 0].masked_fill_(counts == 0, 0)
    return counts.clamp_min(1).int()


def _check_decode(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("topk_indices", "T k", INDICES)
    c.tensor("page_table", "T _", INDICES)
    c.tensor("result", "T k", torch.int32, optional=True, written=True)
    c.integer("page_size", 1, 1)


def _check_prefill(arguments: Arguments) -> None:
    c, lengths = Checker(arguments), arguments.extend_lens_cpu
    if not isinstance(lengths, (list, tuple)):
        fail("extend_lens_cpu", "a list", type(lengths).__name__)
    for length in lengths:
        if not isinstance(length, numbers.Integral) or length < 0:
            fail("extend_lens_cpu", "integers of at least 0", repr(length))
    c["bs"], c["queries"] = len(lengths), sum(lengths)
    c.integer("output_num_tokens", len(c.tensor("topk_indices", ">=queries _", INDICES)), optional=True)
    c.integer("page_size", 1, 1)
    c.flags("page_table_is_expanded")
    c.tensor("page_table", ">=queries _" if arguments.page_table_is_expanded else "bs _", INDICES)
    c.tensor("cu_seqlens_q", "_" if arguments.page_table_is_expanded else ">=bs+1", INDICES, optional=True)


def _check_prefill_values(a: Arguments) -> None:
    if a.cu_seqlens_q is not None and not a.page_table_is_expanded:
        offsets = itertools.accumulate(a.extend_lens_cpu, initial=0)
        for place, (want, got) in enumerate(zip(offsets, a.cu_seqlens_q.tolist(), strict=False)):
            if got != want:
                fail("cu_seqlens_q", f"the scan of extend_lens_cpu, with {want} at {place}", got)


def _check_counts(arguments: Arguments) -> None:
    Checker(arguments).tensor("page_table", "T >=1", torch.int32, written=True)


def _needs_no_transfer(a: Arguments) -> bool:
    return bool(a.page_table_is_expanded) or a.cu_seqlens_q is not None


def _prefill_returns(a: Arguments) -> Any:
    tokens = a.topk_indices.shape[0] if a.output_num_tokens is None else a.output_num_tokens
    return NewTensor((tokens, a.topk_indices.shape[1]), torch.int32)


declare(
    transform_index_page_table_decode,
    "Any k and strides",
    check=_check_decode,
    writes=("result",),
    returns=lambda a: given_or(a.result, NewTensor(a.topk_indices.shape, torch.int32)),
)
declare(
    prepare_trtllm_nope_sparse_metadata,
    "Any k and strides",
    check=_check_counts,
    writes=("page_table",),
    returns=lambda a: NewTensor(a.page_table.shape[:1], torch.int32),
)

PREFILL = exact_op(
    transform_index_page_table_prefill,
    check=_check_prefill,
    check_values=_check_prefill_values,
    features=[Feature("expanded_table", lambda a: bool(a.page_table_is_expanded), {"page_table_is_expanded": False})],
    returns=_prefill_returns,
)
exact_kernel(
    PREFILL,
    "Any k and strides",
    can_use=[Rule("cu_seqlens_q or an expanded table", _needs_no_transfer)],
    features={"expanded_table"},
)
exact_kernel(
    PREFILL,
    "The same kernel, after copying the requests' offsets to the device",
    name="host_lengths",
    priority=5,
    features=(),
    can_use=[Rule("a call without cu_seqlens_q", lambda a: a.cu_seqlens_q is None)],
    graph_safe=False,
)
