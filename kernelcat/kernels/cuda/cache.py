"""Writes into a paged cache, on FlashInfer."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import is_vectorised, readable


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
    """FlashInfer copies bytes, so the spec declines scales and changes of dtype."""
    import flashinfer

    slots = slot_mapping.long()
    if swa_slot_mapping is not None and len(swa_slot_mapping):
        slots = torch.where(slots < 0, slots, swa_slot_mapping[slots.clamp_min(0)])
    # It cannot skip a token. Counting those that remain waits for the GPU.
    kept = (slots >= 0).nonzero()[:, 0]
    if len(kept) < len(slots):
        key, value, slots = key[kept], value[kept], slots[kept]
    if not key.numel():
        return
    pages, places = slots // key_cache.shape[1], slots % key_cache.shape[1]
    if not (is_vectorised(key_cache) and is_vectorised(value_cache)):
        # Its 16-byte stores would fault. Selection cannot see addresses, and a cache is too large to copy.
        key_cache[pages, places], value_cache[pages, places] = key, value
        return
    # Each token is a request that owns one page.
    offsets = torch.arange(len(slots) + 1, dtype=torch.int32, device=key.device)
    flashinfer.append_paged_kv_cache(
        *(readable(key), readable(value), offsets[:-1], places, (key_cache, value_cache), pages, offsets, places + 1)
    )
