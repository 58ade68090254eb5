"""Inputs for attention.copy_states."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments

# A source that is used twice, and three pairs that do nothing.
_PAIRS = ((1, 0), (2, 3), (1, 4), (5, 5), (-1, 2), (3, -1))


def build(
    make: Inputs,
    shape: tuple[int, ...] = (2, 5, 16),
    layers: int = 0,
    copies: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> dict[str, Any]:
    """With `layers`, the pool is a view whose slots lie within its layers."""
    pairs = torch.tensor(_PAIRS) if copies is None else make.permutation(2 * copies).view(-1, 2)
    slots = int(pairs.max()) + 1
    states = make.normal(*((layers,) if layers else ()), slots, *shape, dtype=dtype)
    return {
        "states": states.transpose(0, 1) if layers else states,
        "sources": make.ints(pairs[:, 0]),
        "destinations": make.ints(pairs[:, 1]),
    }


def cost(a: Arguments) -> Cost:
    return Cost(2 * len(a.sources) * size_of(a.states[:1]) + size_of(a.sources, a.destinations))


CASES = Cases(
    build,
    tests={
        "slots": {},
        "layers": {"layers": 2, "shape": (2800, 3), "copies": 2, "dtype": torch.bfloat16},
        "strided": {"layers": 2},
    },
    benchmarks={
        "qwen3_next_one_layer": {"shape": (32, 128, 128), "copies": 64},
        "qwen3_next_conv": {"layers": 36, "shape": (3, 8192), "copies": 64, "dtype": torch.bfloat16},
    },
    cost=cost,
    malformed=(
        Malformed("states", lambda a: a.states.flatten()),
        Malformed("destinations", lambda a: a.destinations[1:]),
        Malformed("sources", lambda a: a.sources + 6, by_value=True),
        Malformed("destinations", lambda a: torch.zeros_like(a.destinations), by_value=True),
        Malformed("destinations", lambda a: a.destinations.where(a.destinations != 0, 2), by_value=True),
    ),
    tolerances={"*": 0},
    pools=("states",),
)
