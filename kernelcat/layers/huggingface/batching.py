"""Continuous batching: transformers' paged cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.huggingface.ranges import rule
from kernelcat.layers.huggingface.refusals import refuse

_attention = get_kernel("attention.attention")
_paged_attention = get_kernel("attention.paged_attention")


def window_of(module: Any) -> int | None:
    """The window by which the cache keeps this layer's keys. Not every model passes it on as a keyword."""
    kinds = getattr(module.config, "layer_types", None)
    sliding = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if sliding else None


def write_and_attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], scoring: dict[str, Any]
) -> Any:
    """Store `k` and `v [1, tokens, heads, dim]`, and attend, where transformers leaves the cache to this function.

    Later releases update it in the model instead, and the call is then an ordinary one on packed sequences.
    """
    if keywords.get("position_bias") is not None or keywords.get("indices") is not None:
        refuse("cannot apply position_bias or indices in continuous batching", "call generate")
    cache, reads, writes = keywords["cache"], keywords["read_index"], keywords["write_index"]
    renamed = "max_length_q" in keywords  # The release that renamed these also changed what `update` takes.
    q_offsets, longest_q = keywords["cu_seq_lens_q"], keywords["max_length_q" if renamed else "max_seqlen_q"]
    k_offsets, longest_k = keywords["cu_seq_lens_k"], keywords["max_length_k" if renamed else "max_seqlen_k"]
    window = window_of(module)
    if isinstance(k_offsets, dict):
        kind = "sliding_attention" if window else "full_attention"
        k_offsets, longest_k = k_offsets[kind], longest_k[kind]
    new = k.transpose(1, 2), v.transpose(1, 2), module.layer_idx

    # Pools that are public are read in place, except under a window, whose new keys overwrite some still in sight.
    if hasattr(cache, "layer_index_to_group_indices") and not window and len(reads[0]):
        group, pool = cache.layer_index_to_group_indices[module.layer_idx]
        cache.update(*new, [slots[:0] for slots in reads], writes)
        places = k_offsets[:-1, None] + torch.arange(longest_k, device=q.device)
        slots = reads[group][places.clamp_max(len(reads[group]) - 1)]
        pages = cache.key_cache[pool][:, None], cache.value_cache[pool][:, None]
        return _paged_attention(q[0], *pages, slots, q_offsets, k_offsets.diff(), longest_q, **scoring)

    gathered = cache.update(*new, dict(keywords)) if renamed else cache.update(*new, reads, writes)
    k, v = (states if states.ndim == 3 else states[0].transpose(0, 1) for states in gathered)
    packing = {"cu_seqlens_q": q_offsets, "cu_seqlens_k": k_offsets, "max_seqlen_q": longest_q}
    return _attention(q[0], k, v, **packing, **rule(True, window), **scoring)
