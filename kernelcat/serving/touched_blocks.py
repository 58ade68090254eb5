"""Which blocks of a large cache a computation touches, found by watching its PyTorch operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelcat.compat.pytorch import TorchDispatchMode, tree_leaves
from kernelcat.serving.storage_views import StorageSpan, extent, storage_of

BLOCK = 512

_INDEXING = {"index", "index_put_", "_index_put_impl_"}


def _indexed(tensor: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, int]:
    """The first byte of each piece that `tensor[indices]` selects, and the bytes over which a piece reaches."""
    axes: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        axes += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    axes += [None] * (tensor.dim() - len(axes))
    starts, reach = torch.tensor(tensor.storage_offset()), 1
    for index, size, step in zip(axes, tensor.shape, tensor.stride(), strict=True):
        if index is None:
            reach += (size - 1) * step
        else:
            starts = starts + index.cpu().long() % size * step
    return starts.flatten() * tensor.itemsize, reach * tensor.itemsize


class _Operations(TorchDispatchMode):
    def __init__(self, spans: Sequence[StorageSpan]) -> None:
        super().__init__()
        # For each block, the touched stretches that begin in it less those that ended before it.
        self.edges = {span: torch.zeros(-(-len(span) // BLOCK) + 1, dtype=torch.int64) for span in spans}

    def touch(self, tensor: Tensor, indices: Sequence[Tensor | None] = ()) -> None:
        for span, edges in self.edges.items():
            start, end = extent(tensor)
            if storage_of(tensor) == storage_of(span.tensors[0]) and span.start <= start < end <= span.end:
                starts, reach = _indexed(tensor, indices)
                starts = starts - span.start
                edges.index_add_(0, starts // BLOCK, torch.ones_like(starts))
                edges.index_add_(0, (starts + reach - 1) // BLOCK + 1, -torch.ones_like(starts))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        only_views = function.is_view and all(storage_of(output) == storage_of(args[0]) for output in outputs)
        if name in _INDEXING:
            self.touch(tensors.pop(0), args[1])
        elif name == "index_select":
            self.touch(tensors.pop(0), [None] * (args[1] % args[0].dim()) + [args[2]])
        elif only_views or name.startswith("new_") or name.endswith("_like"):
            return result
        for tensor in tensors:
            self.touch(tensor)
        return result


class _Conversions(TorchFunctionMode):
    """These read a host tensor without any operation."""

    def __init__(self, operations: _Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy):
            self._operations.touch(args[0])
        return function(*args, **kwargs or {})


def touched_blocks(compute: Callable[[], object], spans: Sequence[StorageSpan]) -> list[Tensor]:
    """For each span, whether `compute` reads or writes each `BLOCK` bytes of it."""
    with _Operations(spans) as operations, _Conversions(operations):
        compute()
    return [edges.cumsum(0)[:-1] > 0 for edges in operations.edges.values()]
