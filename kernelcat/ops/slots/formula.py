"""Softmax attention in PyTorch, for every reference that attends."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import working_dtype
from kernelcat.ops.common.regions import part
from kernelcat.ops.merge.formula import merge_partials

BLOCK = 1 << 24
"""The most scores, or gathered elements, that a reference holds at once, unless a single query needs more."""


class Scorer(Protocol):
    def apply(self, s: Tensor, q_pos: Tensor, kv_pos: Tensor, q_row: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Scoring:
    """The steps from a dot product to a score, in the order in which they apply."""

    scale: float
    logit_cap: float = 0.0
    xai_temperature_len: int = -1
    score_mod: Any = None
    aux_tensors: Sequence[Tensor] | None = None

    def apply(self, s: Tensor, q_pos: Tensor, kv_pos: Tensor, q_row: Tensor) -> Tensor:
        """`s` is `[B, Hq, queries, keys]`, and the others broadcast to it."""
        s = s * self.scale
        if self.logit_cap > 0:
            s = self.logit_cap * torch.tanh(s / self.logit_cap)
        if (length := self.xai_temperature_len) > 0:
            s = s * torch.where(q_pos > length, q_pos.to(s.dtype).log() / math.log(length), 1)
        if self.score_mod is not None and self.aux_tensors:
            head = torch.arange(s.shape[1], device=s.device)[:, None, None]
            s = self.score_mod.torch_twin(s, q_pos, kv_pos, q_row, head, self.aux_tensors[0])
        return s


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scorer,
    visible: Callable[[Tensor, Tensor], Tensor] | None = None,
    *,
    q_start: int = 0,
    kv_start: int = 0,
    q_rows: Tensor | int = 0,
) -> tuple[Tensor, Tensor]:
    """Attention of `q [B, E, Hq, D]` over `k [B, N, Hkv, D]` and `v [B, N, Hkv, Dv]`, a block of queries at a time.

    Positions count from `q_start` and `kv_start`. `visible(p [queries, 1], j [N])` returns a mask that broadcasts to
    `[B, Hq, queries, N]`. `q_rows` is the row of each request's first query, for `score_mod`.
    Returns `[B, E, Hq, Dv]` and the LSE `[B, E, Hq]`, in the working dtype.
    """
    dtype, device = working_dtype(q), q.device
    (batch, queries, heads, _), (_, keys, kv_heads, v_dim) = q.shape, v.shape
    k, v = k.to(dtype), v.to(dtype)
    if visible is not None:
        # A weight of 0 does not cancel a NaN, so a hidden key's is taken out. It moves to the key's scores.
        spoils = ~v.isfinite().all(-1).repeat_interleave(heads // kv_heads, 2).mT[:, :, None]
        v = v.nan_to_num(0.0, 0.0, 0.0)
    out = torch.empty(batch, queries, heads, v_dim, dtype=dtype, device=device)
    lse = torch.empty(batch, queries, heads, dtype=dtype, device=device)
    j = kv_start + torch.arange(keys, device=device)
    first_row = q_rows[:, None, None, None] if isinstance(q_rows, Tensor) else q_rows
    step = max(BLOCK // max(batch * heads * keys, 1), 1)
    for start in range(0, queries, step):
        block = slice(start, start + step)
        i = torch.arange(start, min(start + step, queries), device=device)[:, None]
        grouped = q[:, block].to(dtype).unflatten(2, (kv_heads, heads // kv_heads))
        s = scoring.apply(torch.einsum("behgd,bnhd->bhgen", grouped, k).flatten(1, 2), q_start + i, j, first_row + i)
        if visible is not None:
            s = s.masked_fill(spoils, torch.nan).masked_fill(~visible(q_start + i, j), -torch.inf)
        total = s.logsumexp(-1, keepdim=True)
        weights = s.softmax(-1).masked_fill(total == -torch.inf, 0).unflatten(1, (kv_heads, heads // kv_heads))
        out[:, block] = torch.einsum("bhgen,bnhd->behgd", weights, v).flatten(2, 3)
        lse[:, block] = total[..., 0].mT
    return out, lse


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """A sink is one more key for each head, with the score `sinks[h]` and the value 0."""
    if sinks is None:
        return out, lse
    scores = sinks.to(lse).clamp_max(torch.finfo(torch.float32).max)  # a merge would take +inf for an empty part
    return merge_partials(torch.stack([out, torch.zeros_like(out)]), torch.stack([lse, scores.expand_as(lse)]))


def gather(cache: Tensor, slots: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """The cache's rows at `slots`, widened and scaled."""
    return part(cache, slots).to(dtype) * scale
