"""Tensors and numbers in the forms that a `PagedProblem` holds them in."""

from __future__ import annotations

from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import FARTHEST
from kernelcat.kernels.triton.attention.paged.problem import Extents, Factor, Paging, PairTable
from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.tensors import View, pack_count, table_rows, varying
from kernelcat.kernels.triton.runtime.hardware import gpu_of

NO_FACTOR, _NO_TABLE = Factor(), PairTable()


def view(tensor: Tensor, heads_first: bool) -> View:
    """An axis of one element may have any stride, which must not decide what is compiled."""
    size, shape, strides = tensor.itemsize, tensor.shape, tensor.stride()
    pages = size * strides[0] if len(shape) == 4 and shape[0] > 1 else 0
    rows, heads = size * strides[-3] if shape[-3] > 1 else 0, size * strides[-2] if shape[-2] > 1 else 0
    if heads_first:
        rows, heads = heads, rows
    return View(storage(tensor, gpu_of(tensor.device)) if size == 1 else tensor, pages, rows, heads)


def scale_of(scale: float | Tensor | None) -> tuple[float, Factor]:
    """A scale as the product of a number on the host and an optional one on the device."""
    if isinstance(scale, Tensor):
        stride = scale.stride(-1) if scale.dim() and scale.shape[-1] > 1 else 0
        return 1.0, Factor(scale, stride, varying(scale.stride(0)) if scale.dim() == 2 else None)
    return 1.0 if scale is None else float(scale), NO_FACTOR


def pair_table(table: Tensor | None) -> PairTable:
    if table is None:
        return _NO_TABLE
    request, head, query, key = (varying(step * (n > 1)) for n, step in zip(table.shape, table.stride(), strict=True))
    dense = table.shape[3] <= 1 or table.stride(3) == 1
    return PairTable(table, request, head, query, None if dense else key, pack_count(table.shape[3]))


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def limit(count: int, on: bool) -> int | None:
    return min(int(count), FARTHEST) if on else None


def pages_of(
    tables: Tensor,
    lengths: Tensor,
    pages: int,
    page: int,
    beams: Tensor | None = None,
    capacity: int = 0,
    fixed: int = 0,
) -> tuple[Extents, Paging]:
    """Where the keys lie in a cache of `pages` pages. With a `capacity`, all but its `fixed` slots form a ring."""
    room = tables.shape[1] * page if pages and len(tables) else 0
    paging = Paging(*table_rows(tables), pack_count(pages))
    if beams is not None:
        room = min(room, beams.shape[1])
        paging = Paging(*paging[:3], *table_rows(beams), pack_count(len(tables)))
    if 0 < capacity < 2 * FARTHEST:
        room, paging = FARTHEST if capacity <= room else room, paging._replace(fixed=fixed, ring=capacity - fixed)
    return Extents(lengths=lengths.contiguous(), size_code=pack_count(min(room, FARTHEST))), paging


def extents_of(offsets: Tensor | None, rows: int, ranges: Tensor | None) -> Extents:
    if offsets is not None:
        return Extents(offsets.contiguous(), size_code=pack_count(rows))
    return Extents(None, pack_count(rows), None if ranges is None else ranges.contiguous())
