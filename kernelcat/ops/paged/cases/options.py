"""The tensors that the cases of both attention ops share: stored numbers, and each option's argument."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Inputs
from kernelcat.ops.paged.quantised import BLOCK, BLOCK_SCALE, NVFP4, encode
from kernelcat.ops.paged.results import default_dtype

_NAN_BYTE = 0x7F
_INT8_STEP = 1 / 32


def spoil(tensor: Tensor, unused: Tensor) -> None:
    """Fill with NaN, or integers with a large value, where `unused`, which broadcasts to the tensor."""
    if tensor.itemsize == 1:
        tensor.view(torch.uint8).masked_fill_(unused.to(tensor.device), _NAN_BYTE)
    else:
        tensor.masked_fill_(unused.to(tensor.device), torch.nan)


def stored(make: Inputs, unused: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Normal values in `dtype`, spoilt where `unused`, and their block scales if that is NVFP4."""
    if dtype.is_floating_point:
        values, blocks = make.normal(*shape, dtype=dtype), None
    else:
        normal = make.normal(*shape, dtype=torch.float32, dense=True)
        values, blocks = encode(normal, dtype, _INT8_STEP if dtype == torch.int8 else None)
        values, blocks = make.place(values), None if blocks is None else make.place(blocks)
    spoil(values if blocks is None else blocks, unused)
    return values, blocks


def keys_and_values(
    make: Inputs, unused: Tensor, rows: Sequence[int], dims: tuple[int, int], dtype: torch.dtype, shared: bool
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Keys, values, and the keywords that their format needs. With `shared`, the values are a view of the keys."""
    k, k_blocks = stored(make, unused, (*rows, dims[0]), dtype)
    if shared:
        v = k[..., : dims[1] // 2 if dtype == NVFP4 else dims[1]]
        v_blocks = None if k_blocks is None else k_blocks[..., : dims[1] // BLOCK]
    else:
        v, v_blocks = stored(make, unused, (*rows, dims[1]), dtype)
    if dtype == torch.int8:
        return k, v, {"k_scale": _INT8_STEP, "v_scale": _INT8_STEP}
    return k, v, {"k_block_scales": k_blocks, "v_block_scales": v_blocks} if dtype == NVFP4 else {}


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
