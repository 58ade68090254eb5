"""Inputs for attention.get_num_kv_splits_triton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    cycled,
    output,
)


def build(
    make: Inputs,
    lengths: Sequence[int] = (4096, 700, 90, 2500),
    batch: int | None = None,
    group: int = 1,
    heads: int = 32,
    kv_heads: int = 8,
    splits: int = 8,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    return {
        "num_kv_splits_ptr": output(make, len(lengths) * group + 2),
        "seq_lens_ptr": make.ints([*lengths, 10**6]),
        "num_seq": len(lengths),
        "num_group": group,
        "num_head": heads,
        "num_kv_head": kv_heads,
        "max_kv_splits": splits,
        "device_core_count": 132,
        "MAX_NUM_SEQ": max(256, 1 << (len(lengths) - 1).bit_length()),
    }


GET_NUM_KV_SPLITS_TRITON = Cases(
    build,
    tests={
        "uneven": {},
        "even": {"lengths": (900, 1000), "batch": 30, "splits": 64},
        "zero_lengths": {"lengths": (0, 300, -1)},
        "query_groups": {"group": 3, "heads": 128, "kv_heads": 1, "splits": 32},
        "extremes_in_a_later_tile": {"lengths": (500,) * 1100 + (1700, 400)},
        "near_int32_max": {"lengths": (2**31 - 1, 2**30)},
        "no_requests": {"batch": 0},
    },
    benchmarks={"llama_8b": {"batch": 64}, "llama_8b_512": {"batch": 512}},
    cost=lambda a: Cost(size_of(a.seq_lens_ptr[: a.num_seq]) + 4 * a.num_seq * a.num_group),
    malformed=(
        Malformed("num_kv_splits_ptr", lambda a: a.num_kv_splits_ptr[:3]),
        Malformed("num_kv_splits_ptr", lambda a: a.num_kv_splits_ptr.float()),
        Malformed("seq_lens_ptr", lambda a: a.seq_lens_ptr[:3]),
        Malformed("seq_lens_ptr", lambda a: a.seq_lens_ptr.long() << 32, by_value=True),
        Malformed("num_kv_head", lambda a: 64),
        Malformed("max_kv_splits", lambda a: 0),
    ),
)
