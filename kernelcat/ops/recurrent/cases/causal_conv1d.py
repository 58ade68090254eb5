"""Inputs for attention.causal_conv1d."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.recurrent.cases.batch import BATCH_MALFORMED, BATCH_TESTS, make_batch, state_bytes
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    channels: int = 24,
    width: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    state_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    bias: bool = False,
    activation: str | None = None,
    out: bool = False,
    **batch: Any,
) -> dict[str, Any]:
    tokens, call = make_batch(make, (channels, width - 1), state_dtype or dtype, **batch)
    return call | {
        "x": make.normal(tokens, channels, dtype=dtype),
        "weight": make.normal(channels, width, dtype=weight_dtype or dtype, std=0.5),
        "bias": make.normal(channels, dtype=dtype) if bias else None,
        "activation": activation,
        "out": make.poison(tokens, channels, dtype=dtype) if out else None,
    }


def cost(a: Arguments) -> Cost:
    return Cost(2 * size_of(a.x) + size_of(a.weight, a.bias) + state_bytes(a), 2 * a.x.numel() * a.weight.shape[1])


_QWEN3_NEXT = {"channels": 8192, "activation": "silu", "transposed": True}
_KIMI_LINEAR = {"channels": 12288, "activation": "silu", "weight_dtype": torch.float32, "transposed": True}
_NEMOTRON = {"channels": 10240, "activation": "silu", "bias": True, "transposed": True}

CASES = Cases(
    build,
    tests={
        **BATCH_TESTS,
        "bias": {"new": (2, 1), "bias": True, "width": 2, "dtype": torch.float16, "state_dtype": torch.float32},
        # Several segments and blocks of channels, and a saved state that reaches into the old one.
        "silu": {"new": (1, 67, 3), "saves": (0, 1, 0), "activation": "silu", "channels": 264, "dtype": torch.float32}
        | {"width": 3, "transposed": True},
        "strided": {"new": (3, 35), "drafts": True, "dropped": range(3, 37), "parents": (-1, 0, 0), "saves": (3, 33)}
        | {"bias": True, "activation": "silu", "out": True, "spare_rows": 1},
    },
    benchmarks={
        "qwen3_next_decode": {**_QWEN3_NEXT, "new": (1,) * 64},
        "qwen3_next_verify": {**_QWEN3_NEXT, "new": (4,) * 64, "drafts": True},
        "qwen3_next_prefill": {**_QWEN3_NEXT, "new": (8192,), "fresh": (0,)},
        "qwen3_next_prefill_tenfold": {**_QWEN3_NEXT, "new": (81920,), "fresh": (0,)},
        "kimi_linear_decode": {**_KIMI_LINEAR, "new": (1,) * 64},
        "nemotron_mixed": {**_NEMOTRON, "new": (1,) * 63 + (1985,)},
    },
    cost=cost,
    malformed=(
        *BATCH_MALFORMED,
        Malformed("weight", lambda a: a.weight[:, None]),
        Malformed("weight", lambda a: a.weight[:, 1:], blames="states"),
        Malformed("activation", lambda a: "gelu"),
        Malformed("out", lambda a: a.x),
    ),
    tolerances={"states": 0},
    pools=("states",),
)
