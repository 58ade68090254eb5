"""The pieces that cases of index ops are made of. Values follow from host integers, so they build on any device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Inputs

# The size of the made-up KV cache.
SLOTS = 1 << 20
# More requests than a kernel scans in one step, with a run of empty ones that is longer than a step too.
MANY = (2, 0, 1) * 90 + (0,) * 520 + (1, 3)


def cycled(pattern: Sequence[int], batch: int | None) -> list[int]:
    """`pattern` repeated or cut to `batch` entries; with None, as it is."""
    return list(pattern if batch is None else itertools.islice(itertools.cycle(pattern), batch))


def starts_of(sizes: Sequence[int], gap: int = 0) -> list[int]:
    """Where segments begin if `gap` unused entries precede each, and where one more would."""
    return list(itertools.accumulate((size + gap for size in sizes), initial=gap))


def scattered(make: Inputs, *shape: int, seed: int = 0, below: int = SLOTS) -> Tensor:
    """Values in no useful order, which are all distinct as long as they number at most `below`, a power of two."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count, device=make.device) + seed) * 40503 % below).view(shape)


def slot_table(make: Inputs, *shape: int, seed: int = 0) -> Tensor:
    return make.ints(scattered(make, *shape, seed=seed), torch.int32)


def pool(make: Inputs, lengths: Sequence[int], width: int) -> tuple[Tensor, list[int]]:
    """A `req_to_token` table, and each request's row. That of an empty request is far out of range."""
    rows = make.permutation(len(lengths) + 2).tolist()
    return slot_table(make, len(rows), width), [row if n else 2**30 for row, n in zip(rows, lengths, strict=False)]


def window_mapping(make: Inputs) -> Tensor:
    """From slots to sliding-window slots. Every fifth has none, and the last entry is no sentinel."""
    mapping = scattered(make, SLOTS, seed=1)
    mapping[1::5] = -1
    return make.ints(mapping, torch.int64)


def output(make: Inputs, *shape: int) -> Tensor:
    return make.poison(*shape, dtype=torch.int32)
