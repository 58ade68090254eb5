"""Inputs for attention.kda_qwen38_qsa_sm121."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.slots.cases import parts
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    lengths: Sequence[int] = (530, 0, 1),
    heads: int = 12,
    kv_heads: int = 1,
    head_dim: int = 256,
    dtype: torch.dtype = torch.bfloat16,
    q_rows: Sequence[int] | None = None,
) -> dict[str, Any]:
    batch, total = len(lengths), sum(lengths)
    k, v = (make.normal(total + 3, kv_heads, head_dim, dtype=dtype) for _ in range(2))
    k[total:] = v[total:] = torch.nan
    return {
        "q": make.normal(batch, heads, head_dim, dtype=dtype),
        "k": k,
        "v": v,
        "cu_seqlens_q": make.ints([*(q_rows or range(batch)), batch]),
        "cu_seqlens_k": make.offsets(lengths),
        "max_seqlen_k": max(lengths, default=0),
        "softmax_scale": head_dim**-0.5,
    }


def cost(a: Arguments) -> Cost:
    keys = int(a.cu_seqlens_k[-1] - a.cu_seqlens_k[0])
    return Cost(size_of(a.q, a.q) + keys * parts.cache_row_bytes(a.k, a.v), 4 * keys * a.q.shape[1] * a.q.shape[2])


CASES = Cases(
    build,
    tests={
        "qwen38_tp2": {},
        "qwen38_tp1": {"lengths": (45, 64, 1), "heads": 24, "kv_heads": 2},
        "permuted_queries": {"lengths": (5, 400, 2), "q_rows": (2, 0, 1)},
        "no_requests": {"lengths": ()},
        "other_model": {"lengths": (2100, 3), "heads": 7, "head_dim": 80, "dtype": torch.float16},
    },
    benchmarks={
        f"tp{2 // kv_heads}_batch{batch}": {"heads": 12 * kv_heads, "kv_heads": kv_heads, "lengths": [2051] * batch}
        for kv_heads in (2, 1)
        for batch in (1, 16, 128)
    },
    cost=cost,
    malformed=(
        Malformed("q", lambda a: a.q[0]),
        Malformed("k", lambda a: a.k.half()),
        Malformed("k", lambda a: a.k.expand(-1, 5, -1)),
        Malformed("v", lambda a: a.v[1:]),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q[1:]),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q + 1, by_value=True),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q // 2, by_value=True),
        Malformed("cu_seqlens_k", lambda a: a.cu_seqlens_k.float()),
        Malformed("cu_seqlens_k", lambda a: a.cu_seqlens_k + 4, by_value=True),
        Malformed("max_seqlen_k", lambda a: None),
        Malformed("softmax_scale", lambda a: None),
    ),
)
