"""Inputs for DeepSeek-V4's tables."""

from __future__ import annotations

from typing import Any

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    pool,
    window_mapping,
)
from kernelcat.registry.op import Arguments


def _tokens(make: Inputs, tokens: int, batch: int, width: int) -> dict[str, Any]:
    """`tokens` dealt in runs to `batch` requests. The first sees no key, and the last the pool's whole width."""
    req_to_token, rows = pool(make, [width] * batch, width)
    return {
        "req_to_token": req_to_token,
        "req_pool_indices_repeated": make.ints([rows[token * batch // tokens] for token in range(tokens)]),
        "seq_lens_casual": make.ints([token * width // max(tokens - 1, 1) for token in range(tokens)]),
    }


def build_positions(
    make: Inputs, tokens: int = 7, batch: int = 3, width: int = 100, longest: int | None = None, page_size: int = 16
) -> dict[str, Any]:
    return _tokens(make, tokens, batch, width) | {
        "max_seq_len": width if longest is None else longest,
        "page_size": page_size,
        "swa_window": 128 if width > 128 else 20,
    }


def positions_cost(a: Arguments) -> Cost:
    tokens, columns = len(a.seq_lens_casual), -(-min(a.max_seq_len, a.req_to_token.shape[1]) // a.page_size)
    rows = tokens + len(a.req_pool_indices_repeated.unique())
    return Cost(size_of(a.req_pool_indices_repeated, a.seq_lens_casual) + 4 * (rows * columns + 2 * tokens))


BUILD_PAGE_TABLE_POSITIONS = Cases(
    build_positions,
    tests={
        "paged": {},
        "shorter_than_the_pool": {"longest": 33},
        "longer_than_the_pool": {"longest": 500},
        "odd_page_size_and_long_rows": {"page_size": 3, "width": 4000},
        "runs_of_tokens": {"tokens": 101, "batch": 7},
        "no_columns": {"longest": 0},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        "deepseek_v4_prefill": {"tokens": 8192, "batch": 8, "width": 65536, "page_size": 256},
        "deepseek_v4_decode": {"tokens": 128, "batch": 128, "width": 65536, "page_size": 256},
    },
    cost=positions_cost,
    malformed=(
        Malformed("req_to_token", lambda a: a.req_to_token[0]),
        Malformed("seq_lens_casual", lambda a: a.seq_lens_casual[1:]),
        Malformed("page_size", lambda a: 0),
        Malformed("req_pool_indices_repeated", lambda a: a.req_pool_indices_repeated + 5, by_value=True),
    ),
)


def build_window(
    make: Inputs, tokens: int = 9, batch: int = 3, width: int = 60, window: int = 20, alignment: int = 16
) -> dict[str, Any]:
    return _tokens(make, tokens, batch, width) | {
        "full_to_swa_mapping": window_mapping(make),
        "swa_window": window,
        "page_index_aligned_size": alignment,
    }


def window_cost(a: Arguments) -> Cost:
    """Only the output and the per-token inputs count, since neighbouring tokens read the same slots."""
    columns = -(-a.swa_window // a.page_index_aligned_size) * a.page_index_aligned_size
    return Cost(size_of(a.req_pool_indices_repeated, a.seq_lens_casual) + 4 * columns * len(a.seq_lens_casual))


_WINDOW = {"width": 65536, "window": 128, "alignment": 64}

BUILD_CAUSAL_SWA_PAGE_INDICES = Cases(
    build_window,
    tests={
        "aligned": {},
        "several_programs": {"tokens": 70},
        "wide_odd_window": {"tokens": 4, "width": 1000, "window": 701, "alignment": 3},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        "deepseek_v4_prefill": {"tokens": 8192, "batch": 8, **_WINDOW},
        "deepseek_v4_decode": {"tokens": 128, "batch": 128, **_WINDOW},
    },
    cost=window_cost,
    malformed=(
        Malformed("full_to_swa_mapping", lambda a: None),
        Malformed("full_to_swa_mapping", lambda a: a.full_to_swa_mapping[:9], by_value=True),
        Malformed("page_index_aligned_size", lambda a: 0),
        Malformed("seq_lens_casual", lambda a: a.seq_lens_casual + 1, by_value=True),
        Malformed("req_pool_indices_repeated", lambda a: a.req_pool_indices_repeated - 5, by_value=True),
    ),
)
