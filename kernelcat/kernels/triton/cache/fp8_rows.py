"""Writing FlashMLA's fp8 rows of 656, 584 and 528 bytes. `write_fp8_rows` describes them."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.packed_page import little_endian, quantise_groups, store_packed
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.rows import load_floats, store_columns
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, launch
from kernelcat.kernels.triton.runtime.replay import replayable

_ALARM = Alarm("attention.write_fp8_rows", "slot_mapping")
_ROWS = tl.constexpr(4)
_CODES, _SCALE_BYTES, _PLAIN = tl.constexpr(512), tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _plain_pairs(source: tl.tuple, FIRST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd ones of the features that stay in bf16."""
    return tl.split(tl.reshape(load_floats(source, FIRST, FIRST + _PLAIN, _PLAIN), (_ROWS, _PLAIN // 2, 2)))


@triton.jit(do_not_specialize=["count", "pages"], do_not_specialize_on_alignment=["slots"])
def _write(
    kv: tl.tuple,
    cache: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    alarm: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BYTES: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> None:
    E4M3: tl.constexpr = tl.float8e4nv if HAS_E4M3 else tl.uint8
    token = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    source = (kv[0] + (token * kv[1])[:, None], kv[2], (token < count)[:, None])
    whole, slot = load_floats(source, 0, _CODES, _CODES), tl.load(slots + token * slot_stride, token < count, -1)
    slot, fault = checked_slots(slot, pages.to(tl.int64) * PAGE_SIZE, "slot_mapping")
    if BYTES == 584:
        even, odd = _plain_pairs(source, _CODES - _PLAIN)
        store_packed((cache, page_stride, 1), slot, slot >= 0, (whole, even, odd), PAGE_SIZE, E4M3)
    else:
        starts = cache + (slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * BYTES)
        target = (starts[:, None], 1, (slot >= 0)[:, None])
        codes, exponents = quantise_groups(whole, 128 if BYTES == 656 else 32, E4M3)
        store_columns(target, 0, _CODES, codes)
        if BYTES == 656:
            # As an fp32 number, a power of two has a low half of zeros and its bf16 form as the high half.
            scales = (exponents << 23).to(tl.float32, bitcast=True)
            store_columns(target, _CODES, _CODES + _SCALE_BYTES, little_endian(tl.zeros_like(scales), scales))
            even, odd = _plain_pairs(source, _CODES)
            store_columns(target, _CODES + _SCALE_BYTES, BYTES, little_endian(even, odd))
        else:
            store_columns(target, _CODES, BYTES, exponents.to(tl.uint8))
    report(alarm, fault)


@replayable
def write(kv: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    (pages, page_size, _, row_bytes), count, device = cache.shape, len(kv), cache.device
    arguments = (kv, *kv.stride()), cache, cache.stride(0), slot_mapping, slot_mapping.stride(0), count, pages
    fixed = {"PAGE_SIZE": page_size, "BYTES": row_bytes, "HAS_E4M3": gpu_of(device).has_e4m3}
    launch(_write, (cdiv(count, _ROWS.value),), device, *arguments, _ALARM.on(device), **fixed, num_warps=4)
