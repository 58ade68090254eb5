"""Inputs for attention.write_paged_kv."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.paged.pools import POOLS
from kernelcat.ops.paged.quantised import BLOCK, BLOCK_SCALE, NVFP4
from kernelcat.ops.rope.cases.parts import make_positions, make_table, table_bytes
from kernelcat.registry.op import Arguments

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_POSITIONS = 4096


def make_pools(
    new: Callable[..., Tensor], rows: Sequence[int], kv_layout: str, dims: tuple[int, int], dtype: torch.dtype
) -> dict[str, Any]:
    """Caches whose leading axes are `rows` in NHD, from `new(*shape, dtype=)`. A `dims` of 0 gives None."""
    rows = rows if kv_layout == "NHD" else (*rows[:-2], rows[-1], rows[-2])
    call: dict[str, Any] = {"kv_layout": kv_layout, "v_cache": None}
    for name, dim in zip("kv", dims, strict=True):
        if dim:
            call[f"{name}_cache"] = new(*rows, dim // 2 if dtype == NVFP4 else dim, dtype=dtype)
        if dim and dtype == NVFP4:
            call[f"{name}_block_scales"] = new(*rows, dim // BLOCK, dtype=BLOCK_SCALE)
    return call


def build(
    make: Inputs,
    tokens: int = 5,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 32,
    v_dim: int | None = None,
    q_dim: int | None = None,
    page_size: int = 16,
    kv_layout: str = "NHD",
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    packed: bool = True,
    padding: bool = True,
    slotless: int = 0,
    bias: bool = False,
    normed: Sequence[int] = (),
    rotary_dim: int = 0,
    axis_map: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """A scale given as a list becomes a tensor. Separate queries each have a gate after them, as some models' do."""
    v_dim, q_dim = head_dim if v_dim is None else v_dim, q_dim or head_dim
    pages, width = 2 + 2 * tokens // page_size, heads * q_dim + kv_heads * (head_dim + v_dim)
    call = make_pools(make.poison, (pages, page_size, kv_heads), kv_layout, (head_dim, v_dim), kv_dtype or dtype)
    if packed:
        call["qkv"] = make.normal(tokens, width, dtype=dtype)
    else:
        call["qkv"] = make.normal(tokens, heads, 2 * q_dim, dtype=dtype)[..., :q_dim] if heads else None
        call["k"] = make.normal(tokens, kv_heads, head_dim, dtype=dtype)
        call["v"] = make.normal(tokens, kv_heads, v_dim, dtype=dtype) if v_dim else None
    slots = make.permutation(pages * page_size)[: tokens - slotless]
    if padding:
        slots[1::4] = -1
    call |= {"slots": make.ints(slots), "bias": make.normal(width, dtype=dtype) if bias else None}
    call |= {f"{name}_norm": make.normal(size, dtype=dtype) for name, size in zip("qkv", normed, strict=False) if size}
    if rotary_dim:
        axes, length = (3,) if axis_map or "mrope_section" in options else (), min(8 * tokens + 1, _POSITIONS)
        call["positions"] = make_positions(make, *axes, tokens, length=length)
        call["cos_sin"] = make_table(make, length, rotary_dim, torch.float32)
    elif "q_temperature" in options:
        call["positions"] = make_positions(make, tokens, length=_POSITIONS)
    if axis_map:
        call["mrope_axis_map"] = make.ints(make.permutation(rotary_dim // 2) % 3)
    if kv_dtype == torch.int8:
        options = dict.fromkeys(["k_scale", "v_scale"] if v_dim else ["k_scale"], 1 / 32) | options
    return call | {name: make.place(torch.tensor(x)) if isinstance(x, list) else x for name, x in options.items()}


def cost(a: Arguments) -> Cost:
    tokens, pools = len(a.slots), [getattr(a, name) for name in POOLS]
    page_size = a.k_cache.shape[1 if a.kv_layout == "NHD" else 2]
    stored = tokens * size_of(*pools) // (len(a.k_cache) * page_size)
    given = [x for x in (a.qkv, a.k, a.v) if x is not None]
    kv_features = sum(pool[0].numel() for pool in pools[:2] if pool is not None) // page_size
    queries = sum(x.numel() for x in given) - tokens * kv_features * (2 if a.k_cache.dtype == NVFP4 else 1)
    returned = queries * (given[0].itemsize if a.q_scale is None else 1)
    table = 0 if a.cos_sin is None else table_bytes(a.cos_sin, tokens)
    return Cost(size_of(*given, a.slots, a.positions, a.bias) + stored + returned + table)


_ROPE = {"rotary_dim": 32}
_LATENT = {"kv_heads": 1, "head_dim": 576, "v_dim": 0, "packed": False, "normed": (0, 512), "rotary_dim": 64}
_LATENT |= {"rotate_last": True, "is_neox": False}
_LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128, "rotary_dim": 128, "padding": False}
_MODELS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "llama_fp8": {**_LLAMA, "kv_dtype": E4M3, "k_scale": [0.03], "v_scale": [0.02], "kv_layout": "HND"},
    "llama_nvfp4": {**_LLAMA, "kv_dtype": NVFP4, "k_scale": 0.03, "v_scale": 0.02},
    "qwen3": {**_LLAMA, "normed": (128, 128)},
    "qwen2_vl": {**_LLAMA, "heads": 28, "kv_heads": 4, "bias": True, "mrope_section": (16, 24, 24)},
    "glm": {**_LLAMA, "kv_heads": 2, "rotary_dim": 64, "is_neox": False, "bias": True},
    "deepseek": {**_LATENT, "heads": 16, "padding": False, "page_size": 64},
}

CASES = Cases(
    build,
    tests={
        "copy": {},
        "bias": {"bias": True, "kv_layout": "HND", "page_size": 5, "dtype": torch.float16},
        "qk_norm": {**_ROPE, "normed": (32, 32), "bias": True, "norm_eps": 0.3, "dtype": torch.float32},
        "v_norm": {"normed": (32, 32, 24), "v_dim": 24, "packed": False, "v_scale": 1.5},
        "temperature": {"head_dim": 48, "q_temperature": 0.4, "temperature_length": 3, "temperature_offset": 1},
        "rope": {"rotary_dim": 20, "page_size": 1},
        "adjacent_pairs": {"rotary_dim": 12, "is_neox": False, "packed": False, "bias": True},
        "rotate_last": {"rotary_dim": 16, "rotate_last": True, "packed": False, "q_dim": 24, "normed": (20, 16)}
        | {"q_temperature": 0.1, "temperature_length": 4},
        "mrope": {**_ROPE, "mrope_section": (8, 5, 3)},
        "mrope_interleaved": {
            "rotary_dim": 24,
            "mrope_section": (6, 4, 2),
            "mrope_interleaved": True,
            "rotate_last": True,
        },
        "mrope_mapped": {"rotary_dim": 24, "axis_map": True, "is_neox": False, "rotate_last": True},
        "fp8_queries": {**_ROPE, "q_scale": [0.002, 0.3, 1.0, 7.0], "kv_dtype": E4M3, "k_scale": 0.003},
        "kv_scales": {"kv_dtype": torch.int8, "k_scale": [0.01, 0.3], "v_scale": [0.0625], "kv_layout": "HND"},
        "e5m2": {"kv_dtype": E5M2, "k_scale": 2e-5, "v_scale": 3.0, "page_size": 128},
        "nvfp4": {"kv_dtype": NVFP4, "head_dim": 80, "v_dim": 48, "rotary_dim": 40, "v_scale": [5e-4, 300.0]},
        "odd_dims": {"heads": 5, "head_dim": 71, "v_dim": 9, "rotary_dim": 70, "is_neox": False, "rotate_last": True},
        "many_heads": {"tokens": 2, "heads": 36, "kv_heads": 3, "head_dim": 256, "rotary_dim": 64, "bias": True},
        "latent": {**_LATENT, "tokens": 3},
        "no_queries": {"heads": 0, "packed": False, "kv_dtype": torch.float16},
        "no_tokens": {"tokens": 0, **_ROPE},
        "strided": {**_ROPE, "bias": True, "normed": (32, 32), "kv_dtype": NVFP4, "k_scale": [0.3, 2.0]},
        "more_rows_than_slots": {"slotless": 2, "rotary_dim": 16},
        "more_keys_than_slots": {"slotless": 2, "heads": 0, "packed": False},
    },
    benchmarks={
        f"{name}_{phase}": {**model, "tokens": tokens}
        for name, model in _MODELS.items()
        for phase, tokens in (("decode", 64), ("prefill", 16384))
    },
    cost=cost,
    malformed=(
        Malformed("qkv", lambda a: a.qkv[:, 1:]),
        Malformed("qkv", lambda a: a.qkv[:, :96]),
        Malformed("qkv", lambda a: None),
        Malformed("v", lambda a: a.qkv),
        Malformed("v", lambda a: None, case="adjacent_pairs"),
        Malformed("k", lambda a: a.k[:, :1], case="adjacent_pairs"),
        Malformed("kv_layout", lambda a: "BHD"),
        Malformed("k_cache", lambda a: a.k_cache[:1].expand_as(a.k_cache)),
        Malformed("v_cache", lambda a: a.v_cache.half()),
        Malformed("v_cache", lambda a: a.k_cache, by_value=True),
        Malformed("v_scale", lambda a: 2.0, case="latent"),
        Malformed("q_scale", lambda a: 2.0, case="no_queries"),
        Malformed("k_scale", lambda a: 0.0),
        Malformed("k_scale", lambda a: a.k_scale.repeat(2), case="kv_scales"),
        Malformed("k_scale", lambda a: None, case="kv_scales"),
        Malformed("v_scale", lambda a: None, case="kv_scales"),
        Malformed("k_block_scales", lambda a: None, case="nvfp4"),
        Malformed("v_block_scales", lambda a: a.k_block_scales, case="nvfp4"),
        Malformed("bias", lambda a: a.bias[1:], case="bias"),
        Malformed("k_norm", lambda a: a.k_norm.repeat(2), case="qk_norm"),
        Malformed("v_norm", lambda a: a.k_norm, case="v_norm"),
        Malformed("temperature_length", lambda a: 8),
        Malformed("temperature_length", lambda a: 0, case="temperature"),
        Malformed("positions", lambda a: None, case="temperature"),
        Malformed("positions", lambda a: -1 - a.positions, case="temperature", by_value=True),
        Malformed("cos_sin", lambda a: None, case="rope", blames="positions"),
        Malformed("cos_sin", lambda a: a.cos_sin.repeat(1, 2), case="rope"),
        Malformed("is_neox", lambda a: False),
        Malformed("positions", lambda a: None, case="rope"),
        Malformed("positions", lambda a: a.positions[0], case="mrope"),
        Malformed("positions", lambda a: a.positions + 1, case="rope", by_value=True),
        Malformed("mrope_section", lambda a: (8, 5, 4), case="mrope"),
        Malformed("mrope_interleaved", lambda a: True, case="rope"),
        Malformed("mrope_axis_map", lambda a: a.mrope_axis_map + 1, case="mrope_mapped", by_value=True),
        Malformed("slots", lambda a: a.slots.repeat(2)),
        Malformed("slots", lambda a: torch.full_like(a.slots, 32), by_value=True),
    ),
    pools=POOLS,
)
