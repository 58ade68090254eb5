"""Draft verification on the core: causal extend attention whose cache scales may live on the device."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.slots import arguments
from kernelcat.kernels.triton.attention.slots.problem import SLOTS, SlotConstants, SlotProblem
from kernelcat.kernels.triton.common.tensors import heads, varying
from kernelcat.kernels.triton.runtime.replay import replayable

_ALARM = Alarm("attention.verify_splitkv_fwd", **arguments.EXTEND_ROLES)


def _factors(scale: Tensor | float | None, q: Tensor) -> tuple[float, Tensor | None]:
    """A scale as the product of a number on the host and an optional one on the device."""
    if not isinstance(scale, Tensor):
        return 1.0 if scale is None else float(scale), None
    # A host tensor's value is no part of the call's metadata. Passed as a number, it would go stale in a replay.
    return 1.0, scale if scale.device == q.device else torch.full((1,), float(scale), device=q.device)


def _are_chains(q: Tensor, keys_and_values: tuple[Tensor, ...], batch: int, drafts: Any) -> bool:
    """Whether every request has `drafts` queries, and all keys and values have one shape that suits them."""
    row = keys_and_values[0].shape[1:]
    if q.dim() != 3 or len(row) != 2 or any(tensor.shape[1:] != row for tensor in keys_and_values):
        return False
    if not isinstance(drafts, numbers.Integral) or isinstance(drafts, bool) or min(int(drafts), batch, row[0]) < 1:
        return False
    tokens, query_heads, width = q.shape
    return tokens == batch * int(drafts) and query_heads % row[0] == 0 and width == row[1]


def _launcher(split: bool) -> Callable[..., bool]:
    @replayable
    def verify(
        q_extend: Tensor,
        k_extend: Tensor,
        v_extend: Tensor,
        o_extend: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        custom_mask: Tensor | None,
        is_causal: bool,
        mask_indptr: Tensor | None,
        max_len_extend: int,
        k_scale: Tensor | float | None,
        v_scale: Tensor | float | None,
        sm_scale: float | None = None,
        logit_cap: float | None = 0.0,
        skip_prefix_custom_mask: bool = True,
        sliding_window_size: int | None = -1,
        sinks: Tensor | None = None,
        window_kv_offsets: Tensor | None = None,
        xai_temperature_len: int | None = -1,
        max_bs: int | None = None,
    ) -> bool:
        batch = qo_indptr.numel() - 1
        if sinks is not None or max(sliding_window_size or 0, logit_cap or 0, xai_temperature_len or 0) > 0:
            return False
        if not (is_causal and _are_chains(q_extend, (k_extend, v_extend, k_buffer, v_buffer), batch, max_len_extend)):
            return False
        cached, dims = arguments.cache(q_extend, k_buffer, v_buffer, kv_indices)
        scale = float(sm_scale or dims.head_dim**-0.5)
        (k_host, k_device), (v_host, v_device) = _factors(k_scale, q_extend), _factors(v_scale, q_extend)
        masked = custom_mask is not None
        problem = SlotProblem(
            guard(_ALARM.on(q_extend.device), q_extend.shape[0], max_len_extend),
            q=heads(q_extend),
            q_offsets=qo_indptr.contiguous(),
            kv_offsets=kv_indptr.contiguous(),
            listed_code=varying(kv_indices.numel()),
            cached=cached,
            cached_scale=scale * k_host,
            v_scale=v_host,
            k_factor=k_device,
            v_factor=v_device,
            new_kv=arguments.keys_at(k_extend, v_extend),
            new_scale=scale,
            table=arguments.mask_table(custom_mask, mask_indptr),
        )
        positive = scale > 0 and k_host > 0 and k_device is None
        variant, own = (
            Variant(causal=not masked, positive_scale=positive, invariant=not split),
            SlotConstants(masked, masked and not skip_prefix_custom_mask),
        )
        plan = plan_for(q_extend.device, dims, SLOTS, variant, arguments.SLOT_KERNELS, own)
        plan.run(problem, destination(o_extend), batch, q_extend.shape[0], int(max_len_extend), kv_indices.numel())
        return True

    return verify


verify = _launcher(split=True)
verify_unsplit = _launcher(split=False)
