"""attention.fused_recurrent_gated_delta_rule and attention.fused_recurrent_kda_fwd: the delta rule for decode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.dtypes import FLOATS, KERNEL_FLOATS
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.linear.delta_rule import (
    L2NORM,
    PACKED,
    check_beta,
    check_sequences,
    check_tokens,
    run_delta_rule,
    sequence_count,
    zero_states,
)
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor, new_like


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule over short sequences, with no side effects, and return `(o, final_state)`.

    The recurrence and the shapes are those of `chunk_gated_delta_rule`, except that `beta` may also be
    `[B, T, HV, V]`, or None for 1.
    `initial_state [N, HV, V, K]` defaults to zeros. `final_state` is a new fp32 tensor of that shape if
    `output_final_state`, else None.
    """
    states = zero_states(q, v, cu_seqlens)
    if initial_state is not None:
        states.copy_(initial_state[: len(states)])
    o = run_delta_rule((q, k, v, g, beta), states, cu_seqlens, scale, use_qk_l2norm_in_kernel)
    return o, states.to(torch.promote_types(q.dtype, torch.float32)) if output_final_state else None


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial_state: Tensor | None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run Kimi Delta Attention, the delta rule with one gate per key channel, and return `(o, final_state)`.

    As `fused_recurrent_gated_delta_rule`, but `g [B, T, H, K]` is indexed by q/k head and decays the state's columns.
    Sequence n starts from row n of `initial_state [>= N, HV, V, K]`. With `inplace_final_state` it ends there too,
    and `final_state` is `initial_state` itself; otherwise it is a new `[N, HV, V, K]` of the same dtype. Without an
    `initial_state`, the start is zero and `final_state` a new fp32 tensor.
    """
    states = zero_states(q, v, cu_seqlens)
    if initial_state is not None:
        states.copy_(initial_state[: len(states)])
    o = run_delta_rule((q, k, v, g, beta), states, cu_seqlens, scale, use_qk_l2norm_in_kernel)
    if initial_state is None:
        return o, states.to(torch.promote_types(q.dtype, torch.float32))
    if not inplace_final_state:
        return o, states.to(initial_state.dtype)
    initial_state[: len(states)] = states
    return o, initial_state


def _check_gated(a: Arguments) -> None:
    c = check_tokens(a)
    c.tensor("g", "B T HV", FLOATS)
    check_beta(c, optional=True)
    c.number("scale", optional=True)
    c.tensor("initial_state", "N HV V K" if a.cu_seqlens is not None else ">=N HV V K", FLOATS, optional=True)
    c.flags("output_final_state")


def _check_kda(a: Arguments) -> None:
    c = check_tokens(a)
    c.tensor("g", "B T H K", FLOATS)
    check_beta(c)
    c.number("scale")
    c.flags("inplace_final_state")
    c.tensor("initial_state", ">=N HV V K", FLOATS, optional=True, written=a.inplace_final_state)


def _new_states(a: Arguments, like: Tensor | None) -> NewTensor:
    dtype = torch.promote_types(a.q.dtype, torch.float32) if like is None else like.dtype
    return NewTensor((sequence_count(a.q, a.cu_seqlens), *a.v.shape[2:], a.q.shape[3]), dtype)


def _gated_returns(a: Arguments) -> Any:
    return new_like(a.v), _new_states(a, None) if a.output_final_state else None


def _kda_returns(a: Arguments) -> Any:
    in_place = a.initial_state is not None and a.inplace_final_state
    return new_like(a.v), a.initial_state if in_place else _new_states(a, a.initial_state)


def _defined(a: Arguments) -> dict[str, Any]:
    return {"initial_state": slice(sequence_count(a.q, a.cu_seqlens))}


for _reference, _check, _returns, _writes, _cases in (
    (fused_recurrent_gated_delta_rule, _check_gated, _gated_returns, (), "RECURRENT"),
    (fused_recurrent_kda_fwd, _check_kda, _kda_returns, ("initial_state",), "KDA"),
):
    _op = register_op(
        Op(
            f"attention.{_reference.__name__}",
            _reference,
            check=_check,
            check_values=check_sequences,
            writes=_writes,
            only_read=(lambda a: () if a.inplace_final_state else ("initial_state",)) if _writes else None,
            roles={"q": "q", "state": "initial_state"},
            features=(PACKED, L2NORM),
            returns=_returns,
            defined=_defined,
            cases=f"kernelcat.ops.linear.cases.delta_rule:{_cases}",
        )
    )
    register_triton(
        _op,
        f"linear.delta_step:{_reference.__name__}",
        KERNEL_FLOATS,
        description="One token at a time, with the state in registers",
        features={"packed", "l2norm"},
        batch_invariant=True,
    )
