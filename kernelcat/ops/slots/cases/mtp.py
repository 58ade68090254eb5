"""Inputs for attention.unified_attention_3d_mtp_func."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    requests: Sequence[tuple[int, int]] = ((400, 4), (4, 4), (65, 3), (32, 1)),
    heads: int = 6,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    page: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype = torch.float8_e4m3fn,
    descales: tuple[float, float] | None = (0.6, 1.7),
) -> dict[str, Any]:
    """`requests` holds (keys, queries). Unused pages, the ends of last pages and unused table entries are poison."""
    lengths, drafts = [n for n, _ in requests], [n for _, n in requests]
    counts = [-(-length // page) for length in lengths]
    *lists, spare = make.permutation(sum(counts) + 1).split([*counts, 1])
    k, v = (make.normal(sum(counts) + 1, page, kv_heads, n, dtype=kv_dtype) for n in (head_dim, v_dim or head_dim))
    k[int(spare)] = v[int(spare)] = torch.nan
    table = torch.full((len(requests), max(counts, default=0)), 2**30)
    for row, pages, length in zip(table, lists, lengths, strict=True):
        row[: len(pages)] = pages
        if length % page:
            k[int(pages[-1]), length % page :] = v[int(pages[-1]), length % page :] = torch.nan
    k_descale, v_descale = (make.place(torch.tensor([x])) for x in descales) if descales else (None, None)
    return {
        "q": make.normal(sum(drafts), heads, head_dim, dtype=dtype),
        "k": k,
        "v": v,
        "out": make.poison(sum(drafts), heads, v.shape[-1], dtype=dtype),
        "cu_seqlens_q": make.offsets(drafts),
        "seqused_k": make.ints(lengths),
        "max_seqlen_q": max(drafts, default=0),
        "max_seqlen_k": max(lengths, default=0),
        "softmax_scale": head_dim**-0.5,
        "block_table": make.ints(table),
        "k_descale": k_descale,
        "v_descale": v_descale,
    }


def cost(a: Arguments) -> Cost:
    keys, queries, widths = a.seqused_k.long(), a.cu_seqlens_q.diff().long(), a.k.shape[3] + a.v.shape[3]
    pairs = int((queries * keys - queries * (queries - 1) // 2).sum())
    cache = int(keys.sum()) * a.k.shape[2] * widths * a.k.itemsize
    return Cost(size_of(a.q, a.out) + cache, 2 * pairs * a.q.shape[1] * widths)


_TP1 = {"heads": 32, "kv_heads": 2, "head_dim": 256}
_TP2 = {"heads": 16, "kv_heads": 1, "head_dim": 256}

CASES = Cases(
    build,
    tests={
        "kv_scales": {},
        "negative_descale": {"requests": ((90, 2),), "descales": (-0.6, 1.0)},
        "few_keys": {"requests": ((2, 2), (17, 4))},
        "padding": {"requests": ((20, 2), (0, 4), (9, 0), (1, 3))},
        "many_queries": {"requests": ((150, 50), (9, 9))},
        "no_requests": {"requests": ()},
        "qwen35": {**_TP2, "requests": ((330, 4), (16, 2))},
        "odd_sizes": {
            "requests": ((100, 5), (7, 1)),
            "head_dim": 96,
            "v_dim": 40,
            "page": 7,
            "descales": None,
            **dict.fromkeys(("dtype", "kv_dtype"), torch.float16),
        },
    },
    benchmarks={
        "tp1_4x64k": {**_TP1, "requests": [(65536, 4)] * 4},
        "tp1_32x8k": {**_TP1, "requests": [(8192, 4)] * 32},
        "tp2_4x8k": {**_TP2, "requests": [(8192, 4)] * 4},
        "tp2_32x16k": {**_TP2, "requests": [(16384, 4)] * 32},
    },
    cost=cost,
    malformed=(
        Malformed("q", lambda a: a.q[:, :3], blames="k"),
        Malformed("k", lambda a: a.k.flatten(0, 1)),
        Malformed("k", lambda a: a.k[:, :0]),
        Malformed("v", lambda a: a.v[:, :8]),
        Malformed("v", lambda a: a.v.bfloat16()),
        Malformed("out", lambda a: a.out[1:]),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q[1:]),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q + 1, by_value=True),
        Malformed("seqused_k", lambda a: a.seqused_k.float()),
        Malformed("seqused_k", lambda a: a.seqused_k + 5, by_value=True),
        Malformed("max_seqlen_q", lambda a: 3, by_value=True),
        Malformed("max_seqlen_k", lambda a: None),
        Malformed("softmax_scale", lambda a: None),
        Malformed("block_table", lambda a: a.block_table[1:]),
        Malformed("block_table", lambda a: a.block_table.roll(1, 1), by_value=True),
        Malformed("k_descale", lambda a: 0.5),
        Malformed("v_descale", lambda a: a.v_descale[:0]),
        Malformed("v_descale", lambda a: a.v_descale.repeat(2)),
    ),
)
