"""attention.lightning_attention and attention.linear_decode_forward_triton: fixed-decay prefill and decode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.regions import live_slots
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.linear.fixed_decay import advance, check_heads
from kernelcat.ops.linear.slots import check_distinct
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.spec import Rule

_SPACING = 256


def lightning_attention(
    q: Tensor, k: Tensor, v: Tensor, ed: Tensor, block_size: int = 256, kv_history: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run fixed-decay attention over sequences of equal length, with no side effects, and return `(o, kv)`.

    Per token, with `S [K, V]`: `S = exp(-ed) S + k vᵀ`, `o = qᵀ S`, unscaled. `q` and `k` are `[B, H, T, K]`, `v` and
    `o` `[B, H, T, V]`, and `ed` holds one rate per head. `kv_history [B, H, K, V]` is the start state, by default zero.

    `kv [B, H, ceil(T / 256) + 1, K, V]`, in fp32, holds the state before tokens 0, 256, 512, ... and then the final
    state. `block_size` has no effect.
    """
    state = q.new_zeros((*q.shape[:2], q.shape[3], v.shape[3]), dtype=working_dtype(q))
    if kv_history is not None:
        state.copy_(kv_history)
    o, kept, dtype = q.new_empty(v.shape), [], torch.promote_types(q.dtype, torch.float32)
    for t in range(q.shape[2]):
        if t % _SPACING == 0:
            kept.append(state.to(dtype, copy=True))
        o[:, :, t] = advance(state, q[:, :, t], k[:, :, t], v[:, :, t], ed)
    return o, torch.stack([*kept, state.to(dtype)], 2)


def linear_decode_forward_triton(
    q: Tensor, k: Tensor, v: Tensor, kv_caches: Tensor, slope_rate: Tensor, slot_idx: Tensor, BLOCK_SIZE: int = 32
) -> Tensor:
    """Take one step of `lightning_attention` for each request, in place on its slot of a pool, and return `o`.

    `q`, `k` and `v` are `[B, H, 1, D]`, `kv_caches` is `[slots, H, D, D]` with the key index first, and `o` is
    `[B, H * D]`. A request whose `slot_idx` is negative writes nothing, and its row of `o` is zero.
    `BLOCK_SIZE` is a hint.
    """
    o = q.new_zeros((len(q), q.shape[1] * q.shape[3]))
    live = slot_idx >= 0
    states = kv_caches[slot_idx[live]].to(working_dtype(q, kv_caches))
    o[live] = advance(states, q[live, :, 0], k[live, :, 0], v[live, :, 0], slope_rate).flatten(1).to(o.dtype)
    kv_caches[slot_idx[live]] = states.to(kv_caches.dtype)
    return o


def _check_prefill(a: Arguments) -> None:
    c = Checker(a)
    dtype = c.tensor("q", "B H T K", FLOATS).dtype
    c.tensor("k", "B H T K", dtype)
    c.tensor("v", "B H T V", dtype)
    check_heads(c, "ed", "K", "V")
    c.integer("block_size")
    c.tensor("kv_history", "B H K V", FLOATS, optional=True)


def _check_decode(a: Arguments) -> None:
    c = Checker(a)
    dtype = c.tensor("q", "B H 1 D", FLOATS).dtype
    c.tensor("k", "B H 1 D", dtype)
    c.tensor("v", "B H 1 D", dtype)
    c.tensor("kv_caches", "_ H D D", FLOATS, written=True)
    check_heads(c, "slope_rate", "D")
    c.tensor("slot_idx", "B", INDICES)
    c.integer("BLOCK_SIZE")


def _check_slots(a: Arguments) -> None:
    check_range("slot_idx", a.slot_idx, None, len(a.kv_caches) - 1)
    check_distinct("slot_idx", a.slot_idx)


def _sequence_returns(a: Arguments) -> Any:
    batch, heads, tokens, width = a.q.shape
    states = batch, heads, -(-tokens // _SPACING) + 1, width, a.v.shape[3]
    return NewTensor(a.v.shape, a.q.dtype), NewTensor(states, torch.promote_types(a.q.dtype, torch.float32))


LIGHTNING_ATTENTION = register_op(
    Op(
        "attention.lightning_attention",
        lightning_attention,
        check=_check_prefill,
        roles={"q": "q", "state": "kv_history"},
        features=(Feature("history", lambda a: a.kv_history is not None, {"kv_history": None}),),
        reference_graph_safe=True,
        returns=_sequence_returns,
        cases="kernelcat.ops.linear.cases.lightning_attention:PREFILL",
    )
)

register_triton(
    LIGHTNING_ATTENTION,
    "linear.decay:lightning_attention",
    KERNEL_FLOATS,
    description="Segments of 256 tokens in parallel, on tensor cores",
    features={"history"},
    can_use=(Rule("K is at most 512", lambda a: a.q.shape[3] <= 512),),
    batch_invariant=True,
)

LINEAR_DECODE = register_op(
    Op(
        "attention.linear_decode_forward_triton",
        linear_decode_forward_triton,
        check=_check_decode,
        check_values=_check_slots,
        writes=("kv_caches",),
        roles={"q": "q", "state": "kv_caches"},
        returns=lambda a: NewTensor((a.q.shape[0], a.q.shape[1] * a.q.shape[3]), a.q.dtype),
        defined=lambda a: {"kv_caches": live_slots(a.slot_idx)},
        cases="kernelcat.ops.linear.cases.lightning_attention:DECODE",
    )
)

register_triton(
    LINEAR_DECODE,
    "linear.decay:linear_decode_forward_triton",
    KERNEL_FLOATS,
    description="One pass over the states, any strides",
)

register_triton(
    LINEAR_DECODE,
    "linear.decay:linear_decode_invariant",
    KERNEL_FLOATS,
    name="invariant",
    priority=5,
    description="The same kernel, with one tile for every batch",
    batch_invariant=True,
)
