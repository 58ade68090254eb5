"""Inputs for attention.attention."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Inputs
from kernelcat.ops.paged.attention import attention
from kernelcat.ops.paged.cases import costs, malformed, operands, options, pairs, rounding
from kernelcat.ops.paged.cases.options import ONE_OPTION
from kernelcat.ops.slots.cases.parts import LLAMA

MIXED = ((90, 21), (20, 0), (5, 5), (0, 1), (40, 4))
"""(keys, queries) of each request."""


def _lay_out(counts: Sequence[int], form: str, spare: int) -> tuple[list[tuple[Any, ...]], Tensor]:
    """What selects each request's tokens, and the tokens of none. Padding falls on the left, the right, or both."""
    rows: list[tuple[Any, ...]]
    if form == "padded":
        width = max(counts, default=0) + spare
        starts = [(width - n, 0, (width - n) // 2)[b % 3] for b, n in enumerate(counts)]
        rows = [(b, slice(start, start + n)) for b, (start, n) in enumerate(zip(starts, counts, strict=True))]
        unused = torch.ones(len(counts), width, dtype=torch.bool)
    else:
        rows = [(slice(*ends),) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        unused = torch.ones(sum(counts) + spare, dtype=torch.bool)
    for own in rows:
        unused[own] = False
    return rows, unused


def build(
    make: Inputs,
    requests: Sequence[tuple[int, int]] = MIXED,
    form: str = "packed",
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    shared: bool = False,
    spare_rows: int = 0,
    uses: Collection[str] = (),
    **keywords: Any,
) -> dict[str, Any]:
    """`form` is "packed", "padded", or "single" for the first request alone. The rest is as for paged attention."""
    if form == "single":
        requests, spare_rows = requests[:1], 0
    lengths, new = [length for length, _ in requests], [n for _, n in requests]
    (rows, no_query), (keys, no_key) = _lay_out(new, form, spare_rows), _lay_out(lengths, form, spare_rows)

    def arranged(unused: Tensor, count: int) -> tuple[Tensor, tuple[int, ...]]:
        *batch, tokens = unused.shape
        if keywords.get("layout") == "HND":
            return unused[..., None, :, None], (*batch, count, tokens)
        return unused[..., None, None], (*batch, tokens, count)

    dims, (unused, shape) = (head_dim, v_dim or head_dim), arranged(no_query, heads)
    q, _ = operands.stored(make, unused, (*shape, head_dim), dtype)
    k, v, scales = operands.keys_and_values(make, *arranged(no_key, kv_heads), dims, kv_dtype or dtype, shared)
    call = {"q": q, "k": k, "v": v, **scales}
    table = max(new, default=0), max(lengths, default=0)
    if form == "packed":
        call |= {"cu_seqlens_q": make.offsets(new), "cu_seqlens_k": make.offsets(lengths), "max_seqlen_q": table[0]}
    elif form == "padded":
        table = no_query.shape[1], no_key.shape[1]
        for name, live, padding in (("q_ranges", rows, no_query), ("kv_ranges", keys, no_key)):
            if padding.any():
                call[name] = make.ints([(own.start, own.stop) for _, own in live])
    call |= keywords
    batch = options.OptionShapes(
        tuple(no_query.shape), rows, lengths, table, heads, kv_heads, head_dim, (*shape, dims[1])
    )
    return call | options.option_tensors(make, uses, batch, call)


_TURNS = [{"layout": layout, "form": form} for form in ("padded", "packed") for layout in ("NHD", "HND")]
_TOWER = {"heads": 16, "kv_heads": 16, "causal": False}

CASES = Cases(
    build,
    tests={
        "packed": {"spare_rows": 3, "uses": ("out",)},
        "single": {"form": "single", "layout": "HND"},
        "padded": {"form": "padded", "spare_rows": 2, "return_lse": True},
        "padded_heads_first": {"kv_heads": 1, "form": "padded", "layout": "HND", "uses": ("out",), "return_lse": True},
        "no_requests": {"requests": ()},
        "tower_72": {**_TOWER, "heads": 2, "kv_heads": 2, "head_dim": 72, "form": "padded", "requests": [(49, 49)] * 2},
        "tower_80": {**_TOWER, "heads": 2, "kv_heads": 2, "head_dim": 80, "requests": ((70, 70), (16, 16))},
        **ONE_OPTION,
        **options.LONG_MASKS,
        **pairs.cases(options.PAIRED, 14, _TURNS),
    },
    benchmarks={
        "E1": {**LLAMA, "requests": [(4096, 4096)] * 4},
        "E5": {"heads": 16, "kv_heads": 16, "head_dim": 192, "v_dim": 128, "requests": [(4096, 4096)] * 4},
        **options.MASK_BENCHMARKS,
        "vision_72": {**_TOWER, "head_dim": 72, "form": "padded", "requests": [(4096, 4096)] * 4},
        "vision_80": {**_TOWER, "head_dim": 80, "requests": [(n, n) for n in (5476, 1024, 2916, 4096)]},
    },
    cost=costs.plain,
    malformed=(*malformed.PLAIN, *options.MALFORMED),
    observe=rounding.observe,
    tolerances=rounding.TOLERANCES,
    rounded=functools.partial(rounding.rounded, attention),
)
