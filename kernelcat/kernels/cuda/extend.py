"""attention.extend_attention_fwd on FlashInfer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import expand_ranges, gathered, host_offsets, key_value_pair, offsets_of
from kernelcat.kernels.cuda.merge import merge_pair
from kernelcat.kernels.cuda.modules import arguments_of, load_attention, load_merge
from kernelcat.kernels.cuda.paged import Keys, attend, finish

# FlashInfer adds the window to positions in 32 bits.
_WIDEST_WINDOW = 2**30


def _joined(prefix: Keys, new: Keys, window: int) -> Keys:
    """A copy of each request's last `window` cached keys followed by its new ones.

    FlashInfer measures a window from the end of a request's keys, so the two cannot be attended to separately.
    """
    assert prefix.slots is not None
    device = new.k.device
    kept, fresh = prefix.offsets.diff().clamp_max(window), new.offsets.diff()
    offsets = offsets_of(kept + fresh)

    def ranges(starts: Tensor, lengths: Tensor) -> Tensor:
        return expand_ranges(starts.to(device), lengths.to(device), int(lengths.sum()))

    slots = prefix.slots[ranges(prefix.offsets[1:] - kept, kept)]
    old_rows, new_rows = ranges(offsets[:-1], kept), ranges(offsets[:-1] + kept, fresh)
    k, v = key_value_pair(new.k, new.v, int(offsets[-1]))
    for joined, cache, tokens in ((k, prefix.k, new.k), (v, prefix.v, new.v)):
        joined[old_rows] = gathered(cache, slots).to(joined.dtype)
        joined[new_rows] = tokens
    return Keys(k, v, offsets)


def extend(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    o_extend: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    custom_mask: Tensor | None,
    is_causal: bool,
    mask_indptr: Tensor | None,
    max_len_extend: int,
    k_scale: float,
    v_scale: float,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
    sliding_window_size: int = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int = -1,
    lse_extend: Tensor | None = None,
    skip_prefix: bool = False,
    skip_extend: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    extend_seq_lens_cpu: Sequence[int] | None = None,
    identity_kv_indices: bool = False,
) -> None:
    """The spec declines masks, temperatures and score functions, and a window on a scaled cache."""
    rows, q_offsets = host_offsets(qo_indptr)
    q, out = q_extend[rows], o_extend[rows]
    if not out.numel():
        return
    listed, kv_offsets = host_offsets(kv_indptr[: len(qo_indptr)])
    prefix = Keys(k_buffer, v_buffer, kv_offsets, kv_indices[listed])
    new = Keys(k_extend[rows], v_extend[rows], q_offsets)
    has_prefix = not skip_prefix and listed.stop > listed.start
    scale = sm_scale or q.shape[2] ** -0.5
    attend_to = functools.partial(attend, q, q_offsets, cap=logit_cap)

    if sliding_window_size > 0:
        window = min(int(sliding_window_size), _WIDEST_WINDOW)
        keys = _joined(prefix, new, window) if has_prefix else new
        lse = attend_to(keys, out, scale=scale, causal=is_causal, window=window)
    elif skip_extend:
        keys = prefix if has_prefix else prefix._replace(offsets=torch.zeros_like(kv_offsets))
        lse = attend_to(keys, out, scale=scale * k_scale)
        finish(out, lse, v_scale, None)
    else:
        lse = attend_to(new, out, scale=scale, causal=is_causal)
        if has_prefix:
            cached = out.new_empty(out.shape)
            cached_lse = attend_to(prefix, cached, scale=scale * k_scale)
            finish(cached, cached_lse, v_scale, None)
            merged, lse = merge_pair(cached, cached_lse, out, lse)
            out.copy_(merged)
    finish(out, lse, 1.0, sinks)
    if lse_extend is not None:
        lse_extend[rows] = lse if sinks is None else torch.logaddexp(lse, sinks.float())


def prepare(*args: Any, **kwargs: Any) -> None:
    a = arguments_of(extend, args, kwargs)
    dtype, window = a.q_extend.dtype, bool(a.sliding_window_size > 0)
    load = functools.partial(load_attention, dim=a.q_extend.shape[2], v_dim=a.o_extend.shape[2], cap=a.logit_cap)
    if not a.skip_extend:
        load(dtype, dtype, window=window)
    if not a.skip_prefix and not window and a.kv_indices.numel():
        load(dtype, a.k_buffer.dtype)
        if not a.skip_extend:
            load_merge()
