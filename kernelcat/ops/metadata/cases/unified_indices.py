"""Inputs for attention.build_unified_kv_indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    MANY,
    SLOTS,
    cycled,
    scattered,
    starts_of,
)
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    prefixes: Sequence[int] = (300, 0, 7, 0),
    new: Sequence[int] = (5, 40, 0, 0),
    batch: int | None = None,
    gap: int = 3,
    unused: int = 0,
) -> dict[str, Any]:
    prefixes = cycled(prefixes, batch)
    new = cycled(new, len(prefixes))
    offsets = [gap + start for start in starts_of(prefixes)]
    *backwards, end = starts_of(new[::-1], gap)
    return {
        "prefix_kv_indptr": make.ints([*offsets, 0]),
        "prefix_kv_indices": make.ints(scattered(make, offsets[-1] + unused)),
        "extend_start_loc": make.ints([*backwards[::-1], 0], torch.int64),
        "extend_seq_lens": make.ints([*new, 9], torch.int32),
        "extend_kv_indices": make.ints(scattered(make, end, seed=SLOTS // 2), torch.int64),
        "bs": len(prefixes),
    }


def cost(a: Arguments) -> Cost:
    cached, new = int(a.prefix_kv_indptr[a.bs] - a.prefix_kv_indptr[0]), int(a.extend_seq_lens[: a.bs].sum())
    return Cost(size_of(a.prefix_kv_indices[:cached], a.extend_kv_indices[:new]) + 8 * (cached + new + a.bs))


BUILD_UNIFIED_KV_INDICES = Cases(
    build,
    tests={
        "gaps_and_empty_parts": {},
        "one_long_request": {"prefixes": (4500,), "new": (600,)},
        "many_requests": {"prefixes": MANY, "new": MANY[::-1], "gap": 0},
        "oversized_buffer": {"unused": 9000},
        "no_prefixes": {"prefixes": (0, 0), "gap": 0},
        "no_requests": {"batch": 0, "gap": 0},
    },
    benchmarks={"llama_8b": {"batch": 16, "prefixes": (4096,), "new": (512,), "gap": 0}},
    cost=cost,
    malformed=(
        Malformed("prefix_kv_indptr", lambda a: a.prefix_kv_indptr[:4]),
        Malformed("prefix_kv_indptr", lambda a: a.prefix_kv_indptr.flip(0), by_value=True),
        Malformed("prefix_kv_indices", lambda a: a.prefix_kv_indices[None]),
        Malformed("extend_start_loc", lambda a: a.extend_start_loc + 50, by_value=True),
        Malformed("extend_seq_lens", lambda a: a.extend_seq_lens.float()),
        Malformed("extend_seq_lens", lambda a: a.extend_seq_lens - 1, by_value=True),
        Malformed("bs", lambda a: -1),
    ),
)
