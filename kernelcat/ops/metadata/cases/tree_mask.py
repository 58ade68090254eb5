"""Inputs for attention.pack_tree_mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    prefixes: Sequence[int] = (37, 0, 15),
    count: int = 6,
    whole_rows: bool = False,
    padding: int = 0,
    as_bytes: bool = False,
) -> dict[str, Any]:
    """`whole_rows` also cover the cached tokens. The mask lacks the last `padding` requests."""
    masks = [torch.zeros(0, dtype=torch.bool)]
    for prefix in prefixes[: len(prefixes) - padding]:
        tree = (torch.rand(count, count, generator=make.generator) < 0.5).tril()
        masks.append(torch.cat([tree.new_ones(count, prefix * whole_rows), tree], 1).flatten())
    tokens = len(prefixes) * count
    return {
        "tree_mask": make.poison(tokens, -(-count // 32), dtype=torch.int32),
        "position_offsets": make.poison(tokens, dtype=torch.int32),
        "mask": make.place(torch.cat(masks).to(torch.uint8 if as_bytes else torch.bool)),
        "count": count,
        "prefix_lens": make.ints(prefixes) if whole_rows else None,
    }


def cost(a: Arguments) -> Cost:
    return Cost(size_of(a.tree_mask, a.position_offsets, a.prefix_lens) + len(a.tree_mask) * a.count)


PACK_TREE_MASK = Cases(
    build,
    tests={
        "trees": {},
        "prefix_lens": {"whole_rows": True, "as_bytes": True},
        "padded": {"whole_rows": True, "padding": 2},
        "wide_trees": {"prefixes": (4, 9), "count": 70, "whole_rows": True},
        "many_requests": {"prefixes": [request % 7 for request in range(270)], "count": 2, "whole_rows": True},
        "no_requests": {"prefixes": ()},
    },
    benchmarks={"verify_64": {"prefixes": [3000] * 64, "count": 16}},
    cost=cost,
    malformed=(
        Malformed("count", lambda a: 4),
        Malformed("mask", lambda a: a.mask.int()),
        Malformed("tree_mask", lambda a: a.tree_mask[:, :2], case="wide_trees"),
        Malformed("prefix_lens", lambda a: a.prefix_lens[1:], case="prefix_lens"),
        Malformed("prefix_lens", lambda a: a.prefix_lens - 1, case="prefix_lens", by_value=True),
    ),
)
