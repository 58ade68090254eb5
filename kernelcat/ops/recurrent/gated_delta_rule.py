"""attention.gated_delta_rule: Gated DeltaNet and Kimi Delta Attention on a pool of states."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, HALVES, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.recurrent.batch import (
    BATCH_FEATURES,
    check_batch,
    check_batch_values,
    defined,
    takes_recurrent_batch,
)
from kernelcat.ops.recurrent.walk import token_by_token, walk
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import given_or, new_like
from kernelcat.registry.spec import Rule


@takes_recurrent_batch
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    scale: float | None = None,
    max_beta: float = 1.0,
    gate_lower_bound: float | None = None,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Run Gated DeltaNet or Kimi Delta Attention (KDA) on a batch of decodes, drafts and prompts.

    `q` and `k` are `[T, H, K]`, and are divided by `sqrt(sum(x²) + 1e-6)`. `v` and the result are `[T, HV, V]`, where
    `HV / H` consecutive heads share a head of `q` and `k`. The pool `states` is `[slots, HV, V, K]`. For each token and
    head, `S *= exp(g)`, `S += beta (v - S k) kᵀ` and `out = scale S q`. `scale` defaults to `K^-0.5`.

    The gates come from the raw projections `a` and `b [T, HV]`, and from `A_log [HV]`:
    - `beta = max_beta * sigmoid(b)`, where `max_beta` is above 0 and at most 2.
    - `g = -exp(A_log) * softplus(a + dt_bias)`. With a negative `gate_lower_bound`, it is
      `gate_lower_bound * sigmoid(exp(A_log) * (a + dt_bias))` instead.
    - Gated DeltaNet has a decay for each head, with `a [T, HV]` and `dt_bias [HV]`. KDA has one for each column of the
      state, with `a [T, HV, K]` and `dt_bias [HV, K]`.
    """
    call, dtype = Arguments(**locals()), working_dtype(q, states)
    queries, keys = (_unit(x.to(dtype)).repeat_interleave(v.shape[1] // q.shape[1], 1) for x in (q, k))
    queries = queries * (q.shape[2] ** -0.5 if scale is None else scale)
    values, beta = v.to(dtype), max_beta * b.to(dtype).sigmoid()
    shifted, speed = a.to(dtype) + dt_bias.to(dtype), A_log.to(dtype).exp()[:, None]
    shifted = shifted if a.dim() == 3 else shifted[..., None]
    if gate_lower_bound is None:
        decay = (-speed * torch.logaddexp(shifted, shifted.new_zeros(()))).exp()
    else:
        decay = (gate_lower_bound * (speed * shifted).sigmoid()).exp()

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state, key = state * decay[row, :, None], keys[row, :, None]
        update = beta[row, :, None] * (values[row] - (state * key).sum(-1))
        state = state + update[..., None] * key
        return (state * queries[row, :, None]).sum(-1), state

    return walk(call, token_by_token(step), dtype, v.new_empty(v.shape) if out is None else out)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _check(a: Arguments) -> None:
    c = Checker(a)
    dtype = c.tensor("q", "T >=1 >=1", FLOATS).dtype
    c.tensor("q", "T H K", dtype)
    c.tensor("k", "T H K", dtype)
    c.tensor("v", "T HV V", dtype)
    if min(c["HV"], c["V"]) < 1 or c["HV"] % c["H"]:
        fail("v", f"a positive multiple of q's {c['H']} heads, with at least one channel", list(a.v.shape))
    gate_dtypes = FLOATS if dtype == torch.float64 else KERNEL_FLOATS
    gates = "HV K" if c.tensor("a", None, gate_dtypes).dim() == 3 else "HV"
    c.shape("a", a.a, f"T {gates}")
    c.tensor("b", "T HV", gate_dtypes)
    c.tensor("A_log", "HV", gate_dtypes)
    c.tensor("dt_bias", gates, gate_dtypes)
    check_batch(c, "HV V K")
    c.number("scale", optional=True)
    if not 0 < c.number("max_beta") <= 2:
        fail("max_beta", "a number above 0 and at most 2", a.max_beta)
    if c.number("gate_lower_bound", optional=True) is not None and a.gate_lower_bound >= 0:
        fail("gate_lower_bound", "a negative number, or None", a.gate_lower_bound)
    c.tensor("out", "T HV V", dtype, optional=True, written=True)


def _takes_chunks(a: Arguments) -> bool:
    return a.q.dtype in HALVES and a.q.shape[2] <= (128 if a.a.dim() == 3 else 256)


GATED_DELTA_RULE = register_op(
    Op(
        "attention.gated_delta_rule",
        gated_delta_rule,
        check=_check,
        check_values=lambda a: check_batch_values(a, len(a.q)),
        writes=("states", "out"),
        roles={"q": "q", "state": "states"},
        features=(
            *BATCH_FEATURES,
            Feature("max_beta", lambda a: a.max_beta != 1, {"max_beta": 1.0}),
            Feature("gate_lower_bound", lambda a: a.gate_lower_bound is not None, {"gate_lower_bound": None}),
        ),
        returns=lambda a: given_or(a.out, new_like(a.v)),
        defined=defined,
        cases="kernelcat.ops.recurrent.cases.gated_delta_rule:CASES",
    )
)

register_triton(
    GATED_DELTA_RULE,
    "recurrent.delta.launcher:gated_delta_rule",
    HALVES,
    {"state": KERNEL_FLOATS},
    name="chunked",
    description="Prompts in chunks of 64 tokens on tensor cores, and decodes and drafts one token at a time",
    features=GATED_DELTA_RULE.feature_names,
    can_use=(Rule("K is at most 256, or 128 for KDA", _takes_chunks),),
)

register_triton(
    GATED_DELTA_RULE,
    "recurrent.delta.launcher:gated_delta_rule",
    KERNEL_FLOATS,
    name="stepped",
    priority=5,
    description="One token at a time, for what the chunked kernel declines",
    features=GATED_DELTA_RULE.feature_names,
    can_use=(Rule("q is fp32, or K is above 256, or 128 for KDA", lambda a: not _takes_chunks(a)),),
)
