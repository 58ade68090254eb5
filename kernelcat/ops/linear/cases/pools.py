"""State pools whose unused slots hold NaN, and rates of decay."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Inputs


def scattered_slots(make: Inputs, count: int, padding: Sequence[int] = ()) -> list[int]:
    """Distinct slots of a pool of `count + 2`, with -1 at the places in `padding`."""
    return [-1 if place in padding else slot for place, slot in enumerate(make.permutation(count + 2)[:count].tolist())]


def pool_of(
    make: Inputs, size: int, used: Sequence[int], *shape: int, dtype: torch.dtype, transposed: bool = False
) -> Tensor:
    """`[size, *shape]`. If `transposed`, its last two axes are swapped in memory."""
    pool = make.normal(size, *shape, dtype=dtype)
    for slot in set(range(size)) - set(used):
        pool[slot] = torch.nan
    return pool.mT.contiguous().mT if transposed else pool


def decay_rates(make: Inputs, heads: int, ends: tuple[float, float], axes: int = 1) -> Tensor:
    """A geometric series, shaped `[H]`, `[H, 1, 1]` or `[1, H, 1, 1]`."""
    rates = torch.logspace(math.log10(ends[0]), math.log10(ends[1]), heads)
    return make.place(rates.view({1: (-1,), 3: (-1, 1, 1), 4: (1, -1, 1, 1)}[axes]))
