"""Inputs that several sparse ops share."""

from __future__ import annotations

import torch

from kernelcat.ops.common.cases import Inputs

FILLERS = (-1, -2, -(2**31))


def slot_lists(make: Inputs, rows: int, entries: int, slots: int, fillers: bool) -> torch.Tensor:
    """Host lists `[rows, entries]` of slots from 1 on. With `fillers`, a third are negative, and so is all of row 1."""
    lists = torch.randint(1, slots, (rows, entries), generator=make.generator, dtype=torch.int32)
    if fillers:
        dropped = torch.randint(3 * len(FILLERS), lists.shape, generator=make.generator)
        dropped[1:2] %= len(FILLERS)
        for kind, filler in enumerate(FILLERS):
            lists[dropped == kind] = filler
    return lists


def unlisted(slots: int, listed: torch.Tensor) -> torch.Tensor:
    """The host mask of the slots that are not among `listed`."""
    mask = torch.ones(slots, dtype=torch.bool)
    mask[listed[listed >= 0]] = False
    return mask


def spoil(cache: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Put NaN in the rows of `cache [slots, heads, width]` that the host `mask` marks."""
    return cache.copy_(torch.where(mask.to(cache.device)[:, None, None], torch.nan, cache.float()))
