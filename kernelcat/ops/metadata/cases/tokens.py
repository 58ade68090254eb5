"""Inputs for the ops that give one entry a new token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    MANY,
    cycled,
    starts_of,
)

_NEW = (3, 0, 150, 1, 0)
_CACHED = (10, 4, 0, 700, 2)
_SHAPES: dict[str, dict[str, Any]] = {
    "empty_requests": {},
    "one_long_request": {"new": (2500,)},
    "many_requests": {"new": MANY},
    "no_tokens": {"new": (0, 0)},
    "no_requests": {"batch": 0},
}


def _lengths(new: Sequence[int], cached: Sequence[int], batch: int | None) -> tuple[list[int], list[int]]:
    """Each request's new tokens, and its length with them."""
    new = cycled(new, batch)
    return new, [a + b for a, b in zip(new, cycled(cached, len(new)), strict=True)]


def build_expand(
    make: Inputs,
    new: Sequence[int] = _NEW,
    cached: Sequence[int] = _CACHED,
    batch: int | None = None,
    hint: int | None = None,
) -> dict[str, Any]:
    new, lengths = _lengths(new, cached, batch)
    return {
        "extend_seq_lens": make.ints(new, torch.int32),
        "seq_lens": make.ints(lengths),
        "total_len": sum(new),
        "max_q_len": hint or max(new, default=0),
    }


SEQLENS_EXPAND_TRITON = Cases(
    build_expand,
    tests=_SHAPES | {"padding_requests": {"new": (4, 4, 4), "cached": (9, -3, -4)}, "hint_too_small": {"hint": 1}},
    benchmarks={"deepseek_v32": {"batch": 64, "new": (4,), "cached": (8188,)}},
    cost=lambda a: Cost(size_of(a.extend_seq_lens, a.seq_lens) + 4 * a.total_len),
    malformed=(
        Malformed("seq_lens", lambda a: a.seq_lens[:2]),
        Malformed("seq_lens", lambda a: -a.seq_lens, by_value=True),
        Malformed("extend_seq_lens", lambda a: a.extend_seq_lens.float()),
        Malformed("total_len", lambda a: a.total_len - 1, blames="extend_seq_lens", by_value=True),
    ),
)


def build_positions(
    make: Inputs, new: Sequence[int] = _NEW, cached: Sequence[int] = _CACHED, batch: int | None = None
) -> dict[str, Any]:
    new = cycled(new, batch)
    return {
        "extend_prefix_lens": make.ints(cycled(cached, len(new))),
        "extend_seq_lens": make.ints(new),
        "extend_seq_lens_sum": sum(new),
    }


COMPUTE_POSITION_TRITON = Cases(
    build_positions,
    tests=_SHAPES | {"no_prefixes": {"cached": ()}, "past_int32": {"cached": (2**31 - 2,)}},
    benchmarks={"llama_8b": {"new": (8192,)}, "llama_8b_256": {"batch": 256, "new": (32,)}},
    cost=lambda a: Cost(size_of(a.extend_prefix_lens) + 2 * size_of(a.extend_seq_lens) + 8 * a.extend_seq_lens_sum),
    malformed=(
        Malformed("extend_prefix_lens", lambda a: a.extend_prefix_lens.float()),
        Malformed("extend_seq_lens", lambda a: a.extend_seq_lens[None]),
        Malformed("extend_seq_lens", lambda a: a.extend_seq_lens - 1, by_value=True),
        Malformed("extend_seq_lens_sum", lambda a: 1.5),
    ),
)


def build_prefill(
    make: Inputs,
    new: Sequence[int] = _NEW,
    cached: Sequence[int] = _CACHED,
    batch: int | None = None,
    padded: int | None = None,
    lists: bool = False,
) -> dict[str, Any]:
    new, lengths = _lengths(new, cached, batch)
    return {
        "req_pool_indices": make.ints(make.permutation(len(new)) + 1),
        "seq_lens": make.ints(lengths),
        "extend_seq_lens": make.ints(new, torch.int32),
        "extend_start_loc": None if lists else make.ints(starts_of(new)[:-1], torch.int32),
        "seq_lens_cpu": lengths if lists else None,
        "extend_seq_lens_cpu": new if lists else None,
        "num_tokens": sum(new),
        "padded_num_tokens": padded,
    }


EXPAND_PREFILL_CAUSALLY = Cases(
    build_prefill,
    tests=_SHAPES
    | {
        "padding": {"padded": 600, "lists": True},
        "padding_from_a_tile_edge": {"new": (100, 28, 0), "padded": 130},
        "padding_only": {"new": (0, 0), "padded": 140},
        "padding_without_requests": {"batch": 0, "padded": 4},
        "padded_length_too_small": {"padded": 5},
    },
    benchmarks={"deepseek_v4": {"batch": 8, "new": (1024,)}},
    cost=lambda a: Cost(
        size_of(a.req_pool_indices, a.seq_lens, a.extend_seq_lens)
        + (4 + a.req_pool_indices.element_size()) * max(a.num_tokens, a.padded_num_tokens or 0)
    ),
    malformed=(
        Malformed("seq_lens", lambda a: a.seq_lens[1:]),
        Malformed("seq_lens", lambda a: a.seq_lens * 0, by_value=True),
        Malformed("extend_start_loc", lambda a: a.extend_start_loc[1:]),
        Malformed("seq_lens_cpu", lambda a: [1]),
        Malformed("num_tokens", lambda a: a.num_tokens + 1, blames="extend_seq_lens", by_value=True),
    ),
)
