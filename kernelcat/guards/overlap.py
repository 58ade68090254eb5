"""Refusing a call in which a written tensor shares memory with another argument."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from kernelcat.registry.errors import MalformedCallError
from kernelcat.registry.host import tensors_in
from kernelcat.registry.op import Arguments, Op

# Slices of one buffer take NumPy's solver a few steps. Strides that defeat it are taken to overlap.
_MOST_STEPS = 100_000


def span(tensor: Tensor) -> int:
    """The elements from a tensor's first to its last, gaps included. It must not be empty."""
    strides = tensor.stride()
    return sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1


def extent(tensor: Tensor) -> int:
    """The same in bytes."""
    return tensor.nbytes if tensor.is_contiguous() else span(tensor) * tensor.itemsize


class Layout(NamedTuple):
    """Where a tensor's elements lie, in bytes from its first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        size = tensor.itemsize
        return cls(tuple(tensor.shape), tuple([step * size for step in tensor.stride()]), size)

    def _array_at(self, address: int) -> Any:
        """Its bytes, which are never touched. Axes without a gap between them become one, as each slows the solver."""
        shape, strides = [self.itemsize], [1]
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if step == shape[-1] * strides[-1]:
                shape[-1] *= size
            elif size != 1:
                shape.append(size)
                strides.append(step)
        fields = {"shape": tuple(shape), "strides": tuple(strides), "typestr": "V1", "data": (address, True)}
        return numpy.asarray(SimpleNamespace(__array_interface__=fields))


@functools.lru_cache(maxsize=4096)
def overlap(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two tensors have a byte in common, if the second starts `distance` bytes after the first."""
    start = 1 + max(-distance, 0)
    try:
        return numpy.shares_memory(first._array_at(start), second._array_at(start + distance), _MOST_STEPS)  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True


def tensors_overlap(first: Tensor, second: Tensor) -> bool:
    return overlap(Layout.of(first), Layout.of(second), second.data_ptr() - first.data_ptr())


def _coincide(written: Layout, other: Layout, distance: int) -> bool:
    """Whether equal indices lead to equal addresses, in `other` or in one entry along an extra first axis of it."""
    if len(other.shape) == len(written.shape) + 1:
        entry = Layout(other.shape[1:], other.strides[1:], other.itemsize)
        return any(_coincide(written, entry, distance + i * other.strides[0]) for i in range(other.shape[0]))
    if distance or written.itemsize != other.itemsize or len(written.shape) != len(other.shape):
        return False
    axes = zip(written.shape, other.shape, written.strides, other.strides, strict=True)
    return all(step == other_step or min(size, other_size) == 1 for size, other_size, step, other_step in axes)


def _tensors(op: Op, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """By path, those that have addresses."""
    found = {}
    for name, value in given.items():
        if isinstance(value, Tensor):
            found[name] = value
        elif value is not None:
            found.update(tensors_in(Tensor, name, value, op.attributes))
    return {path: tensor for path, tensor in found.items() if not tensor.is_meta}


def _pairs(op: Op, arguments: Arguments, tensors: Mapping[str, Tensor]) -> list[tuple[int, int]]:
    """The places of each written tensor and each other one on its device. Two written ones come once."""
    names = op.written(arguments)
    written = {i for i, path in enumerate(tensors) if path.partition("[")[0].partition(".")[0] in names}
    devices = [tensor.device for tensor in tensors.values()] if written else []
    others = range(len(tensors))
    return [(i, j) for i in sorted(written) for j in others if (j < i or j not in written) and devices[i] == devices[j]]


def _judge(op: Op, in_place: set[Any], paths: tuple[str, str], first: Layout, second: Layout, distance: int) -> None:
    may_coincide = paths in in_place
    if overlap(first, second, distance) and not (may_coincide and _coincide(first, second, distance)):
        expected = "memory of its own" + (f" or exactly that of {paths[1]}" if may_coincide else "")
        got = f"memory that overlaps {paths[1]}"
        raise MalformedCallError(f"{op.name}: {paths[0]}: expected {expected}, since it is written, got {got}")


def _in_place(op: Op, arguments: Arguments) -> set[tuple[str, str]]:
    pairs = list(op.in_place(arguments)) if op.in_place else []
    return {*pairs, *((second, first) for first, second in pairs)}


def check_for(op: Op, arguments: Arguments, given: Mapping[str, Any]) -> Callable[[Sequence[Any]], None] | None:
    """The check for the calls that have this one's metadata, or None if nothing in them could overlap.

    It takes a call's values in the order of `given`, and reads their addresses afresh each time.
    """
    tensors = {path: tensor for path, tensor in _tensors(op, given).items() if tensor.numel()}
    if not (pairs := _pairs(op, arguments, tensors)):
        return None
    names, paths, in_place = list(given), list(tensors), _in_place(op, arguments)
    extents = [extent(tensor) for tensor in tensors.values()]
    # Two tensors can overlap only if the distance between their starts is within these bounds.
    bounds = [(i, j, -extents[j], extents[i]) for i, j in pairs]
    # With shapes and strides fixed, a pair's verdict depends on that distance alone.
    harmless: set[tuple[int, int, int]] = set()

    def search(values: Sequence[Any]) -> list[Tensor]:
        found = _tensors(op, dict(zip(names, values, strict=True)))
        return [found[path] for path in paths]

    pick: Any = operator.itemgetter(*map(names.index, paths)) if tensors.keys() <= given.keys() else search
    address = Tensor.data_ptr

    def check(values: Sequence[Any]) -> None:
        at = [*map(address, pick(values))]
        for i, j, low, high in bounds:
            if low < at[j] - at[i] < high and (i, j, at[j] - at[i]) not in harmless:
                now = pick(values)
                _judge(op, in_place, (paths[i], paths[j]), Layout.of(now[i]), Layout.of(now[j]), at[j] - at[i])
                harmless.add((i, j, at[j] - at[i]))

    return check


def traced_layouts(first: Tensor, second: Tensor, value_of: Callable[[Any], Any]) -> tuple[Layout, Layout, int] | None:
    """What `overlap` takes, for two of the compiler's fake tensors in one storage. None if a size depends on data.

    `value_of` gives a symbolic size's present value, or None if it has none.
    """
    distance = value_of(second.storage_offset() * second.itemsize - first.storage_offset() * first.itemsize)
    one, other = (
        Layout(tuple(map(value_of, shape)), tuple(map(value_of, strides)), itemsize)
        for shape, strides, itemsize in map(Layout.of, (first, second))
    )
    known = None not in (distance, *one.shape, *one.strides, *other.shape, *other.strides)
    return (one, other, distance) if known else None


def check_traced(op: Op, arguments: Arguments, value_of: Callable[[Any], Any]) -> None:
    """The check for the compiler's fake tensors, since it may hand the op copies of what it writes."""
    tensors = _tensors(op, vars(arguments))
    paths = list(tensors)
    for i, j in _pairs(op, arguments, tensors):
        first, second = tensors[paths[i]], tensors[paths[j]]
        if first.untyped_storage() is second.untyped_storage() and (placed := traced_layouts(first, second, value_of)):
            _judge(op, _in_place(op, arguments), (paths[i], paths[j]), *placed)
