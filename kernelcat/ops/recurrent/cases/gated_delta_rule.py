"""Inputs for `gated_delta_rule`."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.recurrent.cases.batch import BATCH_MALFORMED, BATCH_TESTS, make_batch, state_bytes
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    heads: int = 1,
    kv_heads: int = 1,
    head_dim: int = 32,
    v_dim: int = 16,
    kda: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    state_dtype: torch.dtype = torch.float32,
    speed: float = 1.0,
    bias: tuple[float, float] = (-4.0, 1.0),
    key_mean: float = 0.0,
    scale: float | None = None,
    max_beta: float = 1.0,
    gate_lower_bound: float | None = None,
    out: bool = False,
    **batch: Any,
) -> dict[str, Any]:
    """`heads` value heads share `kv_heads` q/k heads. `speed` is a typical `exp(A_log)`.

    `bias` is the mean and the standard deviation of `dt_bias`. Rows that no request owns hold NaN.
    """
    rows, call = make_batch(make, (heads, v_dim, head_dim), state_dtype, **batch)
    gates = (heads, head_dim) if kda else (heads,)
    shapes = {"q": (kv_heads, head_dim), "k": (kv_heads, head_dim), "v": (heads, v_dim), "a": gates, "b": (heads,)}
    for name, shape in shapes.items():
        call[name] = make.normal(rows, *shape, dtype=dtype)
        call[name][sum(batch["new"]) :] = torch.nan
    call["k"] += key_mean
    return call | {
        "A_log": make.normal(heads, dtype=torch.float32, std=0.3).add_(math.log(speed)),
        "dt_bias": make.normal(*gates, dtype=torch.float32, std=bias[1]).add_(bias[0]),
        "scale": scale,
        "max_beta": max_beta,
        "gate_lower_bound": gate_lower_bound,
        "out": make.poison(rows, heads, v_dim, dtype=dtype) if out else None,
    }


def cost(a: Arguments) -> Cost:
    return Cost(size_of(a.q, a.k, a.v, a.v, a.a, a.b) + state_bytes(a), 6 * a.v.numel() * a.q.shape[2])


_MODELS: dict[str, dict[str, Any]] = {
    "qwen3_next": {"heads": 32, "kv_heads": 16, "head_dim": 128, "v_dim": 128},
    "kimi_linear": {"heads": 32, "kv_heads": 32, "head_dim": 128, "v_dim": 128, "kda": True},
}
_STEPS: dict[str, dict[str, Any]] = {
    **{f"decode_{batch}": {"new": (1,) * batch} for batch in (1, 64, 256)},
    **{f"prefill_{batch}x{n}": {"new": (n,) * batch} for batch, n in ((1, 4096), (4, 4096), (16, 512))},
    "prefill_tenfold": {"new": (40960,)},
    "mixed": {"new": (1,) * 64 + (4096,)},
    "chain_32x4": {"new": (4,) * 32, "drafts": True},
    "tree_32x6": {"new": (6,) * 32, "drafts": True, "parents": (-1, 0, 0, 1, 1, 2)},
}
_BENCHMARKS = {f"{model}_{name}": dims | step for model, dims in _MODELS.items() for name, step in _STEPS.items()}
# KDA's chunks take longer if their decay is fast.
_BENCHMARKS["kimi_linear_fast_decay_16x512"] = _BENCHMARKS["kimi_linear_prefill_16x512"] | {"bias": (-1.0, 2.0)}
_MIXED: dict[str, Any] = {"new": (70, 1, 20, 18), "saves": (3, 0, 20, 0), "fresh": (2,), "padding": (3,)}
_ODD_DIMS: dict[str, Any] = {"head_dim": 24, "v_dim": 20, "dtype": torch.float16}

CASES = Cases(
    build,
    tests={
        **BATCH_TESTS,
        "mixed": {**_MIXED, "heads": 2, "spare_rows": 1},
        "strided": {**_MIXED, "heads": 2, "kv_heads": 2, "kda": True, "out": True, "scale": -0.3},
        # A prompt that keeps only its last state takes chunks, and a long draft does not.
        "prompt_among_drafts": {"new": (20, 17), "drafts": True, "dropped": (*range(19), *range(21, 36))},
        "max_beta": {"new": (70, 2), "max_beta": 2.0, "key_mean": 0.5, "state_dtype": torch.float16, **_ODD_DIMS},
        "gate_lower_bound": {"new": (70, 2), "gate_lower_bound": -5.0, "kda": True, "bias": (-3.0, 3.0), **_ODD_DIMS},
        "model_dims": {"new": (70, 1), "head_dim": 128, "v_dim": 128},
        "kda_model_dims": {"new": (70, 1), "head_dim": 128, "v_dim": 128, "kda": True},
        "strong_decay": {"new": (70, 2), "kda": True, "speed": 16.0, "bias": (0.0, 8.0)},
        "float32": {**BATCH_TESTS["tree_mask"], "saves": (1, 4), "dtype": torch.float32, "max_beta": 1.5}
        | {"kda": True, "gate_lower_bound": -1.0, "heads": 2, "head_dim": 20, "transposed": True},
    },
    benchmarks=_BENCHMARKS,
    cost=cost,
    pools=("states",),
    malformed=(
        *BATCH_MALFORMED,
        Malformed("k", lambda a: a.k.half()),
        Malformed("v", lambda a: a.v[:, :1], case="strided"),
        Malformed("a", lambda a: a.a[1:]),
        Malformed("dt_bias", lambda a: a.dt_bias[:, 0], case="strong_decay"),
        Malformed("states", lambda a: a.states.mT),
        Malformed("max_beta", lambda a: 2.5),
        Malformed("gate_lower_bound", lambda a: 5.0),
        Malformed("out", lambda a: a.v.float()),
    ),
)
