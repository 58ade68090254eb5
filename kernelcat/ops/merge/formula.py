"""The LSE merge in PyTorch, for every reference that combines partial attention results."""

from __future__ import annotations

import torch


def merge_partials(outputs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge `outputs [N, ..., D]` with natural-log `lses [N, ...]` over their first axis.

    A part whose LSE is infinite, of either sign, is empty: its output is ignored, whatever it holds.
    """
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -torch.inf)
    # A softmax, unlike exp(lses - total), does not inherit the rounding of a large total.
    weights = lses.softmax(0).masked_fill(empty, 0)
    return (weights[..., None] * outputs.masked_fill(empty[..., None], 0)).sum(0), lses.logsumexp(0)
