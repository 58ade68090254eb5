"""The metadata of one step of the paged ops, which all layers share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelcat.guards.indices import report
from kernelcat.layers.dynamic import Length
from kernelcat.layers.step_inputs import integers, on_device


@dataclass(frozen=True, eq=False, kw_only=True)
class PagedStep:
    """N requests with T packed tokens. `PagedBatch` builds it; an engine with page tables of its own can too.

    Attributes:
        positions: `[T]`, each token's position in its request, for RoPE.
        slots: `[T]`, where `write_paged_kv` stores each token; -1 for padding.
        requests: `[T]`, each token's row in the batch; 0 for padding.
        page_size: that of the caches which the tables and slots address.

    The others are the arguments of `paged_attention` that have their names.
    """

    block_tables: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    positions: Tensor
    slots: Tensor
    requests: Tensor
    page_size: int
    max_seqlen_q: Length = Length()  # noqa: RUF009 (a descriptor, and no default)
    position_offsets: Tensor | None = None
    tree_mask: Tensor | None = None
    cache_capacity: int = 0
    sink_tokens: int = 0

    def accept_moves(self, accepted: Tensor | Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The sources and destinations with which `move_paged_kv` puts accepted drafts straight after each prefix.

        Row b of `accepted` lists request b's new tokens that stay, by their index among them, root first, and then -1.
        """
        accepted = integers("accepted", accepted)
        if accepted.dim() != 2 or len(accepted) > len(self.seq_lens):
            raise ValueError(f"accepted: expected at most {len(self.seq_lens)} rows, got shape {list(accepted.shape)}")
        accepted = on_device(accepted, self.slots.device)
        edges = self.cu_seqlens_q[: len(accepted) + 1, None]
        in_order = torch.arange(accepted.shape[1], device=accepted.device).expand_as(accepted)
        chosen = torch.stack([accepted, in_order])
        beyond = (accepted >= 0) & (chosen >= edges.diff(dim=0)).any(0)
        bad = report("PagedStep.accept_moves", "accepted", accepted, beyond)
        slots = torch.nn.functional.pad(self.slots, (0, 1), value=-1)
        sources, destinations = (edges[:-1] + chosen).where((accepted >= 0) & ~bad, -1).flatten(1)
        return slots[sources], slots[destinations]
