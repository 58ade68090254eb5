"""Quantising index keys into their pages."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.quantise import quantised
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector, count_of, vector
from kernelcat.kernels.triton.indexer.cache import (
    NAN_EXPONENT,
    SCALE_BYTES,
    Cache,
    cache_of,
    format_of,
    key_starts,
    scale_starts,
)
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import replayable
from kernelcat.kernels.triton.sparse import fp4

_ALARM = Alarm("attention.write_index_keys", "slots")


@triton.jit
def _fp8(keys: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of the codes and of the scales."""
    scale = tl.maximum(tl.max(tl.where(keys == keys, tl.abs(keys), 0.0), 1), 1e-4)[:, None] * (1 / 448)
    bits = scale.to(tl.int32, bitcast=True)
    if C.power_of_two_scales:
        bits = (bits + 0x7FFFFF) & 0x7F800000
    codes = quantised(keys, bits.to(tl.float32, bitcast=True), tl.uint8)
    # The sign of a NaN differs between machines.
    return tl.where(codes == 0xFF, 0x7F, codes), (bits >> (8 * tl.arange(0, SCALE_BYTES))[None, :]).to(tl.uint8)


@triton.jit(do_not_specialize=["tokens"])
def _write(k: tl.tuple, cache: Cache, slots: Vector, tokens: tl.tensor, alarm: tl.tensor, C: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64) * C.rows + tl.arange(0, C.rows)
    live = token < tokens
    slot = tl.where(live, read(slots, token, live), -1)
    slot, fault = checked_slots(slot, count_of(cache.pages_code).to(tl.int64) * C.page, "slots")
    base, row_stride, column_stride = k
    column = tl.arange(0, C.padded_dim)[None, :].to(tl.int64)
    codes = tl.load(base + token[:, None] * row_stride + column * column_stride, live[:, None] & (column < C.dim), 0.0)
    page, row, stored = slot // C.page, slot % C.page, (slot >= 0)[:, None]
    if C.fp8 or C.mxfp4:
        keys = codes.to(tl.float32)
        if C.fp8:
            codes, scales = _fp8(keys, C)
        else:
            spoiled = tl.min((tl.abs(keys) < float("inf")).to(tl.int32), 1)[:, None] == 0
            codes, scales = fp4._quantised(k, token, live)
            codes, scales = tl.where(spoiled, 0, codes), tl.where(spoiled, NAN_EXPONENT, scales)
        tl.store(scale_starts(cache, page, row, C)[:, None] + tl.arange(0, SCALE_BYTES)[None, :], scales, stored)
    place = tl.arange(0, codes.shape[1])[None, :]
    tl.store(key_starts(cache, page, row)[:, None] + place, codes, stored & (place < C.code_width))
    report(alarm, fault)


@replayable
def write_index_keys(k: Tensor, k_cache: Tensor, slots: Tensor, *, power_of_two_scales: bool = False) -> None:
    (tokens, dim), device = k.shape, k.device
    form, padded_dim = format_of(k_cache, dim), next_power_of_2(dim)
    rows = fp4._ROWS.value if form["mxfp4"] else min(max(1024 // padded_dim, 1), 16)
    fixed = constants(**form, padded_dim=padded_dim, rows=rows, power_of_two_scales=bool(power_of_two_scales))
    arguments = (k, *k.stride()), cache_of(k_cache), vector(slots), tokens, _ALARM.on(device)
    launch(_write, (cdiv(tokens, rows),), device, *arguments, C=fixed, num_warps=4)
