"""Inputs for attention.fused_qk_gemma_rmsnorm_rope_gate."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.rope.cases.parts import make_positions, make_slices, make_table, table_bytes
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    tokens: int = 5,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 256,
    rotary_dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    table_dtype: torch.dtype = torch.float32,
    has_gate: bool = True,
    three_axes: bool = False,
    eps: float = 0.3,
    length: int = 24,
) -> dict[str, Any]:
    widths = [count * head_dim for count in (heads * (1 + has_gate), kv_heads, kv_heads)]
    q_gate, k, _ = make_slices(make, tokens, widths=widths, dtype=dtype)
    return {
        "q_gate": q_gate,
        "k": k,
        "q_weight": make.normal(head_dim, dtype=dtype, std=0.5),
        "k_weight": make.normal(head_dim, dtype=dtype, std=0.5),
        "cos_sin_cache": make_table(make, length, rotary_dim, table_dtype),
        "positions": make_positions(make, *((3, tokens) if three_axes else (tokens,)), length=length),
        "eps": eps,
        "num_q_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "rotary_dim": rotary_dim,
        "has_gate": has_gate,
        "mrope_axis_map": make.ints(torch.arange(rotary_dim // 2) % 3) if three_axes else None,
    }


def cost(a: Arguments) -> Cost:
    small = size_of(a.q_weight, a.k_weight, a.positions) + table_bytes(a.cos_sin_cache, len(a.k))
    heads = len(a.k) * (a.num_q_heads + a.num_kv_heads)
    return Cost(2 * size_of(a.q_gate, a.k) + small, heads * (4 * a.head_dim + 3 * a.rotary_dim))


_QWEN = {"eps": 1e-6, "length": 8192}

CASES = Cases(
    build,
    tests={
        "gated": {},
        "three_axes": {"three_axes": True},
        "no_gate_full_rotation": {"has_gate": False, "head_dim": 96, "rotary_dim": 96, "dtype": torch.float16},
        "float32_odd_dims": {"dtype": torch.float32, "heads": 7, "kv_heads": 1, "head_dim": 72, "rotary_dim": 22},
        "no_tokens": {"tokens": 0},
        "strided": {"table_dtype": torch.bfloat16},
        "strided_three_axes": {"three_axes": True, "strided": True},
    },
    benchmarks={
        "qwen3_5_decode": {**_QWEN, "tokens": 64, "heads": 16, "three_axes": True},
        "qwen3_5_prefill": {**_QWEN, "tokens": 8192, "heads": 16, "three_axes": True},
        "qwen3_5_large_text": {**_QWEN, "tokens": 8192, "heads": 32},
    },
    cost=cost,
    malformed=(
        Malformed("has_gate", lambda a: False, blames="q_gate"),
        Malformed("k", lambda a: a.k[:, :256]),
        Malformed("k", lambda a: a.k.half()),
        Malformed("q_weight", lambda a: None),
        Malformed("k_weight", lambda a: a.k_weight[:64]),
        Malformed("cos_sin_cache", lambda a: a.cos_sin_cache[:, :32]),
        Malformed("rotary_dim", lambda a: 512),
        Malformed("positions", lambda a: a.positions + 1, by_value=True),
        Malformed("positions", lambda a: a.positions[0], case="three_axes"),
        Malformed("mrope_axis_map", lambda a: None, case="three_axes"),
        Malformed("mrope_axis_map", lambda a: a.mrope_axis_map - 1, case="three_axes", by_value=True),
    ),
    tolerances={"return[2]": 0},
)
