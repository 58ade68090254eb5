"""flash-linear-attention's kernels for recurrent layers.

They take one state for each request. Gathering those from the pool and putting them back is not timed.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers.base import Prepared, arguments_of
from benchmarks.peers.recurrent.steps import CONV, DELTA, NORM, Kernels, Step, Work, norm_rows, prepare_steps


def _conv_windows(s: Step) -> Tensor:
    """Its states have a further, oldest column."""
    return torch.nn.functional.pad(s.initial_states(), (1, 0)).contiguous()


def _keep(s: Step, out: Tensor, states: Tensor) -> Tensor:
    s.states[s.state_slots] = states[..., -s.states.shape[-1] :].to(s.states.dtype)
    return out


def _conv_decode(s: Step) -> Work:
    from fla.modules.causal_conv1d.ops import causal_conv1d_update

    run = functools.partial(causal_conv1d_update, s.x, _conv_windows(s), None, s.weight, s.bias, s.activation)
    return Work(run, lambda returned: _keep(s, *returned))


def _conv_prefill(s: Step) -> Work:
    from fla.modules.causal_conv1d.ops import causal_conv1d

    inputs = s.x[None], s.weight, s.bias, None, _conv_windows(s) if s.has_state.any() else None, True, s.activation
    run = functools.partial(causal_conv1d, *inputs, cu_seqlens=s.cu_seqlens_q.long())
    return Work(run, lambda returned: _keep(s, *returned))


def _delta(s: Step, is_prompt: bool) -> Work:
    from fla.ops import gated_delta_rule, kda

    inputs = {"q": s.q[None], "k": s.k[None], "v": s.v[None], "g": s.a[None], "beta": s.b[None]}
    if s.a.dim() == 3:
        kernel = kda.chunk_kda if is_prompt else kda.fused_recurrent_kda
        inputs["lower_bound"] = s.gate_lower_bound
    else:
        kernel = gated_delta_rule.chunk_gdn if is_prompt else gated_delta_rule.fused_recurrent_gdn
    run = functools.partial(
        kernel,
        **inputs,
        A_log=s.A_log,
        dt_bias=s.dt_bias.flatten(),
        initial_state=s.initial_states(),
        output_final_state=True,
        state_v_first=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        cu_seqlens=s.cu_seqlens_q.long(),
    )
    return Work(run, lambda returned: _keep(s, *returned))


_KERNELS: Kernels = {
    (CONV, "decode"): _conv_decode,
    (CONV, "prefill"): _conv_prefill,
    (DELTA, "decode"): functools.partial(_delta, is_prompt=False),
    (DELTA, "prefill"): functools.partial(_delta, is_prompt=True),
}


def _norm(call: dict[str, Any]) -> Prepared:
    from fla.modules.norm import fused_norm_gate, layernorm_gated

    a = arguments_of(NORM, call)
    x, gate, weight = norm_rows(a)
    if a.gate_first:
        run = functools.partial(layernorm_gated.rmsnorm_fn, x, weight, None, gate, a.eps, a.x.shape[2], False)
    else:
        run = functools.partial(fused_norm_gate.rms_norm_gated, x, gate, weight, None, a.activation, eps=a.eps)
    return Prepared(run, lambda out: {"return": out})


def prepare(op: str, call: dict[str, Any]) -> Prepared:
    return _norm(call) if op == NORM else prepare_steps(_KERNELS, op, call)
