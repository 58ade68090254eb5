"""Inputs for attention.merge_suffix_attention_in_place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.slots.cases import parts
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    lengths: Sequence[int] = (16, 0, 1, 9, 0, 3),
    width: int = 16,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    prefix_lses: Sequence[float] = (),
    transposed: bool = False,
) -> dict[str, Any]:
    """As in a draft tree, each run of `width` queries draws on the same `width` slots. Slot 0 is never listed.

    `prefix_lses` are those of the first queries, whose rows are poison if that makes them empty.
    """
    tokens, v_dim = len(lengths), v_dim or head_dim
    slots = 1 + make.permutation(tokens + width)
    table = torch.full((tokens, width), 2**30)
    for t, length in enumerate(lengths if width else ()):
        table[t, :length] = slots[t // width * width + make.permutation(width)[:length]]
    call = {
        "q": make.normal(tokens, heads, head_dim, dtype=dtype),
        "k_cache": make.normal(len(slots) + 1, kv_heads, head_dim, dtype=kv_dtype or dtype),
        "v_cache": make.normal(len(slots) + 1, kv_heads, v_dim, dtype=kv_dtype or dtype),
        "suffix_page_table": make.ints(table),
        "suffix_cache_seqlens": make.ints(lengths),
        "prefix": make.normal(tokens, heads, v_dim, dtype=dtype),
        "prefix_lse": make.normal(heads, tokens, dtype=torch.float32, std=3.0),
    }
    call["k_cache"][0] = call["v_cache"][0] = torch.nan
    for t, lse in enumerate(prefix_lses):
        call["prefix_lse"][:, t] = lse
        if abs(lse) == torch.inf:
            call["prefix"][t] = torch.nan
    if transposed:
        call = {name: t.mT.contiguous().mT if t.dim() > 1 else t for name, t in call.items()}
    return {**call, "softmax_scale": head_dim**-0.5}


def cost(a: Arguments) -> Cost:
    table = a.suffix_page_table
    listed = table[torch.arange(table.shape[1], device=table.device) < a.suffix_cache_seqlens[:, None]]
    cache = len(listed.unique()) * parts.cache_row_bytes(a.k_cache, a.v_cache)
    moved = size_of(a.q, a.prefix, a.prefix, a.prefix_lse, listed) + cache
    return Cost(moved, 2 * len(listed) * a.q.shape[1] * (a.q.shape[2] + a.prefix.shape[2]))


CASES = Cases(
    build,
    tests={
        "tree": {},
        "empty_prefixes": {"prefix_lses": (-torch.inf, -torch.inf, torch.inf, 3e38, torch.inf, -3e38)},
        "wide_table": {"lengths": (70, 17), "width": 70},
        "no_width": {"lengths": (0, 0), "width": 0},
        "no_queries": {"lengths": ()},
        "transposed": {"transposed": True},
        "odd_sizes": {"heads": 14, "head_dim": 80, "v_dim": 40, "dtype": torch.float16},
        "e4m3_cache": {"kv_dtype": torch.float8_e4m3fn},
    },
    benchmarks={"qwen3_32x16": {**parts.LLAMA, "lengths": [1 + t % 16 for t in range(512)]}},
    cost=cost,
    malformed=(
        Malformed("q", lambda a: a.q.flatten(1)),
        Malformed("q", lambda a: a.q[:, :3], blames="k_cache"),
        Malformed("k_cache", lambda a: a.k_cache[None]),
        Malformed("k_cache", lambda a: a.k_cache[..., :32]),
        Malformed("v_cache", lambda a: a.v_cache[1:]),
        Malformed("suffix_page_table", lambda a: a.suffix_page_table[1:]),
        Malformed("suffix_page_table", lambda a: a.suffix_page_table.flip(1), by_value=True),
        Malformed("suffix_cache_seqlens", lambda a: a.suffix_cache_seqlens[1:]),
        Malformed("suffix_cache_seqlens", lambda a: a.suffix_cache_seqlens + 1, by_value=True),
        Malformed("prefix", lambda a: a.prefix[..., :32]),
        Malformed("prefix", lambda a: a.prefix[:1].expand_as(a.prefix)),
        Malformed("prefix_lse", lambda a: a.prefix_lse.T),
        Malformed("prefix_lse", lambda a: a.prefix_lse.half()),
        Malformed("softmax_scale", lambda a: None),
    ),
)
