"""Inputs for attention.write_fp8_rows."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.sparse.fp8_rows import FORMATS
from kernelcat.registry.op import Arguments


def empty_cache(make: Inputs, pages: int, page: int, row_bytes: int, padding: int = 0) -> torch.Tensor:
    """Bytes that are NaN as codes, with `padding` more of them after each page."""
    memory = make.poison(pages, page * row_bytes + padding, dtype=torch.uint8).fill_(0xFF)
    return memory[:, : page * row_bytes].unflatten(1, (page, 1, row_bytes))


def build(
    make: Inputs,
    row_bytes: int,
    tokens: int = 7,
    page: int = 4,
    padding: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    odd_values: bool = True,
) -> dict[str, Any]:
    width, pages = FORMATS[row_bytes].width, tokens // page + 2
    if odd_values:
        # Groups differ widely in size, and one is 0.
        sizes = 10 ** (12 * torch.rand(tokens, width // 32, generator=make.generator) - 9)
        sizes[:1, :4] = 0
        kv = torch.randn(tokens, width, generator=make.generator) * sizes.repeat_interleave(32, 1)
    else:
        kv = make.normal(tokens, width, dtype=dtype)
    slots = make.permutation(pages * page)[:tokens]
    slots[2:3] = -1
    cache = empty_cache(make, pages, page, row_bytes, padding)
    return {"kv": make.place(kv.to(dtype)), "cache": cache, "slot_mapping": make.ints(slots)}


def cost(a: Arguments) -> Cost:
    return Cost(size_of(a.kv, a.slot_mapping) + len(a.kv) * a.cache.shape[3])


CASES = Cases(
    build,
    tests={
        "rows_656": {"row_bytes": 656, "dtype": torch.float32},
        "rows_584": {"row_bytes": 584, "padding": 3},
        "rows_528": {"row_bytes": 528, "page": 3, "dtype": torch.float16},
        "no_tokens": {"row_bytes": 584, "padding": 3, "tokens": 0},
    },
    benchmarks={
        f"rows_{row_bytes}_{tokens}": {"row_bytes": row_bytes, "tokens": tokens, "page": 64, "odd_values": False}
        for row_bytes in FORMATS
        for tokens in (64, 8192)
    },
    cost=cost,
    malformed=(
        Malformed("kv", lambda a: a.kv[:, :512]),
        Malformed("cache", lambda a: a.cache[..., :576]),
        Malformed("cache", lambda a: a.cache[:, ::2]),
        Malformed("slot_mapping", lambda a: a.slot_mapping[1:]),
        Malformed("slot_mapping", lambda a: a.slot_mapping + 1000, by_value=True),
        Malformed("slot_mapping", lambda a: a.slot_mapping * 0, by_value=True),
    ),
    pools=("cache",),
)
