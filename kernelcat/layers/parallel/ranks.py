"""A process group, its share of the heads, and collectives over tokens that are unevenly spread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# PyTorch 2.13 renamed these two.
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or getattr(dist, "reduce_scatter_tensor", None)


@dataclass(frozen=True)
class Shard:
    """Part `rank` of `size`."""

    rank: int = 0
    size: int = 1

    def within(self, outer: Shard) -> Shard:
        return Shard(outer.rank * self.size + self.rank, outer.size * self.size)

    def of(self, heads: int, name: str = "num_heads", *, may_repeat: bool = False) -> range:
        """This part's heads. With `may_repeat`, neighbouring parts share a head if there are too few."""
        if heads % self.size and not (may_repeat and self.size % heads == 0):
            relation = "a multiple or a divisor" if may_repeat else "a multiple"
            raise ValueError(f"{name}: expected {relation} of the {self.size} ranks that share them, got {heads}")
        first = self.rank * heads // self.size
        return range(first, first + max(heads // self.size, 1))


def _spaced(counts: Sequence[int], rows: int, device: torch.device) -> Tensor:
    """Each token's row once every run is padded to `rows`. Slices would compile anew as the padding changes."""
    return torch.cat([torch.arange(count, device=device) + rank * rows for rank, count in enumerate(counts)])


def _padded(x: Tensor, counts: Sequence[int], rows: int) -> Tensor:
    return x.new_zeros(len(counts) * rows, *x.shape[1:]).index_copy_(0, _spaced(counts, rows, x.device), x)


class Ranks:
    """The ranks of a group, by default of all processes. In every method, `counts` lists each rank's tokens."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group before spreading a layer over ranks")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group: expected a group that this process belongs to")
        self.shard = Shard(self.rank, self.size)
        self.members = set(dist.get_process_group_ranks(group or dist.group.WORLD))

    def __deepcopy__(self, memo: dict[int, object]) -> Ranks:
        return self

    def even_counts(self, total: int) -> list[int]:
        return [(total + self.size - 1 - rank) // self.size for rank in range(self.size)]

    def check_counts(self, counts: Sequence[int], total: int | None = None, own: int | None = None) -> None:
        """Raise unless `counts` adds up to `total` and gives this rank `own` tokens, where those are known."""
        if len(counts) != self.size or any(count < 0 for count in counts):
            raise ValueError(f"token_counts: expected a count for each of {self.size} ranks, got {list(counts)}")
        if total is not None and sum(counts) != total:
            raise ValueError(f"token_counts: expected {total} tokens in all, got {list(counts)}")
        if own is not None and counts[self.rank] != own:
            raise ValueError(f"rank {self.rank}: expected its share of the ranks' {list(counts)} tokens, got {own}")

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        dist.all_reduce(x, group=self.group)
        return x

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        self.check_counts(counts, own=x.shape[0])
        rows = max(counts)
        gathered = x.new_empty(self.size * rows, *x.shape[1:])
        _all_gather(gathered, _padded(x, [x.shape[0]], rows), group=self.group)
        return gathered[_spaced(counts, rows, x.device)]

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        self.check_counts(counts, x.shape[0])
        rows = max(counts)
        summed = x.new_empty(rows, *x.shape[1:])
        _reduce_scatter(summed, _padded(x, counts, rows), group=self.group)
        return summed.narrow(0, 0, counts[self.rank])

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """Send each rank its `sent` rows of `x`, by default equal parts, and return what they send, end to end."""
        result = x.new_empty(x.shape[0] if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=self.group)
        return result
