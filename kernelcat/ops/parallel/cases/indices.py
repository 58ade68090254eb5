"""Inputs for the index ops of context parallelism."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    MANY,
    cycled,
    output,
    starts_of,
)


def build_indices(
    make: Inputs,
    prefixes: Sequence[int] = (30, 0, 7, 0),
    new: Sequence[int] = (5, 40, 0, 0),
    batch: int | None = None,
    gap: int = 2,
) -> dict[str, Any]:
    prefixes = cycled(prefixes, batch)
    new = cycled(new, len(prefixes))
    offsets = starts_of([a + b for a, b in zip(prefixes, new, strict=True)], gap)
    return {
        "kv_indptr": make.ints(offsets),
        "extend_lens_ptr": make.ints(new),
        "extend_cu_lens_ptr": make.ints(starts_of(new)[:-1]),
        "extend_prefix_lens_ptr": make.ints(prefixes),
        "extend_cu_prefix_lens_ptr": make.ints(starts_of(prefixes)[:-1]),
        "kv_indices_ptr": output(make, offsets[-1]),
        "extend_prefix_lens_sum": sum(prefixes),
        "dcp_world_size": 8,
    }


CREATE_DCP_KV_INDICES = Cases(
    build_indices,
    tests={
        "gaps_and_empty_parts": {},
        "one_long_request": {"prefixes": (18000,), "new": (1500,)},
        "no_requests": {"batch": 0},
    },
    benchmarks={
        "deepseek_v3": {"batch": 32, "prefixes": (16384,), "new": (256,), "gap": 0},
        "deepseek_v3_128k": {"prefixes": (131072,), "new": (8192,), "gap": 0},
    },
    cost=lambda a: Cost(a.kv_indices_ptr.element_size() * int((a.extend_lens_ptr + a.extend_prefix_lens_ptr).sum())),
    malformed=(
        Malformed("kv_indptr", lambda a: a.kv_indptr[1:]),
        Malformed("kv_indptr", lambda a: a.kv_indptr // 2, by_value=True),
        Malformed("extend_prefix_lens_ptr", lambda a: a.extend_prefix_lens_ptr[1:]),
        Malformed("extend_lens_ptr", lambda a: a.extend_lens_ptr - 1, by_value=True),
        Malformed("kv_indices_ptr", lambda a: a.kv_indices_ptr.float()),
        Malformed("kv_indices_ptr", lambda a: a.kv_indices_ptr[:50], by_value=True),
        Malformed("extend_cu_lens_ptr", lambda a: a.extend_cu_lens_ptr - 1, by_value=True),
        Malformed("extend_prefix_lens_sum", lambda a: 2**31 - 9, blames="extend_cu_lens_ptr", by_value=True),
    ),
    pools=("kv_indices_ptr",),
)


def build_interleave(
    make: Inputs, lengths: Sequence[int] = (3, 0, 1, 2, 21, 1), batch: int | None = None, ranks: int = 8, rank: int = 3
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    return {
        "in_seqs_ptr": make.ints(lengths),
        "out_seqs_ptr": output(make, len(lengths)),
        "bs_idx_ptr": output(make, len(lengths)),
        "tokens": len(lengths),
        "cp_size": ranks,
        "cp_rank": rank,
    }


DSA_CP_INTERLEAVE_Q_SEQS_KERNEL = Cases(
    build_interleave,
    tests={
        "some_requests_absent": {},
        "many_requests": {"lengths": MANY, "ranks": 3, "rank": 2},
        "sum_past_int32": {"lengths": (2**31 - 1, 2**31 - 2, 5, 9), "ranks": 3, "rank": 0},
        "no_requests": {"batch": 0},
    },
    benchmarks={"deepseek_v32": {"batch": 64, "lengths": (255, 257)}, "deepseek_v32_one": {"lengths": (16384,)}},
    cost=lambda a: Cost(size_of(a.in_seqs_ptr, a.out_seqs_ptr, a.bs_idx_ptr)),
    malformed=(
        Malformed("in_seqs_ptr", lambda a: a.in_seqs_ptr[1:]),
        Malformed("in_seqs_ptr", lambda a: a.in_seqs_ptr - 1, by_value=True),
        Malformed("out_seqs_ptr", lambda a: a.out_seqs_ptr[:1], by_value=True),
        Malformed("cp_rank", lambda a: 8),
    ),
)
