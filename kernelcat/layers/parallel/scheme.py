"""The points at which a layer may talk to other ranks, and the schemes that leave each request's keys whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.parallel.ranks import Ranks, Shard

_paged_attention = get_kernel("attention.paged_attention")


class Scheme:
    """One process with the whole layer. A layer calls the private methods in their order here.

    Attributes:
        _projected: the heads that this rank's QKV projection computes.
        _attended: the heads for which it holds a cache and attends.
        _output: the heads that its output projection reads.
        _keys: its share of each request's positions.
        _tokens: the ranks among which a step's tokens are divided on the way in and out, if they are.
        _summed: the groups over which the output projection's results add up. If the QKV projection is
            divided, the last one divides it.
        _exchanges: whether the attention step's output travels before it is projected.
    """

    _projected = _attended = _output = _keys = Shard()
    _tokens: Ranks | None = None
    _summed: tuple[Ranks, ...] = ()
    _exchanges = False

    def split(self, x: Tensor, token_counts: Sequence[int] | None = None) -> Tensor:
        """The rows that this rank passes to a layer, of `x` with a row for each of the step's tokens."""
        if (counts := self._counts(x.shape[0], token_counts)) is None or self._tokens is None:
            return x
        return x.narrow(0, sum(counts[: self._tokens.rank]), counts[self._tokens.rank])

    def gather(self, x: Tensor, token_counts: int | Sequence[int]) -> Tensor:
        """Undo `split`, given each rank's number of tokens or, if they were divided evenly, their total."""
        if self._tokens is None:
            return x
        counts = token_counts if isinstance(token_counts, Sequence) else self._tokens.even_counts(token_counts)
        return self._tokens.all_gather(x, counts)

    def _counts(self, total: int | None, given: Sequence[int] | None) -> list[int] | None:
        """Each rank's tokens, or None where they are not divided."""
        if self._tokens is None:
            if given is not None:
                raise ValueError("token_counts: expected None, since the layer does not divide its tokens among ranks")
            return None
        if given is None:
            if total is None:
                raise ValueError("token_counts: expected each rank's number of tokens, since there is no step")
            return self._tokens.even_counts(total)
        self._tokens.check_counts(given, total)
        return list(given)

    def _admit(self, options: dict[str, Any]) -> dict[str, Any]:
        """The keywords of the attention op on this rank. It raises for those that the scheme cannot honour."""
        return options

    def _enter(self, hidden: Tensor, counts: Any) -> Tensor:
        return hidden

    def _projected_rows(self, x: Tensor, counts: Any) -> Tensor:
        """Of a value for each of the step's tokens, those of the tokens that this rank projects."""
        return x

    def _mean_over_heads(self, x: Tensor) -> Tensor:
        """The mean of `x` over the ranks that project the same tokens into other heads."""
        return x if self._projected.size == 1 else self._summed[-1].all_reduce(x) / self._projected.size

    def _to_attended(self, parts: Sequence[Tensor], counts: Any) -> Sequence[Tensor]:
        return parts

    def _own_slots(self, slots: Tensor) -> Tensor:
        return slots

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep, options: Mapping[str, Any]) -> Any:
        return _paged_attention(
            q, k, v, step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q, **options
        )

    def _to_output(self, result: Any, counts: Any) -> Tensor:
        return result

    def _reduce(self, partial: Tensor, counts: Any) -> Tensor:
        for ranks in self._summed:
            partial = ranks.all_reduce(partial)
        return partial


class TensorParallel(Scheme):
    """Each rank of `group`, by default of all processes, has a share of the heads and sees every token.

    With fewer KV heads than ranks, neighbouring ranks keep copies of the same one.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        ranks = Ranks(group)
        self._projected = self._attended = self._output = ranks.shard
        self._summed = (ranks,)


class DataParallel(Scheme):
    """Attention data parallelism: each rank of `group` serves requests of its own, with its own steps and caches.

    The layer does not communicate within `group`. `all_gather` and `reduce_scatter` lead to and from an MLP or experts
    that are sharded over it. With `tensor_group`, each replica of the layer is itself tensor parallel over that group.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, tensor_group: dist.ProcessGroup | None = None) -> None:
        self._replicas, self._summed = Ranks(group), tensor_ranks(group, tensor_group)
        self._projected = self._attended = self._output = self._summed[0].shard if self._summed else Shard()

    def all_gather(self, x: Tensor, token_counts: Sequence[int]) -> Tensor:
        """The rows `x` of every rank, end to end, given how many each has."""
        return self._replicas.all_gather(x, token_counts)

    def reduce_scatter(self, x: Tensor, token_counts: Sequence[int]) -> Tensor:
        """This rank's rows of the sum of the ranks' `x`, which is laid out as `all_gather` returns it."""
        return self._replicas.reduce_scatter(x, token_counts)


def tensor_ranks(group: dist.ProcessGroup | None, tensor_group: dist.ProcessGroup | None) -> tuple[Ranks, ...]:
    """The ranks of `tensor_group` if there is one, which must be another axis of a grid than `group`."""
    if tensor_group is None:
        return ()
    first, second = Ranks(group), Ranks(tensor_group)
    if len(shared := first.members & second.members) > 1:
        raise ValueError(f"tensor_group: expected only this rank in common with group, got ranks {sorted(shared)}")
    return (second,)
