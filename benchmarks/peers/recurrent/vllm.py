"""vLLM's Triton kernels for recurrent layers, called as its layers call them."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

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
    has_peers,
    norm_rows,
    prepare_steps,
)
from benchmarks.peers.recurrent.vllm_loader import module

USES_TRITON = True

_MAMBA = "model_executor.layers.mamba.ops"
_FLA = "third_party.flash_linear_attention.ops"
_KDA = "models.kimi_k3.nvidia.ops.third_party.kda"
# The rows that a program of its convolution takes.
_CONV_ROWS = 8


def _ints(s: Step, values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=s.states.device)


def _draft_table(s: Step) -> tuple[Tensor, Tensor]:
    """Each request's draft slots and its accepted tokens, which say that it starts from the first of them."""
    require(s.tree_mask is None)
    table = s.by_request(s.draft_slots)
    s.states[table[:, 0]] = s.states[s.state_slots]
    return table, torch.ones_like(s.state_slots)


def _conv_decode(s: Step) -> Work:
    update = module(f"{_MAMBA}.causal_conv1d").causal_conv1d_update
    return Work(functools.partial(update, s.x, s.states, s.weight, s.bias, s.activation, s.state_slots))


def _conv_verify(s: Step) -> Work:
    """It keeps one longer window for a request, in place of a state for each draft."""
    require(s.tree_mask is None)
    update, drafts = module(f"{_MAMBA}.causal_conv1d").causal_conv1d_update, s.lengths[0]
    windows = torch.nn.functional.pad(s.states, (0, drafts - 1)).mT.contiguous().mT
    batch = s.state_slots, torch.ones_like(s.state_slots), s.cu_seqlens_q, drafts
    return Work(functools.partial(update, s.x, windows, s.weight, s.bias, s.activation, *batch), has_states=False)


def _conv_prefill(s: Step) -> Work:
    convolve = module(f"{_MAMBA}.causal_conv1d").causal_conv1d_fn
    programs = [(request, block) for request, n in enumerate(s.lengths) for block in range(-(-n // _CONV_ROWS))]
    requests, blocks = (_ints(s, column) for column in zip(*programs, strict=True))
    tables = {"batch_ptr": requests, "token_chunk_offset_ptr": blocks}
    metadata = SimpleNamespace(nums_dict={_CONV_ROWS: defaultdict(int, tot=len(programs), **tables)}, **tables)
    batch = s.states, s.cu_seqlens_q, s.state_slots, s.has_state
    run = functools.partial(convolve, s.x.T, s.weight, s.bias, *batch, s.activation, metadata=metadata)
    return Work(run, lambda out: out.T)


def _delta_decode(s: Step) -> Work:
    mixed, out = s.mixed_qkv(), torch.empty_like(s.v)
    if s.a.dim() == 3:
        decode = module(f"{_KDA}.fused_recurrent").fused_recurrent_kda_packed_decode
        arguments = s.a[None], s.b[None], s.A_log, s.dt_bias, s.gate_lower_bound, s.states, s.state_slots
        return Work(functools.partial(decode, mixed, *arguments, out=out[None]), lambda _: out)
    decode = module(f"{_FLA}.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode
    arguments = s.a, s.b, s.A_log, s.dt_bias, s.q.shape[2] ** -0.5, s.states, out[:, None]
    return Work(functools.partial(decode, mixed, *arguments, s.state_slots, True), lambda _: out)


def _delta_verify(s: Step) -> Work:
    table, accepted = _draft_table(s)
    inputs = {"q": s.q[None], "k": s.k[None], "v": s.v[None], "A_log": s.A_log, "dt_bias": s.dt_bias}
    batch = {"cu_seqlens": s.cu_seqlens_q, "ssm_state_indices": table, "num_accepted_tokens": accepted}
    if s.a.dim() == 3:
        verify = module(f"{_KDA}.fused_recurrent").fused_recurrent_kda
        inputs |= {"raw_g": s.a[None], "raw_beta": s.b[None], "lower_bound": s.gate_lower_bound}
    else:
        verify = module(f"{_FLA}.fused_sigmoid_gating").fused_sigmoid_gating_delta_rule_update
        inputs |= {"a": s.a, "b": s.b, "use_qk_l2norm_in_kernel": True}
    return Work(functools.partial(verify, **inputs, **batch, initial_state=s.states), lambda returned: returned[0])


def _delta_prefill(s: Step) -> Work:
    gather = module(f"{_MAMBA}.gather_initial_states").gather_initial_states
    scatter = module(f"{_MAMBA}.scatter_states").scatter_states
    if s.a.dim() == 3:
        kda = module(f"{_KDA}.chunk").chunk_kda_with_fused_gate
        inputs = s.q[None], s.k[None], s.v[None], s.a[None], s.b[None], s.A_log, s.dt_bias
        chunked: Any = functools.partial(kda, *inputs, lower_bound=s.gate_lower_bound, use_qk_l2norm_in_kernel=True)
    else:
        split = module(f"{_FLA}.fused_gdn_prefill_post_conv").fused_post_conv_prep
        delta_rule, mixed = module(f"{_FLA}.chunk").chunk_gated_delta_rule, s.mixed_qkv()

        def chunked(**batch: Any) -> Any:
            parts = split(mixed, s.a, s.b, s.A_log, s.dt_bias, *s.q.shape[1:], s.v.shape[2])
            return delta_rule(*(part[None] for part in parts), **batch)

    def run() -> Tensor:
        initial = gather(s.states, s.state_slots, s.has_state)
        out, final = chunked(initial_state=initial, output_final_state=True, cu_seqlens=s.cu_seqlens_q)
        scatter(s.states, final, s.state_slots)
        return out

    return Work(run)


def _mamba_steps(s: Step) -> Work:
    update, out = module(f"{_MAMBA}.mamba_ssm").selective_state_update, torch.empty_like(s.x)
    batch = {"state_batch_indices": s.state_slots}
    if s.draft_slots is not None:
        table, accepted = _draft_table(s)
        batch = {"state_batch_indices": table, "num_accepted_tokens": accepted, "cu_seqlens": s.cu_seqlens_q}
    inputs = {"B": s.B, "C": s.C, "dt_softplus": s.dt_softplus, **s.mamba_parameters()}
    run = functools.partial(update, s.states, s.x, s.dt[..., None].expand_as(s.x), **inputs, **batch, out=out)
    return Work(run, lambda _: out)


def _mamba_prefill(s: Step) -> Work:
    scan = module(f"{_MAMBA}.ssd_combined").mamba_chunk_scan_combined_varlen
    gather = module(f"{_MAMBA}.gather_initial_states").gather_initial_states
    chunks = [[min(n - done, MAMBA_CHUNK) for done in range(0, n, MAMBA_CHUNK)] for n in s.lengths]
    bounds = _ints(s, itertools.accumulate(itertools.chain(*chunks), initial=0))
    last = _ints(s, itertools.accumulate(map(len, chunks))) - 1
    owners = _ints(s, (request for request, own in enumerate(chunks) for _ in own))
    out, continues = torch.empty_like(s.x), bool(s.has_state.any())
    inputs = s.x, s.dt, -s.A_log.exp(), s.B, s.C, MAMBA_CHUNK, s.cu_seqlens_q, bounds, last, owners, out, s.D
    options = {"dt_bias": s.dt_bias, "dt_softplus": s.dt_softplus, "state_dtype": s.states.dtype}

    def run() -> None:
        initial = gather(s.states, s.state_slots, s.has_state) if continues else None
        scan(*inputs, **options, initial_states=initial, final_states_out=s.states, final_state_indices=s.state_slots)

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
    x, gate, weight, width = *norm_rows(a), a.x.shape[2]
    if a.gate_first:
        norm = module(f"{_MAMBA}.layernorm_gated").rms_norm_gated
        run = functools.partial(norm, x, weight, None, gate, a.eps, width, norm_before_gate=False)
    elif a.activation == "sigmoid":
        run = functools.partial(module(f"{_FLA}.kda").rms_norm_gated, x, gate, weight, None, "sigmoid", eps=a.eps)
    else:
        run = functools.partial(module(f"{_FLA}.layernorm_guard").rmsnorm_fn, x, weight, None, gate, a.eps)
    return Prepared(run, lambda out: {"return": out})


def variants(op: str, case: str) -> tuple[str, ...]:
    return ("",) if has_peers(op, case) else ()


def prepare(op: str, variant: str, call: dict[str, Any]) -> Prepared:
    return _norm(call) if op == NORM else prepare_steps(_KERNELS, op, call)
