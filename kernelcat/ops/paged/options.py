"""Which calls may use each of the `AttentionOptions`, and which kernels get them.

An option has three entries here: its check in `check_options`, its `Feature`, and that feature's name in
`PORTABLE_FEATURES`. Every spec that does not list the feature declines the calls that use it.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, INDICES
from kernelcat.ops.paged.addressing import evicted
from kernelcat.ops.paged.contract import check_scale
from kernelcat.ops.paged.results import default_dtype, output_dtype
from kernelcat.registry.op import Arguments, Feature

# The axes along which each scale may vary, besides the batch.
_SCALES = {"q_scale": ("Hq", "Hkv"), "k_scale": ("Hkv",), "v_scale": ("Hkv",), "out_scale": ()}


def _check_table(c: Checker, name: str, dtypes: Iterable[torch.dtype], keys: str) -> None:
    table = c.tensor(name, f"_ _ >=Q {keys}", tuple(dtypes), optional=True)
    if table is not None and (table.shape[0] not in (1, c["B"]) or table.shape[1] not in (1, c["Hq"])):
        fail(name, f"shape [B or 1, Hq or 1, queries, keys] with B = {c['B']}, Hq = {c['Hq']}", list(table.shape))


def _check_buckets(c: Checker, a: Arguments) -> None:
    sides = 1 if a.causal else 2
    buckets = c.tensor("relative_bias", f"Hq >={2 * sides}", FLOATS).shape[1]
    if a.relative_max_distance <= (exact := buckets // sides // 2):
        fail(
            "relative_max_distance", f"more than the {exact} distances that have a bucket each", a.relative_max_distance
        )


def _check_block_sparse(pattern: object) -> None:
    if not (
        isinstance(pattern, (tuple, list))
        and len(pattern) == 4
        and all(
            isinstance(n, numbers.Integral) and least <= int(n) < 2**31
            for n, least in zip(pattern, (1, 0, 1, 0), strict=True)
        )
    ):
        fail("block_sparse", "integers (block_size > 0, local_blocks, vertical_stride > 0, head_step)", repr(pattern))


def _check_shift(c: Checker, a: Arguments) -> None:
    width = c.tensor("shift_cos_sin", ">=1 _", FLOATS, dense_rows=True).shape[1]
    if width % 2 or not 0 < width <= c["D"]:
        fail("shift_cos_sin", f"an even width of at most the head dim {c['D']}", width)
    if a.q.dtype in FP8:
        fail("shift_cos_sin", "None with a q in e4m3, since rotated keys cannot enter fp8 matmuls", "a table")


def check_options(c: Checker, a: Arguments, tokens: str, keys: str) -> None:
    """Check the keywords. `tokens` are the axes that count queries, and `keys` is the last axis of a table."""
    c.flags("causal", "return_lse", "shift_is_neox", "out_scales_swizzled")
    c.number("sm_scale", optional=True)
    c.integer("window_left", -1)
    c.integer("window_right", -1)
    c.tensor("key_bounds", f"{tokens} 2", INDICES, optional=True)
    c.integer("chunk_size", 0)
    c.integer("sink_tokens", 0)
    if c.number("logit_cap") < 0:
        fail("logit_cap", "a positive number, or 0 for none", a.logit_cap)
    if c.integer("logn_length", 0) == 1:
        fail("logn_length", "a length above 1, since its logarithm divides", 1)
    for name, heads in _SCALES.items():
        check_scale(c, name, *heads, by_request=bool(heads))
    c.tensor("sinks", "Hq", FLOATS, optional=True)
    if (slopes := c.tensor("alibi_slopes", None, FLOATS, optional=True)) is not None:
        c.shape("alibi_slopes", slopes, "B Hq" if slopes.dim() == 2 else "Hq")
    c.tensor("position_offsets", tokens, INDICES, optional=True)
    c.tensor("tree_mask", f"{tokens} >=1", torch.int32, optional=True)
    _check_table(c, "custom_mask", (torch.bool,), keys)
    if c.integer("relative_max_distance", 0):
        _check_buckets(c, a)
    else:
        _check_table(c, "relative_bias", FLOATS, keys)
    if a.block_sparse is not None:
        _check_block_sparse(a.block_sparse)
    if a.shift_cos_sin is not None:
        _check_shift(c, a)


def check_option_values(a: Arguments, requests: Iterable[tuple[tuple, int, int]]) -> None:
    """Check what the keywords hold, for requests given as (rows, length, new tokens)."""
    for name in _SCALES:
        if isinstance(scale := getattr(a, name), Tensor) and not ((scale > 0) & scale.isfinite()).all():
            fail(name, "positive finite values", scale.tolist())
    tables = {"custom_mask": a.custom_mask, "relative_bias": None if a.relative_max_distance else a.relative_bias}
    for rows, length, new in requests:
        if a.max_seqlen_q is not None and new > a.max_seqlen_q:
            fail("max_seqlen_q", f"at least the {new} queries of a request", a.max_seqlen_q)
        if a.position_offsets is not None:
            check_range("position_offsets", a.position_offsets[rows], 0, new - 1)
            if 0 < length < new:
                fail("position_offsets", "None, unless all new tokens are among the keys", f"{new} for {length} keys")
        for name, table in tables.items():
            if table is not None and table.shape[3] < length:
                fail(name, f"a column for each of a request's {length} keys", table.shape[3])
        if a.shift_cos_sin is not None and len(a.shift_cos_sin) < (kept := length - evicted(a, length, new)):
            fail("shift_cos_sin", f"a row for each of the {kept} tokens that a request keeps", len(a.shift_cos_sin))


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


# The formats of queries and caches are no features: a spec declares them as dtypes, with uint8 for NVFP4.
SHARED_FEATURES = (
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
PAGED_FEATURES = (
    *SHARED_FEATURES,
    _changed("cyclic", "cache_capacity", 0),
    _given("cache_indirection", "cache_indirection"),
)

# What the portable Triton kernels honour in both ops. It is spelled out, so that no kernel gets a feature by default.
PORTABLE_FEATURES = {
    *("not_causal", "window", "window_right", "key_bounds", "chunk", "sink_tokens", "position_offsets"),
    *("custom_mask", "tree_mask", "block_sparse"),
    *("sinks", "logit_cap", "alibi", "request_alibi", "logn", "relative_table", "relative_buckets", "shift", "qv"),
    *("kv_scales", "q_scale", "grouped_q_scale", "request_scales"),
    *("lse", "out_dtype", "out_scale", "fp8_output", "nvfp4_output", "swizzled_nvfp4"),
}
