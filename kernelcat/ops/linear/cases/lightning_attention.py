"""Inputs for attention.lightning_attention and attention.linear_decode_forward_triton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.linear.cases.pools import decay_rates, pool_of, scattered_slots
from kernelcat.registry.op import Arguments


def build_prefill(
    make: Inputs,
    batch: int = 1,
    tokens: int = 20,
    heads: int = 2,
    head_dim: int = 32,
    v_dim: int = 32,
    dtype: torch.dtype = torch.float32,
    rates: tuple[float, float] = (0.004, 0.9),
    rate_axes: int = 3,
    history: bool = True,
    tokens_first: bool = False,
) -> dict[str, Any]:
    call: dict[str, Any] = {}
    for name, dim in (("q", head_dim), ("k", head_dim), ("v", v_dim)):
        if tokens_first:
            call[name] = make.normal(batch, tokens, heads, dim, dtype=dtype).transpose(1, 2)
        else:
            call[name] = make.normal(batch, heads, tokens, dim, dtype=dtype)
    start = make.normal(batch, heads, head_dim, v_dim, dtype=torch.float32) if history else None
    return call | {"ed": decay_rates(make, heads, rates, rate_axes), "kv_history": start}


def build_decode(
    make: Inputs,
    batch: int = 3,
    heads: int = 2,
    head_dim: int = 64,
    dtype: torch.dtype = torch.float32,
    state_dtype: torch.dtype = torch.float32,
    padding: Sequence[int] = (),
    rate_axes: int = 3,
    transposed: bool = False,
) -> dict[str, Any]:
    call: dict[str, Any] = {name: make.normal(batch, heads, 1, head_dim, dtype=dtype) for name in "qkv"}
    slots = scattered_slots(make, batch, padding)
    return call | {
        "kv_caches": pool_of(
            make, batch + 2, slots, heads, head_dim, head_dim, dtype=state_dtype, transposed=transposed
        ),
        "slope_rate": decay_rates(make, heads, (0.004, 0.9), rate_axes),
        "slot_idx": make.ints(slots),
    }


def prefill_cost(a: Arguments) -> Cost:
    batch, heads, tokens, key_dim = a.q.shape
    state = batch * heads * key_dim * a.v.shape[3]
    return Cost(size_of(a.q, a.k, a.v, a.v, a.kv_history) + 4 * state * (-(-tokens // 256) + 1), 4 * tokens * state)


def decode_cost(a: Arguments) -> Cost:
    states = a.q.numel() * a.q.shape[3]
    return Cost(4 * size_of(a.q) + 2 * states * a.kv_caches.element_size(), 4 * states)


_MINIMAX_TP8 = {"heads": 8, "head_dim": 128, "v_dim": 128}
_MALFORMED = (
    Malformed("q", lambda a: a.q[0]),
    Malformed("k", lambda a: a.k[..., :16]),
    Malformed("v", lambda a: a.v.half()),
    Malformed("v", lambda a: a.v[:, :1]),
)

PREFILL = Cases(
    build_prefill,
    tests={
        "history": {"batch": 2, "tokens": 270},
        "no_history": {"tokens": 256, "history": False, "rate_axes": 1},
        "three_segments": {"tokens": 513, "rates": (1e-7, 0.01), "tokens_first": True, "rate_axes": 4},
        "strong_decay": {"tokens": 70, "rates": (3.0, 200.0)},
        "one_token": {"tokens": 1},
        "values_narrower_than_keys": {"tokens": 41, "head_dim": 64},
        "half_odd_dims": {"tokens": 260, "dtype": torch.float16, "heads": 1, "head_dim": 72, "v_dim": 20},
        "bfloat16_wide_keys": {"dtype": torch.bfloat16, "heads": 1, "head_dim": 256, "v_dim": 136},
        "model_dims": {**_MINIMAX_TP8, "tokens": 300, "heads": 1},
        "no_tokens": {"tokens": 0},
        "empty_batch": {"batch": 0},
        "strided": {"batch": 2},
    },
    benchmarks={
        "minimax_tp8_8192": {**_MINIMAX_TP8, "tokens": 8192},
        "minimax_tp8_81920": {**_MINIMAX_TP8, "tokens": 81920},
        "ring_mini_8192": {**_MINIMAX_TP8, "tokens": 8192, "heads": 16},
    },
    cost=prefill_cost,
    malformed=(
        *_MALFORMED,
        Malformed("ed", lambda a: a.ed[:1]),
        Malformed("kv_history", lambda a: a.kv_history[:1]),
        Malformed("kv_history", lambda a: a.kv_history.mT, case="half_odd_dims"),
    ),
)

DECODE = Cases(
    build_decode,
    tests={
        "padding": {"batch": 4, "padding": (1, 3)},
        "transposed_pool": {"transposed": True, "rate_axes": 4},
        "narrow_heads": {"head_dim": 8, "rate_axes": 1},
        "odd_dim": {"heads": 3, "head_dim": 72},
        "half_inputs": {"dtype": torch.float16, "head_dim": 128},
        "bfloat16_pool": {"state_dtype": torch.bfloat16},
        "empty_batch": {"batch": 0},
    },
    benchmarks={
        f"{model}_{batch}": {"batch": batch, "heads": heads, "head_dim": 128}
        for model, heads in (("minimax_tp8", 8), ("ring_mini", 16))
        for batch in (1, 64, 256)
    },
    cost=decode_cost,
    pools=("kv_caches",),
    observe=lambda a, results: results | {"return": results["return"][a.slot_idx >= 0]},
    malformed=(
        *_MALFORMED,
        Malformed("q", lambda a: a.q.repeat(1, 1, 2, 1)),
        Malformed("kv_caches", lambda a: a.kv_caches[..., :32]),
        Malformed("kv_caches", lambda a: a.kv_caches[:1].expand_as(a.kv_caches)),
        Malformed("slope_rate", lambda a: a.slope_rate[:1]),
        Malformed("slot_idx", lambda a: a.slot_idx[:2]),
        Malformed("slot_idx", lambda a: a.slot_idx + 6, by_value=True),
        Malformed("slot_idx", lambda a: a.slot_idx * 0, by_value=True),
    ),
)
