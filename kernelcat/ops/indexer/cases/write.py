"""Inputs for storing and pooling index keys."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.indexer.formats import SCALE_BYTES
from kernelcat.registry.op import Arguments


def blank_cache(make: Inputs, pages: int, page: int, dim: int, kind: str, dtype: torch.dtype) -> Tensor:
    if kind == "plain":
        return make.poison(pages, page, dim, dtype=dtype)
    width = (dim if kind == "fp8" else dim // 2) + SCALE_BYTES
    return make.poison(pages, page * width, dtype=torch.uint8).unflatten(1, (page, width))


def build_write(
    make: Inputs,
    tokens: int = 19,
    dim: int = 128,
    page: int = 8,
    kind: str = "fp8",
    dtype: torch.dtype = torch.bfloat16,
    odd_values: bool = False,
    **options: Any,
) -> dict[str, Any]:
    pages = math.ceil(2 * tokens / page) + 1
    k, slots = make.normal(tokens, dim, dtype=dtype), make.permutation(pages * page)[:tokens]
    k.mul_(torch.randint(-18, 10, (tokens, 1), generator=make.generator).exp2().to(make.device))
    slots[4::7] = -1
    if odd_values:
        k[0], k[1, 3], k[2, 40] = 0, math.nan, -math.inf
    return {"k": k, "k_cache": blank_cache(make, pages, page, dim, kind, dtype), "slots": make.ints(slots), **options}


WRITE = Cases(
    build_write,
    tests={
        "fp8": {"odd_values": True},
        "power_of_two_scales": {"power_of_two_scales": True, "dim": 21, "page": 3, "dtype": torch.float32},
        "mxfp4": {"kind": "mxfp4", "odd_values": True},
        "unquantised": {"kind": "plain", "dim": 72, "dtype": torch.float16},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        name: {"tokens": tokens, "page": 64, "power_of_two_scales": True}
        for name, tokens in (("decode_64", 64), ("prefill_8192", 8192))
    },
    cost=lambda a: Cost(size_of(a.k, a.slots) + len(a.k) * a.k_cache.shape[2] * a.k_cache.itemsize),
    malformed=(
        Malformed("k", lambda a: a.k[:, :64], blames="k_cache"),
        Malformed("k_cache", lambda a: a.k_cache[:, ::2]),
        Malformed("k_cache", lambda a: a.k_cache.float(), case="unquantised"),
        Malformed("slots", lambda a: a.slots + 1000, by_value=True),
        Malformed("power_of_two_scales", lambda a: True, case="unquantised"),
    ),
    tolerances={"*": 0.0},
    pools=("k_cache",),
)


def build_pool(
    make: Inputs,
    tokens: int = 9,
    dim: int = 24,
    page: int = 6,
    group_size: int = 3,
    gates: bool = False,
    norm: bool = False,
    rotary_dim: int = 0,
    dtype: torch.dtype = torch.bfloat16,
) -> dict[str, Any]:
    pages = math.ceil(tokens / page) + 2
    slots = torch.arange(tokens) + page + 1
    slots[4::7] = -1
    call = {"token_keys": make.normal(pages, page, dim, dtype=dtype), "slots": make.ints(slots)}
    if gates:
        call["gates"] = make.normal(pages, page, dim, dtype=dtype, std=2)
        call["gate_bias"] = make.normal(group_size, dim, dtype=torch.float32)
    if norm:
        call["norm_weight"] = make.normal(dim, dtype=torch.float32)
    if rotary_dim:
        call["cos_sin"] = make.normal(pages, page, rotary_dim, dtype=dtype)
    return {**call, "group_size": group_size, "norm_eps": 1e-2}


def _pool_cost(a: Arguments) -> Cost:
    rows = len(a.slots) * a.token_keys.shape[2] * a.token_keys.itemsize
    return Cost(2 * size_of(a.slots) + rows * (2 if a.gates is None else 3))


POOL = Cases(
    build_pool,
    tests={
        "gates": {"gates": True},
        "norm": {"norm": True, "dtype": torch.float32, "group_size": 2},
        "rope": {"norm": True, "rotary_dim": 12},
        "strided": {"gates": True, "norm": True, "rotary_dim": 24},
    },
    benchmarks={
        "qwen4_mean_64": {"tokens": 64, "dim": 256, "page": 64, "group_size": 4},
        "qwen4_mean_8192": {"tokens": 8192, "dim": 256, "page": 64, "group_size": 4},
        "qwen4_8192": {"tokens": 8192, "dim": 256, "page": 64, "group_size": 4, "norm": True, "rotary_dim": 64},
        "glm5_next_8192": {"tokens": 8192, "dim": 128, "page": 64, "group_size": 16, "gates": True},
    },
    cost=_pool_cost,
    malformed=(
        Malformed("group_size", lambda a: 4),
        Malformed("gates", lambda a: None, blames="gate_bias"),
        Malformed("cos_sin", lambda a: a.cos_sin[..., :5], case="rope"),
        Malformed("slots", lambda a: a.slots + 1000, by_value=True),
    ),
)
