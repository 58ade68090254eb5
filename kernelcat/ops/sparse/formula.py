"""Attention in which every query has its own list of cache rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import working_dtype
from kernelcat.ops.slots.formula import BLOCK, Scoring, attend


class Listing(NamedTuple):
    """`slots [T, K]`, the mask of those that count, and `read(slots [n], dtype)`, which gives their rows `[n, D]`."""

    slots: Tensor
    live: Tensor
    read: Callable[[Tensor, torch.dtype], Tensor]

    def rows(self, tokens: slice, width: int, dtype: torch.dtype) -> Tensor:
        """`[tokens, K, width]`. Entries that do not count are never read, and give 0."""
        slots, live = self.slots[tokens], self.live[tokens]
        rows = torch.zeros(*slots.shape, width, dtype=dtype, device=slots.device)
        rows[live] = self.read(slots[live].long(), dtype)
        return rows


def attend_listed(q: Tensor, listings: Sequence[Listing], scale: float, v_dim: int) -> tuple[Tensor, Tensor]:
    """Attention of `q [T, H, D]` over all its listed rows, whose first `v_dim` elements are also the values.

    Returns `[T, H, v_dim]` and the LSE `[T, H]`, in the working dtype.
    """
    dtype, (count, heads, width) = working_dtype(q), q.shape
    out, lse = q.new_empty(count, heads, v_dim, dtype=dtype), q.new_empty(count, heads, dtype=dtype)

    def some(tokens: slice) -> tuple[Tensor, Tensor]:
        k = torch.cat([listing.rows(tokens, width, dtype) for listing in listings], 1)[:, :, None]
        live = torch.cat([listing.live[tokens] for listing in listings], 1)
        part, total = attend(q[tokens, None], k, k[..., :v_dim], Scoring(scale), lambda *_: live[:, None, None])
        return part[:, 0], total[:, 0]

    step = max(BLOCK // max(width * sum(listing.slots.shape[1] for listing in listings), 1), 1)
    for start in range(0, count, step):
        tokens = slice(start, start + step)
        out[tokens], lse[tokens] = some(tokens)
    return out, lse
