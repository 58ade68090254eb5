"""Inputs for the token-level tables of sliding-window layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed
from kernelcat.ops.metadata.cases.batches import (
    SLOTS,
    cycled,
    output,
    pool,
    slot_table,
)
from kernelcat.registry.op import Arguments


def build_draft(
    make: Inputs,
    lengths: Sequence[int] = (40, 0, 13),
    batch: int | None = None,
    width: int = 40,
    drafts: int = 3,
    depth: int = 4,
    transposed: bool = False,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    rows = len(lengths) * drafts
    tables = {
        "page_table_dst": output(make, rows, width + depth),
        "page_table_a": slot_table(make, len(lengths), width),
        "page_table_b": slot_table(make, rows, depth, seed=SLOTS // 2),
    }
    return {
        **{name: table.T.contiguous().T if transposed else table for name, table in tables.items()},
        "seq_len_a": make.ints(lengths),
        "seq_len_b": make.ints(cycled(range(depth, -1, -1), rows)),
        "speculative_num_draft_tokens": drafts,
    }


PREPARE_SWA_SPEC_PAGE_TABLE_TRITON = Cases(
    build_draft,
    tests={
        "trees": {},
        "long_context": {"lengths": (9000,), "width": 9001, "drafts": 2},
        "transposed": {"transposed": True},
        "no_requests": {"batch": 0},
    },
    benchmarks={"gpt_oss": {"batch": 32, "lengths": (8192,), "width": 8192, "drafts": 8, "depth": 8}},
    cost=lambda a: Cost(4 * int((1 + a.speculative_num_draft_tokens) * a.seq_len_a.sum() + 2 * a.seq_len_b.sum())),
    malformed=(
        Malformed("seq_len_b", lambda a: a.seq_len_b[1:]),
        Malformed("page_table_a", lambda a: a.page_table_a[1:]),
        Malformed("page_table_dst", lambda a: a.page_table_dst[1:]),
        Malformed("page_table_dst", lambda a: a.page_table_dst[:, :41], by_value=True),
        Malformed("seq_len_a", lambda a: a.seq_len_a + 1, by_value=True),
        Malformed("seq_len_b", lambda a: a.seq_len_b - 1, by_value=True),
    ),
)


def build_prompt(
    make: Inputs,
    lengths: Sequence[int] = (100, 20, 0, 9, 50),
    prompts: Sequence[int] = (30, 12, 5, 14, 0),
    batch: int | None = None,
    width: int = 100,
    window: int = 16,
    columns: int = 50,
    buffers: bool = False,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    req_to_token, rows = pool(make, lengths, width)
    by_row = dict(zip(rows, cycled(prompts, len(rows)), strict=True))
    return {
        "req_to_token": req_to_token,
        "req_pool_indices": make.ints([*rows, 0]),
        "seq_lens": make.ints([*lengths, 1]),
        "prefill_lens": make.ints([by_row.get(row, 1) for row in range(len(req_to_token))], torch.int32),
        "window_size": window,
        "bs": len(lengths),
        "pa_max_len": columns,
        "device": req_to_token.device,
        "dst_page_table": output(make, len(lengths) + 1, columns) if buffers else None,
        "dst_kv_lens": output(make, len(lengths) + 1) if buffers else None,
    }


def prompt_cost(a: Arguments) -> Cost:
    lengths = a.seq_lens[: a.bs]
    prompts = a.prefill_lens[a.req_pool_indices[: a.bs][lengths > 0]]
    kept = int((prompts + a.window_size).minimum(lengths[lengths > 0]).sum())
    return Cost(4 * (kept + (a.bs * a.pa_max_len if a.dst_page_table is None else kept)))


BUILD_PA_PAGE_TABLE = Cases(
    build_prompt,
    tests={
        "given_buffers": {"buffers": True},
        "allocated": {},
        "long_rows": {"lengths": (6000, 40), "prompts": (2500,), "width": 6000, "window": 1100, "columns": 3700},
        "window_does_not_fit": {"columns": 35, "buffers": True},
        "prompt_does_not_fit": {"columns": 10},
        "no_columns": {"columns": 0},
        "no_window": {"window": 0},
        "no_requests": {"batch": 0},
    },
    benchmarks={
        "ocr": {"batch": 64, "lengths": (8000,), "prompts": (1500,), "width": 8192, "window": 128, "columns": 1628}
    },
    cost=prompt_cost,
    malformed=(
        Malformed("prefill_lens", lambda a: a.prefill_lens[: a.bs]),
        Malformed("dst_page_table", lambda a: a.dst_page_table[:2]),
        Malformed("dst_kv_lens", lambda a: a.dst_kv_lens.long()),
        Malformed("device", lambda a: "meta"),
        Malformed("window_size", lambda a: -1),
        Malformed("seq_lens", lambda a: a.seq_lens + 1, by_value=True),
        Malformed("req_pool_indices", lambda a: a.req_pool_indices - 7, by_value=True),
    ),
)
