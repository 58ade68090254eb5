"""Calls of the two attention ops with bad operands or a bad batch. Bad options are in `options`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Malformed


def set_to(argument: str, value: Any, **fields: Any) -> Malformed:
    return Malformed(argument, lambda _: value, **fields)


def changed(argument: str, change: Any, **fields: Any) -> Malformed:
    return Malformed(argument, lambda a: change(getattr(a, argument)), **fields)


def _gapped(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT


def _shared(k: str, v: str, layout: str) -> tuple[Malformed, ...]:
    return (
        changed("q", lambda q: q.flatten(1)),
        changed("q", Tensor.int),
        changed("q", _gapped),
        changed("q", lambda q: q[:, :3], blames=k),
        changed("q", lambda q: q.to(torch.float8_e4m3fn), blames=k),
        changed(k, Tensor.half),
        changed(k, lambda t: t[..., :32]),
        changed(k, _gapped),
        changed(v, lambda t: t[1:]),
        changed(v, lambda t: t.to(torch.float8_e4m3fn)),
        set_to(layout, "nhd"),
        changed("cu_seqlens_q", Tensor.float),
        changed("cu_seqlens_q", lambda t: t + 1, by_value=True),
        changed("cu_seqlens_q", lambda t: t * 2, by_value=True),
        set_to("max_seqlen_q", None),
        set_to("max_seqlen_q", 2, by_value=True),
        changed(k, lambda t: t.view(torch.uint8), case="e4m3_cache", blames="NVFP4"),
    )


PAGED = (
    *_shared("k_cache", "v_cache", "kv_layout"),
    set_to("kv_layout", "HND", blames="k_cache"),
    changed("block_tables", lambda t: t[1:]),
    changed("block_tables", lambda t: t - 1000, by_value=True),
    changed("block_tables", lambda t: t + 1000, by_value=True),
    changed("block_tables", lambda t: t[:, :1], by_value=True, blames="seq_lens"),
    changed("seq_lens", lambda t: t[1:]),
    changed("seq_lens", Tensor.neg, by_value=True),
    changed("seq_lens", lambda t: t.clamp_max(2), case="position_offsets", by_value=True, blames="position_offsets"),
    set_to("cache_capacity", 4096),
    changed("cache_capacity", lambda capacity: capacity - 1, case="cyclic"),
    changed("cache_indirection", lambda t: t[1:], case="cache_indirection"),
    changed("cache_indirection", lambda t: t[:, :5], case="cache_indirection", by_value=True),
    changed("cache_indirection", lambda t: t + 1, case="cache_indirection", by_value=True),
)

PLAIN = (
    *_shared("k", "v", "layout"),
    set_to("cu_seqlens_k", None),
    changed("cu_seqlens_k", lambda t: t[1:]),
    changed("cu_seqlens_k", lambda t: t.flip(0), by_value=True),
    set_to("max_seqlen_q", 21, case="single"),
    Malformed("q_ranges", lambda a: a.cu_seqlens_q.unfold(0, 2, 1)),
    Malformed("cu_seqlens_q", lambda a: a.q_ranges[:, 1], case="padded"),
    changed("k", lambda t: t[0], case="padded"),
    changed("q_ranges", lambda t: t[:, 1], case="padded"),
    changed("q_ranges", lambda t: t.flip(1), case="padded", by_value=True),
    changed("kv_ranges", lambda t: t + 1, case="padded", by_value=True),
)
