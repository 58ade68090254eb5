"""Turning the arguments that several attention ops share into the core's tuples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernelcat.kernels.triton.attention.core.layout import Keys
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.plan.kernels import Portable
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.attention.slots.problem import CustomMask
from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.tensors import heads, pack_count, varying
from kernelcat.kernels.triton.runtime.hardware import gpu_of

_NO_STEPS, _NO_MASK = Scoring(), CustomMask()
# Left to choose, ptxas squeezes the one-warp tile of these ops into 168 registers, which is 8% slower.
SLOT_KERNELS = Portable(one_warp_registers=248)
DECODE_ROLES = {"kv_offsets": "kv_indptr", "slots": "kv_indices"}
EXTEND_ROLES = DECODE_ROLES | {"q_offsets": "qo_indptr", "longest": "max_len_extend", "skipped": "window_kv_offsets"}
EXTEND_ROLES |= {"mask_offsets": "mask_indptr", "mask": "custom_mask"}


def keys_at(k: Tensor, v: Tensor, slots: Tensor | None = None) -> Keys:
    return Keys(heads(k), heads(v), pack_count(k.shape[0]), None if slots is None else slots.contiguous())


def mask_table(entries: Tensor | None, offsets: Tensor | None, skipped: Tensor | None = None) -> CustomMask:
    if entries is None or offsets is None:
        return _NO_MASK
    skipped = None if skipped is None else skipped.contiguous()
    return CustomMask(entries.contiguous(), varying(entries.numel()), offsets.contiguous(), skipped)


def cache(q: Tensor, k: Tensor, v: Tensor, slots: Tensor | None) -> tuple[Keys, Dims]:
    """Whether the values are a view of the keys is read off the tensors, so no promise about it can be wrong."""
    if k.itemsize == 1:
        gpu = gpu_of(q.device)
        k, v = storage(k, gpu), storage(v, gpu)
    keys = keys_at(k, v, slots)
    (_, query_heads, head_dim), (_, kv_heads, v_dim) = q.shape, v.shape
    address = k.data_ptr()
    # Empty tensors all have the address 0. Either answer is right for them, so take a full cache's.
    shared = address == v.data_ptr() and keys.k[1:] == keys.v[1:] and (address != 0 or v_dim < head_dim)
    return keys, Dims(query_heads, kv_heads, head_dim, v_dim, q.itemsize, k.itemsize, shared)


def scoring(
    logit_cap: float, xai_temperature_len: int, score_mod: Any, aux_tensors: Sequence[Tensor] | None
) -> Scoring:
    if logit_cap <= 0 and xai_temperature_len <= 0 and score_mod is None:
        return _NO_STEPS
    cap = float(logit_cap) if logit_cap > 0 else None
    length = float(xai_temperature_len) if xai_temperature_len > 0 else None
    if score_mod is None or not aux_tensors:
        return Scoring(cap, length)
    return Scoring(cap, length, heads(aux_tensors[0]), aux_tensors[0].shape[-1])
