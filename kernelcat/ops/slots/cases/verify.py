"""Inputs for attention.verify_splitkv_fwd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Inputs, Malformed
from kernelcat.ops.slots.cases import extend, parts

QWEN35 = {"heads": 16, "kv_heads": 1, "head_dim": 256, "kv_dtype": torch.float8_e4m3fn}


def build(
    make: Inputs,
    lengths: Sequence[int] = (400, 0, 3),
    drafts: int = 4,
    device_scales: tuple[float, float] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`lengths` are those of the prefixes, and `options` are parameters of extend's cases."""
    call = extend.build(make, [(length, drafts) for length in lengths], **options)
    if device_scales:
        call["k_scale"], call["v_scale"] = (make.place(torch.tensor([scale])) for scale in device_scales)
    return call


CASES = Cases(
    build,
    tests={
        "chains": {},
        "kv_scales": {"lengths": (70, 2), "k_scale": 0.5, "v_scale": 3.0},
        "custom_mask": {"lengths": (70, 0, 3), "mask": True},
        "mask_over_prefix": {"lengths": (70, 3), "mask": True, "skip_prefix_custom_mask": False},
        "no_scales": {"k_scale": None, "v_scale": None, "sm_scale": 0.2, "lengths": (40,), "drafts": 1},
        "no_prefix": {"lengths": (0, 0)},
        "long_chains": {"lengths": (70, 5), "drafts": 37},
        "device_scales": {**QWEN35, "lengths": (330, 1), "drafts": 3, "device_scales": (-0.6, 1.7)},
        "declines_sinks": {"sinks": True},
        "declines_no_requests": {"lengths": ()},
    },
    benchmarks={"qwen35_8x16k": {**QWEN35, "lengths": [16384] * 8}},
    cost=extend.cost,
    malformed=(
        Malformed("q_extend", lambda a: None),
        Malformed("q_extend", lambda a: a.q_extend.int()),
        Malformed("k_extend", lambda a: a.k_extend[:5]),
        Malformed("v_extend", lambda a: a.v_extend.half()),
        Malformed("o_extend", lambda a: a.o_extend[:-1]),
        Malformed("k_buffer", lambda a: a.k_buffer.half()),
        Malformed("v_buffer", lambda a: a.v_buffer[:5]),
        Malformed("qo_indptr", lambda a: a.qo_indptr.float()),
        Malformed("qo_indptr", lambda a: a.qo_indptr.new_tensor([0, 7, 8, 12]), by_value=True),
        Malformed("k_scale", lambda a: torch.ones(2, device=a.q_extend.device)),
        Malformed("mask_indptr", lambda a: None, case="custom_mask"),
        Malformed("custom_mask", lambda a: a.custom_mask[:-1], case="custom_mask", by_value=True),
        Malformed("v_scale", lambda a: "1"),
        Malformed("logit_cap", lambda a: "30"),
        *(bad for bad in parts.MALFORMED_CACHE_AND_SCORES if bad.argument in ("kv_indptr", "kv_indices", "sm_scale")),
    ),
)
