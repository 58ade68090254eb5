"""Ulysses: the projections work on a share of the tokens, and attention on a share of the heads."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from kernelcat.layers.parallel.ranks import Ranks
from kernelcat.layers.parallel.scheme import Scheme, tensor_ranks


class Ulysses(Scheme):
    """Each rank of `group` passes a layer its run of the step's tokens, and gets the same tokens back.

    In between, one all-to-all gives it every token of a share of the heads, and another undoes that. Its cache holds
    those heads; with fewer KV heads than ranks, neighbours keep copies. All ranks are given the same step. With
    `tensor_group`, the heads are first divided over that group, as in `TensorParallel`.
    """

    _tokens: Ranks
    _exchanges = True

    def __init__(self, group: dist.ProcessGroup | None = None, tensor_group: dist.ProcessGroup | None = None) -> None:
        self._tokens, self._summed = Ranks(group), tensor_ranks(group, tensor_group)
        if self._summed:
            self._projected = self._output = self._summed[0].shard
        self._attended = self._tokens.shard.within(self._projected)

    def _enter(self, hidden: Tensor, counts: list[int]) -> Tensor:
        self._tokens.check_counts(counts, own=hidden.shape[0])
        return hidden

    def _projected_rows(self, x: Tensor, counts: list[int]) -> Tensor:
        return self.split(x, counts)

    def _to_attended(self, parts: Sequence[Tensor], counts: list[int]) -> Sequence[Tensor]:
        size, own = self._tokens.size, counts[self._tokens.rank]
        filled = [x if x.shape[1] >= size else x.repeat_interleave(size // x.shape[1], 1) for x in parts]
        by_rank = [x.unflatten(1, (size, x.shape[1] // size)).transpose(0, 1) for x in filled]
        sent = torch.cat([x.flatten(2) for x in by_rank], 2)
        received = self._tokens.all_to_all(sent.flatten(0, 1), [own] * size, counts)
        pieces = received.split([x.shape[2] * x.shape[3] for x in by_rank], 1)
        return [piece.unflatten(1, x.shape[2:]) for piece, x in zip(pieces, by_rank, strict=True)]

    def _to_output(self, result: Tensor, counts: list[int]) -> Tensor:
        size, own = self._tokens.size, counts[self._tokens.rank]
        received = self._tokens.all_to_all(result, counts, [own] * size)
        return received.unflatten(0, (size, own)).transpose(0, 1).flatten(1, 2)
