"""Trees of drafts in the layers that group their tokens.

A draft's *path* is its request's cached tokens, its ancestors and itself. Groups and blocks count along that path, so
each branch has groups of its own. The cache has room for those of one branch only. During the verification, a group's
key therefore lies in a page of its own, in a scratch whose page numbers are the rows of the step.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.steps import requests_of
from kernelcat.layers.paged_step import PagedStep

_scores = get_kernel("attention.index_scores")
_top_k = get_kernel("attention.top_k_positions")
_write_keys = get_kernel("attention.write_index_keys")

_SCORES_AT_ONCE = 1 << 26
# As many as `PagedBatch.verify` takes. The paths need memory for the square of it.
_MOST_DRAFTS = 1024


@dataclass(frozen=True, eq=False)
class Paths:
    """The path of each of a step's T tokens. Padding has an empty one.

    Attributes:
        prefix: `[T, 1]`, its cached tokens.
        length: `[T, 1]`, all its tokens.
        drafts: `[T, max_seqlen_q]`, its new tokens in order, by their index among the request's.
        first_row: `[T, 1]`, the row of the request's first new token.
    """

    step: PagedStep
    requests: Tensor
    prefix: Tensor
    length: Tensor
    drafts: Tensor
    first_row: Tensor

    @classmethod
    def of(cls, step: PagedStep) -> Paths:
        """Bad offsets and lengths give paths that mean nothing, and the ops report them."""
        assert step.tree_mask is not None
        if step.max_seqlen_q > _MOST_DRAFTS:
            raise ValueError(f"step: expected at most {_MOST_DRAFTS} new tokens a request, since it has a tree_mask")
        requests, bad = requests_of(step)
        (rows, words), live = step.tree_mask.shape, ((step.slots >= 0) & ~bad)[:, None]
        token = torch.arange(max(step.max_seqlen_q, 1), device=requests.device)
        first_row = step.cu_seqlens_q[requests][:, None].long()
        own = torch.arange(rows, device=requests.device)[:, None] - first_row
        bits = step.tree_mask[:, (token // 32).clamp_max(words - 1)] >> (token % 32) & 1
        on_path = live & ((token == own) | ((token < own) & ((bits != 0) | (token >= 32 * words))))
        prefix = (step.seq_lens - step.cu_seqlens_q.diff())[requests][:, None].long().clamp_min(0) * live
        drafts = torch.where(on_path, token, token.shape[0]).sort(1).values
        return cls(step, requests, prefix, prefix + on_path.sum(1, keepdim=True), drafts, first_row)

    def _drafts_at(self, positions: Tensor) -> Tensor:
        return self.drafts.gather(1, (positions - self.prefix).clamp(0, self.drafts.shape[1] - 1))

    def places(self, positions: Tensor) -> Tensor:
        """Where the request holds the tokens at `positions [T, ...]` of the paths. Those off a path get -1."""
        along = positions.flatten(1)
        found = torch.where(along < self.prefix, along, self.prefix + self._drafts_at(along))
        return found.where((along >= 0) & (along < self.length), -1).int().reshape(positions.shape)

    def latest(self, count: int) -> Tensor:
        """The `places` of each path's last `count` tokens."""
        return self.places(self.length + torch.arange(-count, 0, device=self.length.device))

    def is_in_place(self) -> Tensor:
        """`[T]`: whether a token follows all the earlier new ones, and so lies where a chain would have it."""
        rows = torch.arange(self.length.shape[0], device=self.length.device)
        return (self.length - self.prefix + self.first_row)[:, 0] == rows + 1

    def own_slots(self, group_size: int) -> Tensor:
        """`[T]`: its row for a token that completes a group, and otherwise -1."""
        rows = torch.arange(self.length.shape[0], dtype=torch.int32, device=self.length.device)
        return rows.where((self.length[:, 0] > 0) & (self.length[:, 0] % group_size == 0), -1)

    def new_groups(self, group_size: int) -> tuple[Tensor, Tensor, Tensor, int]:
        """A batch for the paged ops. Each token is a request, whose keys are the groups that its drafts complete."""
        rows, device = self.length.shape[0], self.length.device
        first = self.prefix // group_size
        ends = (first + torch.arange(1, -(-self.drafts.shape[1] // group_size) + 1, device=device)) * group_size - 1
        offsets = torch.arange(rows + 1, dtype=torch.int32, device=device)
        return (
            (self.first_row + self._drafts_at(ends)).int(),
            offsets,
            (self.length // group_size - first)[:, 0].int(),
            1,
        )


def select_groups(
    paths: Paths,
    q: Tensor,
    weights: Tensor | None,
    keys: Tensor,
    index_keys: Tensor,
    tables: Tensor,
    group_size: int,
    top_k: int,
) -> Tensor:
    """`select_keys` along each path.

    `keys [T, D]` has the key of the group that each token completes, and `index_keys` those of the cached groups.
    """
    step, rows = paths.step, q.shape[0]
    scratch = index_keys.new_empty(rows, 1, index_keys.shape[2])
    _write_keys(keys, scratch, paths.own_slots(group_size))
    new_scores = _scores(q, weights, scratch, *paths.new_groups(group_size))
    capacity, lengths = tables.shape[1] * index_keys.shape[1], (paths.length // group_size)[:, 0]
    if capacity == 0:
        return q.new_full((rows, top_k), -1, dtype=torch.int32)
    columns = paths.prefix // group_size + torch.arange(new_scores.shape[1], device=q.device)

    def choose(part: slice, offsets: Tensor) -> Tensor:
        """Score as for a chain, and then put in the path's new groups. A spare column takes those beyond the tables."""
        scores = new_scores.new_empty(q[part].shape[0], capacity // 4 * 4 + 4)
        given = q[part], None if weights is None else weights[part], index_keys, tables, offsets, step.seq_lens
        _scores(*given, step.max_seqlen_q, group_size=group_size, out=scores[:, :capacity])
        scores.scatter_(1, columns[part].clamp_max(capacity), new_scores[part])
        return _top_k(scores, top_k, lengths=lengths[part].clamp_max(capacity))

    at_once = max(_SCORES_AT_ONCE // capacity, 1)
    if rows <= at_once:
        return choose(slice(None), step.cu_seqlens_q)
    parts = [slice(first, min(first + at_once, rows)) for first in range(0, rows, at_once)]
    return torch.cat([choose(part, step.cu_seqlens_q.clamp(part.start, part.stop) - part.start) for part in parts])


def tokens_of(groups: Tensor, group_size: int) -> Tensor:
    """The positions of the listed groups' tokens, which are negative for a filler."""
    return (groups[..., None] * group_size + torch.arange(group_size, device=groups.device)).flatten(-2)
