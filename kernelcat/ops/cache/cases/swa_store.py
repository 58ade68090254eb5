"""Inputs for attention.fused_qk_norm_rope_swa_store."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.cache.packed_page import SCALE_BYTES, TOKEN_BYTES, page_parts
from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.rope.cases.parts import make_positions, make_table, table_bytes
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    tokens: int = 6,
    heads: int = 2,
    head_dim: int = 512,
    rotary_dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    table_dtype: torch.dtype = torch.float32,
    splits: int | None = None,
    cache: str | None = "packed",
    page_size: int = 4,
    page_bytes: int | None = None,
    production: bool = False,
    transposed: bool = False,
) -> dict[str, Any]:
    """`production` leaves out what only tests want: a Q weight, a given output, large eps and a padding token."""
    length, pages = 8192 if production else 24, 2 + 2 * tokens // page_size
    cos, sin = make_table(make, length, rotary_dim, table_dtype).chunk(2, 1)
    kv = make.normal(tokens, head_dim, dtype=dtype)
    call: dict[str, Any] = {
        "q": make.normal(*((splits,) if splits else ()), tokens, heads * head_dim, dtype=dtype),
        "kv": kv.T.contiguous().T if transposed else kv,
        "q_norm_weight": None if production else make.normal(head_dim, dtype=dtype),
        "kv_norm_weight": make.normal(head_dim, dtype=dtype),
        "q_rms_eps": 1e-6 if production else 0.2,
        "kv_rms_eps": 1e-6 if production else 0.5,
        "rope_head_dim": rotary_dim,
        "cos_cache": cos.contiguous() if production else cos,
        "sin_cache": sin.contiguous()[:, None, None],
        "positions": make_positions(make, tokens, length=length),
        "q_out": None if production else make.poison(tokens, heads, head_dim, dtype=dtype),
        "dtype": dtype,
    }
    if cache:
        slots = make.permutation(pages * page_size)[:tokens]
        if not production:
            slots[1:2] = -1
        call |= {"swa_loc": make.ints(slots), "swa_page_size": page_size, "bf16_store": cache == "rows"}
    if cache == "rows":
        call["swa_cache"] = make.poison(pages * page_size, head_dim, dtype=dtype)
    elif cache:
        padded = -(-page_size * (TOKEN_BYTES + SCALE_BYTES) // TOKEN_BYTES) * TOKEN_BYTES
        call["swa_cache"] = make.poison(pages, page_bytes or padded, dtype=torch.uint8)
    return call


def observe(a: Arguments, results: dict[str, Any]) -> dict[str, Any]:
    """A packed cache's codes and features as the floats that they are. All its other bytes must match exactly."""
    if a.swa_cache is None or a.bf16_store:
        return results
    rest = results.pop("swa_cache").clone()
    codes, features, _ = page_parts(rest, a.swa_page_size)
    results["codes"], results["features"] = (
        codes.clone().view(torch.float8_e4m3fn),
        features.clone().view(torch.bfloat16),
    )
    codes.zero_()
    features.zero_()
    return results | {"scales_and_padding": rest}


def cost(a: Arguments) -> Cost:
    queries = a.q.shape[-2] * a.q.shape[-1]
    written = queries * (a.dtype if a.q_out is None else a.q_out.dtype).itemsize
    if a.swa_cache is not None:
        written += len(a.kv) * (size_of(a.swa_cache[0]) if a.bf16_store else TOKEN_BYTES + SCALE_BYTES)
    lookups = size_of(a.positions, a.swa_loc) + 2 * table_bytes(a.cos_cache, len(a.kv))
    return Cost(size_of(a.q, a.kv, a.kv) + written + lookups, 4 * (queries + a.kv.numel()))


_ODD = {"head_dim": 72, "rotary_dim": 20, "heads": 3, "dtype": torch.float32}

CASES = Cases(
    build,
    tests={
        "packed_cache": {},
        "row_cache": {"cache": "rows"},
        "no_cache_allocated": {"cache": None, "production": True, "table_dtype": torch.bfloat16},
        "packed_float16_unaligned_pages": {"dtype": torch.float16, "page_size": 3, "page_bytes": 3 * 584 + 1},
        "three_splits_odd_dims": {**_ODD, "splits": 3, "cache": "rows"},
        "transposed": {**_ODD, "transposed": True, "cache": "rows"},
        "no_tokens": {"tokens": 0},
        "strided": {"splits": 2},
    },
    benchmarks={
        f"deepseek_v4{split}_{phase}": {"tokens": tokens, "heads": heads, "page_size": 128, "production": True}
        for split, heads in (("", 64), ("_tp8", 8))
        for phase, tokens in (("decode", 64), ("prefill", 8192))
    },
    cost=cost,
    observe=observe,
    malformed=(
        Malformed("q", lambda a: a.q[:, :1000]),
        Malformed("q", lambda a: a.q[None][:0]),
        Malformed("kv", lambda a: a.kv[:1].expand_as(a.kv)),
        Malformed("kv_norm_weight", lambda a: a.kv_norm_weight[:64]),
        Malformed("q_rms_eps", lambda a: None),
        Malformed("rope_head_dim", lambda a: 32, blames="cos_cache"),
        Malformed("sin_cache", lambda a: a.sin_cache[:5]),
        Malformed("positions", lambda a: a.positions + 1, by_value=True),
        Malformed("q_out", lambda a: a.q_out[:, :1]),
        Malformed("dtype", lambda a: torch.int32, case="no_cache_allocated"),
        Malformed("bf16_store", lambda a: False, case="three_splits_odd_dims", blames="kv"),
        Malformed("bf16_store", lambda a: True, blames="swa_cache"),
        Malformed("swa_page_size", lambda a: 5, blames="swa_cache"),
        Malformed("swa_loc", lambda a: a.swa_loc[:2]),
        Malformed("swa_loc", lambda a: None),
        Malformed("swa_cache", lambda a: None),
        Malformed("k_rope_out", lambda a: a.kv[:, :64].clone()),
        Malformed("swa_loc", lambda a: a.swa_loc + 20, by_value=True),
        Malformed("swa_loc", lambda a: a.swa_loc * 0, by_value=True),
    ),
    pools=("swa_cache",),
)
