"""Written views that the compiler would get wrong, because of their bases.

For an op that writes views, the compiler copies each view's base, cuts the views out of the copies, runs the op, and
stores the copies back one after another. `view(dtype)` and `detach()` begin a new base in the same memory, so:

- If two bases of one call overlap, the later copy restores what the op had overwritten in the earlier one.
- Inductor takes a cast to another element size for a new dense tensor, but cuts it at the old offset and strides.

All tensors here are fake.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from kernelcat.compat import dynamo
from kernelcat.compat.pytorch import base_of
from kernelcat.guards import overlap


def _meet(first: Tensor, second: Tensor) -> bool:
    if first.untyped_storage() is not second.untyped_storage():
        return False
    placed = overlap.traced_layouts(first, second, dynamo.present_value)
    return placed is None or overlap.overlap(*placed)


def _covers(base: Tensor, other: Tensor, inputs: Sequence[Tensor], joined: Collection[Any]) -> bool:
    """Whether `base` overlaps the base that the compiler sees for `other`, which is no larger than an input."""
    if base_of(other) is base or other.untyped_storage() is not base.untyped_storage():
        return False
    given = [tensor for tensor in inputs if base_of(tensor) is base_of(other) and _meet(tensor, other)]
    if given and base.untyped_storage() in joined:
        return True
    return any(_meet(base, tensor) for tensor in given or [base_of(other)])


def obstacle(
    calls: Iterable[Sequence[Tensor]], inputs: Sequence[Tensor], casts: Sequence[Tensor], joined: Collection[Any]
) -> str | None:
    """Why a graph must not be compiled, or None.

    Args:
        calls: for each call of an op, the tensors that its schema lets it write.
        inputs: those of the graph.
        casts: the graph's views whose elements have another size than those of the viewed tensor.
        joined: the storages in which inputs overlap, and so become views of one flat tensor.
    """
    outer_bases = {id(base_of(tensor)) for tensor in inputs}
    for written in calls:
        inner = [tensor for tensor in written if id(base_of(tensor)) not in outer_bases]
        if any(_meet(tensor, cast) for tensor, cast in itertools.product(inner, casts)):
            return "an op may write a `view(dtype)` with another element size; take that view outside"
        if any(_covers(base_of(tensor), other, inputs, joined) for tensor, other in itertools.product(inner, written)):
            return "an op may write views that `view(dtype)` or `detach()` sets apart; take those views outside"
    return None
