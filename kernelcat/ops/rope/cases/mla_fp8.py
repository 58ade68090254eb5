"""Inputs for attention.mla_quantize_and_rope_for_fp8."""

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
    kv_heads: int | None = None,
    rank: int = 512,
    rotary_dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    table_dtype: torch.dtype = torch.float32,
    neox: bool = False,
    gain: float | None = None,
    length: int = 24,
) -> dict[str, Any]:
    q_nope, q_rope = make_slices(make, tokens, heads, widths=(rank, rotary_dim), dtype=dtype)
    k_leading = (tokens,) if kv_heads is None else (tokens, kv_heads)
    k_nope, k_rope = make_slices(make, *k_leading, widths=(rank, rotary_dim), dtype=dtype)
    tensors = {"q_nope": q_nope, "q_rope": q_rope, "k_nope": k_nope, "k_rope": k_rope}
    return {name: x.mul_(gain) if gain else x for name, x in tensors.items()} | {
        "pos_ids": make_positions(make, tokens, length=length),
        "cos_sin_cache": make_table(make, length, rotary_dim, table_dtype),
        "is_neox": neox,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rotary_dim,
    }


def cost(a: Arguments) -> Cost:
    read = size_of(a.q_nope, a.q_rope, a.k_nope, a.k_rope)
    lookups = size_of(a.pos_ids) + table_bytes(a.cos_sin_cache, len(a.pos_ids))
    return Cost(read + read // a.q_nope.element_size() + lookups, 3 * (a.q_rope.numel() + a.k_rope.numel()))


CASES = Cases(
    build,
    tests={
        "adjacent_pairs": {},
        "neox_key_heads": {"neox": True, "kv_heads": 2, "rank": 128, "dtype": torch.float16},
        "odd_dims_bfloat16_table": {"heads": 7, "rank": 72, "rotary_dim": 20, "table_dtype": torch.bfloat16},
        "saturating": {"gain": 500.0},
        "subnormal": {"gain": 0.01},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        f"deepseek_v3{split}_{phase}": {"tokens": tokens, "heads": heads, "length": 8192}
        for split, heads in (("", 128), ("_tp8", 16))
        for phase, tokens in (("decode", 64), ("prefill", 8192))
    },
    cost=cost,
    malformed=(
        Malformed("q_rope", lambda a: a.q_rope[:, :2]),
        Malformed("k_nope", lambda a: a.k_nope.half()),
        Malformed("k_rope", lambda a: a.k_rope[:, None]),
        Malformed("kv_lora_rank", lambda a: 256, blames="q_nope"),
        Malformed("qk_rope_head_dim", lambda a: 63),
        Malformed("cos_sin_cache", lambda a: a.cos_sin_cache[:, :32]),
        Malformed("pos_ids", lambda a: a.pos_ids[:2]),
        Malformed("pos_ids", lambda a: a.pos_ids + 1, by_value=True),
    ),
    tolerances={"return[1]": 0},
)
