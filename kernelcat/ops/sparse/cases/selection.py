"""Inputs for the two block selection ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.sparse.cases.parts import spoil, unlisted
from kernelcat.registry.op import Arguments

_E4M3 = torch.float8_e4m3fn
_SPARE_PAGES = 3


def _contexts(
    make: Inputs,
    tokens: int,
    lengths: Sequence[int],
    page_size: int = 1,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 32,
    v_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    values: bool = False,
    sink: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Pages are scattered. Unused slots hold NaN, and unused entries of the table point far outside the cache."""
    counts = [-(-length // page_size) for length in lengths]
    order = make.permutation(sum(counts) + _SPARE_PAGES)
    ids = make.permutation(len(lengths) + 2)[: len(lengths)]
    table = torch.full((len(lengths) + 2, max(lengths, default=0) + 5), 2**30, dtype=torch.int32)
    for request, length, pages in zip(ids, lengths, order.split([*counts, _SPARE_PAGES]), strict=False):
        table[request, :length] = (pages[:, None] * page_size + torch.arange(page_size)).flatten()[:length]
    unused = unlisted(len(order) * page_size, table[table < 2**30])

    def cache(width: int) -> torch.Tensor:
        return spoil(make.normal(len(unused), kv_heads, width, dtype=kv_dtype or dtype), unused)

    return {
        "q": make.normal(tokens, heads, head_dim, dtype=dtype),
        "k_cache": cache(head_dim),
        "v_cache": cache(v_dim or head_dim) if values else None,
        "sink": make.normal(heads, head_dim, dtype=dtype, std=3.0) if sink else None,
        "req_to_token": make.ints(table),
        "slot_ids": make.ints(ids, torch.int64),
        "seq_lens": make.ints(lengths),
        "disable_index_value": not values,
        "topk": 4,
        "init_blocks": 1,
        "local_blocks": 1,
        **options,
    }


def build_decode(
    make: Inputs,
    lengths: Sequence[int] = (300, 0, 40, 129),
    batch: int | None = None,
    block_size: int = 16,
    page_size: int = 1,
    **parameters: Any,
) -> dict[str, Any]:
    lengths = lengths if batch is None else (list(lengths) * batch)[:batch]
    call = _contexts(make, len(lengths), lengths, page_size, **parameters)
    return call | {"max_seqlen": max(lengths, default=0), "block_size": block_size, "page_size": page_size}


def build_prefill(
    make: Inputs,
    requests: Sequence[tuple[int, int]] = ((156, 7), (7, 0), (0, 3), (60, 8)),
    block_size: int = 16,
    every: int = 1,
    layout: bool = True,
    **parameters: Any,
) -> dict[str, Any]:
    """`requests` gives each one's prefix and new tokens."""
    new, lengths = [count for _, count in requests], [sum(request) for request in requests]
    call = _contexts(make, sum(new), lengths, **parameters) | {
        "cu_seqlens": make.offsets(new),
        "prefix_lens": make.ints([prefix for prefix, _ in requests]),
        "max_seqlen_q": max(new, default=0),
        "max_seqlen_k": max(lengths, default=0),
        "block_size_q": every,
        "block_size_k": block_size,
    }
    if layout:
        rows = [-(-count // every) for count in new]
        call |= {"cu_seqblocks_q": make.offsets(rows), "max_seqblock_q": max(rows, default=0)}
        call["all_seqblock_q"] = sum(rows)
    return call


def _cost(a: Arguments, scored: int, attended: int) -> Cost:
    """`scored` and `attended` count pairs of a token and a key: those behind the selection, and all of them."""
    widths = a.q.shape[2] + (0 if a.disable_index_value else a.v_cache.shape[2])
    slot = a.k_cache.shape[1] * widths * a.k_cache.itemsize + a.req_to_token.itemsize
    pairs = scored if a.disable_index_value else attended
    return Cost(size_of(a.q) + int(a.seq_lens.sum()) * slot, 2 * pairs * a.q.shape[1] * widths)


def decode_cost(a: Arguments) -> Cost:
    return _cost(a, int(a.seq_lens.sum()), int(a.seq_lens.sum()))


def prefill_cost(a: Arguments) -> Cost:
    seen = [range(start + 1, end + 1) for start, end in zip(a.prefix_lens.tolist(), a.seq_lens.tolist(), strict=True)]
    return _cost(a, sum(sum(keys[:: a.block_size_q]) for keys in seen), sum(map(sum, seen)))


def observe_decode(a: Arguments, results: dict[str, Any]) -> dict[str, Any]:
    if not a.use_dense_main_attn:
        return results
    table, lengths = results["return[1]"], results["return[2]"]
    starts = torch.arange(table.shape[1], device=table.device) * a.page_size
    return results | {"return[1]": table.masked_fill(starts >= lengths[:, None], 0)}


_M3 = {"kv_heads": 1, "head_dim": 128, "block_size": 128, "topk": 16, "init_blocks": 0}
_SCALES = {"sm_scale": 0.2, "q_scale": 1.5, "k_scale": 0.7, "v_scale": 3.0}

_TESTS: dict[str, dict[str, Any]] = {
    "ragged": {},
    "index_value": {"values": True},
    "sink": {"values": True, "sink": True, **_SCALES},
    "lse_scores": {"score_type": "lse", "block_size": 12, "local_blocks": 0, "head_dim": 24, "dtype": torch.float16},
    "negative_scale": {"sm_scale": -0.2, "init_blocks": 0, "local_blocks": 0},
    "e4m3": {"values": True, "sink": True, "dtype": _E4M3},
    "strided": {"values": True, "sink": True},
}

_MALFORMED = (
    Malformed("q", lambda a: a.q[0]),
    Malformed("k_cache", lambda a: a.k_cache.half()),
    Malformed("k_cache", lambda a: a.k_cache[:, :1].expand(-1, 3, -1)),
    Malformed("k_cache", lambda a: a.k_cache.to(torch.float8_e5m2), case="e4m3"),
    Malformed("v_cache", lambda a: None, case="index_value"),
    Malformed("sink", lambda a: a.sink[:, 0], case="sink"),
    Malformed("req_to_token", lambda a: a.req_to_token[0]),
    Malformed("req_to_token", lambda a: a.req_to_token - 1000, by_value=True),
    Malformed("slot_ids", lambda a: a.slot_ids - 100, by_value=True),
    Malformed("seq_lens", lambda a: a.seq_lens[1:]),
    Malformed("seq_lens", lambda a: a.seq_lens + 1000, by_value=True),
    Malformed("init_blocks", lambda a: a.topk),
    Malformed("score_type", lambda a: "mean"),
    Malformed("k_scale", lambda a: a.q.new_ones(())),
)

DECODE = Cases(
    build_decode,
    tests={
        **_TESTS,
        "page_table": {"use_dense_main_attn": True, "page_size": 4, "local_blocks": 0},
        "minimax": {**_M3, "lengths": (2400,)},
        "long_blocks": {"lengths": (1500,), "block_size": 300, "score_type": "lse", "topk": 3, "kv_heads": 1},
        "e4m3fnuz_cache": {"values": True, "kv_dtype": torch.float8_e4m3fnuz},
        "e5m2_cache": {"kv_dtype": torch.float8_e5m2, "dtype": torch.float16},
        "only_forced_blocks": {"topk": 2},
        "no_requests": {"lengths": (), "values": True},
    },
    benchmarks={
        "32k_1": {**_M3, "lengths": (32768,), "page_size": 128},
        "128k_1": {**_M3, "lengths": (131072,), "page_size": 128},
        "32k_32": {**_M3, "lengths": (32768,), "batch": 32, "page_size": 128},
        "128k_32_tp4": {**_M3, "lengths": (131072,), "batch": 32, "page_size": 128, "heads": 1},
    },
    cost=decode_cost,
    malformed=(
        *_MALFORMED,
        Malformed("v_cache", lambda a: a.v_cache[..., :16], case="index_value"),
        Malformed("max_seqlen", lambda a: 100, by_value=True),
        Malformed("block_size", lambda a: 0),
        Malformed("page_size", lambda a: 3, case="page_table"),
    ),
    observe=observe_decode,
)

PREFILL = Cases(
    build_prefill,
    tests={
        **_TESTS,
        "minimax": {**_M3, "requests": ((2160, 34),)},
        "no_layout": {"layout": False, "every": 3, "values": True, "sink": True, "score_type": "lse", "v_dim": 48},
        "few_tokens_long_context": {"requests": ((1200, 3),), "values": True, "sink": True},
        "no_requests": {"requests": (), "layout": False, "values": True},
    },
    benchmarks={
        "8k": {**_M3, "requests": ((0, 8192),), "page_size": 128},
        "8k_after_56k": {**_M3, "requests": ((57344, 8192),), "page_size": 128},
        "8k_after_56k_tp4": {**_M3, "requests": ((57344, 8192),), "page_size": 128, "heads": 1},
    },
    cost=prefill_cost,
    malformed=(
        *_MALFORMED,
        Malformed("cu_seqlens", lambda a: a.cu_seqlens[1:]),
        Malformed("cu_seqlens", lambda a: a.cu_seqlens + 1, by_value=True),
        Malformed("prefix_lens", lambda a: a.prefix_lens + 1, by_value=True),
        Malformed("max_seqlen_q", lambda a: 3, by_value=True),
        Malformed("max_seqlen_k", lambda a: 100, by_value=True),
        Malformed("block_size_q", lambda a: 0),
        Malformed("cu_seqblocks_q", lambda a: a.cu_seqblocks_q // 2, by_value=True),
        Malformed("all_seqblock_q", lambda a: a.all_seqblock_q - 1, by_value=True),
    ),
)
