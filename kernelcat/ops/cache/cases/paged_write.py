"""Inputs for the ops that write keys and values into paged caches."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.rope.cases.parts import make_slices
from kernelcat.registry.op import Arguments

E4M3 = torch.float8_e4m3fn


def build(
    make: Inputs,
    tokens: int = 7,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    page_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    run: int | None = None,
    padding: bool = True,
    remap: bool = False,
    gain: float | None = None,
    **scales: float,
) -> dict[str, Any]:
    """With `run`, the X of the vectorised layout, the caches have that layout."""
    dims = {"key": head_dim, "value": v_dim or head_dim}
    pages = 2 + 4 * tokens // page_size
    floats = E4M3 if dtype == torch.uint8 else dtype
    sources = make_slices(make, tokens, widths=[kv_heads * dim for dim in dims.values()], dtype=floats)
    call = {}
    for (name, dim), source in zip(dims.items(), sources, strict=True):
        call[name] = (source.mul_(gain) if gain else source).unflatten(1, (kv_heads, dim)).view(dtype)
        if run is None:
            shape: tuple[int, ...] = (page_size, kv_heads, dim)
        else:
            shape = (kv_heads, dim // run, page_size, run) if name == "key" else (kv_heads, page_size // run, dim, run)
        call[f"{name}_cache"] = make.poison(pages, *shape, dtype=kv_dtype or dtype)

    slots, table = make.permutation(pages * page_size)[:tokens], make.permutation(pages * page_size)
    if padding:
        table[slots[2:3]], slots[1::4] = -1, -1
    call |= {"slot_mapping": make.ints(slots), "swa_slot_mapping": make.ints(table) if remap else None}
    shapes = {"k_scale": (1,), "v_scale": ()}
    return call | {name: make.place(torch.full(shapes[name], scale)) for name, scale in scales.items()}


def cost(a: Arguments) -> Cost:
    written = a.key.numel() * a.key_cache.element_size() + a.value.numel() * a.value_cache.element_size()
    return Cost(size_of(a.key, a.value, a.slot_mapping) + written)


def _phases(**models: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        f"{name}_{phase}": {"kv_heads": 8, "padding": False, "tokens": tokens, **model}
        for name, model in models.items()
        for phase, tokens in (("decode", 64), ("prefill", 8192))
    }


_MALFORMED = (
    Malformed("key", lambda a: a.key.flatten(1)),
    Malformed("value", lambda a: a.value[:3]),
    Malformed("key_cache", lambda a: a.key_cache[..., :4]),
    Malformed("key_cache", lambda a: a.key_cache[:1].expand_as(a.key_cache)),
    Malformed("value_cache", lambda a: a.value_cache[:1]),
    Malformed("value_cache", lambda a: a.value_cache.view(torch.int16)),
    Malformed("slot_mapping", lambda a: a.slot_mapping[:3]),
    Malformed("slot_mapping", lambda a: torch.full_like(a.slot_mapping, 48), by_value=True),
    Malformed("swa_slot_mapping", lambda a: a.swa_slot_mapping.float(), case="remap"),
    Malformed("swa_slot_mapping", lambda a: a.swa_slot_mapping[:4], case="remap", blames="slot_mapping", by_value=True),
    Malformed("swa_slot_mapping", lambda a: a.swa_slot_mapping + 48, case="remap", by_value=True),
)

FLASH = Cases(
    build,
    tests={
        "copy": {},
        "remap": {"remap": True},
        "k_scale": {"k_scale": 0.3, "dtype": torch.float16},
        "v_scale": {"v_scale": 3.0, "dtype": torch.float32, "kv_dtype": torch.bfloat16},
        "saturating_e4m3": {"kv_dtype": E4M3, "k_scale": 0.003, "v_scale": 100.0, "tokens": 37},
        "saturating_e5m2": {"kv_dtype": torch.float8_e5m2, "gain": 4e4},
        "e4m3_bytes": {"kv_dtype": torch.uint8, "k_scale": 0.1, "v_scale": 0.7},
        "odd_dims": {"kv_heads": 5, "head_dim": 72, "v_dim": 20, "page_size": 3},
        "one_slot_a_page": {"kv_heads": 1, "head_dim": 576, "v_dim": 512, "page_size": 1},
        "no_tokens": {"tokens": 0},
        "strided": {"remap": True, "v_dim": 32},
    },
    benchmarks=_phases(
        gpt_oss={"head_dim": 64, "page_size": 64, "remap": True},
        llama_fp8={"head_dim": 128, "page_size": 1, "kv_dtype": E4M3, "k_scale": 0.03, "v_scale": 0.02},
        llama={"head_dim": 128, "page_size": 16},
    ),
    cost=cost,
    malformed=(
        *_MALFORMED,
        Malformed("k_scale", lambda a: 0.5),
        Malformed("v_scale", lambda a: a.v_scale.expand(2), case="v_scale"),
    ),
    tolerances={"*": 0},
    pools=("key_cache", "value_cache"),
)

SHUFFLED = Cases(
    build,
    tests={
        "copy": {"run": 8},
        "remap": {"run": 8, "remap": True},
        "raw_bytes": {"run": 16, "dtype": torch.uint8, "page_size": 32},
        "saturating_e4m3": {"run": 16, "kv_dtype": E4M3, "gain": 300.0},
        "odd_dims": {"run": 3, "kv_heads": 5, "head_dim": 24, "v_dim": 20, "page_size": 6, "dtype": torch.float32},
        "no_tokens": {"run": 8, "tokens": 0},
    },
    benchmarks=_phases(
        gpt_oss={"head_dim": 64, "page_size": 64, "run": 8},
        gpt_oss_fp8={"head_dim": 64, "page_size": 64, "run": 16, "kv_dtype": E4M3},
    ),
    cost=cost,
    malformed=(*_MALFORMED, Malformed("key_cache", lambda a: a.key_cache[:, :, :, :12])),
    tolerances={"*": 0},
    pools=("key_cache", "value_cache"),
)
