"""Inputs for the three delta-rule ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.linear.cases.pools import pool_of, scattered_slots
from kernelcat.ops.linear.delta_rule import CHECKPOINT_SPACING
from kernelcat.registry.op import Arguments


def _uniform(make: Inputs, shape: Sequence[int], ends: tuple[float, float], dtype: torch.dtype) -> Tensor:
    values = torch.special.ndtr(make.normal(*shape, dtype=torch.float32, dense=True))
    return make.place((ends[0] + (ends[1] - ends[0]) * values).to(dtype))


def _tokens(
    make: Inputs,
    channel_gates: bool,
    batch: int = 1,
    tokens: int = 3,
    packed: bool = False,
    lengths: Sequence[int] | None = None,
    spare: int = 0,
    heads: int = 2,
    kv_heads: int = 1,
    head_dim: int = 32,
    v_dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    gate_dtype: torch.dtype = torch.float32,
    gates: tuple[float, float] = (-0.1, 0.0),
    betas: tuple[float, float] = (0.0, 1.0),
    beta_per_value: bool = False,
    l2norm: bool = True,
    key_std: float | None = None,
    key_mean: float = 0.0,
    transposed: bool = False,
) -> dict[str, Any]:
    """`heads` value heads share `kv_heads` q/k heads. `spare` rows of NaN follow the last packed sequence."""
    lengths = [tokens] * batch if packed and lengths is None else lengths
    rows = (batch, tokens) if lengths is None else (1, sum(lengths) + spare)
    # Keys much longer than 1 make the recurrence diverge.
    key_std = key_std or (1.0 if l2norm else head_dim**-0.5)
    call: dict[str, Any] = {
        "q": make.normal(*rows, kv_heads, head_dim, dtype=dtype),
        "k": make.normal(*rows, kv_heads, head_dim, dtype=dtype, std=key_std).add_(key_mean),
        "v": make.normal(*rows, heads, v_dim, dtype=dtype),
        "g": _uniform(make, (*rows, kv_heads, head_dim) if channel_gates else (*rows, heads), gates, gate_dtype),
        "beta": _uniform(make, (*rows, heads, v_dim) if beta_per_value else (*rows, heads), betas, gate_dtype),
    }
    for name, tensor in call.items():
        tensor[:, rows[1] - spare :] = torch.nan
        if transposed:
            call[name] = tensor.transpose(1, -1).contiguous().transpose(1, -1)
    return call | {"cu_seqlens": None if lengths is None else make.offsets(lengths), "use_qk_l2norm_in_kernel": l2norm}


def _sequences(call: dict[str, Any]) -> int:
    return len(call["q"]) if call["cu_seqlens"] is None else len(call["cu_seqlens"]) - 1


def _states(
    make: Inputs, call: dict[str, Any], size: int, used: Sequence[int], dtype: torch.dtype | None
) -> Tensor | None:
    if dtype is None:
        return None
    shape = (*call["v"].shape[2:], call["q"].shape[3])
    return pool_of(make, size, used, *shape, dtype=dtype, transposed=call["q"].stride(3) != 1)


def build_chunked(
    make: Inputs,
    state_dtype: torch.dtype | None = torch.float32,
    slots: Sequence[int] | None = None,
    indexed: bool = True,
    inplace: bool = True,
    scale: float | None = None,
    **shape: Any,
) -> dict[str, Any]:
    call = _tokens(make, False, **shape)
    count = _sequences(call)
    slots = slots or (scattered_slots(make, count) if indexed else range(count))
    return call | {
        "scale": scale,
        "initial_state": _states(make, call, count + 2, slots, state_dtype),
        "initial_state_indices": make.ints(slots) if indexed else None,
        "inplace_update": inplace,
    }


def build_recurrent(
    make: Inputs,
    state_dtype: torch.dtype | None = torch.float32,
    final: bool = True,
    unit_beta: bool = False,
    scale: float | None = None,
    **shape: Any,
) -> dict[str, Any]:
    call = _tokens(make, False, **shape)
    count = _sequences(call)
    return call | {
        "beta": None if unit_beta else call["beta"],
        "scale": scale,
        "initial_state": _states(make, call, count, range(count), state_dtype),
        "output_final_state": final,
    }


def build_kda(
    make: Inputs,
    state_dtype: torch.dtype | None = torch.float32,
    inplace: bool = True,
    spare_states: int = 1,
    **shape: Any,
) -> dict[str, Any]:
    call = _tokens(make, True, **shape)
    count = _sequences(call)
    return call | {
        "scale": 0.125,
        "initial_state": _states(make, call, count + spare_states, range(count), state_dtype),
        "inplace_final_state": inplace,
    }


def _lengths(a: Arguments) -> list[int]:
    return [a.q.shape[1]] * len(a.q) if a.cu_seqlens is None else a.cu_seqlens.diff().tolist()


def cost(a: Arguments) -> Cost:
    state = a.v.shape[2] * a.v.shape[3] * a.q.shape[3]
    traffic = 0 if a.initial_state is None else 2 * len(_lengths(a)) * state * a.initial_state.element_size()
    return Cost(size_of(a.q, a.k, a.v, a.v, a.g, a.beta) + traffic, 6 * sum(_lengths(a)) * state)


def cost_with_checkpoints(a: Arguments) -> Cost:
    count = sum(-(-length // CHECKPOINT_SPACING) for length in _lengths(a))
    plain = cost(a)
    return Cost(plain.bytes + count * a.v.shape[2] * a.v.shape[3] * a.q.shape[3] * a.q.element_size(), plain.flops)


def _defined_rows(a: Arguments, results: dict[str, Any]) -> dict[str, Any]:
    end = None if a.cu_seqlens is None else int(a.cu_seqlens[-1])
    return results | {"return[0]": results["return[0]"][:, :end]}


_QWEN3_NEXT = {"heads": 32, "kv_heads": 16, "head_dim": 128, "v_dim": 128}
_KIMI_LINEAR = {**_QWEN3_NEXT, "kv_heads": 32, "spare_states": 0}
_ONE_HEAD = {"heads": 1, "head_dim": 128, "v_dim": 128}
_ODD_DIMS = {"heads": 3, "kv_heads": 3, "head_dim": 20, "v_dim": 24}

_SHARED_TESTS: dict[str, dict[str, Any]] = {
    "transposed": {"batch": 2, "transposed": True},
    "float32_odd_dims": {"dtype": torch.float32, "l2norm": False, **_ODD_DIMS},
    "no_tokens": {"batch": 2, "tokens": 0},
    "no_sequences": {"lengths": [], "spare": 2},
    "empty_batch": {"batch": 0},
}
_STEP_TESTS: dict[str, dict[str, Any]] = {
    "l2norm": {"batch": 2},
    "packed": {"lengths": [4], "spare": 2},
    "empty_sequences": {"lengths": [0, 3, 0, 1, 0], "spare": 1},
    "beta_per_value": {"beta_per_value": True, "heads": 4, "kv_heads": 2, "gate_dtype": torch.bfloat16},
    "half_state": {"dtype": torch.float16, "state_dtype": torch.float16, "head_dim": 128, "v_dim": 40},
    "strong_decay": {"batch": 2, "gates": (-200.0, -30.0)},
    **_SHARED_TESTS,
}
_MALFORMED = (
    Malformed("q", lambda a: a.q[0]),
    Malformed("q", lambda a: a.q.int()),
    Malformed("k", lambda a: a.k.half()),
    Malformed("k", lambda a: a.k[..., :16]),
    Malformed("v", lambda a: a.v[:, 1:]),
    Malformed("v", lambda a: a.v[:, :, :2], case="float32_odd_dims"),
    Malformed("g", lambda a: a.g[:, 1:]),
    Malformed("beta", lambda a: a.beta[..., :1]),
    Malformed("scale", lambda a: "1"),
    Malformed("initial_state", lambda a: a.initial_state.mT),
    Malformed("cu_seqlens", lambda a: a.q.new_tensor([0, 1, 2], dtype=torch.int32)),
    Malformed("cu_seqlens", lambda a: a.cu_seqlens.float(), case="packed"),
    Malformed("cu_seqlens", lambda a: a.cu_seqlens * 9, case="packed", by_value=True),
    Malformed("cu_seqlens", lambda a: a.cu_seqlens + 1, case="packed", by_value=True),
    Malformed("cu_seqlens", lambda a: a.cu_seqlens.flip(0), case="empty_sequences", by_value=True),
)
_EXPANDED_POOL = Malformed("initial_state", lambda a: a.initial_state[:1].expand_as(a.initial_state))

CHUNKED = Cases(
    build_chunked,
    tests={
        "l2norm": {"batch": 2, "tokens": 66},
        "packed": {"lengths": [65], "spare": 70},
        "empty_sequences": {"lengths": [0, 64, 0, 1, 7, 0], "slots": [5, 0, 3, -1, 2, -1], "spare": 1},
        "strided": {"lengths": [3, 66]},
        **_SHARED_TESTS,
        "defaults": {"batch": 2, "state_dtype": None, "indexed": False, "l2norm": False},
        "no_indices": {"batch": 2, "indexed": False, "scale": -0.3},
        "shared_read_only_slot": {"lengths": [5, 2], "slots": [1, 1], "inplace": False},
        "strong_decay": {"tokens": 70, "gates": (-200.0, -30.0)},
        "positive_gates": {"tokens": 70, "gates": (-0.2, 0.7)},
        "similar_keys": {**_ONE_HEAD, "tokens": 70, "key_mean": 1.0, "gates": (0.0, 0.0), "betas": (0.5, 1.0)},
        "model_dims": {**_ONE_HEAD, "tokens": 130},
        "half_odd_dims": {
            "tokens": 70,
            "dtype": torch.float16,
            "state_dtype": torch.float16,
            "heads": 1,
            "head_dim": 80,
            "v_dim": 72,
        },
        "wide_keys": {"heads": 1, "head_dim": 256, "v_dim": 48, "gate_dtype": torch.bfloat16},
        "float32_packed": {"lengths": [65, 0, 2], "spare": 1, "dtype": torch.float32, "heads": 1, "slots": [2, 0, -1]},
        "very_wide_keys": {"heads": 1, "head_dim": 320, "v_dim": 8},
    },
    benchmarks={
        "L1": {**_QWEN3_NEXT, "batch": 4, "tokens": 4096},
        "L1_packed": {**_QWEN3_NEXT, "batch": 4, "tokens": 4096, "packed": True},
        "qwen3_next_1x8192": {**_QWEN3_NEXT, "tokens": 8192, "packed": True},
        "qwen3_next_16x512": {**_QWEN3_NEXT, "batch": 16, "tokens": 512, "packed": True},
        "qwen3_next_1x81920": {**_QWEN3_NEXT, "tokens": 81920, "packed": True},
    },
    cost=cost_with_checkpoints,
    pools=("initial_state",),
    malformed=(
        *_MALFORMED,
        _EXPANDED_POOL,
        Malformed("head_first", lambda a: True),
        Malformed("beta", lambda a: None),
        Malformed("initial_state", lambda a: a.initial_state[:1], case="no_indices"),
        Malformed("initial_state_indices", lambda a: a.initial_state_indices[:1]),
        Malformed("initial_state_indices", lambda a: a.initial_state_indices + 4, by_value=True),
        Malformed("initial_state_indices", lambda a: a.initial_state_indices * 0, by_value=True),
    ),
)

RECURRENT = Cases(
    build_recurrent,
    tests={
        **_STEP_TESTS,
        "defaults": {"unit_beta": True, "state_dtype": None, "final": False, "l2norm": False},
        "negative_scale": {"scale": -0.5, "gates": (-0.5, 0.5)},
    },
    benchmarks={
        f"qwen3_next_{batch}x{tokens}": {**_QWEN3_NEXT, "batch": batch, "tokens": tokens}
        for batch in (1, 64, 256)
        for tokens in (1, 4)
    },
    cost=cost,
    observe=_defined_rows,
    malformed=(*_MALFORMED, Malformed("initial_state", lambda a: a.initial_state.repeat(2, 1, 1, 1), case="packed")),
)

KDA = Cases(
    build_kda,
    tests={
        **_STEP_TESTS,
        "new_state": {"inplace": False, "state_dtype": torch.bfloat16},
        "no_state": {"inplace": False, "state_dtype": None},
    },
    benchmarks={f"kimi_linear_{batch}x1": {**_KIMI_LINEAR, "batch": batch, "tokens": 1} for batch in (1, 64, 256)},
    cost=cost,
    observe=_defined_rows,
    pools=("initial_state",),
    malformed=(
        *_MALFORMED,
        _EXPANDED_POOL,
        Malformed("g", lambda a: a.g.repeat(1, 1, 2, 1)),
        Malformed("scale", lambda a: None),
        Malformed("initial_state", lambda a: a.initial_state[:1]),
    ),
)
