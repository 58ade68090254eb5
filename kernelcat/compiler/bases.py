"""Written views that the compiler would get wrong, because of their bases.

For an op that writes views, the compiler copies each view's base, cuts the views out of the copies, runs the op, and
stores the copies back one after another. `view(dtype)` and `detach()` begin a new base in the same memory, so:

- If two bases of one call overlap, the later copy restores what the op had overwritten in the earlier one.
- Inductor takes a cast to another element size for a new dense tensor, but cuts it at the old offset and strides.
- It does the same to a base that is a part of a computed tensor, since it computes that part alone.

All tensors here are fake.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from kernelcat.compat import dynamo
from kernelcat.compat.pytorch import base_of, was_changed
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


def _is_part_of_a_result(base: Tensor, inputs: Sequence[Tensor]) -> bool:
    """To the compiler, an input that PyTorch's own operations change is a result too."""
    storage = base.untyped_storage()
    if any(tensor.untyped_storage() is storage and not was_changed(tensor) for tensor in inputs):
        return False
    return dynamo.present_value(storage.nbytes() - base.numel() * base.itemsize) != 0


def obstacle(
    calls: Iterable[Sequence[Tensor]],
    inputs: Sequence[Tensor],
    views: Sequence[tuple[Tensor, Tensor]],
    joined: Collection[Any],
) -> str | None:
    """Why a graph must not be compiled, or None.

    Args:
        calls: for each call of an op, the tensors that its schema lets it write.
        inputs: those of the graph.
        views: each view that the graph takes in those tensors' storages, with the tensor that it takes it of.
        joined: the storages in which inputs overlap, and so become views of one flat tensor.
    """
    new_bases = {id(view) for view, source in views if base_of(view) is view and view is not source}
    casts = [view for view, source in views if view.itemsize != source.itemsize]
    for written in calls:
        for tensor in written:
            if id(base := base_of(tensor)) not in new_bases:
                continue
            if any(_meet(tensor, cast) for cast in casts):
                return "an op may write a `view(dtype)` with another element size; take that view outside"
            if any(_covers(base, other, inputs, joined) for other in written):
                return "an op may write views that `view(dtype)` or `detach()` sets apart; take those views outside"
            if tensor is not base and _is_part_of_a_result(base, inputs):
                return "an op may write a view of a slice's `view(dtype)` or `detach()`; call that before slicing"
    return None
