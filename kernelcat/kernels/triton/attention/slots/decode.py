"""Decode attention on the core. It splits the keys by its own rule, in scratch of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.plan.kernels import KernelsFor
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.slots import arguments
from kernelcat.kernels.triton.attention.slots.problem import SLOTS, SlotConstants, SlotProblem
from kernelcat.kernels.triton.common.tensors import heads, varying
from kernelcat.kernels.triton.runtime.replay import replayable

_ALARM = Alarm("attention.decode_attention_fwd", **arguments.DECODE_ROLES)


def launcher(split: bool = True, kernels: KernelsFor = arguments.SLOT_KERNELS) -> Callable[..., None]:
    @replayable
    def decode(
        q: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        o: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        attn_logits: Tensor,
        attn_lse: Tensor,
        num_kv_splits: Tensor,
        max_kv_splits: int,
        sm_scale: float,
        k_scale: float,
        v_scale: float,
        logit_cap: float = 0.0,
        sinks: Tensor | None = None,
        xai_temperature_len: int = -1,
        has_mla: bool = False,
        use_pdl: bool = False,
        page_size: int = 1,
        score_mod: Any = None,
        aux_tensors: Sequence[Tensor] | None = None,
        enable_lean: bool | None = None,
        lean_Mp: Tensor | None = None,
        lean_Lp: Tensor | None = None,
        lean_Op: Tensor | None = None,
        lean_locks: Tensor | None = None,
    ) -> None:
        cached, dims = arguments.cache(q, k_buffer, v_buffer, kv_indices)
        scale = float(sm_scale) * float(k_scale)
        problem = SlotProblem(
            guard(_ALARM.on(q.device), q.shape[0]),
            q=heads(q),
            kv_offsets=kv_indptr.contiguous(),
            listed_code=varying(kv_indices.numel()),
            cached=cached,
            cached_scale=scale,
            v_scale=float(v_scale),
            scoring=arguments.scoring(logit_cap, xai_temperature_len, score_mod, aux_tensors),
        )
        variant = Variant(
            one_token=True, positive_scale=scale > 0, invariant=not split, score_mod=score_mod, sink_in_lse=False
        )
        plan = plan_for(q.device, dims, SLOTS, variant, kernels, SlotConstants())
        # The whole LSE goes to the first of each head's entries.
        out, batch = destination(o, sinks, attn_lse), q.shape[0]
        plan.run(problem, out, batch, batch, 1, kv_indices.numel())

    return decode


decode = launcher()
decode_unsplit = launcher(split=False)
