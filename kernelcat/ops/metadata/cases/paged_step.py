"""Inputs for attention.fill_paged_metadata."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    prefixes: Sequence[int] = (37, 0, 15, 16),
    counts: Sequence[int] | None = None,
    page_size: int = 16,
    width: int = 80,
    spare_requests: int = 0,
    spare_tokens: int = 0,
    dropped: Sequence[int] = (),
    tree: bool = False,
    **options: int,
) -> dict[str, Any]:
    """`dropped` requests get a negative pool row."""
    batch, pages, count = len(prefixes), -(-width // page_size), options.get("count", 1)
    first_slots = make.permutation((batch + 1) * pages).view(-1, pages, 1) * page_size
    pool_rows = make.permutation(batch + 1)[:batch]
    pool_rows[list(dropped)] = -1
    requests = batch * options.get("branches", 1) + spare_requests
    tokens = spare_tokens + (requests * count if counts is None else sum(counts))
    shapes = {"block_tables": (requests, pages), "cu_seqlens_q": (requests + 1,), "seq_lens": (requests,)}
    shapes |= dict.fromkeys(("positions", "slots", "requests"), (tokens,))
    call: dict[str, Any] = {
        "req_to_token": make.ints((first_slots + torch.arange(page_size)).flatten(1)[:, :width]),
        "pool_rows": make.ints(pool_rows),
        "prefix_lens": make.ints(prefixes),
        "page_size": page_size,
        "offsets": None if counts is None else make.offsets(counts),
    }
    if tree:
        # The first request's tree is one chain, the deepest that there is.
        back = torch.randint(1, 5, (batch, count), generator=make.generator)
        back[:1] = 1
        call["parents"] = make.ints((torch.arange(count) - back).clamp_min(-1))
        shapes |= {"position_offsets": (tokens,), "tree_mask": (tokens, -(-count // 32))}
    return call | options | {name: make.poison(*shape, dtype=torch.int32) for name, shape in shapes.items()}


def cost(a: Arguments) -> Cost:
    pages = int((a.prefix_lens // a.page_size + 1).sum()) * a.branches
    written = size_of(a.cu_seqlens_q, a.seq_lens, a.positions, a.slots, a.requests, a.position_offsets, a.tree_mask)
    return Cost(written + pages * (4 + a.req_to_token.element_size()))


_SERVING = {"prefixes": [3000 + 37 * request for request in range(64)], "width": 8192}
_DRAFT = {"branches": 3, "draft_step": 2, "draft_steps": 4}

FILL_PAGED_METADATA = Cases(
    build,
    tests={
        "extend": {"counts": (3, 40, 0, 1)},
        "decode": {},
        "padded_extend": {"counts": (3, 9, 2, 1), "spare_requests": 2, "spare_tokens": 300, "dropped": (2,)},
        "padded_chains": {"count": 3, "page_size": 5, "spare_requests": 2, "spare_tokens": 1, "dropped": (0,)},
        "long_rows": {"prefixes": (1100, 5), "counts": (300, 2), "page_size": 1, "width": 1400},
        "cyclic": {"counts": (9, 20, 8, 1), "page_size": 5, "cache_capacity": 22, "sink_tokens": 3},
        "tree": {"count": 6, "tree": True, "spare_requests": 1, "dropped": (1,)},
        "wide_tree": {"prefixes": (4, 9), "count": 70, "tree": True, "spare_tokens": 2},
        "branches": {**_DRAFT, "width": 112, "spare_requests": 3},
        "branches_of_single_slots": {**_DRAFT, "page_size": 1},
        "only_padding": {"prefixes": (), "counts": (), "spare_requests": 2, "spare_tokens": 3},
        "no_requests": {"prefixes": ()},
    },
    benchmarks={
        "decode_64": _SERVING,
        "extend_64": {**_SERVING, "counts": [4096] + [64] * 63},
        "verify_64": {**_SERVING, "count": 16, "tree": True},
    },
    cost=cost,
    malformed=(
        Malformed("slots", lambda a: a.slots.long()),
        Malformed("positions", lambda a: a.positions[1:]),
        Malformed("page_size", lambda a: 0),
        Malformed("count", lambda a: 2),
        Malformed("count", lambda a: 2, case="decode", blames="slots"),
        Malformed("sink_tokens", lambda a: 22, case="cyclic"),
        Malformed("sink_tokens", lambda a: 2),
        Malformed("branches", lambda a: 2),
        Malformed("branches", lambda a: 5, case="branches", blames="seq_lens"),
        Malformed("draft_step", lambda a: 4, case="branches"),
        Malformed("tree_mask", lambda a: a.tree_mask[:, :2], case="wide_tree"),
        Malformed("parents", lambda a: None, case="tree"),
        Malformed("parents", lambda a: a.parents + 1, case="tree", by_value=True),
        Malformed("pool_rows", lambda a: a.pool_rows + 5, by_value=True),
        Malformed("pool_rows", lambda a: a.pool_rows * 0, by_value=True),
        Malformed("prefix_lens", lambda a: a.prefix_lens - 1, by_value=True),
        Malformed("prefix_lens", lambda a: a.prefix_lens + 41, blames="block_tables", by_value=True),
        Malformed("offsets", lambda a: a.offsets * 2, by_value=True),
        Malformed("req_to_token", lambda a: a.req_to_token + 1, by_value=True),
        Malformed("req_to_token", lambda a: a.req_to_token[:, :60], case="branches", by_value=True),
        Malformed("cache_capacity", lambda a: 12, case="cyclic", by_value=True),
    ),
)
