"""New keys and values into paged caches. One kernel serves every layout that `_layout` can describe."""

from __future__ import annotations

import functools

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.fp8 import storage, widen
from kernelcat.kernels.triton.common.rows import converted, load_columns, rows_at, strided, tile_rows
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, constants, launch, next_power_of_2

# Elements of the keys, and as many of the values, that a program takes.
_TILE = 1024
_WARPS = 4
# Triton lays a scattered store's threads along the rows first, so with few rows a warp touches fewer cache lines.
_SCATTERED_TILE = 256

_ROLES = {"slots": "slot_mapping", "remap": "swa_slot_mapping"}
_FLASH_ALARM = Alarm("attention.launch_reshape_and_cache_flash", **_ROLES)
_SHUFFLED_ALARM = Alarm("attention.launch_reshape_and_cache_shuffle_5d", **_ROLES)


@triton.jit
def _store(
    cache: tl.tensor, x: tl.tensor, scale: tl.tensor, slot: tl.tensor, head: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    if scale is not None:
        # Triton's `/` may be off in the last place, which would decide the many exact ties in fp8 at random.
        x = tl.div_rn(widen(x, tl.float32), scale)
    # Unsigned, since a live slot is never negative and signed division costs more.
    page, place = slot.to(tl.uint64) // LAYOUT.page_size, slot.to(tl.uint64) % LAYOUT.page_size
    within = place // LAYOUT.slot_run * LAYOUT.slot_outer + place % LAYOUT.slot_run * LAYOUT.slot_inner
    row = (page * LAYOUT.page + within).to(tl.int64) + head * LAYOUT.head
    column = tl.arange(0, LAYOUT.width)[None, :].to(tl.int64)
    feature = column // LAYOUT.feature_run * LAYOUT.feature_outer + column % LAYOUT.feature_run * LAYOUT.feature_inner
    live = (slot >= 0)[:, None] & (column < LAYOUT.dim)
    tl.store(cache + row[:, None] + feature, converted(x, cache.dtype.element_ty), live)


@triton.jit(
    do_not_specialize=["slot_stride", "remap_stride", "remap_size", "pages", "tokens"],
    do_not_specialize_on_alignment=["slots", "remap", "k_scale", "v_scale"],
)
def _paged_write(
    key: tl.tuple,
    value: tl.tuple,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    remap: tl.tensor,
    remap_stride: tl.tensor,
    remap_size: tl.tensor,
    pages: tl.tensor,
    alarm: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    tokens: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, head, live = tile_rows(tl.program_id(0), tokens, HEADS, ROWS)
    slot = tl.load(slots + token * slot_stride, live, other=-1)
    # Loaded whatever the slot, so that they need not wait for it.
    keys = load_columns(rows_at(key, token, head, live), 0, KEYS.dim, KEYS.width)
    values = load_columns(rows_at(value, token, head, live), 0, VALUES.dim, VALUES.width)
    if k_scale is not None:
        k_scale = tl.load(k_scale)
    if v_scale is not None:
        v_scale = tl.load(v_scale)
    capacity = pages.to(tl.int64) * KEYS.page_size
    if remap is None:
        slot, fault = checked_slots(slot, capacity, "slots")
    else:
        entry, fault = checked_slots(slot, remap_size, "slots")
        slot = tl.where(entry >= 0, tl.load(remap + entry * remap_stride, entry >= 0).to(tl.int64), -1)
        slot, remap_fault = checked_slots(slot, capacity, "remap")
        fault = tl.maximum(fault, remap_fault)
    _store(key_cache, keys, k_scale, slot, head, KEYS)
    _store(value_cache, values, v_scale, slot, head, VALUES)
    report(alarm, fault)


@functools.cache
def _layout(page: int, head: int, slots: tuple[int, int, int, int], features: tuple[int, int, int, int]) -> Constants:
    """Where a cache keeps an element. Its strides are constants of the model and the pool.

    `slots` and `features` are each (count, run, outer stride, inner stride): index i of that axis lies at
    i // run * outer + i % run * inner.
    """
    return constants(
        page=page,
        head=head,
        **dict(zip(("page_size", "slot_run", "slot_outer", "slot_inner"), slots, strict=True)),
        **dict(zip(("dim", "feature_run", "feature_outer", "feature_inner"), features, strict=True)),
        width=next_power_of_2(features[0]),
    )


def _plain_axis(count: int, stride: int) -> tuple[int, int, int, int]:
    return count, next_power_of_2(count), 0, stride


def _write(
    alarm: Alarm,
    sources: tuple[Tensor, Tensor],
    caches: tuple[Tensor, Tensor],
    layouts: tuple[Constants, Constants],
    tile: int,
    slots: Tensor,
    remap: Tensor | None,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    key, value = sources
    device = key.device
    (tokens, heads, dim), gpu = key.shape, gpu_of(device)
    rows = min(cdiv(tile, next_power_of_2(max(dim, value.shape[2]))), 64)
    launch(
        _paged_write,
        (cdiv(tokens * heads, rows),),
        device,
        strided(storage(key, gpu)),
        strided(storage(value, gpu)),
        storage(caches[0], gpu),
        storage(caches[1], gpu),
        slots,
        slots.stride(0),
        remap,
        0 if remap is None else remap.stride(0),
        0 if remap is None else remap.shape[0],
        caches[0].shape[0],
        alarm.on(device),
        *scales,
        tokens,
        *layouts,
        heads,
        rows,
        num_warps=_WARPS,
    )


def _flash_layout(cache: Tensor) -> Constants:
    (_, page_size, _, dim), (page, slot, head, feature) = cache.shape, cache.stride()
    return _layout(page, head, _plain_axis(page_size, slot), _plain_axis(dim, feature))


def write_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    swa_slot_mapping: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    layouts = _flash_layout(key_cache), _flash_layout(value_cache)
    caches, scales = (key_cache, value_cache), (k_scale, v_scale)
    _write(_FLASH_ALARM, (key, value), caches, layouts, _TILE, slot_mapping, swa_slot_mapping, scales)


def write_shuffled(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    swa_slot_mapping: Tensor | None = None,
) -> None:
    page_size, run = key_cache.shape[3:]
    page, head, outer, slot, inner = key_cache.stride()
    keys = _layout(page, head, _plain_axis(page_size, slot), (key.shape[2], run, outer, inner))
    page, head, outer, feature, inner = value_cache.stride()
    values = _layout(page, head, (page_size, run, outer, inner), _plain_axis(value.shape[2], feature))
    caches = key_cache, value_cache
    _write(_SHUFFLED_ALARM, (key, value), caches, (keys, values), _SCATTERED_TILE, slot_mapping, swa_slot_mapping)
