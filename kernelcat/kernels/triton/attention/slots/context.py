"""Context attention on the core: extend attention with no prefix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.plan.kernels import KernelsFor
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.slots import arguments
from kernelcat.kernels.triton.attention.slots.problem import SLOTS, SlotProblem
from kernelcat.kernels.triton.common.tensors import heads
from kernelcat.kernels.triton.runtime.replay import replayable

_ALARM = Alarm("attention.context_attention_fwd", q_offsets="b_start_loc", q_lengths="b_seq_len")
_ANY_ORDER = replace(SLOTS, first_tangled=None, unordered=True)


def launcher(kernels: KernelsFor = arguments.SLOT_KERNELS) -> Callable[..., None]:
    @replayable
    def context(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        b_start_loc: Tensor,
        b_seq_len: Tensor,
        max_input_len: int,
        is_causal: bool = True,
        sm_scale: float | None = None,
    ) -> None:
        keys, dims = arguments.cache(q, k, v, None)
        scale = dims.head_dim**-0.5 if sm_scale is None else float(sm_scale)
        problem = SlotProblem(
            guard(_ALARM.on(q.device), q.shape[0]),
            heads(q),
            b_start_loc.contiguous(),
            b_seq_len.contiguous(),
            new_kv=keys,
            new_scale=scale,
        )
        variant = Variant(causal=bool(is_causal), positive_scale=scale > 0)
        plan = plan_for(q.device, dims._replace(shared_kv=False), _ANY_ORDER, variant, kernels)
        plan.run_unsplit(problem, destination(o), b_seq_len.numel(), q.shape[0])

    return context


context = launcher()
