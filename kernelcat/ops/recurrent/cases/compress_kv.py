"""Inputs for attention.compress_kv."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.recurrent.cases.batch import BATCH_MALFORMED, BATCH_TESTS, make_batch, state_bytes
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    dim: int = 12,
    group: int = 2,
    overlap: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    out: bool = False,
    **batch: Any,
) -> dict[str, Any]:
    width = 2 * dim if overlap else dim
    tokens, call = make_batch(make, (3, width), torch.float32, **batch)
    # Sums of weights are at least 1, except in a feature that has no token yet.
    call["states"][:, 1].abs_().add_(1)
    call["states"][:, :, :: dim - 1] *= 0
    return call | {
        "kv": make.normal(tokens, width, dtype=dtype),
        "gates": make.normal(tokens, width, dtype=dtype, std=3.0),
        "position_bias": make.normal(group, width, dtype=torch.float32),
        "overlap": overlap,
        "out": make.poison(tokens, dim, dtype=dtype) if out else None,
    }


def cost(a: Arguments) -> Cost:
    entries = size_of(a.kv) // (2 if a.overlap else 1)
    return Cost(size_of(a.kv, a.gates, a.position_bias) + entries + state_bytes(a), 6 * a.kv.numel())


_KINDS: dict[str, dict[str, Any]] = {
    "by_4": {"dim": 512, "group": 4},
    "by_128": {"dim": 512, "group": 128, "overlap": False},
    "index_by_4": {"dim": 128, "group": 4},
}
_STEPS: dict[str, dict[str, Any]] = {"decode": {"new": (1,) * 64}, "prefill": {"new": (8192,), "fresh": (0,)}}

CASES = Cases(
    build,
    tests={
        **BATCH_TESTS,
        # Several segments, whose groups reach back into the one before.
        "overlap": {"new": (1, 41, 2), "saves": (0, 35, 0), "group": 6, "dtype": torch.float32},
        "long_groups": {"new": (85, 3), "saves": (38, 0), "group": 40, "dim": 136, "overlap": False},
        "strided": {"new": (4, 5), "drafts": True, "dropped": range(4, 8), "parents": (-1, 0, 0, 2), "saves": (3, 2)}
        | {"group": 3, "overlap": False, "out": True, "spare_rows": 1, "dtype": torch.float16},
    },
    benchmarks={f"{kind}_{step}": _KINDS[kind] | _STEPS[step] for kind in _KINDS for step in _STEPS},
    cost=cost,
    malformed=(
        *BATCH_MALFORMED,
        Malformed("kv", lambda a: a.kv[:, 1:]),
        Malformed("gates", lambda a: a.gates[1:]),
        Malformed("position_bias", lambda a: a.position_bias[:0]),
        Malformed("states", lambda a: a.states.bfloat16()),
        Malformed("out", lambda a: a.kv.clone()),
    ),
    tolerances={"states": 2e-5},
    pools=("states",),
)
