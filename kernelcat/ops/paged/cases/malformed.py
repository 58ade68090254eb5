"""Bad calls of the two attention ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Malformed
from kernelcat.ops.paged.cases.options import E4M3


def _set(argument: str, value: Any, **fields: Any) -> Malformed:
    return Malformed(argument, lambda _: value, **fields)


def _changed(argument: str, change: Any, **fields: Any) -> Malformed:
    return Malformed(argument, lambda a: change(getattr(a, argument)), **fields)


def _gapped(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT


def _shared(k: str, v: str, layout: str) -> tuple[Malformed, ...]:
    return (
        _changed("q", lambda q: q.flatten(1)),
        _changed("q", Tensor.int),
        _changed("q", _gapped),
        _changed("q", lambda q: q[:, :3], blames=k),
        _changed("q", lambda q: q.to(E4M3), blames=k),
        _changed(k, Tensor.half),
        _changed(k, lambda t: t[..., :32]),
        _changed(k, _gapped),
        _changed(v, lambda t: t[1:]),
        _changed(v, lambda t: t.to(E4M3)),
        _set(layout, "nhd"),
        _changed("cu_seqlens_q", Tensor.float),
        _changed("cu_seqlens_q", lambda t: t + 1, by_value=True),
        _changed("cu_seqlens_q", lambda t: t * 2, by_value=True),
        _set("max_seqlen_q", None),
        _set("max_seqlen_q", 2, by_value=True),
        _set("causal", None),
        _set("sm_scale", float("nan")),
        _set("window_left", -2),
        _set("window_right", -2),
        _changed("key_bounds", lambda t: t[1:], case="key_bounds"),
        _changed("key_bounds", lambda t: t[:, 0], case="key_bounds"),
        _changed("key_bounds", Tensor.float, case="key_bounds"),
        _changed("qv", lambda t: t[..., 1:], case="qv"),
        _set("v_scale", 2.0, case="qv"),
        _changed("alibi_slopes", lambda t: t[1:], case="request_alibi"),
        _changed("k_scale", lambda t: t[1:], case="request_scales"),
        _set("out_scales_swizzled", True),
        _set("out_scales_swizzled", True, case="nvfp4_output", blames="out_block_scales"),
        _changed("out_block_scales", lambda t: t[:128], case="swizzled_nvfp4"),
        _set("chunk_size", None),
        _set("sink_tokens", -1),
        _set("logit_cap", -1.0),
        _set("logn_length", 1),
        _set("k_scale", 0.0),
        _changed("sinks", lambda t: t[1:], case="sinks"),
        _changed("alibi_slopes", lambda t: t[None], case="alibi"),
        _changed("v_scale", lambda t: t.repeat(2), case="int8_cache"),
        _changed("v_scale", Tensor.neg, case="int8_cache", by_value=True),
        _changed("q_scale", lambda t: t[:3], case="q_scale"),
        _changed("out_scale", lambda t: t.repeat(4), case="out_scale"),
        _changed("out", lambda t: t[1:]),
        _changed("out", lambda t: t[:1].expand_as(t)),
        _set("out_dtype", torch.int8),
        _set("out_dtype", torch.float32, blames="out"),
        _set("out_dtype", torch.uint8, case="lse", blames="out_block_scales"),
        _set("out_dtype", E4M3, case="nvfp4_output", blames="out_block_scales"),
        _changed("out_block_scales", lambda t: t[..., 1:], case="nvfp4_output"),
        _changed(k, lambda t: t.view(torch.uint8), case="e4m3_cache", blames="NVFP4"),
        _set("k_block_scales", None, case="nvfp4_cache"),
        _changed("v_block_scales", lambda t: t.view(torch.uint8), case="nvfp4_cache"),
        _changed("position_offsets", lambda t: t[1:], case="position_offsets"),
        _changed("position_offsets", lambda t: t + 1, case="position_offsets", by_value=True),
        _changed("tree_mask", Tensor.long, case="tree_mask"),
        _changed("custom_mask", Tensor.float, case="custom_mask"),
        _changed("custom_mask", lambda t: t[1:], case="custom_mask"),
        _changed("custom_mask", lambda t: t[:, :, 1:], case="custom_mask"),
        _changed("custom_mask", lambda t: t[..., 1:], case="custom_mask", by_value=True),
        _changed("relative_bias", lambda t: t[:, :2], case="relative_table"),
        _changed("relative_bias", lambda t: t[..., 1:], case="relative_table", by_value=True),
        _set("relative_max_distance", 64, blames="relative_bias"),
        _set("relative_max_distance", 0, case="relative_buckets", blames="relative_bias"),
        _set("relative_max_distance", 8, case="relative_buckets"),
        _set("block_sparse", (8, 2, 3)),
        _set("block_sparse", (8, 2, 0, 1)),
        _changed("shift_cos_sin", lambda t: t[:, 1:], case="shift"),
        _changed("shift_cos_sin", lambda t: t[1:], case="shift", by_value=True),
    )


PAGED = (
    *_shared("k_cache", "v_cache", "kv_layout"),
    _set("kv_layout", "HND", blames="k_cache"),
    _changed("block_tables", lambda t: t[1:]),
    _changed("block_tables", lambda t: t - 1000, by_value=True),
    _changed("block_tables", lambda t: t + 1000, by_value=True),
    _changed("block_tables", lambda t: t[:, :1], by_value=True, blames="seq_lens"),
    _changed("seq_lens", lambda t: t[1:]),
    _changed("seq_lens", Tensor.neg, by_value=True),
    _changed("seq_lens", lambda t: t.clamp_max(2), case="position_offsets", by_value=True, blames="position_offsets"),
    _set("cache_capacity", 4096),
    _changed("cache_capacity", lambda capacity: capacity - 1, case="cyclic"),
    _changed("cache_indirection", lambda t: t[1:], case="cache_indirection"),
    _changed("cache_indirection", lambda t: t[:, :5], case="cache_indirection", by_value=True),
    _changed("cache_indirection", lambda t: t + 1, case="cache_indirection", by_value=True),
)

PLAIN = (
    *_shared("k", "v", "layout"),
    _set("cu_seqlens_k", None),
    _changed("cu_seqlens_k", lambda t: t[1:]),
    _changed("cu_seqlens_k", lambda t: t.flip(0), by_value=True),
    _set("max_seqlen_q", 21, case="single"),
    Malformed("q_ranges", lambda a: a.cu_seqlens_q.unfold(0, 2, 1)),
    Malformed("cu_seqlens_q", lambda a: a.q_ranges[:, 1], case="padded"),
    _changed("k", lambda t: t[0], case="padded"),
    _changed("q_ranges", lambda t: t[:, 1], case="padded"),
    _changed("q_ranges", lambda t: t.flip(1), case="padded", by_value=True),
    _changed("kv_ranges", lambda t: t + 1, case="padded", by_value=True),
)
