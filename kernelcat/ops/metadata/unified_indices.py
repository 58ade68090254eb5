"""attention.build_unified_kv_indices: cached and new slots in one ragged list."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_offsets
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import check_segments, check_sizes
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import locate, scan, take
from kernelcat.registry.op import Arguments
from kernelcat.registry.results import NewTensor


def build_unified_kv_indices(
    prefix_kv_indptr: Tensor,
    prefix_kv_indices: Tensor,
    extend_start_loc: Tensor,
    extend_seq_lens: Tensor,
    extend_kv_indices: Tensor,
    bs: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Join each request's cached slots and the slots of its new tokens into one ragged list.

    Request `b < bs` has the prefix `prefix_kv_indices[prefix_kv_indptr[b] : prefix_kv_indptr[b + 1]]`, and
    `extend_seq_lens[b]` new slots from `extend_kv_indices[extend_start_loc[b]]` on. Returns the list's int64 offsets
    `[bs + 1]`; the int64 list, as long as both inputs together and zero from the last offset on; and the
    prefixes' lengths `[bs]`, in the dtype of `prefix_kv_indptr`.
    """
    prefix_lens = prefix_kv_indptr[: bs + 1].diff()
    sizes = prefix_lens.long() + extend_seq_lens[:bs]
    owner, place, live = locate(sizes, len(prefix_kv_indices) + len(extend_kv_indices))
    past_prefix = place - take(prefix_lens, owner, live=live)
    cached, new = live & (past_prefix < 0), live & (past_prefix >= 0)
    prefix = take(prefix_kv_indices, take(prefix_kv_indptr, owner, live=live) + place, live=cached)
    extend = take(extend_kv_indices, take(extend_start_loc, owner, live=live) + past_prefix, live=new)
    return scan(sizes), prefix.long().where(cached, extend), prefix_lens


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    c["bs"] = c.integer("bs", 0)
    c.tensor("prefix_kv_indptr", ">=bs+1", INDICES)
    c.tensor("prefix_kv_indices", "_", INDICES)
    c.tensor("extend_start_loc", ">=bs", INDICES)
    c.tensor("extend_seq_lens", ">=bs", INDICES)
    c.tensor("extend_kv_indices", "_", INDICES)


def _check_values(a: Arguments) -> None:
    offsets, sizes = a.prefix_kv_indptr[: a.bs + 1], a.extend_seq_lens[: a.bs]
    check_offsets("prefix_kv_indptr", offsets, len(a.prefix_kv_indices))
    room = len(a.prefix_kv_indices) + len(a.extend_kv_indices) - int(offsets[-1] - offsets[0])
    check_sizes("extend_seq_lens", sizes, room)
    check_segments("extend_start_loc", a.extend_start_loc[: a.bs], sizes, len(a.extend_kv_indices))


def _returns(a: Arguments) -> Any:
    indices = NewTensor((a.prefix_kv_indices.shape[0] + a.extend_kv_indices.shape[0],), torch.int64)
    return NewTensor((a.bs + 1,), torch.int64), indices, NewTensor((a.bs,), a.prefix_kv_indptr.dtype)


declare(
    build_unified_kv_indices,
    "One launch, parallel over tokens",
    check=_check,
    check_values=_check_values,
    returns=_returns,
)
