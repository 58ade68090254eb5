"""Inputs for attention.normal_decode_set_metadata."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    MANY,
    cycled,
    output,
    pool,
    window_mapping,
)
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    lengths: Sequence[int] = (300, 15, 0, 63),
    batch: int | None = None,
    width: int = 320,
    page_size: int = 16,
    pages: int | None = None,
    delta: int = 1,
    window_table: bool = False,
    skip: bool = False,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    pages = -(-width // page_size) if pages is None else pages
    req_to_token, rows = pool(make, [length + delta for length in lengths], width)
    call = {
        "cache_seqlens_int32": output(make, len(lengths)),
        "cu_seqlens_k": output(make, len(lengths) + 1),
        "page_table": output(make, len(lengths), pages + 3),
        "req_to_token": req_to_token,
        "req_pool_indices": make.ints(rows),
        "max_seq_pages": pages,
        "seq_lens": make.ints(lengths),
        "seq_len_delta": delta,
        "page_size": page_size,
        "skip_page_table": skip,
    }
    if window_table:
        call["swa_page_table"] = output(make, len(lengths), pages + 1)
        call["token_to_kv_pool"] = SimpleNamespace(full_to_swa_index_mapping=window_mapping(make))
    return call


def cost(a: Arguments) -> Cost:
    pages = int((-(-(a.seq_lens + a.seq_len_delta) // a.page_size)).clamp_max(a.max_seq_pages).sum())
    each = 0 if a.skip_page_table else 8 if a.token_to_kv_pool is None else 20
    return Cost(size_of(a.seq_lens, a.req_pool_indices, a.cache_seqlens_int32, a.cu_seqlens_k) + each * pages)


def _mapping(mapping: torch.Tensor | None) -> SimpleNamespace:
    return SimpleNamespace(full_to_swa_index_mapping=mapping)


NORMAL_DECODE_SET_METADATA = Cases(
    build,
    tests={
        "swa_page_table": {"window_table": True},
        "skip_page_table": {"skip": True},
        "padding_rows": {"delta": 0},
        "single_slot_pages": {"page_size": 1, "lengths": (5000, 1023, 2, 0), "width": 5001},
        "odd_page_size": {"page_size": 3, "delta": 4, "lengths": (1700, 2), "width": 1800, "window_table": True},
        "capped_tables": {"pages": 2},
        "more_pages_than_the_pool_is_wide": {"pages": 40},
        "many_requests": {"lengths": MANY, "width": 4, "skip": True},
        "no_requests": {"batch": 0},
    },
    benchmarks={
        "llama_8b": {"batch": 128, "lengths": (4095,), "width": 131072, "page_size": 1},
        "gpt_oss": {"batch": 64, "lengths": (4095,), "width": 131072, "page_size": 64, "window_table": True},
    },
    cost=cost,
    malformed=(
        Malformed("cache_seqlens_int32", lambda a: a.cache_seqlens_int32.long()),
        Malformed("cu_seqlens_k", lambda a: a.cu_seqlens_k[:-1]),
        Malformed("page_table", lambda a: a.page_table[:, :5]),
        Malformed("swa_page_table", lambda a: a.swa_page_table[:2]),
        Malformed("page_size", lambda a: 0),
        Malformed("token_to_kv_pool", lambda a: _mapping(None)),
        Malformed("token_to_kv_pool", lambda a: object()),
        Malformed("token_to_kv_pool", lambda a: _mapping(a.seq_lens.long()), by_value=True),
        Malformed("req_pool_indices", lambda a: a.req_pool_indices + 6, by_value=True),
        Malformed("req_to_token", lambda a: a.req_to_token[:, :100], blames="seq_lens", by_value=True),
    ),
)
