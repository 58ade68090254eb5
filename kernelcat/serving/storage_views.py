"""A call's tensors as views of stretches of memory, so that a copy keeps their strides, alignment and aliasing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# Kernels are compiled for the alignment of their tensors, which a copy keeps up to this.
_ALIGNMENT = 256


def extent(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return start, start + (reach * tensor.itemsize if tensor.numel() else 0)


def storage_of(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def view_of(data: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A tensor in the bytes `data`, from the byte `offset` on."""
    whole = data[: len(data) - len(data) % dtype.itemsize].view(dtype)
    return whole[offset // dtype.itemsize :].as_strided(shape, strides)


@dataclass(eq=False)
class StorageSpan:
    """The bytes `start:end` of one storage, and the tensors that overlap in them."""

    start: int
    end: int
    tensors: list[Tensor]

    def __len__(self) -> int:
        return self.end - self.start

    def data(self) -> Tensor:
        first = self.tensors[0]
        empty = torch.empty(0, dtype=torch.uint8, device=first.device)
        return empty.set_(first.untyped_storage(), self.start, (len(self),), (1,))

    def offset(self, tensor: Tensor) -> int:
        return extent(tensor)[0] - self.start


def spans_of(tensors: Iterable[Tensor]) -> list[StorageSpan]:
    """Tensors without elements are in none. Views of one pool that do not overlap get a span each."""
    storages: dict[Any, list[StorageSpan]] = {}
    for tensor in sorted((t for t in tensors if t.numel() and not t.is_meta), key=extent):
        start, end = extent(tensor)
        spans = storages.setdefault(storage_of(tensor), [])
        if not spans or start >= spans[-1].end:
            spans.append(StorageSpan(start - start % _ALIGNMENT, end, []))
        spans[-1].end = max(spans[-1].end, end)
        spans[-1].tensors.append(tensor)
    return [span for spans in storages.values() for span in spans]


def mapped(value: Any, change: Callable[[Tensor], Tensor], attributes: Sequence[str]) -> Any:
    """`value` with each of its tensors changed. An object that has some of `attributes` is reduced to those."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(mapped(item, change, attributes) for item in value)
    if isinstance(value, Mapping):
        return {key: mapped(item, change, attributes) for key, item in value.items()}
    if names := [name for name in attributes if hasattr(value, name)]:
        return SimpleNamespace(**{name: mapped(getattr(value, name), change, ()) for name in names})
    return value


def with_copies(call: Mapping[str, Any], spans: Iterable[StorageSpan], attributes: Sequence[str]) -> dict[str, Any]:
    """The call, with the tensors in `spans` moved to copies of them."""
    moved: dict[int, Tensor] = {}
    for span in spans:
        data = span.data().clone()
        moved |= {id(t): view_of(data, span.offset(t), t.dtype, t.shape, t.stride()) for t in span.tensors}
    return mapped(call, lambda tensor: moved.get(id(tensor), tensor), attributes)
