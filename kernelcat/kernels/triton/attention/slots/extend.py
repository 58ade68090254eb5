"""Extend attention on the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import FARTHEST, Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.core.mask import NARROW
from kernelcat.kernels.triton.attention.plan.kernels import KernelsFor
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.slots import arguments
from kernelcat.kernels.triton.attention.slots.problem import SLOTS, SlotConstants, SlotProblem
from kernelcat.kernels.triton.common.tensors import heads, varying
from kernelcat.kernels.triton.runtime.replay import replayable

_ALARM = Alarm("attention.extend_attention_fwd", **arguments.EXTEND_ROLES)


def launcher(split: bool = True, kernels: KernelsFor = arguments.SLOT_KERNELS) -> Callable[..., None]:
    @replayable
    def extend(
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
        k_scale: float,
        v_scale: float,
        sm_scale: float | None = None,
        logit_cap: float = 0.0,
        skip_prefix_custom_mask: bool = True,
        sliding_window_size: int = -1,
        sinks: Tensor | None = None,
        window_kv_offsets: Tensor | None = None,
        xai_temperature_len: int = -1,
        lse_extend: Tensor | None = None,
        skip_prefix: bool = False,
        skip_extend: bool = False,
        page_size: int = 1,
        score_mod: Any = None,
        aux_tensors: Sequence[Tensor] | None = None,
        extend_seq_lens_cpu: Sequence[int] | None = None,
        identity_kv_indices: bool = False,
    ) -> None:
        if k_buffer.shape[1:] != k_extend.shape[1:] or v_buffer.shape[1:] != v_extend.shape[1:]:
            # The op admits caches of other dims only where it reads none of their slots.
            k_buffer, v_buffer, skip_prefix = k_extend, v_extend, True
        cached, dims = arguments.cache(q_extend, k_buffer, v_buffer, kv_indices)
        scale = float(sm_scale or dims.head_dim**-0.5)
        window = min(int(sliding_window_size), FARTHEST) if sliding_window_size > 0 else None
        problem = SlotProblem(
            guard(_ALARM.on(q_extend.device), q_extend.shape[0], max_len_extend),
            q=heads(q_extend),
            q_offsets=qo_indptr.contiguous(),
            kv_offsets=kv_indptr.contiguous(),
            listed_code=varying(kv_indices.numel()),
            cached=None if skip_prefix else cached,
            cached_scale=None if skip_prefix else scale * float(k_scale),
            v_scale=float(v_scale),
            new_kv=None if skip_extend else arguments.keys_at(k_extend, v_extend),
            new_scale=None if skip_extend else scale,
            scoring=arguments.scoring(logit_cap, xai_temperature_len, score_mod, aux_tensors),
            window=window,
            table=arguments.mask_table(custom_mask, mask_indptr, window_kv_offsets if window else None),
        )
        masked = custom_mask is not None
        variant = Variant(
            causal=bool(is_causal) and not masked,
            positive_scale=bool(scale > 0 and k_scale > 0),
            narrow=window is not None and window <= NARROW and bool(is_causal),
            invariant=not split,
            score_mod=score_mod,
        )
        own = SlotConstants(masked, masked and not skip_prefix_custom_mask)
        plan = plan_for(q_extend.device, dims, SLOTS, variant, kernels, own)
        out, batch, tokens = destination(o_extend, sinks, lse_extend), qo_indptr.numel() - 1, q_extend.shape[0]
        keys, reach = 0 if skip_prefix else kv_indices.numel(), window + 1 if window and is_causal else FARTHEST
        plan.run(problem, out, batch, tokens, int(max_len_extend), keys, reach)

    return extend


extend = launcher()
extend_unsplit = launcher(split=False)
