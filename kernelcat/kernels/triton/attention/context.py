"""Context attention on the core: extend attention with no prefix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention import arguments, ragged
from kernelcat.kernels.triton.attention.guards import guard
from kernelcat.kernels.triton.attention.plan import Plan, destination, heads, plan_for
from kernelcat.kernels.triton.replay import replayable

_ALARM = Alarm("attention.context_attention_fwd", q_offsets="b_start_loc", q_lengths="b_seq_len")


def launcher(kind: Any = Plan) -> Callable[..., None]:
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
        problem = ragged.Ragged(
            guard(_ALARM.on(q.device), q.shape[0]),
            heads(q),
            b_start_loc.contiguous(),
            b_seq_len.contiguous(),
            fresh=keys,
            fresh_scale=scale,
        )
        plan = plan_for(
            q.device,
            dims._replace(shared_kv=False),
            ragged,
            kind=kind,
            positive_scale=scale > 0,
            unordered=True,
            causal=bool(is_causal),
        )
        plan.run_unsplit(problem, destination(o), b_seq_len.numel(), q.shape[0])

    return context


context = launcher()
