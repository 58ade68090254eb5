"""Inputs for the top-k."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    rows: int = 4,
    width: int = 50,
    top_k: int = 7,
    lengths: Sequence[int] | None = None,
    awkward: bool = True,
    out: bool = False,
) -> dict[str, Any]:
    """If `awkward`, row 0 is mostly ties, row 1 has NaN and infinities, and row 2 hardly any score above -inf."""
    scores = make.normal(len(lengths) if lengths else rows, width, dtype=torch.float32)
    if awkward:
        scores[0].clamp_(max=0.4).round_()
        scores[1, 5], scores[1, 9], scores[1, 2], scores[1, 3] = math.nan, -math.nan, math.inf, -math.inf
        scores[2, 3:-1] = -math.inf
    call = {"scores": scores, "top_k": top_k, "lengths": make.ints(lengths) if lengths else None}
    return {**call, "out": make.poison(len(scores), top_k, dtype=torch.int32)} if out else call


def _cost(a: Arguments) -> Cost:
    read = a.scores.numel() if a.lengths is None else int(a.lengths.sum())
    return Cost(4 * (read + len(a.scores) * a.top_k), read)


TOP_K = Cases(
    build,
    tests={
        "lengths": {"lengths": (41, 50, 50, 0, 5), "out": True},
        "long_rows": {"width": 9000, "top_k": 100},
        "no_scores": {"rows": 2, "width": 0, "awkward": False},
    },
    benchmarks={
        "decode_64_of_32k": {"rows": 64, "width": 32768, "top_k": 2048, "awkward": False},
        "decode_1_of_128k": {"rows": 1, "width": 131072, "top_k": 2048, "awkward": False},
        "decode_64_of_8k_top_512": {"rows": 64, "width": 8192, "top_k": 512, "awkward": False},
        "prefill_2048_of_32k": {"rows": 2048, "width": 32768, "top_k": 2048, "awkward": False},
    },
    cost=_cost,
    malformed=(
        Malformed("scores", lambda a: a.scores.half()),
        Malformed("top_k", lambda a: 0),
        Malformed("out", lambda a: a.out[:, 1:]),
        Malformed("lengths", lambda a: a.lengths + 1, by_value=True),
    ),
)
