"""SGLang's Triton kernels for recurrent layers, called as its backends call them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import sglang_loader
from benchmarks.peers.base import Prepared, arguments_of, require
from benchmarks.peers.recurrent.steps import (
    CONV,
    DELTA,
    MAMBA,
    MAMBA_CHUNK,
    NORM,
    Kernels,
    Step,
    Work,
    norm_rows,
    prepare_steps,
)


def _module(name: str) -> Any:
    return sglang_loader.module(f"kernels.ops.{name}")


def _parents(s: Step) -> Tensor | None:
    """The parent of each draft in a tree: the latest earlier token that it sees."""
    if s.tree_mask is None:
        return None
    rows = s.by_request(s.tree_mask[:, 0]).tolist()
    parents = [[(word & (1 << token) - 1).bit_length() - 1 for token, word in enumerate(row)] for row in rows]
    return torch.tensor(parents, device=s.states.device)


def _with_drafts(s: Step, verify: Callable[..., Any], output: Callable[[Any], Tensor]) -> Work:
    """The drafts' states go to a buffer of their own, and from there to their slots only to be compared."""
    buffer = s.states.new_empty(len(s.lengths), s.lengths[0], *s.states.shape[1:])
    run = functools.partial(
        verify,
        disable_state_update=True,
        intermediate_states_buffer=buffer,
        intermediate_state_indices=torch.arange(len(buffer), dtype=torch.int32, device=buffer.device),
        cache_steps=s.lengths[0],
        retrieve_parent_token=_parents(s),
    )

    def finish(returned: Any) -> Tensor:
        s.states[s.draft_slots] = buffer.flatten(0, 1)
        return output(returned)

    return Work(run, finish)


def _conv_decode(s: Step) -> Work:
    update = _module("mamba.causal_conv1d_triton").causal_conv1d_update
    inputs = s.x, s.states, s.weight, s.bias, s.activation
    return Work(functools.partial(update, *inputs, conv_state_indices=s.state_slots))


def _conv_verify(s: Step) -> Work:
    """It also advances the request's own state."""
    require(s.tree_mask is None)
    buffer = s.states.new_empty(len(s.lengths), s.lengths[0], *s.states.mT.shape[1:]).mT
    run = functools.partial(
        _module("mamba.causal_conv1d_triton").causal_conv1d_update,
        *(s.by_request(s.x).mT, s.states, s.weight, s.bias, s.activation),
        conv_state_indices=s.state_slots,
        intermediate_conv_window=buffer,
        intermediate_state_indices=torch.arange(len(buffer), dtype=torch.int32, device=buffer.device),
    )
    return Work(run, lambda out: out.mT, has_states=False)


def _conv_prefill(s: Step) -> Work:
    kernels = _module("mamba.causal_conv1d_triton")
    # In later releases, the public name first asks the server for its platform.
    convolve = getattr(kernels, "_causal_conv1d_fn_triton", kernels.causal_conv1d_fn)
    batch = s.states, s.cu_seqlens_q, s.lengths, s.state_slots, s.has_state
    return Work(functools.partial(convolve, s.x.T, s.weight, s.bias, *batch, s.activation), lambda out: out.T)


def _delta_decode(s: Step) -> Work:
    kernels, out = _module("attention.fla.fused_recurrent"), torch.empty_like(s.v)
    inputs = s.mixed_qkv(), s.a.flatten(1), s.b, s.A_log, s.dt_bias.flatten(), s.q.shape[2] ** -0.5, s.states
    if s.a.dim() == 3:
        # With int32 slots it would build a CUDA kernel instead.
        decode, more = kernels.fused_recurrent_kda_packed_decode, (s.state_slots.long(), True, s.gate_lower_bound)
        return Work(functools.partial(decode, *inputs, out[:, None], *more), lambda _: out)
    decode = kernels.fused_recurrent_gated_delta_rule_packed_decode
    return Work(functools.partial(decode, *inputs, out[:, None], s.state_slots, True), lambda _: out)


def _delta_verify(s: Step) -> Work:
    verify = functools.partial(
        _module("attention.linear.fused_sigmoid_gating_recurrent").fused_sigmoid_gating_delta_rule_update,
        *(s.A_log, s.a.flatten(1), s.dt_bias, 1.0, 20.0, s.q[None], s.k[None], s.v[None], s.b, s.states, s.state_slots),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=s.cu_seqlens_q,
        is_kda=s.a.dim() == 3,
        lower_bound=s.gate_lower_bound,
    )
    return _with_drafts(s, verify, lambda out: out)


def _delta_prefill(s: Step) -> Work:
    s.states[s.state_slots] = s.initial_states()  # the server clears a slot when it gives it out
    inputs = s.q[None], s.k[None], s.v[None]
    batch = {"initial_state": s.states, "initial_state_indices": s.state_slots, "cu_seqlens": s.cu_seqlens_q}
    if s.a.dim() == 3:
        gates = {"A_log": s.A_log, "dt_bias": s.dt_bias, "lower_bound": s.gate_lower_bound, "beta_is_raw": True}
        kda = functools.partial(_module("attention.fla.kda").chunk_kda, *inputs, s.a[None], s.b[None], **gates)
        return Work(functools.partial(kda, **batch, use_qk_l2norm_in_kernel=True))
    gating = _module("attention.linear.fused_gdn_gating").fused_gdn_gating
    delta_rule = _module("attention.fla.chunk").chunk_gated_delta_rule

    def run() -> Any:
        return delta_rule(*inputs, *gating(s.A_log, s.a, s.b, s.dt_bias), **batch, use_qk_l2norm_in_kernel=True)

    return Work(run, lambda returned: returned[0])


def _mamba_steps(s: Step) -> Work:
    out = torch.empty_like(s.x)
    packed = {"x": s.x, "dt": s.dt[..., None].expand_as(s.x), "B": s.B, "C": s.C, "out": out}
    if s.draft_slots is not None:
        packed = {name: s.by_request(tensor) for name, tensor in packed.items()}
    options = {"dt_softplus": s.dt_softplus, "state_batch_indices": s.state_slots, **s.mamba_parameters()}
    run = functools.partial(_module("mamba.triton_ops.mamba_ssm").selective_state_update, s.states, **packed, **options)
    return Work(run, lambda _: out) if s.draft_slots is None else _with_drafts(s, run, lambda _: out)


def _mamba_prefill(s: Step) -> Work:
    scan, device = _module("mamba.triton_ops.ssd_combined").mamba_chunk_scan_combined, s.x.device
    out, slots, continues = torch.empty_like(s.x), s.state_slots.long(), bool(s.has_state.any())
    owners = torch.arange(len(s.lengths), dtype=torch.int32, device=device).repeat_interleave(s.cu_seqlens_q.diff())
    options = {"dt_bias": s.dt_bias, "dt_softplus": s.dt_softplus, "state_dtype": s.states.dtype, "out": out[None]}
    options |= {"seq_idx": owners[None], "cu_seqlens": s.cu_seqlens_q, "return_varlen_states": True}
    if continues:
        # A chunk is cut again wherever a request starts.
        cuts = sorted({*range(0, len(s.x), MAMBA_CHUNK), *itertools.accumulate(s.lengths[:-1])})
        starts = torch.tensor(cuts, dtype=torch.int32, device=device)
        options |= {"chunk_indices": starts // MAMBA_CHUNK, "chunk_offsets": starts % MAMBA_CHUNK}
    inputs = s.x[None], s.dt[None], -s.A_log.exp(), s.B[None], s.C[None], MAMBA_CHUNK, s.D

    def run() -> None:
        initial = torch.where(s.has_state[:, None, None, None], s.states[slots], 0) if continues else None
        s.states[slots] = scan(*inputs, **options, initial_states=initial)

    return Work(run, lambda _: out)


_KERNELS: Kernels = {
    (CONV, "decode"): _conv_decode,
    (CONV, "verify"): _conv_verify,
    (CONV, "prefill"): _conv_prefill,
    (DELTA, "decode"): _delta_decode,
    (DELTA, "verify"): _delta_verify,
    (DELTA, "prefill"): _delta_prefill,
    (MAMBA, "decode"): _mamba_steps,
    (MAMBA, "verify"): _mamba_steps,
    (MAMBA, "prefill"): _mamba_prefill,
}


def _norm(call: dict[str, Any]) -> Prepared:
    a = arguments_of(NORM, call)
    x, gate, weight = norm_rows(a)
    if a.activation == "sigmoid":
        norm = _module("attention.fla.fused_norm_gate").rms_norm_gated
        run = functools.partial(norm, x, gate, weight, None, "sigmoid", eps=a.eps)
    else:
        options = {"eps": a.eps, "group_size": a.x.shape[2], "norm_before_gate": not a.gate_first, "is_rms_norm": True}
        norm = _module("attention.fla.layernorm_gated").rms_norm_gated
        run = functools.partial(norm, x=x, weight=weight, bias=None, z=gate, **options)
    return Prepared(run, lambda out: {"return": out})


def prepare(op: str, call: dict[str, Any]) -> Prepared:
    return _norm(call) if op == NORM else prepare_steps(_KERNELS, op, call)
