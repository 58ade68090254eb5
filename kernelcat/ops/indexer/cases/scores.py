"""Inputs for scoring and selecting index keys."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, Rounded, size_of
from kernelcat.ops.common.dtypes import narrow
from kernelcat.ops.indexer.cases.write import blank_cache
from kernelcat.ops.indexer.formats import E4M3
from kernelcat.ops.indexer.scores import key_capacity, requests
from kernelcat.ops.indexer.write import write_index_keys
from kernelcat.registry.op import Arguments

_KEYS_AT_ONCE = 1 << 18


def _values(make: Inputs, *shape: int, dtype: torch.dtype, std: float, whole: bool) -> Tensor:
    values = make.normal(*shape, dtype=torch.float32, std=std, dense=True)
    return make.place(narrow(values.round_() if whole else values, dtype))


def _paged_keys(
    make: Inputs, counts: Sequence[int], dim: int, page: int, kind: str, dtype: torch.dtype, whole: bool
) -> tuple[Tensor, Tensor]:
    """A cache and its tables. Unused slots and entries hold poison."""
    needed = [-(-count // page) for count in counts]
    order = make.permutation(sum(needed) + 1)
    tables = torch.full((len(counts), max(needed, default=0) + 1), -7777)
    cache = blank_cache(make, len(order), page, dim, kind, dtype)
    for row, pages in zip(tables, order[1:].split(needed), strict=True):
        row[: len(pages)] = pages
    if not cache.is_meta:
        slots = (tables.to(make.device)[:, :, None] * page + torch.arange(page, device=make.device)).flatten(1)
        used = torch.arange(slots.shape[1], device=make.device) < make.ints(counts, dense=True)[:, None]
        for part in slots[used].split(_KEYS_AT_ONCE):
            keys = _values(make, len(part), dim, dtype=dtype if kind == "plain" else torch.float32, std=2, whole=whole)
            keys[:, : dim // 4] *= 2  # MXFP4's groups then differ in their exponents
            write_index_keys(keys, cache, part, power_of_two_scales=whole and kind == "fp8")
    return cache, make.ints(tables)


def build(
    make: Inputs,
    batch: Sequence[tuple[int, int]] = ((1, 70), (3, 9), (0, 5), (2, 1)),
    heads: int = 3,
    dim: int = 32,
    page: int = 16,
    kind: str = "fp8",
    dtype: torch.dtype = torch.bfloat16,
    spare_rows: int = 0,
    weighted: bool = True,
    tree: bool = False,
    out: bool = False,
    whole: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`batch` has each request's new tokens and length.

    With `whole`, every value is a small integer. The scores are then exact, so all backends must choose the same keys.
    """
    new, lengths = [n for n, _ in batch], [length for _, length in batch]
    tokens, counts = sum(new) + spare_rows, [length // options.get("group_size", 1) for length in lengths]
    cache, tables = _paged_keys(make, counts, dim, page, kind, dtype, whole)
    call = {
        "q": _values(make, tokens, heads, dim, dtype=dtype, std=1, whole=whole),
        "weights": _values(make, tokens, heads, dtype=torch.float32, std=8, whole=whole) if weighted else None,
        "k_cache": cache,
        "block_tables": tables,
        "cu_seqlens_q": make.offsets(new),
        "seq_lens": make.ints(lengths),
        "max_seqlen_q": max(new, default=0),
    }
    if tree:
        bits = torch.randint(-(2**31), 2**31, (tokens, 1), generator=make.generator)
        call["tree_mask"] = make.ints(bits & -2, torch.int32)
    if out:
        width, kind_of_out = (options["top_k"], torch.int32) if whole else (tables.shape[1] * page, torch.float32)
        call["out"] = make.poison(tokens, width, dtype=kind_of_out)
    return call | options


def scoring_cost(a: Arguments, written: int) -> Cost:
    keys = pairs = 0
    for _, start, end, length in requests(a):
        keys += length // a.group_size
        pairs += sum(max(length - back, 0) // a.group_size for back in range(end - start))
    read = size_of(a.q, a.weights) + keys * a.k_cache.shape[2] * a.k_cache.itemsize
    return Cost(read + 4 * len(a.q) * written, 2 * pairs * a.q.shape[1] * a.q.shape[2])


def _rounded(a: Arguments, got: dict[str, Any], want: dict[str, Any]) -> dict[str, Rounded]:
    """Hopper adds up fp8 products with fewer bits than fp32 has."""
    return {name: Rounded(got[name], want[name], tolerance=2e-3) for name in want} if a.q.dtype == E4M3 else {}


_GROUPS = {"group_size": 4, "batch": ((1, 83), (4, 30), (1, 2)), "page": 6, "kind": "plain", "weighted": False}
_TREE = {"tree": True, "batch": ((4, 66), (3, 3))}
_V32, _GLM5 = ({"heads": heads, "dim": 128, "page": 64, "dtype": E4M3} for heads in (64, 32))
_BENCHMARKS: dict[str, dict[str, Any]] = {
    "deepseek_v32_decode_64_of_32k": {**_V32, "batch": ((1, 32768),) * 64},
    "deepseek_v32_decode_1_of_128k": {**_V32, "batch": ((1, 131072),)},
    "deepseek_v32_decode_bf16_queries": {**_V32, "batch": ((1, 32768),) * 64, "dtype": torch.bfloat16},
    "deepseek_v32_prefill_2048_of_32k": {**_V32, "batch": ((2048, 32768),)},
    "glm5_drafts_32_of_32k": {**_GLM5, "batch": ((4, 32768),) * 32},
    "deepseek_v4_decode_64_of_128k": {
        **_V32,
        "batch": ((1, 131072),) * 64,
        "group_size": 4,
        "kind": "mxfp4",
        "dtype": torch.bfloat16,
    },
    "qwen4_decode_64_of_32k": {**_GROUPS, "heads": 16, "dim": 256, "page": 16, "batch": ((1, 32768),) * 64},
}
_MALFORMED = (
    Malformed("weights", lambda a: a.weights[:, 1:]),
    Malformed("group_size", lambda a: 2, case="tree_mask", blames="tree_mask"),
    Malformed("out", lambda a: a.out[:, 1:]),
    Malformed("seq_lens", lambda a: a.seq_lens + 1000, by_value=True),
)

SCORES = Cases(
    build,
    tests={
        "mixed": {"spare_rows": 1, "out": True},
        "fp8_decode": {**_V32, "batch": ((1, 150), (1, 0), (1, 64))},
        "fp8_keys": {**_V32, "batch": ((1, 70),), "dtype": torch.float16},
        "mxfp4": {**_GLM5, "page": 128, "kind": "mxfp4", "dtype": torch.bfloat16, "batch": ((5, 67),)},
        "groups": {**_GROUPS, "batch": ((1, 83), (4, 6)), "page": 84, "dim": 24, "dtype": torch.float32},
        "tree_mask": {**_TREE, "kind": "plain", "dtype": torch.float16},
    },
    benchmarks=_BENCHMARKS,
    cost=lambda a: scoring_cost(a, key_capacity(a)),
    malformed=(
        *_MALFORMED,
        Malformed("q", lambda a: a.q.to(E4M3), case="mxfp4"),
        Malformed("k_cache", lambda a: a.k_cache[..., :-4]),
        Malformed("block_tables", lambda a: a.block_tables - 1000, by_value=True),
        Malformed("max_seqlen_q", lambda a: 2, by_value=True),
    ),
    # The products of 16-bit numbers are exact, and are added up in fp32.
    tolerances={"*": 1e-4},
    rounded=_rounded,
)

SELECT = Cases(
    functools.partial(build, whole=True),
    tests={
        "mixed": {"top_k": 8, "spare_rows": 1, "out": True},
        "groups": {**_GROUPS, "top_k": 6, "batch": ((1, 83), (2, 29)), "page": 84},
        "as_tokens": {**_GROUPS, "top_k": 6, "as_tokens": True, "batch": ((1, 83), (1, 9), (1, 2))},
        "with_tail": {**_GROUPS, "top_k": 6, "as_tokens": True, "with_tail": True},
        "tree_mask": {**_TREE, "top_k": 8},
    },
    benchmarks={name: {**case, "top_k": 2048 // case.get("group_size", 1)} for name, case in _BENCHMARKS.items()},
    cost=lambda a: scoring_cost(a, a.top_k),
    malformed=(*_MALFORMED, Malformed("top_k", lambda a: 0), Malformed("with_tail", lambda a: True)),
)
