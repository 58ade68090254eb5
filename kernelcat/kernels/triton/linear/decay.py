"""Launchers of the three fixed-decay ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.rows import strided
from kernelcat.kernels.triton.common.tensors import vector
from kernelcat.kernels.triton.linear.decay_batch import DecayBatch, DecayDims, limits, rates_of
from kernelcat.kernels.triton.linear.decay_prefill import SEGMENT, prefill
from kernelcat.kernels.triton.linear.decay_step import step
from kernelcat.kernels.triton.linear.decay_tree import attend_tree
from kernelcat.kernels.triton.runtime.launch import cdiv

_SEGMENT: int = SEGMENT.value
_SEG_LA_ALARM = Alarm(
    "attention.seg_la_fwd",
    "cache_indices",
    "track_state_indices",
    slots="meta.s_offsets",
    rows="meta.q_offsets or meta.q_lengths",
)
_DECODE_ALARM = Alarm("attention.linear_decode_forward_triton", slots="slot_idx")


def _packed(tensor: Tensor) -> tuple[Any, ...]:
    """Of `[token, head, channel]`, or the same with a unit axis before the last."""
    strides = tensor.stride()
    return tensor, 0, strides[0], strides[1], strides[-1]


def _heads_first(tensor: Tensor) -> tuple[Any, ...]:
    row, head, token, channel = tensor.stride()
    return tensor, row, token, head, channel


def seg_la_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    decay_scales: Tensor,
    meta: Any,
    caches: Tensor | None = None,
    cache_indices: Tensor | None = None,
    track_lens: Tensor | None = None,
    track_state_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    decouple: bool = False,
) -> Tensor:
    tokens, heads, dim = q.shape
    dims = DecayDims(int(meta.batch_size), heads, dim, dim)
    # Chains cover all the rows. Other requests may lie anywhere, so no program knows which rows are left over.
    o = q.new_empty(q.shape) if caches is not None and dims.requests else q.new_zeros(q.shape)
    if dims.requests == 0:
        return o
    scale = dim**-0.5 if softmax_scale is None else float(softmax_scale)
    tensors = _packed(q), _packed(k), _packed(v), _packed(o), strided(s), rates_of(decay_scales)
    cache_rows = 0 if caches is None else caches.shape[0]
    sizes = limits(_SEG_LA_ALARM.on(q.device), dims.requests, tokens, s.shape[0], cache_rows)
    batch = DecayBatch(*tensors, vector(meta.s_offsets), sizes, resumes=vector(meta.s_scales))
    if caches is not None:
        step(batch, dims, tokens // dims.requests, scale, chain=(strided(caches), vector(cache_indices)))
        return o
    if getattr(meta, "mask", None) is not None:
        attend_tree(batch._replace(offsets=vector(meta.q_offsets)), dims, meta.mask, scale)
        return o
    batch = batch._replace(offsets=vector(meta.q_offsets), lengths=vector(meta.q_lengths))
    tracked = track_lens is not None and track_state_indices is not None
    track = (vector(track_lens), vector(track_state_indices)) if tracked else None
    # Most likely decode. Either way is right for any lengths.
    if tokens <= dims.requests:
        step(batch, dims, 0, scale, track=track)
    else:
        joints = q.new_empty((1, heads, max(tokens // _SEGMENT, 1), dim, dim), dtype=torch.float32)
        prefill(batch, dims, joints, tokens, scale, track)
    return o


def lightning_attention(
    q: Tensor, k: Tensor, v: Tensor, ed: Tensor, block_size: int = 256, kv_history: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    rows, heads, tokens, key_dim = q.shape
    value_dim = v.shape[3]
    o = q.new_empty(v.shape)
    kv = q.new_empty((rows, heads, cdiv(tokens, _SEGMENT) + 1, key_dim, value_dim), dtype=torch.float32)
    start = kv[:, :, 0].zero_() if kv_history is None else kv[:, :, 0].copy_(kv_history)
    if o.numel():
        tensors = _heads_first(q), _heads_first(k), _heads_first(v), _heads_first(o)
        batch = DecayBatch(*tensors, strided(start), rates_of(ed))
        prefill(batch, DecayDims(rows, heads, key_dim, value_dim), kv[:, :, 1:], tokens, 1.0)
    return o, kv


def _decode(q: Tensor, k: Tensor, v: Tensor, pool: Tensor, rates: Tensor, slots: Tensor, *, invariant: bool) -> Tensor:
    requests, heads, _, dim = q.shape
    o = q.new_empty((requests, heads * dim))
    tensors = _packed(q), _packed(k), _packed(v), (o, 0, heads * dim, dim, 1), strided(pool)
    sizes = limits(_DECODE_ALARM.on(q.device), requests, requests, pool.shape[0])
    step(
        DecayBatch(*tensors, rates_of(rates), vector(slots), sizes),
        DecayDims(requests, heads, dim, dim),
        1,
        1.0,
        invariant=invariant,
    )
    return o


def linear_decode_forward_triton(
    q: Tensor, k: Tensor, v: Tensor, kv_caches: Tensor, slope_rate: Tensor, slot_idx: Tensor, BLOCK_SIZE: int = 32
) -> Tensor:
    return _decode(q, k, v, kv_caches, slope_rate, slot_idx, invariant=False)


def linear_decode_invariant(
    q: Tensor, k: Tensor, v: Tensor, kv_caches: Tensor, slope_rate: Tensor, slot_idx: Tensor, BLOCK_SIZE: int = 32
) -> Tensor:
    return _decode(q, k, v, kv_caches, slope_rate, slot_idx, invariant=True)
