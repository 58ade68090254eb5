"""Inputs, counts and bad calls that several attention ops share."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.compat.pytorch import base_of
from kernelcat.ops.common.cases import Inputs, Malformed
from kernelcat.ops.slots import RELATIVE_BIAS
from kernelcat.registry.targets import resolve

LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128}
GPT_OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "sinks": True}
MLA = {"heads": 16, "kv_heads": 1, "head_dim": 576, "v_dim": 512, "shared": True}

_SPARE_SLOTS = 9


def slot_cache(
    make: Inputs, lengths: list[int], kv_heads: int, head_dim: int, v_dim: int, dtype: torch.dtype, shared: bool = False
) -> dict[str, torch.Tensor]:
    """Caches and slot lists. Tokens are scattered singly, and whatever no request lists is poison.

    With `shared`, the values are a view of the keys.
    """
    total = sum(lengths)
    order = make.permutation(total + _SPARE_SLOTS)
    k = make.normal(len(order), kv_heads, head_dim, dtype=dtype)
    v = k[..., :v_dim] if shared else make.normal(len(order), kv_heads, v_dim, dtype=dtype)
    for slot in order[total:].tolist():
        k[slot] = v[slot] = torch.nan
    indices = make.ints(torch.cat([order[:total], torch.tensor([2**30, -5])]), torch.int64 if total > 1 << 14 else None)
    return {"k_buffer": k, "v_buffer": v, "kv_indptr": make.offsets(lengths), "kv_indices": indices}


def score_options(make: Inputs, rows: int, heads: int, sinks: bool, bias: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if sinks:
        options["sinks"] = make.normal(heads, dtype=torch.float32, std=3.0)
    if bias:
        options["score_mod"] = resolve(RELATIVE_BIAS)
        options["aux_tensors"] = [make.normal(rows, heads, 24, dtype=torch.float32, std=2.0)]
    return options


def cache_row_bytes(k: torch.Tensor, v: torch.Tensor) -> int:
    """The bytes of one slot's keys and values. Values that are a view of the keys are not counted again."""
    shared = v is not base_of(v) and base_of(v) is base_of(k) and v.storage_offset() == k.storage_offset()
    return k.shape[1] * (k.shape[2] + (0 if shared else v.shape[2])) * k.itemsize


def _with_first(tensor: torch.Tensor, value: int) -> torch.Tensor:
    return torch.cat([tensor.new_tensor([value]), tensor[1:]])


MALFORMED_CACHE_AND_SCORES = (
    Malformed("k_buffer", lambda a: a.k_buffer[None]),
    Malformed("k_buffer", lambda a: a.k_buffer.half()),
    Malformed("k_buffer", lambda a: a.k_buffer[..., :32]),
    Malformed("k_buffer", lambda a: a.k_buffer.mT.contiguous().mT),
    Malformed("v_buffer", lambda a: a.v_buffer[:5]),
    Malformed("v_buffer", lambda a: a.v_buffer.to(torch.float8_e4m3fn)),
    Malformed("kv_indptr", lambda a: a.kv_indptr[:-1]),
    Malformed("kv_indptr", lambda a: a.kv_indptr.float()),
    Malformed("kv_indptr", lambda a: a.kv_indptr.flip(0), by_value=True),
    Malformed("kv_indptr", lambda a: a.kv_indptr + 100, by_value=True),
    Malformed("kv_indices", lambda a: a.kv_indices.tolist()),
    Malformed("kv_indices", lambda a: _with_first(a.kv_indices, -1), by_value=True),
    Malformed("kv_indices", lambda a: _with_first(a.kv_indices, len(a.k_buffer)), by_value=True),
    Malformed("k_scale", lambda a: a.k_buffer.new_ones(())),
    Malformed("v_scale", lambda a: None),
    Malformed("sm_scale", lambda a: float("nan")),
    Malformed("logit_cap", lambda a: "30"),
    Malformed("xai_temperature_len", lambda a: 1),
    Malformed("sinks", lambda a: a.sinks[:-1], case="sinks"),
    Malformed("score_mod", lambda a: abs, case="score_mod"),
    Malformed("aux_tensors", lambda a: None, case="score_mod"),
    Malformed("aux_tensors", lambda a: [a.aux_tensors[0][:1]], case="score_mod"),
)

SCORE_TESTS: dict[str, dict[str, Any]] = {
    "kv_scales": {"k_scale": 0.5, "v_scale": 3.0},
    "logit_cap": {"logit_cap": 1.5},
    "xai_temperature": {"xai_temperature_len": 8},
    "score_mod": {"bias": True},
    "sinks": {"sinks": True},
    "negative_scale": {"sm_scale": -0.2},
    "e4m3_cache": {"kv_dtype": torch.float8_e4m3fn, "head_dim": 128, "k_scale": 0.7, "v_scale": 1.3},
    "e5m2_cache": {"kv_dtype": torch.float8_e5m2, "dtype": torch.float16},
    "bfloat16_cache": {"kv_dtype": torch.bfloat16, "dtype": torch.float16},
    "float32_on_bfloat16": {"kv_dtype": torch.bfloat16, "dtype": torch.float32},
    "float16": {"dtype": torch.float16},
    "float32": {"dtype": torch.float32, "head_dim": 48},
    "float32_output": {"out_dtype": torch.float32},
    "group_of_7": {"heads": 14, "head_dim": 96},
    "no_groups": {"heads": 2, "head_dim": 72},
    "dims_192_128": {"head_dim": 192, "v_dim": 128},
    "dims_64_32": {"v_dim": 32},
    "dim_1": {"head_dim": 1, "v_dim": 16},
    "dim_256": {"heads": 2, "kv_heads": 1, "head_dim": 256},
}
