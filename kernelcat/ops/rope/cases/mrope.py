"""Inputs for the three-axis RoPE ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.rope.cases.parts import make_positions, make_slices, make_table, table_bytes
from kernelcat.registry.op import Arguments


def build_ernie(
    make: Inputs,
    tokens: int = 5,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    sections: Sequence[int] = (12, 12, 8),
    dtype: torch.dtype = torch.bfloat16,
    table_dtype: torch.dtype = torch.bfloat16,
    neox: bool = True,
    length: int = 24,
    transposed: bool = False,
) -> dict[str, Any]:
    q, k, _ = make_slices(make, tokens, widths=[n * head_dim for n in (heads, kv_heads, kv_heads)], dtype=dtype)
    table = make_table(make, length, 2 * sum(sections), table_dtype)
    positions = make_positions(make, 3, tokens, length=length, dtype=torch.int32 if make.strided else torch.int64)
    if transposed:
        table, positions = table.T.contiguous().T, positions.T.contiguous().T
    return {
        "q": q,
        "k": k,
        "cos_sin_cache": table,
        "positions": positions,
        "mrope_section": list(sections),
        "head_size": head_dim,
        "rotary_dim": 2 * sum(sections),
        "is_neox_style": neox,
    }


def build_mrope(
    make: Inputs,
    tokens: int = 5,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    sections: Sequence[int] = (15, 10, 7),
    dtype: torch.dtype = torch.bfloat16,
    interleaved: bool = False,
    glm: bool = False,
    **others: Any,
) -> dict[str, Any]:
    axis_map = make.ints(make.permutation(sum(sections)) % 3) if interleaved and glm else None
    call = build_ernie(make, tokens, heads, kv_heads, head_dim, sections, dtype, **others)
    return call | {"mrope_interleaved": interleaved, "mrope_interleaved_glm": glm, "axis_map": axis_map}


def build_interleave(
    make: Inputs,
    tokens: int = 19,
    lanes: int = 64,
    sections: Sequence[int] = (24, 20, 20),
    dtype: torch.dtype = torch.bfloat16,
    transposed: bool = False,
) -> dict[str, Any]:
    x = make.normal(3, tokens, 2 * lanes, dtype=dtype)[..., lanes:]
    return {"x": x.mT.contiguous().mT if transposed else x, "mrope_section": list(sections)}


def cost(a: Arguments) -> Cost:
    moved = size_of(a.q, a.k) * a.rotary_dim // a.head_size
    lookups = size_of(a.positions) + table_bytes(a.cos_sin_cache, len(a.q))
    return Cost(2 * moved + lookups, 3 * moved // a.q.element_size())


_TESTS: dict[str, dict[str, Any]] = {
    "neox": {},
    "adjacent_pairs": {"neox": False},
    "partial_odd_dims": {"heads": 7, "kv_heads": 1, "head_dim": 80, "sections": (7, 7, 10), "dtype": torch.float32},
    "transposed": {"transposed": True, "dtype": torch.float16, "table_dtype": torch.float32},
    "no_tokens": {"tokens": 0},
}
_MALFORMED = (
    Malformed("q", lambda a: a.q[:, :100]),
    Malformed("q", lambda a: a.q[:1].expand_as(a.q)),
    Malformed("k", lambda a: a.k[:3]),
    Malformed("cos_sin_cache", lambda a: a.cos_sin_cache[:, :32]),
    Malformed("positions", lambda a: a.positions[0]),
    Malformed("positions", lambda a: a.positions + 1, by_value=True),
    Malformed("mrope_section", lambda a: [8, 8, 8]),
    Malformed("mrope_section", lambda a: [16, 16]),
    Malformed("rotary_dim", lambda a: 128),
    Malformed("rotary_dim", lambda a: 63),
)


def _benchmarks(**models: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        f"{name}_{phase}": {**model, "head_dim": 128, "length": 8192, "tokens": tokens}
        for name, model in models.items()
        for phase, tokens in (("decode", 64), ("prefill", 8192))
    }


MROPE = Cases(
    build_mrope,
    tests={
        **_TESTS,
        "interleaved_axes": {"interleaved": True},
        "interleaved_partial": {"interleaved": True, "head_dim": 96, "sections": (9, 8, 7)},
        "axis_map": {"interleaved": True, "glm": True, "head_dim": 128, "sections": (8, 8, 8), "neox": False},
        "strided": {"interleaved": True, "glm": True},
    },
    benchmarks=_benchmarks(
        qwen2_5_vl={"heads": 28, "kv_heads": 4, "sections": (16, 24, 24)},
        qwen3_vl={"heads": 32, "kv_heads": 8, "sections": (24, 20, 20), "interleaved": True},
    ),
    cost=cost,
    malformed=(
        *_MALFORMED,
        Malformed("mrope_interleaved", lambda a: False, case="axis_map", blames="mrope_interleaved_glm"),
        Malformed("mrope_interleaved_glm", lambda a: False, case="axis_map", blames="axis_map"),
        Malformed("axis_map", lambda a: None, case="axis_map"),
        Malformed("axis_map", lambda a: a.axis_map[:8], case="axis_map"),
        Malformed("axis_map", lambda a: a.axis_map + 1, case="axis_map", by_value=True),
    ),
)

ERNIE = Cases(
    build_ernie,
    tests=_TESTS,
    benchmarks=_benchmarks(ernie={"heads": 20, "kv_heads": 4, "sections": (22, 22, 20), "neox": False}),
    cost=cost,
    malformed=(*_MALFORMED, Malformed("mrope_section", lambda a: [8, 12, 12])),
)

INTERLEAVE = Cases(
    build_interleave,
    tests={
        "half_of_a_table": {},
        "sections_past_the_end": {"lanes": 20, "sections": (0, 3, 9), "dtype": torch.float32},
        "transposed": {"transposed": True},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={"qwen3_vl_decode": {"tokens": 64}, "qwen3_vl_prefill": {"tokens": 16384}},
    cost=lambda a: Cost(2 * size_of(a.x[0])),
    malformed=(
        Malformed("x", lambda a: a.x[:2]),
        Malformed("x", lambda a: a.x.int()),
        Malformed("mrope_section", lambda a: [24, -1, 20]),
        Malformed("mrope_section", lambda a: None),
    ),
    tolerances={"*": 0},
)
