"""Inputs for attention.decode_attention_fwd_grouped_rope."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Inputs, Malformed
from kernelcat.ops.slots.cases import decode, parts

_POSITIONS = 50


def build(
    make: Inputs,
    lengths: Sequence[int] = (530, 1, 0, 64),
    heads: int = 4,
    kv_heads: int = 1,
    rank: int = 64,
    tail: int = 32,
    rotary_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    table_dtype: torch.dtype = torch.float32,
    shared: bool = True,
    flat_tails: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`options` are arguments of the op."""
    batch, rotary_dim = len(lengths), tail if rotary_dim is None else rotary_dim
    angles = 7 * torch.rand(_POSITIONS, rotary_dim // 2, generator=make.generator)
    return {
        "q": make.normal(batch, heads, rank + tail, dtype=dtype),
        **parts.slot_cache(make, list(lengths), kv_heads, rank + tail, rank, dtype, shared),
        "o": make.poison(batch, heads, rank, dtype=dtype),
        "k_pe_tokens": make.poison(batch, *(() if flat_tails else (kv_heads,)), tail, dtype=dtype),
        "kv_lora_rank": rank,
        "rotary_dim": rotary_dim,
        "cos_sin_cache": make.place(torch.cat([angles.cos(), angles.sin()], 1).to(table_dtype)),
        "positions": make.ints([(_POSITIONS - 1 + 17 * b) % _POSITIONS for b in range(batch)]),
        "attn_logits": make.poison(batch, heads, 8, rank + 1, dtype=torch.float32, dense=True),
        "num_kv_splits": 8,
        "sm_scale": (rank + tail) ** -0.5,
        "use_rope": True,
        **options,
    }


_DEEPSEEK = {"heads": 16, "rank": 512, "tail": 64}

CASES = Cases(
    build,
    tests={
        "rope": {},
        "neox": {"lengths": (9, 70), "is_neox_style": True, "table_dtype": torch.bfloat16, "flat_tails": True},
        "logit_cap": {
            "lengths": (300, 2),
            "logit_cap": 1.5,
            "use_rope": False,
            **dict.fromkeys(("k_pe_tokens", "cos_sin_cache", "positions")),
        },
        "no_requests": {"lengths": ()},
        "odd_sizes": {
            "lengths": (70, 2),
            "heads": 18,
            "kv_heads": 2,
            "rank": 40,
            "tail": 24,
            "rotary_dim": 20,
            "dtype": torch.float16,
            "shared": False,
            "logit_cap": 4.0,
            "is_neox_style": True,
        },
        "deepseek": {**_DEEPSEEK, "lengths": (200, 5)},
    },
    benchmarks={"deepseek_32x8k": {**_DEEPSEEK, "lengths": [8192] * 32, "table_dtype": torch.bfloat16}},
    cost=decode.cost,
    malformed=(
        Malformed("q", lambda a: a.q[..., :80], blames="k_buffer"),
        Malformed("k_buffer", lambda a: a.k_buffer.half()),
        Malformed("v_buffer", lambda a: a.k_buffer),
        Malformed("o", lambda a: a.o[1:]),
        Malformed("k_pe_tokens", lambda a: None),
        Malformed("k_pe_tokens", lambda a: a.k_pe_tokens[..., :16]),
        Malformed("k_pe_tokens", lambda a: a.k_pe_tokens.float()),
        Malformed("kv_lora_rank", lambda a: 32),
        Malformed("rotary_dim", lambda a: 31),
        Malformed("rotary_dim", lambda a: 64),
        Malformed("cos_sin_cache", lambda a: a.cos_sin_cache[:, :16]),
        Malformed("positions", lambda a: a.positions[1:]),
        Malformed("positions", lambda a: a.positions + 1, by_value=True),
        Malformed("num_kv_splits", lambda a: a.positions),
        Malformed("attn_logits", lambda a: a.attn_logits[..., :-1]),
        *(bad for bad in parts.MALFORMED_CACHE_AND_SCORES if bad.argument in ("kv_indptr", "kv_indices", "logit_cap")),
    ),
)
