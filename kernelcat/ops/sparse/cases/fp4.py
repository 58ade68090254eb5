"""Inputs for the FP4 indexer ops."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.sparse.fp4 import GROUP, SLOT_BYTES, WIDTH


def _vectors(make: Inputs, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool) -> torch.Tensor:
    """Groups whose sizes range from below the smallest scale to thousands."""
    x = make.normal(*shape, WIDTH, dtype=dtype)
    powers = torch.randint(-16, 12, (*shape, WIDTH // GROUP, 1), generator=make.generator)
    x.unflatten(-1, (WIDTH // GROUP, GROUP)).mul_(powers.exp2().to(make.device))
    return x.transpose(0, -1).contiguous().transpose(0, -1) if transposed else x


def build_quantize(
    make: Inputs, tokens: int = 37, heads: int = 0, dtype: torch.dtype = torch.bfloat16, transposed: bool = False
) -> dict[str, Any]:
    return {"x": _vectors(make, (tokens, heads) if heads else (tokens,), dtype, transposed)}


def build_store(
    make: Inputs, tokens: int = 37, page_size: int = 64, dtype: torch.dtype = torch.bfloat16, padding: bool = False
) -> dict[str, Any]:
    pages = math.ceil(2 * tokens / page_size) + 1
    loc = make.permutation(pages * page_size)[:tokens]
    if padding:
        loc[::3], loc[1::9] = -1, -page_size - 2
    return {
        "input": _vectors(make, (tokens,), dtype, False),
        "cache": make.poison(pages, SLOT_BYTES * page_size, dtype=torch.uint8),
        "loc": make.ints(loc),
        "page_size": page_size,
    }


def _cost(x: torch.Tensor, loc: torch.Tensor | None = None) -> Cost:
    return Cost(size_of(x, loc) + x.numel() // WIDTH * SLOT_BYTES)


QUANTIZE = Cases(
    build_quantize,
    tests={
        "keys": {},
        "queries": {"tokens": 5, "heads": 3, "dtype": torch.float16},
        "float32": {"dtype": torch.float32},
        "transposed": {"transposed": True},
        "transposed_queries": {"tokens": 5, "heads": 3, "transposed": True},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={"keys_8192": {"tokens": 8192}, "queries_8192": {"tokens": 8192, "heads": 64}},
    cost=lambda a: _cost(a.x),
    malformed=(
        Malformed("x", lambda a: a.x[:, :64]),
        Malformed("x", lambda a: a.x[0, 0]),
        Malformed("x", lambda a: a.x.int()),
    ),
)

STORE = Cases(
    build_store,
    tests={
        "scattered": {},
        "negative_slots": {"padding": True},
        "odd_page_size": {"page_size": 3, "dtype": torch.float32},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={"decode_64": {"tokens": 64}, "prefill_8192": {"tokens": 8192}},
    cost=lambda a: _cost(a.input, a.loc),
    malformed=(
        Malformed("input", lambda a: a.input[:, :64]),
        Malformed("cache", lambda a: a.cache[:, :-4]),
        Malformed("cache", lambda a: a.cache.view(torch.int8)),
        Malformed("cache", lambda a: a.cache.T.contiguous().T),
        Malformed("loc", lambda a: a.loc[:-1]),
        Malformed("loc", lambda a: a.loc + 1000, by_value=True),
        Malformed("page_size", lambda a: 0),
    ),
    pools=("cache",),
)
