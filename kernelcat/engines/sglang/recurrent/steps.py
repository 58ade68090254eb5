"""The batch of the recurrent ops in one forward pass, which all layers share. Nothing here waits for the GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The ops only ask of a length whether it exceeds the new tokens, so this one says that a request has a state.
_CONTINUES = 2**31 - 1


class RecurrentStep(NamedTuple):
    """The ops' arguments of these names. All tensors are int32, so that a few compiled kernels serve all steps."""

    state_slots: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    max_seqlen_q: int
    save_at: Tensor | None = None
    save_slots: Tensor | None = None
    draft_slots: Tensor | None = None
    tree_mask: Tensor | None = None

    def first(self, requests: int) -> RecurrentStep:
        """The start of a step in which every request has `max_seqlen_q` tokens, in the same memory."""
        tokens = requests * self.max_seqlen_q

        def cut(tensor: Tensor | None, size: int) -> Tensor | None:
            return None if tensor is None else tensor[:size]

        return RecurrentStep(
            self.state_slots[:requests],
            self.cu_seqlens_q[: requests + 1],
            self.seq_lens[:requests],
            self.max_seqlen_q,
            cut(self.save_at, requests),
            cut(self.save_slots, requests),
            cut(self.draft_slots, tokens),
            cut(self.tree_mask, tokens),
        )


def padding_step(requests: int, count: int, device: Any, saves: bool = False, drafts: bool = False) -> RecurrentStep:
    """Requests of `count` tokens that have no slots yet. Given one, a request continues from it."""

    def filled(size: int, value: int) -> Tensor:
        return torch.full((size,), value, dtype=torch.int32, device=device)

    return RecurrentStep(
        filled(requests, -1),
        torch.arange(0, requests * count + 1, count, dtype=torch.int32, device=device),
        filled(requests, _CONTINUES),
        count,
        save_at=filled(requests, 1) if saves else None,
        save_slots=filled(requests, -1) if saves else None,
        draft_slots=filled(requests * count, -1) if drafts else None,
    )


def fill_state_slots(step: RecurrentStep, slots: Tensor) -> None:
    """SGLang gives all its padding requests slot 0, and the ops let no two requests write one slot."""
    step.state_slots[: len(slots)] = slots.masked_fill(slots == 0, -1)
    if len(slots) < len(step.state_slots):
        step.state_slots[len(slots) :].fill_(-1)


def fill_lengths(step: RecurrentStep, batch: Any) -> None:
    """For a batch of prompts, which decodes may have joined. The step's further requests get no tokens."""
    requests, new = batch.batch_size, batch.extend_seq_lens[: batch.batch_size]
    torch.cumsum(new, 0, dtype=torch.int32, out=step.cu_seqlens_q[1 : requests + 1])
    if requests < len(step.state_slots):
        step.cu_seqlens_q[requests + 1 :] = step.cu_seqlens_q[requests]
    torch.add(batch.extend_prefix_lens[:requests], new, out=step.seq_lens[:requests])


def fill_saves(step: RecurrentStep, batch: Any, slots: Tensor | None) -> None:
    """The states that the radix cache wants go to `slots`: after a decode's token, or at a boundary in a prompt."""
    if step.save_at is None or step.save_slots is None:
        return
    requests, wanted, decodes = batch.batch_size, batch.mamba_track_mask, batch.logical_forward_mode.is_decode_or_idle()
    tokens = None if decodes else batch.mamba_track_aligned_lens()
    if wanted is None or slots is None or (tokens is None and not decodes):
        step.save_slots.fill_(-1)
        return
    step.save_slots[:requests] = torch.where(wanted[:requests], slots[:requests], -1)
    if tokens is None:
        step.save_at.fill_(1)
    else:
        step.save_at[:requests] = tokens[:requests]


def commit_step(
    verified: RecurrentStep, slots: Tensor, accepted: Tensor, tracked: tuple[Tensor, Tensor] | None
) -> RecurrentStep:
    """A verification again, which now leaves the state after each request's draft number `accepted` in its slot.

    `tracked` are the drafts after which the radix cache wants a state, or -1, and the slots for those states.
    """
    step = verified.first(len(accepted))
    slots = slots.to(torch.int32, copy=True)  # a view's alignment could need other kernels
    drafts = torch.arange(step.max_seqlen_q, device=slots.device)
    draft_slots = torch.where(drafts == accepted[:, None], slots[:, None], -1).flatten()
    step = step._replace(state_slots=slots, draft_slots=draft_slots)
    if tracked is None:
        return step
    draft, save_slots = tracked
    return step._replace(save_at=(draft + 1).int(), save_slots=torch.where(draft >= 0, save_slots, -1).int())
