"""What the references of the recurrent ops share: the walk through requests, drafts, trees and saved states."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kernelcat.ops.recurrent.batch import Request, kept_states, live_requests
from kernelcat.registry.op import Arguments

Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a state and the numbers of one or more rows. Returns their outputs and the state after them, as new tensors."""


def token_by_token(step: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Advance:
    """The `Advance` of a function that takes a state and one row, and returns its output and the next state."""

    def advance(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for row in rows.tolist():
            output, state = step(state, row)
            outputs.append(output)
        return torch.stack(outputs), state

    return advance


def _branches(a: Arguments, request: Request) -> dict[int, list[int]]:
    """The new tokens that do not continue from the one before, each with the tokens that it follows."""
    if a.tree_mask is None:
        return {}
    branches, covered = {}, 32 * a.tree_mask.shape[1]
    path: list[int] = []
    for token, words in enumerate(a.tree_mask[request.rows.start : request.rows.stop].tolist()):
        # Tokens that the mask does not cover are seen by all later ones, and need no comparing.
        seen = [t for t in range(min(token, covered)) if words[t // 32] >> t % 32 & 1]
        if seen != path:
            branches[token] = [*seen, *range(covered, token)]
        path = [*seen, token] if token < covered else seen
    return branches


def _walk_request(a: Arguments, request: Request, advance: Advance, dtype: torch.dtype, out: Tensor) -> None:
    stored = a.states[request.slot].to(dtype, copy=True)
    initial = stored if request.length > len(request.rows) else torch.zeros_like(stored)
    rows = torch.arange(request.rows.start, request.rows.stop, device=out.device)
    kept, branches = list(kept_states(a, request)), _branches(a, request)
    state, begin = initial, 0
    for end in sorted({len(rows), *branches, *(tokens for _, tokens, _ in kept)}):
        if begin in branches:
            state = advance(initial, rows[branches[begin]])[1] if branches[begin] else initial
        outputs, state = advance(state, rows[begin:end])
        out[rows[begin:end]] = outputs.to(out.dtype)
        for slot in (slot for _, tokens, slot in kept if tokens == end):
            a.states[slot] = state
        begin = end


def walk(a: Arguments, advance: Advance, dtype: torch.dtype, out: Tensor) -> Tensor:
    """Run a batch: update `a.states`, fill `out [T, ...]` and return it. `advance` gets states in `dtype`."""
    out.zero_()
    for request in live_requests(a):
        _walk_request(a, request, advance, dtype, out)
    return out
