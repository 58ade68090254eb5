"""Inputs for attention.select_blocks."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed
from kernelcat.ops.indexer.cases import scores
from kernelcat.registry.op import Arguments


def build(make: Inputs, kind: str = "plain", **parameters: Any) -> dict[str, Any]:
    call = scores.build(make, kind=kind, whole=True, weighted=False, **parameters)
    del call["weights"]
    return call


def cost(a: Arguments) -> Cost:
    return scores.scoring_cost(Arguments(**vars(a), group_size=1, weights=None), a.q.shape[1] * a.top_k)


_M3 = {"heads": 4, "dim": 128, "page": 128, "block_size": 128, "top_k": 16, "local_blocks": 1}

CASES = Cases(
    build,
    tests={
        "local_blocks": {
            "batch": ((1, 40), (0, 5), (2, 17)),
            "block_size": 8,
            "top_k": 3,
            "local_blocks": 2,
            "heads": 2,
        }
        | {"spare_rows": 1},
        "tree_mask": {
            "batch": ((16, 47), (3, 3)),
            "block_size": 8,
            "top_k": 3,
            "local_blocks": 2,
            "heads": 2,
            "tree": True,
        },
        "prompt": {"batch": ((17, 16),), "heads": 1, "block_size": 6, "top_k": 2, "page": 5, "kind": "fp8"},
        "long_blocks": {"batch": ((1, 420),), "block_size": 136, "top_k": 1, "dim": 24, "dtype": torch.float32},
    },
    benchmarks={
        "m3_decode_64_of_32k": {**_M3, "batch": ((1, 32768),) * 64},
        "m3_prefill_4096_of_32k": {**_M3, "batch": ((4096, 32768),)},
    },
    cost=cost,
    malformed=(
        Malformed("k_cache", lambda a: a.k_cache.half()),
        Malformed("local_blocks", lambda a: a.top_k + 1),
        Malformed("block_size", lambda a: 0),
        Malformed("seq_lens", lambda a: a.seq_lens + 1000, by_value=True),
    ),
)
