"""Inputs for attention.seg_la_fwd."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.linear.cases.pools import decay_rates, pool_of, scattered_slots
from kernelcat.ops.linear.seg_la import request_rows
from kernelcat.registry.op import Arguments


def _random_trees(make: Inputs, count: int, nodes: int) -> Tensor:
    mask = torch.eye(nodes, dtype=torch.bool).repeat(count, 1, 1)
    for tree, node in itertools.product(mask, range(1, nodes)):
        tree[node] |= tree[make.permutation(node)[0]]
    return mask


def build(
    make: Inputs,
    batch: int = 2,
    tokens: int = 3,
    lengths: Sequence[int] | None = None,
    gap: int = 0,
    heads: int = 2,
    head_dim: int = 32,
    dtype: torch.dtype = torch.float32,
    state_dtype: torch.dtype = torch.float32,
    rates: tuple[float, float] = (0.004, 0.9),
    fresh: Sequence[int] = (),
    padding: Sequence[int] = (),
    track_lens: Sequence[int] | None = None,
    untracked: Sequence[int] = (),
    chain: bool = False,
    mask_dtype: torch.dtype | None = None,
    scale: float | None = None,
) -> dict[str, Any]:
    """`gap` rows of NaN follow each request. Those at the places in `fresh` start from zero, on a slot of NaN."""
    lengths = [tokens] * batch if lengths is None else lengths
    count, state = len(lengths), (heads, head_dim, head_dim)
    ends = list(itertools.accumulate(length + gap for length in lengths))
    call: dict[str, Any] = {
        name: make.normal(sum(lengths) + gap * count, heads, head_dim, dtype=dtype) for name in "qkv"
    }
    for tensor, end in itertools.product(call.values(), ends if gap else ()):
        tensor[end - gap : end] = torch.nan
    slots = scattered_slots(make, count, padding)
    used = [slot for place, slot in enumerate(slots) if place not in fresh]
    call["s"] = pool_of(make, count + 2 + len(track_lens or ()), used, *state, dtype=state_dtype)
    call["meta"] = SimpleNamespace(
        batch_size=count,
        max_q_length=None,
        q_offsets=make.ints([0, *ends]),
        s_offsets=make.ints(slots),
        q_lengths=make.ints(lengths),
        s_scales=make.ints([place not in fresh for place in range(count)], None if make.strided else torch.bool),
        mask=None if mask_dtype is None else make.ints(_random_trees(make, count, tokens), mask_dtype),
    )
    if chain:
        call["caches"] = make.poison(count + 2, tokens + 1, *state, dtype=state_dtype)
        call["cache_indices"] = make.ints(scattered_slots(make, count, untracked))
    if track_lens is not None:
        call["track_lens"] = make.ints(track_lens)
        call["track_state_indices"] = make.ints([-1 if b in untracked else count + 2 + b for b in range(count)])
    return call | {"decay_scales": decay_rates(make, heads, rates, 3), "softmax_scale": scale}


def cost(a: Arguments) -> Cost:
    tokens, heads, dim = a.q.shape
    written = len(a.q) if a.caches is not None else a.meta.batch_size * (a.meta.mask is None)
    state = heads * dim * dim
    return Cost(4 * size_of(a.q) + (a.meta.batch_size + written) * state * a.s.element_size(), 4 * tokens * state)


def _defined_rows(a: Arguments, results: dict[str, Any]) -> dict[str, Any]:
    requests = zip(request_rows(a.meta, len(a.q), a.caches is not None), a.meta.s_offsets.tolist(), strict=True)
    rows = [row for span, slot in requests if slot >= 0 for row in span]
    return results | {"return": results["return"][rows]}


def _meta_with(name: str, change: Callable[[Any], Any], **options: Any) -> Malformed:
    def changed(a: Arguments) -> SimpleNamespace:
        return SimpleNamespace(**vars(a.meta) | {name: change(getattr(a.meta, name))})

    return Malformed("meta", changed, **{"blames": name, **options})


_RING_MINI = {"heads": 16, "head_dim": 128}

CASES = Cases(
    build,
    tests={
        "prefill": {"lengths": [37, 0, 4, 1, 0], "gap": 1, "fresh": (3, 4), "padding": (2,)},
        "long_requests": {"lengths": [257, 260, 3, 520], "padding": (1,), "fresh": (0,), "heads": 1},
        "tracking": {"lengths": [300, 5, 5, 5, 5], "track_lens": [263, 3, 5, 6, 2], "untracked": (4,), "heads": 1},
        "tracking_at_a_joint": {"lengths": [258, 2], "track_lens": [256, 0], "heads": 1},
        "rows_after_the_request": {"lengths": [20], "gap": 12, "scale": 0.5},
        "strong_decay": {"lengths": [70], "rates": (3.0, 200.0)},
        "half_odd_dim": {"lengths": [9, 3], "dtype": torch.float16, "state_dtype": torch.float16, "head_dim": 24},
        "decode": {"batch": 4, "tokens": 1, "fresh": (1,), "padding": (2,), "head_dim": 96},
        "fewer_rows_than_requests": {"lengths": [0, 3, 0, 1], "fresh": (2,), "track_lens": [1, 2, 0, 1]},
        "chain": {"batch": 4, "chain": True, "fresh": (1,), "padding": (2,), "untracked": (3,)},
        "chain_of_one": {"tokens": 1, "chain": True, "dtype": torch.bfloat16, "head_dim": 64},
        "tree": {"batch": 3, "tokens": 7, "mask_dtype": torch.bool, "fresh": (0,), "padding": (1,)},
        "tree_of_one": {"tokens": 1, "mask_dtype": torch.bool},
        "large_tree": {
            "batch": 1,
            "tokens": 40,
            "mask_dtype": torch.int8,
            "dtype": torch.bfloat16,
            "rates": (0.1, 30.0),
        },
        "no_tokens": {"lengths": [0, 0], "fresh": (0,)},
        "empty_batch": {"batch": 0},
    },
    benchmarks={
        "ring_mini_1x8192": {**_RING_MINI, "batch": 1, "tokens": 8192},
        "ring_mini_16x512": {**_RING_MINI, "batch": 16, "tokens": 512},
        "ring_mini_1x81920": {**_RING_MINI, "batch": 1, "tokens": 81920},
        "ring_mini_decode_64": {**_RING_MINI, "batch": 64, "tokens": 1},
        "ring_mini_decode_256": {**_RING_MINI, "batch": 256, "tokens": 1},
        "ring_mini_chain_32x4": {**_RING_MINI, "batch": 32, "tokens": 4, "chain": True},
    },
    cost=cost,
    pools=("s", "caches"),
    observe=_defined_rows,
    malformed=(
        Malformed("q", lambda a: a.q[None]),
        Malformed("k", lambda a: a.k[1:]),
        Malformed("v", lambda a: a.v.half()),
        Malformed("s", lambda a: a.s[:, :1]),
        Malformed("s", lambda a: a.s[:1].expand_as(a.s)),
        Malformed("decay_scales", lambda a: a.decay_scales[:1]),
        Malformed("meta", lambda a: None),
        _meta_with("batch_size", lambda count: count + 1, blames="q_offsets"),
        _meta_with("s_scales", lambda flags: flags.float()),
        _meta_with("q_lengths", lambda lengths: lengths[1:]),
        _meta_with("mask", lambda mask: mask[:, 1:], case="tree"),
        _meta_with("s_offsets", lambda slots: slots + 7, by_value=True),
        _meta_with("s_offsets", lambda slots: slots * 0, by_value=True),
        _meta_with("q_lengths", lambda lengths: lengths * 2, blames="q_offsets", by_value=True),
        _meta_with("q_lengths", lambda lengths: lengths - 1, case="tree", by_value=True),
        Malformed("caches", lambda a: a.caches[:, :2], case="chain"),
        Malformed("cache_indices", lambda a: None, case="chain"),
        Malformed("cache_indices", lambda a: a.cache_indices + 6, case="chain", by_value=True),
        Malformed("track_lens", lambda a: None, case="fewer_rows_than_requests"),
        Malformed("track_lens", lambda a: a.track_lens[1:], case="fewer_rows_than_requests"),
        Malformed("track_state_indices", lambda a: a.meta.s_offsets, case="fewer_rows_than_requests", by_value=True),
    ),
)
