"""Tensors, strides and sizes in the forms in which kernels take them inside tuples.

Triton compiles a kernel anew when an integer in a tuple is 1 or a multiple of 16, and `do_not_specialize` does not
reach into tuples. So numbers that follow the batch travel as codes that are never either.
"""

from __future__ import annotations

from typing import Any, NamedTuple, overload

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.runtime.launch import next_power_of_2


@triton.jit
def times(value: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`value` multiplied by the number that `scale` points at. None stands for 1."""
    if scale is None:
        return value
    else:
        return value * tl.load(scale).to(tl.float32)


def varying(stride: int) -> int:
    """Encode a stride, or any other 64-bit number, for `stride_of`."""
    return 2 * stride + 3


@triton.jit
def size_of(code: tl.tensor) -> tl.tensor:
    """The number that `varying` encoded, in 32 bits unless it is large."""
    return (code >> 1) - 1


@triton.jit
def stride_of(code: tl.tensor) -> tl.tensor:
    return (code >> 1).to(tl.int64) - 1


def pack_count(count: int) -> int:
    """Encode a number below 2^31 for `count_of`. As the high half of an argument, it takes no register to decode."""
    return count << 32 | 0x80000001


@triton.jit
def count_of(code: tl.tensor) -> tl.tensor:
    return (code >> 32).to(tl.int32)


def table_rows(table: Tensor) -> tuple[Tensor, int]:
    """An index table with dense rows, and its encoded row stride."""
    table = dense_rows(table)
    return table, varying(table.stride(0))


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor` if its last axis has stride 1, otherwise a copy."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class Heads(NamedTuple):
    """A tensor `[rows, heads, width]` whose last axis is dense."""

    base: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor


def heads(tensor: Tensor) -> Heads:
    row_stride, head_stride, _ = tensor.stride()
    return Heads(tensor, row_stride, head_stride)


class View(NamedTuple):
    """A tensor `[pages, rows, heads, width]` whose last axis is dense.

    A padded batch has a page for each request, and a packed one a single page. The strides are in bytes, so that what
    Triton specialises on is the alignment that wide loads need: a width of 72 then does as well as one of 64.
    """

    base: tl.tensor
    page_bytes: tl.tensor
    row_bytes: tl.tensor
    head_bytes: tl.tensor


@triton.jit
def _times(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """In 64 bits. Of two unsigned words that is one instruction; of signed ones, widened outside a loop, it is four."""
    if index.dtype == tl.int32:
        index = index.to(tl.uint32)
    if stride.dtype == tl.int32:
        stride = stride.to(tl.uint32)
    return index.to(tl.int64) * stride.to(tl.int64)


@triton.jit
def starts(view: View, page: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the rows' first elements. `page` may be None for page 0."""
    first = view.base.to(tl.pointer_type(tl.int8)) + _times(head, view.head_bytes) + _times(row, view.row_bytes)
    if page is not None:
        first += _times(page, view.page_bytes)
    return first.to(view.base.dtype)


class Vector(NamedTuple):
    base: Any
    stride: Any


class Table(NamedTuple):
    """A 2-D tensor whose width may change between calls. `row_code` is its row stride, encoded by `varying`."""

    base: Any
    row_code: Any
    column_stride: Any


@overload
def vector(tensor: Tensor) -> Vector: ...
@overload
def vector(tensor: Tensor | None) -> Vector | None: ...
def vector(tensor: Tensor | None) -> Vector | None:
    return None if tensor is None else Vector(tensor, tensor.stride(0))


@overload
def table(tensor: Tensor) -> Table: ...
@overload
def table(tensor: Tensor | None) -> Table | None: ...
def table(tensor: Tensor | None) -> Table | None:
    if tensor is None:
        return None
    row_stride, column_stride = tensor.stride()
    return Table(tensor, varying(row_stride), column_stride)


def padded(width: int) -> int:
    """Matrix instructions need a power of two, and at least 16."""
    return max(next_power_of_2(width), 16)


def split_width(width: int) -> tuple[int, int]:
    """Cut a head dim into two parts that pad to less than the whole would: 192 is 128 + 64, but 112 stays whole."""
    main = padded(width) // 2
    return (main, width - main) if main >= 32 and padded(width - main) < main else (width, 0)
