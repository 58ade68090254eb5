"""Inputs for attention.rms_normalize_triton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of


def build(
    make: Inputs,
    tokens: int = 19,
    head_dim: int = 128,
    inner: Sequence[int] = (),
    dtype: torch.dtype = torch.bfloat16,
    weight_dtype: torch.dtype | None = torch.float32,
    std: float = 1.0,
    eps: float = 0.3,
    transposed: bool = False,
    vector: bool = False,
) -> dict[str, Any]:
    x = make.normal(tokens, *inner, head_dim, dtype=dtype, std=std)
    x = x.mT.contiguous().mT if transposed else x[0] if vector else x
    return {"x": x, "eps": eps, "weight": make.normal(head_dim, dtype=weight_dtype) if weight_dtype else None}


CASES = Cases(
    build,
    tests={
        "weight": {},
        "plain_odd_dim": {"weight_dtype": None, "head_dim": 75, "dtype": torch.float32},
        "squares_beyond_float16": {"dtype": torch.float16, "weight_dtype": torch.bfloat16, "std": 1e4},
        "weight_like_x": {"weight_dtype": torch.bfloat16, "inner": (2,), "strided": True},
        "plain_half": {"weight_dtype": None, "head_dim": 75, "dtype": torch.float16, "std": 1e4},
        "long_rows": {"tokens": 2, "head_dim": 20000},
        "merging_axes": {"tokens": 2, "inner": (3, 5)},
        "transposed": {"transposed": True},
        "one_vector": {"vector": True},
        "no_tokens": {"tokens": 0},
        "strided": {"tokens": 2, "inner": (3, 5)},
    },
    benchmarks={
        f"deepseek_v4_{dim}_{phase}": {"tokens": tokens, "head_dim": dim, "eps": 1e-6}
        for dim in (512, 128)
        for phase, tokens in (("decode", 1), ("prefill", 8192))
    },
    cost=lambda a: Cost(size_of(a.x, a.x, a.weight), 4 * a.x.numel()),
    malformed=(
        Malformed("x", lambda a: a.x[0, 0]),
        Malformed("x", lambda a: a.x.int()),
        Malformed("x", lambda a: a.x[:1].expand_as(a.x)),
        Malformed("eps", lambda a: -1.0),
        Malformed("eps", lambda a: None),
        Malformed("weight", lambda a: a.weight[:64]),
    ),
)
