"""Inputs for the ops that turn chosen positions into slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    cycled,
    output,
    scattered,
    slot_table,
)
from kernelcat.registry.op import Arguments

# Rows of chosen positions repeat after this many, which keeps a model-sized case quick to build.
_DISTINCT_ROWS = 509


def _chosen(make: Inputs, tokens: int, k: int, width: int, strays: bool) -> torch.Tensor:
    """With `strays`, some are negative and some beyond the table."""
    margin = width // 4 + 2 if strays else 0
    rows = torch.randint(-margin, width + margin, (min(tokens, _DISTINCT_ROWS), k), generator=make.generator)
    return make.ints(rows.to(make.device)[torch.arange(tokens, device=make.device) % _DISTINCT_ROWS])


def build_decode(
    make: Inputs, tokens: int = 3, k: int = 100, width: int = 150, strays: bool = True, given: bool = False
) -> dict[str, Any]:
    return {
        "page_table": slot_table(make, tokens, width),
        "topk_indices": _chosen(make, tokens, k, width, strays),
        "result": output(make, tokens, k) if given else None,
    }


def _lookup_cost(a: Arguments) -> Cost:
    entries = a.topk_indices.numel()
    return Cost(size_of(a.topk_indices) + 4 * entries + min(4 * entries, size_of(a.page_table)))


_MODEL = {"k": 2048, "width": 32768, "strays": False}

TRANSFORM_INDEX_PAGE_TABLE_DECODE = Cases(
    build_decode,
    tests={
        "given_result": {"given": True},
        "several_tiles": {"k": 2051},
        "no_columns": {"width": 0},
        "nothing_chosen": {"k": 0},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={"deepseek_v32": {"tokens": 64, **_MODEL}},
    cost=_lookup_cost,
    malformed=(
        Malformed("page_table", lambda a: a.page_table[1:]),
        Malformed("topk_indices", lambda a: a.topk_indices.float()),
        Malformed("result", lambda a: a.result[:, 1:]),
        Malformed("page_size", lambda a: 64),
    ),
)


def build_prefill(
    make: Inputs,
    lengths: Sequence[int] = (0, 2, 0, 3, 1),
    batch: int | None = None,
    k: int = 100,
    width: int = 150,
    strays: bool = True,
    padding: int = 0,
    expanded: bool = False,
    offsets: bool = True,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    queries = sum(lengths)
    return {
        "page_table": slot_table(make, queries if expanded else len(lengths), width),
        "topk_indices": _chosen(make, queries + padding, k, width, strays),
        "extend_lens_cpu": lengths,
        "output_num_tokens": queries + 2 * padding if padding else None,
        "page_table_is_expanded": expanded,
        "cu_seqlens_q": make.offsets([1] * queries if expanded else lengths) if offsets else None,
    }


TRANSFORM_INDEX_PAGE_TABLE_PREFILL = Cases(
    build_prefill,
    tests={
        "empty_requests": {},
        "padding_rows": {"padding": 2, "k": 1100},
        "expanded_table": {"expanded": True, "padding": 1},
        "host_lengths": {"offsets": False, "padding": 1},
        "no_requests": {"batch": 0, "padding": 1},
    },
    benchmarks={
        "deepseek_v32": {"batch": 4, "lengths": (2048,), **_MODEL},
        "deepseek_v32_verify": {"batch": 32, "lengths": (4,), "expanded": True, **_MODEL},
    },
    cost=_lookup_cost,
    malformed=(
        Malformed("page_table", lambda a: a.page_table[1:]),
        Malformed("page_table", lambda a: a.page_table[1:], case="expanded_table"),
        Malformed("topk_indices", lambda a: a.topk_indices[1:]),
        Malformed("extend_lens_cpu", lambda a: [-1, *a.extend_lens_cpu[1:]]),
        Malformed("output_num_tokens", lambda a: 5),
        Malformed("page_size", lambda a: 64),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q[1:]),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q + 1, by_value=True),
    ),
)


def build_counts(
    make: Inputs, tokens: int = 5, k: int = 100, counts: Sequence[int] = (60, 0, 1, 100)
) -> dict[str, Any]:
    filled = torch.arange(k, device=make.device) < make.ints(cycled(counts, tokens), dense=True)[:, None]
    return {"page_table": make.ints(scattered(make, tokens, k).where(filled, -1), torch.int32)}


PREPARE_TRTLLM_NOPE_SPARSE_METADATA = Cases(
    build_counts,
    tests={
        "some_empty": {},
        "one_column": {"k": 1},
        "several_tiles": {"k": 5000, "counts": (5000, 0, 4097)},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        "glm_decode": {"tokens": 64, "k": 2048, "counts": (2048, 700)},
        "glm_prefill": {"tokens": 8192, "k": 2048, "counts": (2048, 700)},
    },
    cost=lambda a: Cost(size_of(a.page_table) + 4 * len(a.page_table)),
    malformed=(
        Malformed("page_table", lambda a: a.page_table[:, :0]),
        Malformed("page_table", lambda a: a.page_table.long()),
        Malformed("page_table", lambda a: a.page_table[:1].expand(4, -1)),
    ),
)
