"""Inputs for attention.triton_sparse_mla_fwd."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.sparse.cases.parts import slot_lists, spoil, unlisted
from kernelcat.registry.op import Arguments

_E4M3 = torch.float8_e4m3fn


def build(
    make: Inputs,
    tokens: int = 3,
    heads: int = 4,
    v_dim: int = 64,
    rotary_dim: int = 16,
    entries: int = 70,
    slots: int = 300,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    sm_scale: float | None = None,
    fillers: bool = True,
    transposed: bool = False,
) -> dict[str, Any]:
    width, lists = v_dim + rotary_dim, slot_lists(make, tokens, entries, slots, fillers)
    q = make.normal(tokens, heads, width, dtype=dtype)
    kv = make.normal(slots, 1, width, dtype=kv_dtype or dtype)
    if fillers:
        spoil(kv, unlisted(slots, lists))
    indices = make.ints(lists[:, None])
    if transposed:
        q, kv, indices = (t.transpose(0, -1).contiguous().transpose(0, -1) for t in (q, kv, indices[:, 0]))
    return {
        "q_nope": q[..., :v_dim],
        "q_rope": q[..., v_dim:],
        "kv": kv,
        "indices": indices,
        "sm_scale": width**-0.5 if sm_scale is None else sm_scale,
        "d_v": v_dim,
    }


def cost(a: Arguments) -> Cost:
    listed, width = a.indices[a.indices >= 0], a.kv.shape[2]
    rows = len(listed.unique()) * width * a.kv.itemsize
    moved = size_of(a.q_nope, a.q_rope, a.indices) + rows + 2 * a.q_nope.numel()
    return Cost(moved, 2 * len(listed) * a.q_nope.shape[1] * (width + a.d_v))


_DEEPSEEK = {"v_dim": 512, "rotary_dim": 64}
_V32 = {**_DEEPSEEK, "entries": 2048, "slots": 131072, "fillers": False}

CASES = Cases(
    build,
    tests={
        "fillers": {},
        "one_long_list": {"tokens": 1, "entries": 500},
        "deepseek": {**_DEEPSEEK, "heads": 16},
        "two_tiles_of_heads": {**_DEEPSEEK, "heads": 72, "tokens": 1},
        "many_heads_long_lists": {**_DEEPSEEK, "heads": 20, "tokens": 3, "entries": 330},
        "many_heads_no_entries": {**_DEEPSEEK, "heads": 20, "entries": 0},
        "e4m3": {**_DEEPSEEK, "heads": 16, "dtype": _E4M3},
        "e4m3_many_heads": {**_DEEPSEEK, "heads": 40, "tokens": 1, "dtype": _E4M3},
        "e4m3_cache": {"kv_dtype": _E4M3, "v_dim": 54, "rotary_dim": 10},
        "e4m3_cache_of_odd_width": {"kv_dtype": _E4M3, "rotary_dim": 5},
        "odd_dims": {"v_dim": 192, "rotary_dim": 24, "heads": 24},
        "no_rotary_part": {"rotary_dim": 0},
        "negative_scale": {"sm_scale": -0.2},
        "transposed": {"transposed": True},
        "no_entries": {"entries": 0},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        "tp8_4": {**_V32, "heads": 16, "tokens": 4},
        "tp8_64": {**_V32, "heads": 16, "tokens": 64},
        "tp8_64_context_1m": {**_V32, "heads": 16, "tokens": 64, "slots": 1 << 20},
        "tp8_64_quarter_k": {**_V32, "heads": 16, "tokens": 64, "entries": 512},
        "tp8_64_e4m3": {**_V32, "heads": 16, "tokens": 64, "dtype": _E4M3},
        "tp8_4096": {**_V32, "heads": 16, "tokens": 4096},
        "tp1_64": {**_V32, "heads": 128, "tokens": 64},
        "tp1_4096": {**_V32, "heads": 128, "tokens": 4096},
        "tp1_4096_e4m3": {**_V32, "heads": 128, "tokens": 4096, "dtype": _E4M3},
    },
    cost=cost,
    malformed=(
        Malformed("q_nope", lambda a: a.q_nope.half()),
        Malformed("q_rope", lambda a: a.q_rope[:, :2]),
        Malformed("q_rope", lambda a: a.q_rope.to(_E4M3)),
        Malformed("kv", lambda a: a.kv[..., :64]),
        Malformed("kv", lambda a: a.kv.bfloat16(), case="e4m3"),
        Malformed("indices", lambda a: a.indices[:2]),
        Malformed("indices", lambda a: a.indices.float()),
        Malformed("indices", lambda a: torch.full_like(a.indices, len(a.kv)), by_value=True),
        Malformed("sm_scale", lambda a: None),
        Malformed("d_v", lambda a: 32),
    ),
)
