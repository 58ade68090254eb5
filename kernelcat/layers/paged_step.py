"""The metadata of one step of the paged ops, which all layers share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelcat.guards.indices import report
from kernelcat.layers.dynamic import Length
from kernelcat.layers.step_inputs import integers, on_device

Moves = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Accepted:
    """The outcome of a verification step, which each layer's `commit` takes.

    Attributes:
        step: the step that was verified.
        tokens: the argument of `PagedStep.accept`, on the device.
        kv_moves: the sources and destinations for `move_paged_kv`; None for chains, whose tokens are in place.
        state_moves: those for `copy_states`; None if the step has no draft slots.
    """

    step: PagedStep
    tokens: Tensor
    kv_moves: Moves | None
    state_moves: Moves | None


@dataclass(frozen=True, eq=False, kw_only=True)
class PagedStep:
    """N requests with T packed tokens. `PagedBatch` builds it; an engine with page tables of its own can too.

    Attributes:
        positions: `[T]`, each token's position in its request, for RoPE.
        slots: `[T]`, where `write_paged_kv` stores each token; -1 for padding.
        requests: `[T]`, each token's row in the batch; 0 for padding.
        page_size: that of the caches which the tables and slots address.
        state_slots: `[N]`, each request's slot in the caches of recurrent layers; -1 for padding.
        draft_slots: `[T]`. With them those slots are only read, and the state after each token goes to its draft slot.
        save_at: `[N]`, the number of each request's new tokens after which its state also goes to `save_slots [N]`.
        is_draft: whether the tokens may be rejected. A recurrent layer then insists on `draft_slots`.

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
    state_slots: Tensor | None = None
    draft_slots: Tensor | None = None
    save_at: Tensor | None = None
    save_slots: Tensor | None = None
    is_draft: bool = False

    def accept(self, accepted: Tensor | Sequence[Sequence[int]]) -> Accepted:
        """What every layer's `commit` needs, to keep only the `accepted` tokens. They are listed as in `accept_moves`.

        A list that is not a path from a root counts as a bad index. Commit before the batch builds its next step.
        """
        tokens = self._accepted(accepted)
        sources, destinations = self._accepted_rows("PagedStep.accept", tokens)
        astray = self._off_the_path(tokens, sources, destinations) & (_at(self.slots, sources) >= 0)
        sources = sources.masked_fill(report("PagedStep.accept", "accepted", tokens, astray), -1)
        kv_moves = state_moves = None
        if self.tree_mask is not None:
            kv_moves = _at(self.slots, sources.flatten()), _at(self.slots, destinations.flatten())
        if self.draft_slots is not None and self.state_slots is not None:
            # A token comes after its ancestors, so the last accepted one has the highest row.
            last = torch.nn.functional.pad(sources, (0, 1), value=-1).amax(1)
            state_moves = _at(self.draft_slots, last), self.state_slots[: len(tokens)]
        return Accepted(self, tokens, kv_moves, state_moves)

    def accept_moves(self, accepted: Tensor | Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The sources and destinations with which `move_paged_kv` puts accepted drafts straight after each prefix.

        Row b of `accepted` lists request b's new tokens that stay, by their index among them, root first, and then -1.
        """
        sources, destinations = self._accepted_rows("PagedStep.accept_moves", self._accepted(accepted)).flatten(1)
        return _at(self.slots, sources), _at(self.slots, destinations)

    def _accepted(self, accepted: Tensor | Sequence[Sequence[int]]) -> Tensor:
        accepted = integers("accepted", accepted)
        if accepted.dim() != 2 or len(accepted) > len(self.seq_lens):
            raise ValueError(f"accepted: expected at most {len(self.seq_lens)} rows, got shape {list(accepted.shape)}")
        return on_device(accepted, self.slots.device)

    def _off_the_path(self, accepted: Tensor, rows: Tensor, in_order: Tensor) -> Tensor:
        """Which accepted tokens are not a child of the one before, or in the first place not a root."""
        before = torch.nn.functional.pad(accepted, (1, 0))[:, :-1]
        if self.tree_mask is None:
            return (before < 0) | (rows != in_order)
        if self.position_offsets is None:
            return before < 0
        # The parent is the one ancestor that is one less deep.
        depth, words = torch.arange(accepted.shape[1], device=accepted.device), self.tree_mask.shape[1]
        unrelated = (self.tree_mask[rows, (before // 32).clamp(0, words - 1)] >> (before % 32)) & 1 == 0
        return (before < 0) | (self.position_offsets[rows] != depth) | (unrelated & (depth > 0) & (before < 32 * words))

    def _accepted_rows(self, caller: str, accepted: Tensor) -> Tensor:
        """`[2, *accepted.shape]`: each accepted token's row in the step, and the row whose place it takes; or -1."""
        edges = self.cu_seqlens_q[: len(accepted) + 1, None]
        in_order = torch.arange(accepted.shape[1], device=accepted.device).expand_as(accepted)
        chosen = torch.stack([accepted, in_order])
        beyond = (accepted >= 0) & (chosen >= edges.diff(dim=0)).any(0)
        bad = report(caller, "accepted", accepted, beyond)
        return (edges[:-1] + chosen).where((accepted >= 0) & ~bad, -1)


def check_accepted(accepted: object) -> None:
    if not isinstance(accepted, Accepted):
        raise TypeError(f"accepted: expected what step.accept returns, got {type(accepted).__name__}")


def _at(slots: Tensor, rows: Tensor) -> Tensor:
    """`slots[rows]`, and -1 for the row -1."""
    return torch.nn.functional.pad(slots, (0, 1), value=-1)[rows]
