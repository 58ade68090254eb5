"""Inputs for attention.fill_block_tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    lengths: Sequence[int] = (37, 0, 15, 16),
    page_size: int = 16,
    width: int = 112,
    first_columns: Sequence[int] | None = None,
    maps: Sequence[str] = (),
    **options: int,
) -> dict[str, Any]:
    """The maps have evicted every fifth page, and lack the last two."""
    batch, pages = len(lengths), -(-width // page_size)
    within, total = torch.arange(page_size), (batch + 1) * pages
    first_slots = make.permutation(total).view(-1, pages, 1) * page_size
    moved = make.permutation(total)[:-2]
    moved[::5] = -1
    mappings = {"page_map": moved, "slot_map": (moved[:, None] * page_size + within).flatten()}
    rows = batch * options.get("branches", 1)
    return {
        "block_tables": make.poison(rows, pages, dtype=torch.int32),
        "seq_lens": make.poison(rows, dtype=torch.int32),
        "req_to_token": make.ints((first_slots + within).flatten(1)[:, :width]),
        "pool_rows": make.ints(make.permutation(batch + 1)[:batch]),
        "lengths": make.ints(lengths),
        "page_size": page_size,
        "first_columns": None if first_columns is None else make.ints(first_columns),
        **{name: make.ints(mappings[name]) for name in maps},
        **options,
    }


def cost(a: Arguments) -> Cost:
    pages = int((-(-(a.lengths + a.added) // a.page_size)).sum()) * a.branches
    read = sum(x.element_size() for x in (a.req_to_token, a.slot_map, a.page_map) if x is not None)
    return Cost(size_of(a.seq_lens, a.lengths, a.pool_rows) + pages * (4 + read))


_DRAFT = {"branches": 3, "added": 3, "draft_steps": 4}
_SERVING = {"lengths": [3000 + 37 * request for request in range(64)], "width": 8192}

FILL_BLOCK_TABLES = Cases(
    build,
    tests={
        "decode": {},
        "verify": {"added": 4, "page_size": 5},
        "long_rows": {"lengths": (5100, 5), "page_size": 1, "width": 5200},
        "first_columns": {"first_columns": (7, 3, 0, 40), "page_size": 1},
        "slot_map": {"maps": ("slot_map",), "page_size": 5},
        "page_map": {"maps": ("page_map",), "page_size": 5},
        "both_maps": {"maps": ("slot_map", "page_map"), "page_size": 1},
        "branches": _DRAFT,
        "branches_of_single_slots": {**_DRAFT, "page_size": 1, "maps": ("slot_map",)},
        "no_requests": {"lengths": ()},
    },
    benchmarks={"decode_64": _SERVING, "decode_64_single_slots": {**_SERVING, "page_size": 1}},
    cost=cost,
    malformed=(
        Malformed("block_tables", lambda a: a.block_tables.long()),
        Malformed("seq_lens", lambda a: a.seq_lens[1:]),
        Malformed("lengths", lambda a: a.lengths[1:]),
        Malformed("page_size", lambda a: 0),
        Malformed("added", lambda a: -1),
        Malformed("branches", lambda a: 2, blames="seq_lens"),
        Malformed("slot_map", lambda a: a.slot_map.float(), case="slot_map"),
        Malformed("pool_rows", lambda a: a.pool_rows + 5, by_value=True),
        Malformed("lengths", lambda a: a.lengths - 1, by_value=True),
        Malformed("block_tables", lambda a: a.block_tables[:, :2], by_value=True),
        Malformed("req_to_token", lambda a: a.req_to_token[:, :40], case="branches", by_value=True),
    ),
)
