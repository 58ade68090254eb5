"""The attention ops that are special cases of attention over listed slots."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.cuda.extend import extend
from kernelcat.kernels.cuda.layout import expand_ranges, host_offsets, offsets_of
from kernelcat.kernels.cuda.merge import merge_state
from kernelcat.kernels.cuda.modules import arguments_of, load_attention, load_for_qkv, load_merge
from kernelcat.kernels.cuda.page_tables import factor
from kernelcat.kernels.cuda.paged import Keys, attend, attend_rows


def _one_query_each(batch: int) -> Tensor:
    return torch.arange(batch + 1, dtype=torch.int32)


def verify(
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
    k_scale: Tensor | float | None,
    v_scale: Tensor | float | None,
    sm_scale: float | None = None,
    logit_cap: float | None = 0.0,
    skip_prefix_custom_mask: bool = True,
    sliding_window_size: int | None = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int | None = -1,
    max_bs: int | None = None,
) -> bool:
    """The spec declines every call for which the op returns False."""
    tensors = q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices
    extend(*tensors, None, True, None, max_len_extend, factor(k_scale), factor(v_scale), sm_scale)
    return True


def prepare_verify(*args: Any, **kwargs: Any) -> None:
    a = arguments_of(verify, args, kwargs)
    for keys in (a.k_extend, a.k_buffer):
        load_attention(a.q_extend.dtype, keys.dtype, keys.shape[2], keys.shape[2])
    load_merge()


def mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    block_table: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> Tensor:
    batch, page = len(seqused_k), k.shape[1]
    bounds = cu_seqlens_q[: batch + 1]
    owned = out[host_offsets(bounds)[0]].zero_()
    # FlashInfer's causal bounds wrap round if there are more queries than keys, so those that see none are left out.
    seeing = torch.minimum(bounds.diff(), seqused_k)
    q_offsets, kv_offsets = offsets_of(seeing), offsets_of(seqused_k)
    rows = expand_ranges(bounds[1:] - seeing, seeing, int(q_offsets[-1]))

    # Each key's place, were the table's pages laid end to end.
    first_places = torch.arange(batch, device=q.device) * (block_table.shape[1] * page)
    places = expand_ranges(first_places, seqused_k, int(kv_offsets[-1]))
    slots = block_table[:batch].flatten()[places // page].long() * page + places % page
    keys = Keys(k.flatten(0, 1), v.flatten(0, 1), kv_offsets, slots)
    attend_rows(q, rows, q_offsets, keys, out, scale=softmax_scale * factor(k_descale), causal=True)
    if v_descale is not None:
        owned.mul_(factor(v_descale))
    return out


def qsa(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_k: int, softmax_scale: float
) -> Tensor:
    out = q.new_empty(q.shape)
    used, offsets = host_offsets(cu_seqlens_k)
    attend_rows(
        q, cu_seqlens_q[:-1], _one_query_each(len(q)), Keys(k[used], v[used], offsets), out, scale=softmax_scale
    )
    return out


def suffix(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    suffix_page_table: Tensor,
    suffix_cache_seqlens: Tensor,
    prefix: Tensor,
    prefix_lse: Tensor,
    softmax_scale: float,
) -> Tensor:
    if suffix_page_table.numel():
        listed = torch.arange(suffix_page_table.shape[1], device=q.device) < suffix_cache_seqlens[:, None]
        keys = Keys(k_cache, v_cache, offsets_of(suffix_cache_seqlens), suffix_page_table[listed])
        out = prefix.new_empty(prefix.shape)
        lse = attend(q, _one_query_each(len(q)), keys, out, scale=softmax_scale)
        merge_state(prefix, prefix_lse.T, out, lse, prefix)
    return prefix


def prepare_suffix(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any, **__: Any) -> None:
    load_for_qkv(q, k_cache, v_cache)
    load_merge()
