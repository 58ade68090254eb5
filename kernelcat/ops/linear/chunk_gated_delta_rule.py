"""attention.chunk_gated_delta_rule: Gated DeltaNet prefill against a pool of states."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, HALVES, INDICES, KERNEL_FLOATS
from kernelcat.ops.common.regions import NOWHERE, live_slots
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.linear.delta_rule import (
    CHECKPOINT_SPACING,
    L2NORM,
    PACKED,
    check_sequences,
    check_tokens,
    run_delta_rule,
    sequence_count,
    zero_states,
)
from kernelcat.ops.linear.slots import check_distinct
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor, new_like
from kernelcat.registry.spec import Rule


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
) -> tuple[Tensor, None, Tensor]:
    """Run the gated delta rule over long sequences, and return `(o, None, h)`.

    Per token, with `S [V, K]`: `S *= exp(g)`, `S += beta (v - S k) kᵀ`, `o = scale S q`. `q` and `k` are
    `[B, T, H, K]`, `v` and `o` `[B, T, HV, V]`, `g` and `beta` `[B, T, HV]`; `scale` defaults to `K^-0.5`. With
    `cu_seqlens [N + 1]`, B is 1 and holds N packed sequences, and rows of `o` after the last are zero.

    Sequence n starts from slot `initial_state_indices[n]` (by default n) of the pool `initial_state [slots, HV, V, K]`,
    and with `inplace_update` leaves its final state there. With a negative slot or no pool, it starts from zero and
    writes no state. `head_first` must be False.

    `h [B, NT, HV, V, K]`, in q's dtype, holds the state before tokens 0, 64, 128, ... of each sequence in turn. In a
    CUDA graph, where `cu_seqlens` may change between replays, NT is the most that any lengths could need and the
    surplus entries at the end are 0.
    """
    states = zero_states(q, v, cu_seqlens)
    slots = torch.arange(len(states), device=q.device) if initial_state_indices is None else initial_state_indices
    pooled = slots >= 0
    if initial_state is not None:
        states[pooled] = initial_state[slots[pooled]].to(states.dtype)
    checkpoints: list[Tensor] = []
    o = run_delta_rule((q, k, v, g, beta), states, cu_seqlens, scale, use_qk_l2norm_in_kernel, checkpoints)
    if initial_state is not None and inplace_update:
        initial_state[slots[pooled]] = states[pooled].to(initial_state.dtype)
    return o, None, torch.stack(checkpoints, 1) if checkpoints else q.new_empty((len(q), 0, *states.shape[1:]))


def _check(a: Arguments) -> None:
    if a.head_first:
        fail("head_first", "False, with tokens before heads", a.head_first)
    c = check_tokens(a)
    c.tensor("g", "B T HV", FLOATS)
    c.tensor("beta", "B T HV", FLOATS)
    c.number("scale", optional=True)
    c.flags("inplace_update")
    slots = c.tensor("initial_state_indices", "N", INDICES, optional=True)
    shape = ">=N HV V K" if slots is None else "_ HV V K"
    c.tensor("initial_state", shape, FLOATS, optional=True, written=a.inplace_update)


def _check_values(a: Arguments) -> None:
    check_sequences(a)
    if a.initial_state is not None and a.initial_state_indices is not None:
        check_range("initial_state_indices", a.initial_state_indices, None, len(a.initial_state) - 1)
        if a.inplace_update:
            check_distinct("initial_state_indices", a.initial_state_indices)


def _returns(a: Arguments) -> Any:
    chunks = -(-a.q.shape[1] // CHECKPOINT_SPACING) if a.cu_seqlens is None else None
    return new_like(a.v), None, NewTensor((a.q.shape[0], chunks, *a.v.shape[2:], a.q.shape[3]), a.q.dtype)


def _written_states(a: Arguments) -> dict[str, Any]:
    if not a.inplace_update:
        return {"initial_state": NOWHERE}
    slots = a.initial_state_indices
    return {"initial_state": slice(sequence_count(a.q, a.cu_seqlens)) if slots is None else live_slots(slots)}


CHUNK_GATED_DELTA_RULE = register_op(
    Op(
        "attention.chunk_gated_delta_rule",
        chunk_gated_delta_rule,
        check=_check,
        check_values=_check_values,
        writes=("initial_state",),
        only_read=lambda a: () if a.inplace_update else ("initial_state",),
        roles={"q": "q", "state": "initial_state"},
        features=(PACKED, L2NORM),
        returns=_returns,
        defined=_written_states,
        cases="kernelcat.ops.linear.cases.delta_rule:CHUNKED",
    )
)

register_triton(
    CHUNK_GATED_DELTA_RULE,
    "linear.delta_chunk:chunked",
    HALVES,
    {"state": KERNEL_FLOATS},
    name="chunked",
    description="Chunks of 64 tokens on tensor cores",
    features={"packed", "l2norm"},
    can_use=(Rule("K is at most 256", lambda a: a.q.shape[3] <= 256),),
    batch_invariant=True,
)

register_triton(
    CHUNK_GATED_DELTA_RULE,
    "linear.delta_chunk:stepped",
    KERNEL_FLOATS,
    name="stepped",
    priority=5,
    description="One token at a time, for what the chunked kernel declines",
    can_use=(Rule("q is fp32, or K is above 256", lambda a: a.q.dtype == torch.float32 or a.q.shape[3] > 256),),
    features={"packed", "l2norm"},
    batch_invariant=True,
)
