"""Helix: each rank attends to a share of the positions, and then merges and projects a share of the heads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.guards.indices import report_offsets
from kernelcat.layers.options import refuse_positional
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.parallel.ranks import Ranks, Shard
from kernelcat.layers.parallel.scheme import Scheme, tensor_ranks

_merge = get_kernel("attention.merge_states")


def _held(lengths: Tensor, keys: Shard) -> Tensor:
    """How many of the first `lengths` positions a rank holds. A negative length stays so, for the op to report."""
    return ((lengths + (keys.size - 1 - keys.rank)) // keys.size).minimum(lengths)


def _by_residue(step: PagedStep, keys: Shard) -> tuple[PagedStep, Tensor]:
    """A step whose plain causal mask over a rank's keys is that of `step`, and each token's row in it.

    Of tokens that lie N positions apart, each sees one more of the rank's keys than the one before. So every request
    becomes N requests, of every Nth token.
    """
    n, starts = keys.size, step.cu_seqlens_q
    counts, residue = starts.diff()[:, None], torch.arange(n, dtype=starts.dtype, device=starts.device)
    new_counts = (counts - residue + n - 1) // n
    ends = step.seq_lens[:, None] - counts + residue + (new_counts - 1) * n + 1
    lengths = (_held(ends, keys).clamp_min(0) * (new_counts > 0)).minimum(step.seq_lens[:, None])
    offsets = torch.cat([starts[:1], new_counts.flatten().cumsum(0, dtype=starts.dtype)])

    token = torch.arange(step.slots.shape[0], dtype=starts.dtype, device=starts.device)
    request = torch.searchsorted(starts, token, right=True) - 1
    index, owned = token - starts[request], token < starts[-1]
    # The padding after the last request stays where it is.
    rows = torch.where(owned, offsets[request * n + index % n * owned] + index // n, token)
    tables, longest = step.block_tables.repeat_interleave(n, 0), (step.max_seqlen_q + n - 1) // n
    local = replace(step, block_tables=tables, cu_seqlens_q=offsets, seq_lens=lengths.flatten(), max_seqlen_q=longest)
    return local, rows


class Helix(Scheme):
    """Of the N ranks of `group`, rank p mod N holds the keys and values of position p.

    All ranks are given the same step, whose pages have a multiple of N tokens; each stores every Nth token of a page.
    The partial results are exchanged by head, merged by their LSEs, and fed to an output projection that is sharded
    over all ranks.

    Args:
        tensor_group: the heads are first divided over this group, as in `TensorParallel`.
        data_parallel: for attention data parallelism, where `group` is one replica. Each rank then passes and gets its
            run of the step's tokens, as `split` cuts them: the output is reduce-scattered instead of all-reduced.
    """

    _exchanges = True

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        tensor_group: dist.ProcessGroup | None = None,
        *,
        data_parallel: bool = False,
    ) -> None:
        self._ranks, self._summed = Ranks(group), tensor_ranks(group, tensor_group)
        if self._summed:
            self._projected = self._attended = self._summed[0].shard
        self._keys, self._output = self._ranks.shard, self._ranks.shard.within(self._attended)
        if data_parallel:
            self._tokens = self._ranks
        else:
            self._summed = (self._ranks, *self._summed)

    def _admit(self, options: dict[str, Any]) -> dict[str, Any]:
        refuse_positional(options, "under Helix, where a rank holds only some of the positions")
        return {**options, "return_lse": True, "sinks": options.get("sinks") if self._keys.rank == 0 else None}

    def _enter(self, hidden: Tensor, counts: list[int] | None) -> Tensor:
        return hidden if counts is None else self._ranks.all_gather(hidden, counts)

    def _own_slots(self, slots: Tensor) -> Tensor:
        return torch.where(slots % self._keys.size == self._keys.rank, slots // self._keys.size, -1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep, options: Mapping[str, Any]) -> Any:
        if step.max_seqlen_q <= 1 or not options.get("causal", True):
            return super()._attend(q, k, v, replace(step, seq_lens=_held(step.seq_lens, self._keys)), options)
        bad = report_offsets("PagedStep", "cu_seqlens_q", step.cu_seqlens_q, q.shape[0])
        step, rows = _by_residue(replace(step, cu_seqlens_q=step.cu_seqlens_q.masked_fill(bad, 0)), self._keys)
        out, lse = super()._attend(q.new_empty(q.shape).index_copy_(0, rows.long(), q), k, v, step, options)
        return out[rows].masked_fill_(bad, torch.nan), lse[rows].masked_fill_(bad, torch.nan)

    def _to_output(self, result: tuple[Tensor, Tensor], counts: list[int] | None) -> Tensor:
        """Outputs and LSEs travel in one message, as bytes."""
        out, lse = result
        size, heads = self._ranks.size, out.shape[1] // self._ranks.size
        parts = [
            x.contiguous().view(torch.uint8).unflatten(1, (size, heads)).transpose(0, 1) for x in (lse[..., None], out)
        ]
        lses, outs = self._ranks.all_to_all(torch.cat(parts, 3)).split([part.shape[3] for part in parts], 3)
        return _merge(outs.view(out.dtype), lses.view(lse.dtype)[..., 0])[0]

    def _reduce(self, partial: Tensor, counts: list[int] | None) -> Tensor:
        return super()._reduce(partial if counts is None else self._ranks.reduce_scatter(partial, counts), counts)
