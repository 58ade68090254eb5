"""The test inputs of each option of the two attention ops.

An option has a case of its own in `_FEATURES`, under the name of its `Feature`, an entry in `PAIRED`, and bad values
in `MALFORMED`. A mask is also named in `MASKS`. A tensor has a maker in `option_tensors`, which entries name in `uses`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Inputs
from kernelcat.ops.paged.cases.malformed import changed, set_to
from kernelcat.ops.paged.quantised import BLOCK, BLOCK_SCALE, NVFP4
from kernelcat.ops.paged.results import default_dtype


@dataclass(frozen=True)
class OptionShapes:
    """What the options' shapes depend on.

    Attributes:
        tokens: the axes that count queries, from which each of `rows` selects a request's.
        lengths: each request's number of keys.
        table: the queries and the keys that a mask must cover.
        out: the output's shape.
    """

    tokens: tuple[int, ...]
    rows: Sequence[tuple[Any, ...]]
    lengths: Sequence[int]
    table: tuple[int, int]
    heads: int
    kv_heads: int
    head_dim: int
    out: tuple[int, ...]


def _trees(make: Inputs, batch: OptionShapes) -> tuple[Tensor, Tensor]:
    """Each token's depth, and the bits of its ancestors and one more token. Rows of no request hold nonsense."""
    depths, words = torch.full(batch.tokens, -7777), torch.full((*batch.tokens, 2), 0x55555555)
    for rows in batch.rows:
        depth, lineage = [0], [1]
        draws = torch.rand(len(depths[rows]), generator=make.generator).tolist()
        for token, draw in enumerate(draws[1:], 1):
            parent = max(token - 1 - int(4 * draw), 0)
            depth.append(depth[parent] + 1)
            lineage.append(lineage[parent] | 1 << token)
        if draws:
            depths[rows] = torch.tensor(depth)
            lineage = [bits | 1 << int(draw * 1000) % len(draws) for bits, draw in zip(lineage, draws, strict=True)]
            words[rows] = torch.tensor([[bits & 0xFFFFFFFF, bits >> 32 & 0xFFFFFFFF] for bits in lineage])
    return depths, words


def _bounds(make: Inputs, batch: OptionShapes) -> Tensor:
    """Ranges in no order, of which some are empty and some reach beyond the keys. Rows of no request hold nonsense."""
    bounds = torch.full((*batch.tokens, 2), 7777)
    for rows, length in zip(batch.rows, batch.lengths, strict=True):
        count = len(bounds[rows])
        start, end = torch.rand(2, count, generator=make.generator) * torch.tensor([[0.9], [0.3]])
        own = (torch.stack([start + 0.05, end + 0.8], 1) * length).long()
        own[2::5], own[3::5, 0], own[4::5, 1] = 3, -(2**31), 2**31 - 1
        bounds[rows] = own
    return bounds


def _rope_table(rows: int, width: int) -> Tensor:
    angles = torch.arange(rows)[:, None] * 100 ** -torch.linspace(0, 1, width // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _scales(make: Inputs, shape: int | tuple[int, int], around: float) -> Tensor:
    return make.place(around * (0.5 + 0.4 * torch.rand(shape, generator=make.generator)))


def option_tensors(make: Inputs, names: Collection[str], batch: OptionShapes, call: dict[str, Any]) -> dict[str, Any]:
    """The arguments for the options `names`, to add to `call`."""
    requests, heads, step = len(batch.rows), batch.heads, call.get("k_scale", 1.0)
    depths, words = _trees(make, batch) if {"position_offsets", "tree_mask"} & set(names) else (None, None)

    def mask(*shape: int) -> Tensor:
        seen = torch.rand(*shape, *batch.table, generator=make.generator) < 0.6
        seen[:, :, 1:2] = False
        return make.ints(seen, torch.bool)

    def bias(*shape: int) -> Tensor:
        table = make.normal(*shape, *batch.table, dtype=torch.float32, std=2.0)
        table[..., 2::7] = -torch.inf
        return table

    def swizzled() -> Tensor:
        rows, columns = math.prod(batch.tokens), heads * batch.out[-1] // BLOCK
        return make.poison(-(-rows // 128) * 128, -(-columns // 4) * 4, dtype=BLOCK_SCALE).contiguous()

    def output() -> Tensor:
        packed = "nvfp4_output" in names or "swizzled_nvfp4" in names
        dtype = call.get("out_dtype") or (NVFP4 if packed else default_dtype(call["q"]))
        return make.poison(*batch.out[:-1], batch.out[-1] // (2 if dtype == NVFP4 else 1), dtype=dtype)

    makers: dict[str, Any] = {
        "sinks": lambda: {"sinks": make.normal(heads, dtype=torch.float32, std=3.0)},
        "alibi": lambda: {"alibi_slopes": make.place(2 ** (-8 * torch.arange(1, heads + 1) / heads))},
        "request_alibi": lambda: {"alibi_slopes": _scales(make, (requests, heads), 0.2)},
        "key_bounds": lambda: {"key_bounds": make.ints(_bounds(make, batch))},
        "qv": lambda: {"qv": make.normal(*batch.out, dtype=call["q"].dtype)},
        "request_scales": lambda: {
            name: _scales(make, (requests, batch.kv_heads), step) for name in ("k_scale", "v_scale")
        },
        "grouped_q_scale": lambda: {"q_scale": _scales(make, batch.kv_heads, 1.0)},
        "request_q_scale": lambda: {"q_scale": _scales(make, (requests, batch.kv_heads), 1.0)},
        "swizzled_nvfp4": lambda: {"out_block_scales": swizzled(), "out_scales_swizzled": True},
        "head_scales": lambda: {name: _scales(make, batch.kv_heads, step) for name in ("k_scale", "v_scale")},
        "tensor_scales": lambda: {"k_scale": _scales(make, 1, step)[0], "v_scale": _scales(make, 1, step)},
        "number_scales": lambda: {"k_scale": 0.7 * step, "v_scale": 1.3 * step},
        "q_scale": lambda: {"q_scale": _scales(make, heads, 1.0)},
        "out_scale": lambda: {"out_scale": _scales(make, 1, 0.05)},
        "position_offsets": lambda: {"position_offsets": make.ints(depths)},
        "tree_mask": lambda: {"tree_mask": make.ints(words, torch.int32)},
        "relative_table": lambda: {"relative_bias": bias(requests, heads)},
        "one_table": lambda: {"relative_bias": bias(1, 1)},
        "relative_buckets": lambda: {
            "relative_bias": make.normal(heads, 16, dtype=torch.float32, std=2.0),
            "relative_max_distance": 64,
        },
        "custom_mask": lambda: {"custom_mask": mask(requests, 1)},
        "head_masks": lambda: {"custom_mask": mask(1, heads)},
        "shift": lambda: {"shift_cos_sin": make.place(_rope_table(max(batch.table[1], 1), batch.head_dim))},
        "partial_shift": lambda: {"shift_cos_sin": make.place(_rope_table(batch.table[1], batch.head_dim // 8 * 6))},
        "nvfp4_output": lambda: {
            "out_block_scales": make.poison(*batch.out[:-1], batch.out[-1] // BLOCK, dtype=BLOCK_SCALE)
        },
        "out": lambda: {"out": output()},
    }
    return {name: value for option in names for name, value in makers[option]().items()}


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

_FEATURES: dict[str, dict[str, Any]] = {
    "not_causal": {"causal": False},
    "window": {"window_left": 20},
    "window_right": {"causal": False, "window_left": 20, "window_right": 3},
    "grouped_q_scale": {"kv_heads": 2, "uses": ("grouped_q_scale",)},
    "request_scales": {"kv_heads": 2, "uses": ("request_scales", "request_q_scale")},
    "swizzled_nvfp4": {"requests": ((150, 140), (9, 1)), "heads": 1, "v_dim": 80, "uses": ("swizzled_nvfp4",)},
    "chunk": {"chunk_size": 24},
    "sink_tokens": {"window_left": 20, "sink_tokens": 3},
    "logit_cap": {"logit_cap": 1.5},
    "kv_scales": {"k_scale": 0.5, "v_scale": 3.0},
    "lse": {"return_lse": True},
    "logn": {"logn_length": 8},
    "block_sparse": {"block_sparse": (8, 2, 3, 1)},
    "out_dtype": {"out_dtype": torch.float32},
    "fp8_output": {"out_dtype": E4M3},
    **{
        name: {"uses": (name,)}
        for name in (
            *("sinks", "alibi", "position_offsets", "relative_table", "relative_buckets", "custom_mask", "tree_mask"),
            *("shift", "q_scale", "out_scale", "nvfp4_output", "key_bounds", "request_alibi", "qv"),
        )
    },
}

_FORMATS: dict[str, dict[str, Any]] = {
    "int8_cache": {"kv_dtype": torch.int8, "kv_heads": 2, "uses": ("head_scales",)},
    "e4m3_cache": {"kv_dtype": E4M3, "k_scale": 0.7, "v_scale": 1.3},
    "e5m2_cache": {"kv_dtype": E5M2, "dtype": torch.float16, "uses": ("tensor_scales",)},
    "nvfp4_cache": {"kv_dtype": NVFP4, "k_scale": 0.7, "v_scale": 1.3},
    "fp8_queries": {"dtype": E4M3, "q_scale": 0.8, "k_scale": 0.7, "v_scale": 1.3},
    "float32": {"dtype": torch.float32, "head_dim": 48},
}

SMALL: dict[str, Any] = {"requests": ((50, 21), (9, 0), (30, 1)), "kv_heads": 1}
ONE_OPTION = {name: SMALL | parameters for name, parameters in (_FEATURES | _FORMATS).items()}
"""Each option alone, on little work. The covering cases have them on mixed batches."""

_TENSORS = (
    *("sinks", "alibi", "number_scales", "tensor_scales", "head_scales", "position_offsets", "relative_table"),
    *("relative_buckets", "custom_mask", "tree_mask", "shift", "q_scale", "out_scale", "nvfp4_output", "out"),
    *("key_bounds", "request_alibi", "request_scales", "grouped_q_scale", "qv", "swizzled_nvfp4"),
)
PAIRED: dict[str, dict[str, Any]] = {
    "not_causal": {"causal": False},
    "sm_scale": {"sm_scale": 0.1},
    "window": {"window_left": 11},
    "chunk": {"chunk_size": 24},
    "sink_tokens": {"sink_tokens": 3},
    "logit_cap": {"logit_cap": 1.5},
    "window_right": {"window_right": 1},
    "lse": {"return_lse": True},
    "logn": {"logn_length": 16},
    "block_sparse": {"block_sparse": (4, 2, 3, 1)},
    "interleaved_shift": {"uses": ("partial_shift",), "shift_is_neox": False},
    "shared_values": {"shared": True, "v_dim": 48},
    "int8_cache": {"kv_dtype": torch.int8},
    "e4m3_cache": {"kv_dtype": E4M3},
    "e5m2_cache": {"kv_dtype": E5M2},
    "nvfp4_cache": {"kv_dtype": NVFP4},
    "fp8_queries": {"dtype": E4M3},
    "out_dtype": {"out_dtype": torch.float32},
    "fp8_output": {"out_dtype": E4M3},
    **{name: {"uses": (name,)} for name in _TENSORS},
}
"""The parameters that switch each option on in the covering cases, where every two options meet."""
PAGED_PAIRED = {**PAIRED, "cyclic": {"cyclic": True}, "cache_indirection": {"beams": True}}

_SCALES = ("number_scales", "tensor_scales", "head_scales", "request_scales")
_CACHES = ("int8_cache", "e4m3_cache", "e5m2_cache", "nvfp4_cache")
_SHIFTS = ("shift", "interleaved_shift")
ALTERNATIVES = (
    _SCALES,
    ("alibi", "request_alibi"),
    ("q_scale", "grouped_q_scale"),
    ("relative_table", "relative_buckets"),
    _SHIFTS,
    _CACHES,
    ("out_dtype", "fp8_output", "nvfp4_output", "swizzled_nvfp4"),
)
"""Values of one argument, of which a call has one."""
MEANINGLESS = (
    *(("fp8_queries", other) for other in ("int8_cache", "nvfp4_cache", "qv", *_SHIFTS)),
    *(("qv", other) for other in (*_SCALES, *_CACHES, *_SHIFTS)),
)
"""The pairs that raise."""
NEEDS = {
    "sink_tokens": ("window",),
    "window_right": ("not_causal",),
    "cyclic": ("window", "chunk"),
    "fp8_queries": ("e4m3_cache", "e5m2_cache"),
}
"""Options that need one of these others beside them."""
MASKS = ("window", "window_right", "chunk", "key_bounds", "custom_mask", "tree_mask", "block_sparse")
"""Options that hide keys. A covering case has only a few of them, or too few keys would be left to show each one."""

MALFORMED = (
    set_to("causal", None),
    set_to("sm_scale", float("nan")),
    set_to("window_left", -2),
    set_to("window_right", -2),
    changed("key_bounds", lambda t: t[1:], case="key_bounds"),
    changed("key_bounds", lambda t: t[:, 0], case="key_bounds"),
    changed("key_bounds", Tensor.float, case="key_bounds"),
    changed("qv", lambda t: t[..., 1:], case="qv"),
    set_to("v_scale", 2.0, case="qv"),
    changed("alibi_slopes", lambda t: t[1:], case="request_alibi"),
    changed("k_scale", lambda t: t[1:], case="request_scales"),
    set_to("out_scales_swizzled", True),
    set_to("out_scales_swizzled", True, case="nvfp4_output", blames="out_block_scales"),
    changed("out_block_scales", lambda t: t[:128], case="swizzled_nvfp4"),
    set_to("chunk_size", None),
    set_to("sink_tokens", -1),
    set_to("logit_cap", -1.0),
    set_to("logn_length", 1),
    set_to("k_scale", 0.0),
    changed("sinks", lambda t: t[1:], case="sinks"),
    changed("alibi_slopes", lambda t: t[None], case="alibi"),
    changed("v_scale", lambda t: t.repeat(2), case="int8_cache"),
    changed("v_scale", Tensor.neg, case="int8_cache", by_value=True),
    changed("q_scale", lambda t: t[:3], case="q_scale"),
    changed("out_scale", lambda t: t.repeat(4), case="out_scale"),
    changed("out", lambda t: t[1:]),
    changed("out", lambda t: t[:1].expand_as(t)),
    set_to("out_dtype", torch.int8),
    set_to("out_dtype", torch.float32, blames="out"),
    set_to("out_dtype", torch.uint8, case="lse", blames="out_block_scales"),
    set_to("out_dtype", E4M3, case="nvfp4_output", blames="out_block_scales"),
    changed("out_block_scales", lambda t: t[..., 1:], case="nvfp4_output"),
    set_to("k_block_scales", None, case="nvfp4_cache"),
    changed("v_block_scales", lambda t: t.view(torch.uint8), case="nvfp4_cache"),
    changed("position_offsets", lambda t: t[1:], case="position_offsets"),
    changed("position_offsets", lambda t: t + 1, case="position_offsets", by_value=True),
    changed("tree_mask", Tensor.long, case="tree_mask"),
    changed("custom_mask", Tensor.float, case="custom_mask"),
    changed("custom_mask", lambda t: t[1:], case="custom_mask"),
    changed("custom_mask", lambda t: t[:, :, 1:], case="custom_mask"),
    changed("custom_mask", lambda t: t[..., 1:], case="custom_mask", by_value=True),
    changed("relative_bias", lambda t: t[:, :2], case="relative_table"),
    changed("relative_bias", lambda t: t[..., 1:], case="relative_table", by_value=True),
    set_to("relative_max_distance", 64, blames="relative_bias"),
    set_to("relative_max_distance", 0, case="relative_buckets", blames="relative_bias"),
    set_to("relative_max_distance", 8, case="relative_buckets"),
    set_to("block_sparse", (8, 2, 3)),
    set_to("block_sparse", (8, 2, 0, 1)),
    changed("shift_cos_sin", lambda t: t[:, 1:], case="shift"),
    changed("shift_cos_sin", lambda t: t[1:], case="shift", by_value=True),
)
"""Values that each option's check must refuse."""

_LONG: dict[str, Any] = {"requests": ((300, 270), (140, 1)), "heads": 1, "kv_heads": 1, "causal": False}
LONG_MASKS = {
    "long_window_right": {**_LONG, "window_right": 130, "return_lse": True},
    "long_key_bounds": {**_LONG, "uses": ("key_bounds",), "return_lse": True},
}
"""Several tiles of queries and keys, of which a mask hides some and leaves others whole."""

_ENCODER: dict[str, Any] = {"heads": 16, "kv_heads": 16, "head_dim": 64, "requests": [(8192, 8192)] * 4}
MASK_BENCHMARKS = {
    "causal_window": {**_ENCODER, "window_left": 128},
    "two_sided_window": {**_ENCODER, "causal": False, "window_left": 64, "window_right": 64},
}
