"""The options that a kernel must declare. Formats of queries and caches are declared as dtypes; NVFP4 is uint8."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcat.ops.common.dtypes import FLOATS, FP8
from kernelcat.ops.paged.results import default_dtype, output_dtype
from kernelcat.registry.op import Arguments, Feature


def _given(name: str, *arguments: str) -> Feature:
    def used(a: Arguments) -> bool:
        return any(getattr(a, argument) is not None for argument in arguments)

    return Feature(name, used, dict.fromkeys(arguments))


def _changed(name: str, argument: str, off: Any) -> Feature:
    return Feature(name, lambda a: bool(getattr(a, argument) != off), {argument: off})


def _by_request(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2


def _has_request_scales(a: Arguments) -> bool:
    return any(map(_by_request, (a.q_scale, a.k_scale, a.v_scale)))


def _is_grouped(a: Arguments) -> bool:
    """Whether `q_scale` has an element for each KV head, and those are fewer than the query heads."""
    heads = a.q.shape[-3 if getattr(a, "layout", "NHD") == "HND" else -2]
    return isinstance(a.q_scale, Tensor) and a.q_scale.dim() > 0 and 1 < a.q_scale.shape[-1] < heads


SHARED = (
    _changed("not_causal", "causal", True),
    _changed("window", "window_left", -1),
    _changed("window_right", "window_right", -1),
    _given("key_bounds", "key_bounds"),
    _changed("chunk", "chunk_size", 0),
    _changed("sink_tokens", "sink_tokens", 0),
    _given("sinks", "sinks"),
    _changed("logit_cap", "logit_cap", 0.0),
    Feature("alibi", lambda a: a.alibi_slopes is not None and a.alibi_slopes.dim() == 1, {"alibi_slopes": None}),
    Feature("request_alibi", lambda a: _by_request(a.alibi_slopes), {"alibi_slopes": None}),
    _given("kv_scales", "k_scale", "v_scale"),
    _changed("lse", "return_lse", False),
    _given("position_offsets", "position_offsets"),
    _changed("logn", "logn_length", 0),
    Feature(
        "relative_table", lambda a: a.relative_bias is not None and not a.relative_max_distance, {"relative_bias": None}
    ),
    Feature(
        "relative_buckets", lambda a: a.relative_max_distance > 0, {"relative_bias": None, "relative_max_distance": 0}
    ),
    _given("custom_mask", "custom_mask"),
    _given("tree_mask", "tree_mask"),
    _given("block_sparse", "block_sparse"),
    _given("shift", "shift_cos_sin"),
    Feature("q_scale", lambda a: a.q_scale is not None and not _is_grouped(a), {"q_scale": None}),
    Feature("grouped_q_scale", _is_grouped, {"q_scale": None}),
    Feature("request_scales", _has_request_scales, dict.fromkeys(("q_scale", "k_scale", "v_scale"))),
    _given("qv", "qv"),
    Feature("out_dtype", lambda a: default_dtype(a.q) != output_dtype(a) in FLOATS, {"out_dtype": None}),
    _given("out_scale", "out_scale"),
    Feature("fp8_output", lambda a: output_dtype(a) in FP8, {"out_dtype": None}),
    Feature(
        "nvfp4_output",
        lambda a: a.out_block_scales is not None and not a.out_scales_swizzled,
        {"out_block_scales": None},
    ),
    Feature(
        "swizzled_nvfp4", lambda a: a.out_scales_swizzled, {"out_block_scales": None, "out_scales_swizzled": False}
    ),
)
PAGED = (*SHARED, _changed("cyclic", "cache_capacity", 0), _given("cache_indirection", "cache_indirection"))
