"""Inputs for attention.mamba2."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.recurrent.cases.batch import BATCH_MALFORMED, BATCH_TESTS, make_batch, state_bytes
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    heads: int = 2,
    groups: int = 1,
    head_dim: int = 16,
    state_dim: int = 32,
    dtype: torch.dtype = torch.bfloat16,
    state_dtype: torch.dtype = torch.float32,
    as_in_models: bool = True,
    dt_std: float = 1.0,
    limits: tuple[float | None, float | None] = (None, None),
    out: bool = False,
    **batch: Any,
) -> dict[str, Any]:
    """The heads remember from hundreds of tokens to a few. Unless `as_in_models`, `dt` is final, and there is no D."""
    tokens, call = make_batch(make, (heads, head_dim, state_dim), state_dtype, **batch)
    call |= {
        "x": make.normal(tokens, heads, head_dim, dtype=dtype),
        "dt": make.normal(tokens, heads, dtype=dtype, std=dt_std),
        "A_log": make.place(torch.linspace(-2.5, 2.5, heads)),
        "B": make.normal(tokens, groups, state_dim, dtype=dtype),
        "C": make.normal(tokens, groups, state_dim, dtype=dtype),
        "dt_min": limits[0],
        "dt_max": limits[1],
        "out": make.poison(tokens, heads, head_dim, dtype=dtype) if out else None,
    }
    if not as_in_models:
        call["dt"].abs_().mul_(0.1)
        return call
    bias = make.place(torch.linspace(-3.5, -2.0, heads))
    return call | {"D": make.normal(heads, dtype=torch.float32), "dt_bias": bias, "dt_softplus": True}


def cost(a: Arguments) -> Cost:
    return Cost(size_of(a.x, a.x, a.dt, a.B, a.C) + state_bytes(a), 4 * a.x.numel() * a.B.shape[2])


_SUPER = {"heads": 128, "groups": 8, "head_dim": 64, "state_dim": 128}
_NANO = {**_SUPER, "heads": 64}

CASES = Cases(
    build,
    tests={
        **BATCH_TESTS,
        "D": {"new": (1, 70, 9), "fresh": (2,), "saves": (0, 5, 9), "head_dim": 64, "state_dim": 128},
        # With so few heads, the prompt is cut into segments.
        "dt_bias": {"new": (2, 260), "saves": (0, 150), "dtype": torch.float32, "dt_std": 3.0},
        "dt_softplus": {"new": (1, 12), "heads": 4, "groups": 2, "dtype": torch.float16, "state_dtype": torch.float16},
        "dt_limits": {"new": (2, 10), "as_in_models": False, "limits": (0.05, 0.1), "state_dtype": torch.bfloat16}
        | {"head_dim": 72, "state_dim": 132, "transposed": True},
        # A prompt beside a tree, of which only the last state is kept.
        "strided": {"new": (3, 11), "drafts": True, "dropped": range(3, 13), "parents": (-1, 0, 0), "saves": (3, 4)}
        | {"groups": 2, "out": True, "spare_rows": 1},
    },
    benchmarks={
        "nemotron_super_decode": {**_SUPER, "new": (1,) * 64},
        "nemotron_super_decode_bf16_state": {**_SUPER, "new": (1,) * 64, "state_dtype": torch.bfloat16},
        "nemotron_super_verify": {**_SUPER, "new": (4,) * 16, "drafts": True},
        "nemotron_super_prefill": {**_SUPER, "new": (8192,), "fresh": (0,)},
        "nemotron_super_prefill_tenfold": {**_SUPER, "new": (81920,), "fresh": (0,)},
        "nemotron_super_mixed": {**_SUPER, "new": (1,) * 62 + (1000, 986)},
        "nemotron_nano_prefill": {**_NANO, "new": (8192,)},
        "nemotron_h_56b_prefill": {**_SUPER, "heads": 256, "state_dim": 256, "new": (2048,)},
    },
    cost=cost,
    malformed=(
        *BATCH_MALFORMED,
        Malformed("dt", lambda a: a.dt[:, :1]),
        Malformed("B", lambda a: a.B.expand(-1, 3, -1)),
        Malformed("C", lambda a: a.C.float()),
        Malformed("D", lambda a: a.D[:, None]),
        Malformed("dt_max", lambda a: 0.01, case="dt_limits"),
        Malformed("out", lambda a: a.x),
    ),
    pools=("states",),
)
