"""Inputs for attention.gated_rms_norm."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    shape: tuple[int, int, int] = (7, 3, 128),
    dtype: torch.dtype = torch.bfloat16,
    activation: str = "silu",
    gate_first: bool = False,
    in_place: bool = False,
) -> dict[str, Any]:
    """As in the models, each group has its own weights if the gate comes first. `eps` is large enough to matter."""
    x = make.normal(*shape, dtype=dtype, std=0.01)
    return {
        "x": x,
        "gate": make.normal(*shape, dtype=dtype, std=2.0),
        "weight": make.normal(*shape[1 if gate_first else 2 :], dtype=dtype),
        "eps": 1e-5,
        "activation": activation,
        "gate_first": gate_first,
        "out": x if in_place else None,
    }


def cost(a: Arguments) -> Cost:
    return Cost(size_of(a.x, a.x, a.gate, a.weight))


CASES = Cases(
    build,
    tests={
        "silu": {},
        "sigmoid": {"activation": "sigmoid", "shape": (3, 2, 40), "dtype": torch.float16, "in_place": True},
        "gate_first": {"gate_first": True, "shape": (2, 2, 2100), "dtype": torch.float32},
        "strided": {"gate_first": True, "in_place": True},
    },
    benchmarks={
        "qwen3_next_decode": {"shape": (64, 32, 128)},
        "qwen3_next_prefill": {"shape": (8192, 32, 128)},
        "qwen3_next_prefill_tenfold": {"shape": (81920, 32, 128)},
        "kimi_prefill": {"shape": (8192, 32, 128), "activation": "sigmoid"},
        "nemotron_prefill": {"shape": (8192, 8, 1024), "gate_first": True},
    },
    cost=cost,
    malformed=(
        Malformed("gate", lambda a: a.gate[1:]),
        Malformed("weight", lambda a: a.weight.flatten(), case="gate_first"),
        Malformed("eps", lambda a: -1.0),
        Malformed("activation", lambda a: "gelu"),
    ),
)
