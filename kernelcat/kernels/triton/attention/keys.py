"""Where keys and values lie.

A reader is a device function `(keys, span, kv_head, j, inside, C) -> (k, k_tail, v, present, faults)` that loads
the keys `j` of a span, one a row. `inside` is None, or false for the rows past the span's end, which must not be
touched and must come back as 0: a weight of 0 does not cancel a NaN. `present` is the mask of the keys that exist, and
`faults` are those of their slots or pages (see `guards`).
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.guards import confined, stray
from kernelcat.kernels.triton.attention.queries import Heads, load_rows, load_split, row_starts


class Keys(NamedTuple):
    """Keys and values `[rows, kv_heads, width]`, and the list of rows to take, or None to take them in order."""

    k: Heads
    v: Heads
    rows_code: tl.tensor
    slots: tl.tensor


class Span(NamedTuple):
    """The keys `lo .. hi` of one request, whose key 0 is at `origin` in its list and has the position `position`."""

    origin: tl.tensor
    position: tl.tensor
    lo: tl.tensor
    hi: tl.tensor


@triton.jit
def key_starts(tensor: Heads, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`row_starts` for 32-bit rows, in one multiply-add of unsigned words. That saves a sixth of a decode's loop."""
    SIZE: tl.constexpr = tensor.base.dtype.element_ty.primitive_bitwidth // 8
    if SIZE > 2 or (tensor.row_stride + row).dtype != tl.int32:
        return row_starts(tensor, row, head)
    else:
        pitch = (tensor.row_stride + head.to(tl.int32) * 0).to(tl.uint32) * SIZE
        first = (tensor.base + head.to(tl.int64) * tensor.head_stride).to(tl.pointer_type(tl.int8))
        return (first + row.to(tl.uint32).to(tl.int64) * pitch.to(tl.int64)).to(tensor.base.dtype)


@triton.jit
def load_pair(
    k_starts: tl.tensor,
    v_starts: tl.tensor,
    live: tl.tensor,
    SHARED: tl.constexpr,
    C: tl.constexpr,
    tails: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """With `SHARED`, the values are the main part of the keys, and one read serves both."""
    k, k_tail = load_split(k_starts, live, C, tails)
    if SHARED:
        return k, k_tail, k
    else:
        return k, k_tail, load_rows(v_starts, live, C.v_width, C.v_tile)


@triton.jit
def entries(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Of a slot list or a page table, and 0 for keys that are not `inside`."""
    if inside is None:
        return tl.load(pointers)
    else:
        return tl.load(pointers, inside, 0)


@triton.jit
def read_rows(keys: Keys, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The reader for a slot list, or for consecutive rows."""
    if keys.slots is None:
        row, faults = span.origin.to(tl.int32) + j, j * 0
    else:
        slot = entries(keys.slots + span.origin + j, inside)
        row, faults = confined(slot, keys.rows_code), stray(slot, keys.rows_code, "slots")
    SHARED: tl.constexpr = C.shared_kv and keys.slots is not None
    k, k_tail, v = load_pair(key_starts(keys.k, row, kv_head), key_starts(keys.v, row, kv_head), inside, SHARED, C)
    return k, k_tail, v, j < span.hi, faults
