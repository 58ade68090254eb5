"""Calls of which the compiler would lose a write.

For an op that writes views, the compiler copies each view's base, runs the op on the copies, and stores them back one
after another. `view(dtype)` and `detach()` begin a new base in the same memory. If two bases of one call overlap, the
later copy therefore restores what the op had overwritten in the earlier one.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from kernelcat.compat import dynamo
from kernelcat.compat.pytorch import base_of
from kernelcat.guards import overlap

REASON = "an op writes views of one tensor that `view(dtype)` or `detach()` sets apart; take those views outside it"


def _meet(first: Tensor, second: Tensor) -> bool:
    """Whether two fake tensors of one storage may overlap."""
    placed = overlap.traced_layouts(first, second, dynamo.present_value)
    return placed is None or overlap.overlap(*placed)


def lose_a_write(calls: Iterable[Sequence[Tensor]], inputs: Sequence[Tensor], joined: Collection[Any] = ()) -> bool:
    """Whether that happens in a graph. All tensors are fake.

    Args:
        calls: for each call of an op, the tensors that it may write.
        inputs: those of the graph. The compiler sees no base beyond them.
        joined: the storages in which inputs overlap, and so become views of one flat tensor.
    """
    outer_bases = {id(base_of(tensor)) for tensor in inputs}
    for first, second in (pair for written in calls for pair in itertools.permutations(written, 2)):
        base, other, storage = base_of(first), base_of(second), first.untyped_storage()
        if id(base) in outer_bases or other is base or second.untyped_storage() is not storage:
            continue
        given = [tensor for tensor in inputs if base_of(tensor) is other and _meet(tensor, second)]
        if (given and storage in joined) or any(_meet(base, tensor) for tensor in given or [other]):
            return True
    return False
