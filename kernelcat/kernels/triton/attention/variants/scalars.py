"""Scalars that travel inside a problem's tuple: scales that live on the device, and strides that follow the batch."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def times(value: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`value` multiplied by the number that `scale` points at. None stands for 1."""
    if scale is None:
        return value
    else:
        return value * tl.load(scale).to(tl.float32)


def varying(stride: int) -> int:
    """Encode a stride, for `stride_of`, so that no value of it causes a compilation.

    Triton specialises every integer in a tuple on being 1 and on being a multiple of 16. The code is neither.
    """
    return 2 * stride + 3


@triton.jit
def stride_of(code: tl.tensor) -> tl.tensor:
    return (code >> 1).to(tl.int64) - 1


def pack_count(count: int) -> int:
    """Like `varying`, for a number below 2^31. As the high half of an argument, it takes no register to decode."""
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
