"""Inputs for attention.correct_attn_out and attention.dcp_lse_combine_triton."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.merge.cases.merge_states import empty_some_parts
from kernelcat.ops.parallel.cases.pack import exchange_buffers
from kernelcat.registry.op import Arguments

_EMPTY_MARKS = (-torch.inf, torch.inf, torch.nan)


def build_combine(
    make: Inputs,
    batch: int = 5,
    heads: int = 4,
    head_dim: int = 64,
    ranks: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "separate",
    base_e: bool = True,
    return_lse: bool = True,
    lse_std: float = 2.0,
    empty_shards: bool = False,
) -> dict[str, Any]:
    outputs, lses = exchange_buffers(make, layout, ranks, batch, heads, head_dim, dtype)
    outputs.copy_(make.normal(*outputs.shape, dtype=dtype, dense=True))
    lses.copy_(make.normal(*lses.shape, dtype=torch.float32, std=lse_std, dense=True))
    if empty_shards:
        empty_some_parts(outputs, lses, _EMPTY_MARKS)
    return {"recv_output": outputs, "recv_lse": lses, "is_lse_base_on_e": base_e, "return_lse": return_lse}


def build_correct(
    make: Inputs,
    batch: int = 5,
    heads: int = 4,
    head_dim: int = 64,
    ranks: int = 4,
    rank: int = 2,
    dtype: torch.dtype = torch.bfloat16,
    out_dtype: torch.dtype | None = torch.float32,
    base_e: bool = False,
    lse_axis: int | None = None,
    lse_std: float = 2.0,
    empty_shards: bool = False,
) -> dict[str, Any]:
    """With `lse_axis`, the LSEs have an extra axis there, and `out` has one too."""
    out = make.normal(batch, heads, head_dim, dtype=dtype)
    lses = make.normal(ranks, batch, heads, dtype=torch.float32, std=lse_std)
    if empty_shards:
        lses[:, 0], lses[rank - 1, -1] = -torch.inf, torch.nan
        for request, mark in enumerate(_EMPTY_MARKS):
            out[request], lses[rank, request] = torch.nan, mark
    if lse_axis is not None:
        out, lses = out[:, None], lses.mT.contiguous().mT.unsqueeze(lse_axis)
    new_output = make.poison(heads, batch, head_dim, dtype=out_dtype) if out_dtype else None
    return {
        "out": out,
        "lses": lses,
        "cp_rank": rank,
        "ctx": None,
        "new_output": new_output,
        "is_lse_base_on_e": base_e,
    }


def cost_of_correct(a: Arguments) -> Cost:
    return Cost(size_of(a.out, a.out if a.new_output is None else a.new_output, a.lses, a.lses[0]), a.out.numel())


def cost_of_combine(a: Arguments) -> Cost:
    return Cost(size_of(a.recv_output, a.recv_lse, a.recv_output[0]), 2 * a.recv_output.numel())


_TESTS: dict[str, dict[str, Any]] = {
    "base_e": {"base_e": True},
    "base_2": {"base_e": False},
    "float32_odd_dims": {"dtype": torch.float32, "ranks": 11, "heads": 7, "head_dim": 72},
    "huge_lse_base_2": {
        "dtype": torch.float32,
        "ranks": 11,
        "heads": 7,
        "head_dim": 72,
        "lse_std": 3e4,
        "base_e": False,
    },
    "empty_shards": {"empty_shards": True},
    "no_requests": {"batch": 0},
}
_DEEPSEEK = {"ranks": 8, "head_dim": 512}

CORRECT = Cases(
    build_correct,
    tests={
        **_TESTS,
        "allocated": {"out_dtype": None, "dtype": torch.float16},
        "trailing_axis": {"lse_axis": 3},
        "leading_axis": {"lse_axis": 1},
        "leading_axis_one_head": {"lse_axis": 1, "heads": 1},
    },
    benchmarks={f"deepseek_v3_{batch}": {**_DEEPSEEK, "heads": 128, "batch": batch} for batch in (1, 32, 256)},
    cost=cost_of_correct,
    malformed=(
        Malformed("out", lambda a: a.out[0]),
        Malformed("out", lambda a: a.out[:, None].expand(-1, 2, -1, -1)),
        Malformed("lses", lambda a: a.lses.mT),
        Malformed("lses", lambda a: a.lses[:, :, None]),
        Malformed("lses", lambda a: a.lses.half()),
        Malformed("cp_rank", lambda a: 4),
        Malformed("cp_rank", lambda a: -1),
        Malformed("new_output", lambda a: a.new_output.transpose(0, 1)),
    ),
    tolerances={"return[1]": 1e-5},
)

COMBINE = Cases(
    build_combine,
    tests={
        **_TESTS,
        "joint": {"layout": "joint"},
        "rank_inner_without_lse": {"layout": "rank_inner", "return_lse": False, "dtype": torch.float16},
        "one_rank": {"ranks": 1},
    },
    benchmarks={
        f"{layout}_{batch}": {**_DEEPSEEK, "heads": 16, "batch": batch, "layout": layout, "return_lse": False}
        for layout in ("joint", "rank_inner")
        for batch in (1, 256)
    },
    cost=cost_of_combine,
    malformed=(
        Malformed("recv_output", lambda a: a.recv_output[0]),
        Malformed("recv_output", lambda a: a.recv_output[:0]),
        Malformed("recv_lse", lambda a: a.recv_lse[:3]),
        Malformed("recv_lse", lambda a: a.recv_lse.bfloat16()),
        Malformed("return_lse", lambda a: None),
    ),
    tolerances={"return[1]": 1e-5},
)
