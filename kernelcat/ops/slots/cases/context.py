"""Inputs for attention.context_attention_fwd."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.slots.cases.parts import LLAMA
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    lengths: Sequence[int] = (70, 0, 5, 1),
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    gap: int = 0,
    backwards: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Each sequence is followed by `gap` rows of poison. `options` are arguments of the op."""
    *starts, rows = itertools.accumulate((length + gap for length in lengths), initial=0)
    q = make.normal(rows, heads, head_dim, dtype=dtype)
    k = make.normal(rows, kv_heads, head_dim, dtype=dtype)
    v = make.normal(rows, kv_heads, v_dim or head_dim, dtype=dtype)
    for start, length in zip(starts, lengths, strict=True):
        for tensor in (q, k, v):
            tensor[start + length : start + length + gap] = torch.nan
    return {
        "q": q,
        "k": k,
        "v": v,
        "o": make.poison(rows, heads, v_dim or head_dim, dtype=dtype),
        "b_start_loc": make.ints(starts[::-1] if backwards else [*starts, rows]),
        "b_seq_len": make.ints(lengths[::-1] if backwards else lengths),
        "max_input_len": max(lengths, default=0),
        **options,
    }


def cost(a: Arguments) -> Cost:
    pairs = sum(n * (n + 1) // 2 if a.is_causal else n * n for n in a.b_seq_len.tolist())
    return Cost(size_of(a.q, a.k, a.v, a.o), 2 * pairs * a.q.shape[1] * (a.q.shape[2] + a.v.shape[2]))


_VISION = {"heads": 16, "kv_heads": 16, "head_dim": 80, "is_causal": False}

CASES = Cases(
    build,
    tests={
        "causal": {},
        "not_causal": {"is_causal": False},
        "gaps_backwards": {"gap": 3, "backwards": True, "sm_scale": 0.3},
        "zero_scale": {"sm_scale": 0.0},
        "long": {"lengths": (300,), "heads": 2, "kv_heads": 1, "head_dim": 128},
        "vision": {**_VISION, "heads": 2, "kv_heads": 2, "lengths": (140, 64), "dtype": torch.float16},
        "narrow_values": {"heads": 5, "kv_heads": 1, "head_dim": 192, "v_dim": 128},
        "float16": {"dtype": torch.float16},
        "float32": {"dtype": torch.float32, "head_dim": 8},
        "no_sequences": {"lengths": ()},
    },
    benchmarks={
        "qwen_vision_4k": {**_VISION, "lengths": [4096]},
        "qwen_vision_windows": {**_VISION, "lengths": [64] * 64},
        "llama_4x4k": {**LLAMA, "lengths": [4096] * 4},
    },
    cost=cost,
    malformed=(
        Malformed("q", lambda a: a.q[0]),
        Malformed("q", lambda a: a.q[:, :3], blames="k"),
        Malformed("k", lambda a: a.k[..., :32]),
        Malformed("v", lambda a: a.v.float()),
        Malformed("v", lambda a: a.v[..., :32], blames="o"),
        Malformed("o", lambda a: a.o.mT.contiguous().mT),
        Malformed("b_start_loc", lambda a: a.b_start_loc[:2]),
        Malformed("b_start_loc", lambda a: a.b_start_loc - 1, by_value=True),
        Malformed("b_seq_len", lambda a: a.b_seq_len.float()),
        Malformed("b_seq_len", lambda a: a.b_seq_len + 1, by_value=True),
        Malformed("max_input_len", lambda a: None),
        Malformed("max_input_len", lambda a: 8, by_value=True),
    ),
)
