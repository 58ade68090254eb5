"""Writing new keys and values into paged caches, in FlashAttention's layout and in AMD's vectorised one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, INDICES, INTEGERS, KERNEL_FLOATS, narrow
from kernelcat.ops.common.specs import register_triton
from kernelcat.registry.op import Arguments, Feature, Op

_STORED = (*FLOATS, *FP8, torch.uint8)
_KERNEL_STORED = (*KERNEL_FLOATS, *FP8, torch.uint8)


def _destinations(slot_mapping: Tensor, swa_slot_mapping: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tokens that are written, and their final slots."""
    tokens = (slot_mapping >= 0).nonzero()[:, 0]
    slots = slot_mapping[tokens].long()
    if swa_slot_mapping is not None:
        slots = swa_slot_mapping[slots].long()
    return tokens[slots >= 0], slots[slots >= 0]


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor


def _put(cache: Tensor, index: tuple[Tensor | slice, ...], rows: Tensor, scale: Tensor | None = None) -> None:
    cache, rows = _as_floats(cache), _as_floats(rows)
    if scale is not None:
        # Divided in the precision of the data even as the oracle, since the quotient's rounding settles ties in fp8.
        dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
        rows = rows.to(dtype) / scale.reshape(1).to(dtype)
    cache[index] = narrow(rows, cache.dtype)


def launch_reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    swa_slot_mapping: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Write `key` and `value [T, H, D]` into caches `[pages, B, H, D]`. Keys and values may differ in D.

    Token t has the slot s = `slot_mapping[t]`, or with `swa_slot_mapping`, `swa_slot_mapping[s]`, and goes to
    `[s // B, s % B]`. A slot that is negative, before or after the remapping, is skipped. Keys are divided by `k_scale`
    and values by `v_scale`, each a one-element fp32 tensor or None, and then rounded to the cache's dtype, saturating
    in fp8. uint8 stands for e4m3 bytes. Where two tokens share a slot, its contents are unspecified.
    """
    tokens, slots = _destinations(slot_mapping, swa_slot_mapping)
    index = slots // key_cache.shape[1], slots % key_cache.shape[1]
    _put(key_cache, index, key[tokens], k_scale)
    _put(value_cache, index, value[tokens], v_scale)


def launch_reshape_and_cache_shuffle_5d(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    swa_slot_mapping: Tensor | None = None,
) -> None:
    """Write `key` and `value [T, H, D]` into `key_cache [pages, H, D/X, B, X]` and `value_cache [pages, H, B/X, D, X]`.

    Slots and dtypes are as in `launch_reshape_and_cache_flash`, with no scales. For place i of page p, feature d of a
    key goes to `[p, h, d // X, i, d % X]` and of a value to `[p, h, i // X, d, i % X]`.
    """
    tokens, slots = _destinations(slot_mapping, swa_slot_mapping)
    runs, page_size, run = key_cache.shape[2:]
    page, place, each = slots // page_size, slots % page_size, slice(None)
    _put(key_cache, (page, each, each, place), key[tokens].unflatten(2, (runs, run)))
    _put(value_cache, (page, each, place // run, each, place % run), value[tokens])


def _check_tokens(arguments: Arguments) -> Checker:
    c = Checker(arguments)
    c.tensor("key", "T H D", _STORED)
    c.tensor("value", "T H Dv", _STORED)
    c.tensor("slot_mapping", "T", INDICES)
    c.tensor("swa_slot_mapping", "_", INTEGERS, optional=True)
    return c


def _check_page_size(c: Checker) -> None:
    if c["B"] < 1:
        fail("key_cache", "at least one slot a page", c["B"])


def _check_flash(arguments: Arguments) -> None:
    c = _check_tokens(arguments)
    c.tensor("key_cache", "pages B H D", _STORED, written=True)
    c.tensor("value_cache", "pages B H Dv", _STORED, written=True)
    _check_page_size(c)
    for name in ("k_scale", "v_scale"):
        scale = c.tensor(name, None, torch.float32, optional=True)
        if scale is not None and scale.numel() != 1:
            fail(name, "one element", f"shape {list(scale.shape)}")


def _check_shuffled(arguments: Arguments) -> None:
    c = _check_tokens(arguments)
    key_cache = c.tensor("key_cache", "pages H D/X B X", _STORED, written=True)
    _check_page_size(c)
    if c["X"] < 1 or c["D/X"] * c["X"] != c["D"] or c["B"] % c["X"]:
        fail("key_cache", f"shape [pages, H, D/X, B, X] with D = {c['D']} and X dividing B", list(key_cache.shape))
    c["B/X"] = c["B"] // c["X"]
    c.tensor("value_cache", "pages H B/X Dv X", _STORED, written=True)


def _check_slots(a: Arguments, page_size: int) -> None:
    name, last = "slot_mapping", len(a.key_cache) * page_size - 1
    if a.swa_slot_mapping is not None:
        check_range(name, a.slot_mapping, None, len(a.swa_slot_mapping) - 1)
        name = "swa_slot_mapping"
    check_range(name, _destinations(a.slot_mapping, a.swa_slot_mapping)[1], None, last)


def _written_rows(a: Arguments) -> dict[str, Any]:
    slots, page_size = _destinations(a.slot_mapping, a.swa_slot_mapping)[1], a.key_cache.shape[1]
    return dict.fromkeys(("key_cache", "value_cache"), (slots // page_size, slots % page_size))


def _written_shuffled(a: Arguments) -> dict[str, Any]:
    slots, (page_size, run) = _destinations(a.slot_mapping, a.swa_slot_mapping)[1], a.key_cache.shape[3:]
    page, place, each = slots // page_size, slots % page_size, slice(None)
    return {"key_cache": (page, each, each, place), "value_cache": (page, each, place // run, each, place % run)}


_ROLES = {"key": "key", "value": "value", "key_cache": "key_cache", "value_cache": "value_cache"}
_REMAP = Feature("remap", lambda a: a.swa_slot_mapping is not None, {"swa_slot_mapping": None})

WRITE_FLASH = register_op(
    Op(
        "attention.launch_reshape_and_cache_flash",
        launch_reshape_and_cache_flash,
        check=_check_flash,
        check_values=lambda a: _check_slots(a, a.key_cache.shape[1]),
        writes=("key_cache", "value_cache"),
        roles=_ROLES,
        features=(
            _REMAP,
            Feature("k_scale", lambda a: a.k_scale is not None, {"k_scale": None}),
            Feature("v_scale", lambda a: a.v_scale is not None, {"v_scale": None}),
        ),
        defined=_written_rows,
        cases="kernelcat.ops.cache.cases.paged_write:FLASH",
    )
)

WRITE_SHUFFLED = register_op(
    Op(
        "attention.launch_reshape_and_cache_shuffle_5d",
        launch_reshape_and_cache_shuffle_5d,
        check=_check_shuffled,
        check_values=lambda a: _check_slots(a, a.key_cache.shape[3]),
        writes=("key_cache", "value_cache"),
        roles=_ROLES,
        features=(_REMAP,),
        defined=_written_shuffled,
        cases="kernelcat.ops.cache.cases.paged_write:SHUFFLED",
    )
)

for _op, _launcher, _features in (
    (WRITE_FLASH, "write_flash", {"remap", "k_scale", "v_scale"}),
    (WRITE_SHUFFLED, "write_shuffled", {"remap"}),
):
    register_triton(
        _op,
        f"cache.paged_write:{_launcher}",
        _KERNEL_STORED,
        features=_features,
        description="Keys and values in one launch, any strides",
        batch_invariant=True,
    )
