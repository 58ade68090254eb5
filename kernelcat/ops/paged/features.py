"""The options that a kernel must declare. Formats of queries and caches are declared as dtypes; NVFP4 is uint8."""

from __future__ import annotations

from typing import Any

from kernelcat.ops.dtypes import FLOATS, FP8
from kernelcat.ops.paged.results import default_dtype, output_dtype
from kernelcat.registry.op import Arguments, Feature


def _given(name: str, *arguments: str) -> Feature:
    def used(a: Arguments) -> bool:
        return any(getattr(a, argument) is not None for argument in arguments)

    return Feature(name, used, dict.fromkeys(arguments))


def _changed(name: str, argument: str, off: Any) -> Feature:
    return Feature(name, lambda a: bool(getattr(a, argument) != off), {argument: off})


SHARED = (
    _changed("not_causal", "causal", True),
    _changed("window", "window_left", -1),
    _changed("chunk", "chunk_size", 0),
    _changed("sink_tokens", "sink_tokens", 0),
    _given("sinks", "sinks"),
    _changed("logit_cap", "logit_cap", 0.0),
    _given("alibi", "alibi_slopes"),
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
    _given("q_scale", "q_scale"),
    Feature("out_dtype", lambda a: default_dtype(a.q) != output_dtype(a) in FLOATS, {"out_dtype": None}),
    _given("out_scale", "out_scale"),
    Feature("fp8_output", lambda a: output_dtype(a) in FP8, {"out_dtype": None}),
    _given("nvfp4_output", "out_block_scales"),
)
PAGED = (*SHARED, _changed("cyclic", "cache_capacity", 0), _given("cache_indirection", "cache_indirection"))
