"""Inputs for attention.apply_rope."""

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
    kv_heads: int | None = 2,
    head_dim: int = 64,
    rotary_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    table_dtype: torch.dtype = torch.float32,
    length: int = 24,
    transposed: bool = False,
    **options: bool,
) -> dict[str, Any]:
    widths = [count * head_dim for count in (heads, kv_heads or 0, kv_heads or 0)]
    q, k, _ = make_slices(make, tokens, widths=widths, dtype=dtype)
    q, k = q.unflatten(1, (heads, head_dim)), k.unflatten(1, (kv_heads or 0, head_dim))
    table = make_table(make, length, rotary_dim or head_dim, table_dtype)
    if transposed:
        q, k, table = q.transpose(0, 1).contiguous().transpose(0, 1), k.mT.contiguous().mT, table.T.contiguous().T
    positions = make_positions(make, tokens, length=length)
    return {"q": q, "k": None if kv_heads is None else k, "positions": positions, "table": table, **options}


def cost(a: Arguments) -> Cost:
    rotated = [x[..., : a.table.shape[1]] for x in (a.q, a.k) if x is not None]
    moved = size_of(*rotated) if a.inplace else size_of(a.q, a.k)
    lookups = size_of(a.positions) + table_bytes(a.table, len(a.q))
    return Cost(2 * moved + lookups, 3 * sum(x.numel() for x in rotated))


_LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128, "length": 8192}

CASES = Cases(
    build,
    tests={
        "neox": {},
        "adjacent_pairs": {"is_neox": False},
        "inplace": {"inplace": True},
        "partial_odd_dims": {"heads": 7, "kv_heads": 1, "head_dim": 80, "rotary_dim": 20, "dtype": torch.float32},
        "partial_adjacent_inplace": {"rotary_dim": 24, "is_neox": False, "inplace": True, "dtype": torch.float16},
        "many_heads": {"tokens": 2, "heads": 71, "kv_heads": 5, "head_dim": 128, "table_dtype": torch.bfloat16},
        "no_keys": {"kv_heads": None},
        "transposed": {"transposed": True, "rotary_dim": 32},
        "no_tokens": {"tokens": 0},
        "strided": {"inplace": True, "rotary_dim": 32},
    },
    benchmarks={
        "llama_decode": {**_LLAMA, "tokens": 64, "inplace": True},
        "llama_prefill": {**_LLAMA, "tokens": 8192, "inplace": True},
        "llama_prefill_copy": {**_LLAMA, "tokens": 8192},
        "glm_prefill_copy": {**_LLAMA, "tokens": 8192, "kv_heads": 2, "rotary_dim": 64, "is_neox": False},
    },
    cost=cost,
    malformed=(
        Malformed("k", lambda a: a.q, case="inplace", by_value=True),
        Malformed("q", lambda a: a.q.flatten(1)),
        Malformed("q", lambda a: a.q[:1].expand_as(a.q), case="inplace"),
        Malformed("k", lambda a: a.k[:3]),
        Malformed("k", lambda a: a.k.float()),
        Malformed("positions", lambda a: a.positions[:3]),
        Malformed("positions", lambda a: a.positions.float()),
        Malformed("positions", lambda a: a.positions + 1, case="inplace", by_value=True),
        Malformed("positions", lambda a: -a.positions, case="inplace", by_value=True),
        Malformed("table", lambda a: a.table[:, :31]),
        Malformed("table", lambda a: a.table.repeat(1, 2)),
        Malformed("is_neox", lambda a: "gptj"),
    ),
)
