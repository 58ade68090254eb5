"""Inputs for example.output_gate. The tests, `kernelcat verify` and `kernelcat bench` all draw on them."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat import Cases, Cost, Inputs, Malformed


def build(make: Inputs, tokens: int = 5, dtype: torch.dtype = torch.bfloat16, swish: bool = False) -> dict[str, Any]:
    return {name: make.normal(tokens, 8, 72, dtype=dtype) for name in ("x", "gate")} | {"swish": swish}


CASES = Cases(
    build,
    tests={"plain": {}, "swish": {"swish": True}, "float32": {"dtype": torch.float32}, "no_tokens": {"tokens": 0}},
    benchmarks={"prefill": {"tokens": 65536}},
    cost=lambda a: Cost(3 * a.x.nbytes),
    malformed=[Malformed("x", lambda a: a.x.int()), Malformed("gate", lambda a: a.gate[1:])],
)
