"""Inputs for attention.merge_state_triton."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments


def build(
    make: Inputs,
    tokens: int = 5,
    heads: int = 4,
    head_dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    out_dtype: torch.dtype | None = None,
    lse_std: float = 2.0,
    empty_sides: bool = False,
    transposed: bool = False,
    in_place: bool = False,
) -> dict[str, Any]:
    call: dict[str, Any] = {}
    for side in ("prefix", "suffix"):
        output = make.normal(tokens, heads, head_dim, dtype=dtype)
        lse = make.normal(tokens, heads, dtype=torch.float32, std=lse_std)
        if transposed:
            output, lse = output.mT.contiguous().mT, lse.T.contiguous().T
        if empty_sides:
            for token, mark in ((0, -torch.inf), (1, torch.inf), (2 + (side == "suffix"), -torch.inf)):
                output[token], lse[token] = torch.nan, mark
        call |= {f"{side}_output": output, f"{side}_lse": lse}
    if in_place:
        call |= {"output": call["prefix_output"], "output_lse": call["suffix_lse"]}
    elif out_dtype:
        call["output"] = make.poison(tokens, heads, head_dim, dtype=out_dtype)
        call["output_lse"] = make.poison(tokens, heads, dtype=torch.float32)
    return call


def cost(a: Arguments) -> Cost:
    return Cost(3 * size_of(a.prefix_output, a.prefix_lse), 3 * a.prefix_output.numel())


CASES = Cases(
    build,
    tests={
        "given_outputs": {"out_dtype": torch.bfloat16},
        "allocated": {"dtype": torch.float16, "tokens": 37, "head_dim": 128},
        "float32_odd_dims": {"dtype": torch.float32, "heads": 7, "head_dim": 72},
        "float32_output": {"out_dtype": torch.float32},
        "empty_sides": {"empty_sides": True},
        "huge_lse": {"lse_std": 3e4},
        "transposed": {"transposed": True},
        "in_place": {"in_place": True, "heads": 3, "head_dim": 512},
        "many_wide_heads": {"tokens": 2, "heads": 128, "head_dim": 512},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        "M1": {"tokens": 16384, "heads": 32, "head_dim": 128},
        "H3": {"tokens": 4, "heads": 32, "head_dim": 128},
        "deepseek_v3": {"tokens": 8192, "heads": 128, "head_dim": 128},
        "deepseek_v3_tp8": {"tokens": 8192, "heads": 16, "head_dim": 128},
    },
    cost=cost,
    malformed=(
        Malformed("prefix_output", lambda a: a.prefix_output[0]),
        Malformed("prefix_output", lambda a: a.prefix_output.int()),
        Malformed("prefix_lse", lambda a: a.prefix_lse.T),
        Malformed("suffix_output", lambda a: a.suffix_output[..., :32]),
        Malformed("suffix_lse", lambda a: a.suffix_lse.half()),
        Malformed("suffix_lse", lambda a: None),
        Malformed("output", lambda a: a.output[:2]),
        Malformed("output", lambda a: a.output[:1].expand_as(a.output)),
        Malformed("output", lambda a: a.output.as_strided(a.output.shape, (256, 32, 1))),
        Malformed("output_lse", lambda a: a.output_lse.bfloat16()),
    ),
    tolerances={"output_lse": 1e-5, "return[1]": 1e-5},
)
