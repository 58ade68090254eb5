"""MXFP4 indexer vectors, quantised into new tensors or into a paged cache."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_WIDTH, _GROUPS, _GROUP, _CODE_BYTES = tl.constexpr(128), tl.constexpr(4), tl.constexpr(32), tl.constexpr(64)
_ROWS = tl.constexpr(16)
# That of the smallest scale, 1e-4, rounded up to a power of two.
_LEAST_EXPONENT = tl.constexpr(114)

_ALARM = Alarm("attention.store_fp4_index_k_cache", "loc")


@triton.jit
def _quantised(x: tl.tuple, row: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of the rows' codes `[rows, 64]` and exponents `[rows, 4]`."""
    base, row_stride, column_stride = x
    column = tl.arange(0, _WIDTH)[None, :].to(tl.int64)
    loaded = tl.load(base + row[:, None] * row_stride + column * column_stride, live[:, None], 0.0)
    groups = tl.reshape(loaded.to(tl.float32), [_ROWS, _GROUPS, _GROUP])
    # 6 is 1.5 * 2^2, and the addition carries into the exponent exactly when the mantissa is above 1.5.
    largest = tl.max(tl.abs(groups), 2).to(tl.int32, bitcast=True)
    exponent = tl.maximum(((largest + 0x3FFFFF) >> 23) - 2, _LEAST_EXPONENT)
    y = groups * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, :, None]

    # Times 2^-126, an fp32's exponent and first mantissa bit are those of E2M1, subnormals included.
    size = tl.abs(y)
    if loaded.dtype == tl.float32:
        # That product drops up to two bits near a threshold. Folded into the third, they still break a tie.
        bits = size.to(tl.int32, bitcast=True)
        size = ((bits | ((bits & 3) + 3)) & -4).to(tl.float32, bitcast=True)
    magnitude = ((size * 2.0**-126).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 22
    low, high = tl.split(tl.reshape(tl.where(y < -0.25, magnitude + 8, magnitude), [_ROWS, _CODE_BYTES, 2]))
    return (low + high * 16).to(tl.uint8), exponent.to(tl.uint8)


@triton.jit
def _store_bytes(starts: tl.tensor, data: tl.tensor, live: tl.tensor) -> None:
    tl.store(starts[:, None] + tl.arange(0, data.shape[1])[None, :], data, live[:, None])


@triton.jit(do_not_specialize=["count"])
def _quantize(x: tl.tuple, codes: tl.tensor, scales: tl.tensor, count: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    data, exponents = _quantised(x, row, row < count)
    _store_bytes(codes + row * _CODE_BYTES, data, row < count)
    _store_bytes(scales.to(tl.pointer_type(tl.uint8)) + row * _GROUPS, exponents, row < count)


@triton.jit(do_not_specialize=["count", "pages"], do_not_specialize_on_alignment=["loc"])
def _store(
    x: tl.tuple,
    cache: tl.tensor,
    page_stride: tl.tensor,
    loc: tl.tensor,
    loc_stride: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    alarm: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    slot = tl.load(loc + row * loc_stride, row < count, -1)
    data, exponents = _quantised(x, row, row < count)
    slot, fault = checked_slots(slot, pages.to(tl.int64) * PAGE_SIZE, "loc")
    page, offset = cache + slot // PAGE_SIZE * page_stride, slot % PAGE_SIZE
    _store_bytes(page + offset * _CODE_BYTES, data, slot >= 0)
    _store_bytes(page + PAGE_SIZE * _CODE_BYTES + offset * _GROUPS, exponents, slot >= 0)
    report(alarm, fault)


def _rows(x: Tensor) -> tuple[tuple[Tensor, int, int], int]:
    """The rows with their strides, and their number. Leading axes that no one stride describes are copied."""
    rows = x if x.dim() == 2 else x.reshape(-1, _WIDTH.value)
    return (rows, rows.stride(0), rows.stride(1)), rows.shape[0]


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    (rows, count), device = _rows(x), x.device
    codes = torch.empty(count, _CODE_BYTES.value, dtype=torch.int8, device=device)
    scales = torch.empty(count, dtype=torch.int32, device=device)
    launch(_quantize, (cdiv(count, _ROWS.value),), device, rows, codes, scales, count, num_warps=4)
    return codes, scales


def store(input: Tensor, cache: Tensor, loc: Tensor, *, page_size: int) -> None:
    (rows, count), device = _rows(input), cache.device
    arguments = rows, cache, cache.stride(0), loc, loc.stride(0), count, cache.shape[0], _ALARM.on(device)
    launch(_store, (cdiv(count, _ROWS.value),), device, *arguments, PAGE_SIZE=int(page_size), num_warps=4)
