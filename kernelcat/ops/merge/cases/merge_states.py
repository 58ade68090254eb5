"""Inputs for attention.merge_states."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.registry.op import Arguments


def empty_some_parts(outputs: torch.Tensor, lses: torch.Tensor, marks: tuple[float, ...]) -> None:
    """Token 0 loses every part. Token i + 1 loses part i, which is marked `marks[i]`. What they held becomes NaN."""
    outputs[:, 0], lses[:, 0] = torch.nan, -torch.inf
    for part, mark in enumerate(marks):
        outputs[part, part + 1], lses[part, part + 1] = torch.nan, mark


def build(
    make: Inputs,
    parts: int = 3,
    tokens: int = 5,
    heads: int = 4,
    head_dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    out_dtype: torch.dtype | None = None,
    lse_std: float = 2.0,
    empty_parts: bool = False,
    token_major: bool = False,
    in_place: bool = False,
) -> dict[str, Any]:
    leading = (tokens, parts) if token_major else (parts, tokens)
    outputs = make.normal(*leading, heads, head_dim, dtype=dtype)
    lses = make.normal(*leading, heads, dtype=torch.float32, std=lse_std)
    if token_major:
        outputs, lses = outputs.movedim(1, 0), lses.movedim(1, 0)
    if empty_parts:
        empty_some_parts(outputs, lses, (-torch.inf, torch.inf))
    call = {"outputs": outputs, "lses": lses}
    if in_place:
        call |= {"output": outputs[0], "output_lse": lses[-1]}
    elif out_dtype:
        call["output"] = make.poison(tokens, heads, head_dim, dtype=out_dtype)
        call["output_lse"] = make.poison(tokens, heads, dtype=torch.float32)
    return call


def cost(a: Arguments) -> Cost:
    return Cost(size_of(a.outputs, a.lses, a.outputs[:1], a.lses[:1]), 2 * a.outputs.numel())


CASES = Cases(
    build,
    tests={
        "given_outputs": {"out_dtype": torch.bfloat16},
        "one_part": {"parts": 1},
        "many_parts": {"parts": 19, "tokens": 9},
        "float32_odd_dims": {"dtype": torch.float32, "heads": 7, "head_dim": 72, "parts": 5},
        "float32_into_float16": {"dtype": torch.float32, "out_dtype": torch.float16},
        "fp8_into_bfloat16": {"dtype": torch.float8_e4m3fn, "out_dtype": torch.bfloat16},
        "empty_parts": {"empty_parts": True},
        "huge_lse": {"lse_std": 3e4},
        "token_major": {"token_major": True},
        "in_place": {"in_place": True, "heads": 3, "head_dim": 1088},
        "no_parts": {"parts": 0},
        "no_tokens": {"tokens": 0},
    },
    benchmarks={
        "two_parts": {"parts": 2, "tokens": 16384, "heads": 32, "head_dim": 128},
        "eight_parts": {"parts": 8, "tokens": 4096, "heads": 32, "head_dim": 128},
        "decode": {"parts": 8, "tokens": 64, "heads": 32, "head_dim": 128},
    },
    cost=cost,
    malformed=(
        Malformed("outputs", lambda a: a.outputs[0]),
        Malformed("outputs", lambda a: list(a.outputs)),
        Malformed("lses", lambda a: a.lses[:2]),
        Malformed("lses", lambda a: a.lses.half()),
        Malformed("output", lambda a: a.output[:2]),
        Malformed("output", lambda a: a.output[:1].expand_as(a.output)),
        Malformed("output_lse", lambda a: a.output_lse.bfloat16()),
    ),
    tolerances={"output_lse": 1e-5, "return[1]": 1e-5},
)
