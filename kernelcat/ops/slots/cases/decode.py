"""Inputs for attention.decode_attention_fwd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.slots.cases import parts
from kernelcat.ops.slots.cases.parts import GPT_OSS, LLAMA, MLA
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    lengths: Sequence[int] = (530, 1, 0, 77),
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    shared: bool = False,
    splits: int = 8,
    spare_heads: int = 0,
    sinks: bool = False,
    bias: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`options` are arguments of the op."""
    v_dim, batch = v_dim or head_dim, len(lengths)
    return {
        "q": make.normal(batch, heads, head_dim, dtype=dtype),
        **parts.slot_cache(make, list(lengths), kv_heads, head_dim, v_dim, kv_dtype or dtype, shared),
        "o": make.poison(batch, heads, v_dim, dtype=out_dtype or dtype),
        "attn_logits": make.poison(batch, heads + spare_heads, splits, v_dim, dtype=torch.float32, dense=True),
        "attn_lse": make.poison(batch, heads + spare_heads, splits, dtype=torch.float32, dense=True),
        "num_kv_splits": make.ints([splits] * batch, torch.int32),
        "max_kv_splits": splits,
        "sm_scale": head_dim**-0.5,
        "k_scale": 1.0,
        "v_scale": 1.0,
        "has_mla": shared,
        **parts.score_options(make, batch, heads, sinks, bias),
        **options,
    }


def cost(a: Arguments) -> Cost:
    keys = int(a.kv_indptr[len(a.q)] - a.kv_indptr[0])
    moved = size_of(a.q, a.o) + keys * parts.cache_row_bytes(a.k_buffer, a.v_buffer)
    return Cost(moved, 2 * keys * a.q.shape[1] * (a.q.shape[2] + a.o.shape[2]))


def observe(a: Arguments, results: dict[str, Any]) -> dict[str, Any]:
    """A kernel may spread the LSE over any entries of `attn_lse`, and leaves the rest as they were."""
    lses = a.attn_lse[: len(a.q)]
    return results | {"attn_lse": lses.masked_fill(lses.isnan(), -torch.inf).logsumexp(-1)}


CASES = Cases(
    build,
    tests={
        "ragged": {},
        "one_long": {"lengths": (2500,), "head_dim": 128},
        "many_short": {"lengths": [i * 7 % 5 for i in range(270)], "kv_heads": 1},
        "one_split": {"splits": 1},
        "scratch_for_more_heads": {"spare_heads": 3},
        "only_empty": {"lengths": (0, 0), "sinks": True},
        "no_requests": {"lengths": ()},
        **parts.SCORE_TESTS,
        "group_of_24": {"heads": 48, "lengths": (300, 5)},
        "mla": {**MLA, "lengths": (300, 5)},
        "mla_128_heads": {**MLA, "heads": 128, "lengths": (200, 5)},
        "mla_options": {
            **MLA,
            "heads": 70,
            "sinks": True,
            "k_scale": 0.6,
            "v_scale": 2.0,
            "logit_cap": 4.0,
            "xai_temperature_len": 64,
        },
        "mla_512_e5m2": {**MLA, "head_dim": 512, "kv_dtype": torch.float8_e5m2, "lengths": (300, 5)},
        "mla_96_64": {**MLA, "head_dim": 96, "v_dim": 64},
        "everything": {
            "kv_dtype": torch.float8_e4m3fn,
            "k_scale": 0.6,
            "v_scale": 2.0,
            "logit_cap": 4.0,
            "xai_temperature_len": 64,
            **dict.fromkeys(("sinks", "bias", "strided"), True),
        },
    },
    benchmarks={
        "D1": {**LLAMA, "lengths": [4096] * 64},
        "D2": {**LLAMA, "lengths": [32768]},
        "D3": {**LLAMA, "lengths": [128 + 613 * i % 1921 for i in range(256)]},
        "D4": {**LLAMA, "lengths": [65536] + [512] * 63},
        "D5": {**GPT_OSS, "lengths": [4096] * 64},
        "D6": {**LLAMA, "lengths": [4096] * 64, "kv_dtype": torch.float8_e4m3fn},
        "D7": {**MLA, "lengths": [4096] * 64},
        "D8": {**MLA, "heads": 128, "lengths": [4096] * 64},
        "H1": {**LLAMA, "lengths": [16]},
        "llama_256x1k": {**LLAMA, "lengths": [1024] * 256},
        "deepseek_32x8k": {**MLA, "lengths": [8192] * 32},
    },
    cost=cost,
    malformed=(
        Malformed("q", lambda a: a.q[None]),
        Malformed("q", lambda a: a.q[:, :3], blames="k_buffer"),
        Malformed("o", lambda a: a.o[:-1]),
        Malformed("o", lambda a: a.o.half()),
        Malformed("attn_logits", lambda a: a.attn_logits[:, :, :4]),
        Malformed("attn_logits", lambda a: a.attn_logits.half()),
        Malformed("attn_lse", lambda a: a.attn_lse[:1]),
        Malformed("attn_lse", lambda a: a.attn_lse[:, :3]),
        Malformed("num_kv_splits", lambda a: 8),
        Malformed("max_kv_splits", lambda a: 16),
        Malformed("max_kv_splits", lambda a: 8.0),
        Malformed("sm_scale", lambda a: None),
        *parts.MALFORMED_CACHE_AND_SCORES,
    ),
    observe=observe,
    tolerances={"attn_lse": 1e-3},
)
