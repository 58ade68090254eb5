"""What one layer's queries see: the step's mask, together with whatever else the layer was given."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.guards.indices import report_offsets
from kernelcat.layers.huggingface.batching import window_of
from kernelcat.layers.huggingface.masks import StepMask
from kernelcat.layers.huggingface.ranges import Keywords, pairs, rule
from kernelcat.layers.huggingface.refusals import refuse

_PACKABLE = frozenset(
    {"causal", "window_left", "window_right", "chunk_size", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q"}
)


def layer_calls(
    module: torch.nn.Module, mask: StepMask | Tensor | None, q: Tensor, k: Tensor, keywords: dict[str, Any]
) -> list[Keywords]:
    """The calls for `q` and `k [batch, tokens, heads, dim]`. A mask overrides `is_causal` and `sliding_window`."""
    batch, queries, _, _ = q.shape
    shape = (batch, 1, queries, k.shape[1])
    bias, indices, offsets = keywords.get("position_bias"), keywords.get("indices"), keywords.get("cu_seq_lens_q")
    tables = bias is not None or indices is not None
    if mask is None and keywords.get("block_indices") is not None:
        calls = [rule(False)]  # The blocks' `indices` are causal already, also in a static cache.
    elif mask is None:
        calls = [unmasked(module, shape, keywords)]
    elif not isinstance(mask, StepMask):
        calls = [_masked(mask, shape)]
    elif mask.table is not None or mask.shape != shape or _moves_keys(mask.calls, tables, offsets is not None):
        calls = [_masked(mask.as_tensor(), shape)]
    else:
        calls = mask.calls

    if offsets is not None:
        packing = offsets.to(q.device), keywords["cu_seq_lens_k"].to(q.device)
        if not tables and all(name in _PACKABLE for name in calls[0]):
            longest = keywords.get("max_length_q")
            longest = longest if isinstance(longest, int) else batch * queries
            return [{**calls[0], "cu_seqlens_q": packing[0], "cu_seqlens_k": packing[1], "max_seqlen_q": longest}]
        if mask is None:
            refuse("cannot apply position_bias or indices to packed sequences without a mask", "pass a mask")
        if "chunk_size" in calls[0]:  # It would count from the start of the row.
            refuse("cannot cut packed sequences into chunks here", "pass neither an attention_mask nor a cache")
        start, end = _same_sequence(*packing, shape)
        calls = [_narrowed(call, start, end) for call in calls]
    if indices is not None:
        calls = _restricted(calls, _chosen(indices, shape, q.shape[2]))
    if bias is not None:
        bias = _table(bias, shape)
        calls = [{**c, "relative_bias": c["relative_bias"] + bias if "relative_bias" in c else bias} for c in calls]
    return calls


def _moves_keys(calls: list[Keywords], tables: bool, offsets: bool) -> bool:
    """Whether the calls take the keys from other places than those by which the layer's tables or offsets name them."""
    reordered = any("key_order" in call for call in calls)
    return (tables and "cu_seqlens_q" in calls[0]) or (reordered and (tables or offsets))


def _is_built_in(module: torch.nn.Module) -> bool:
    """Whether the layer is transformers' own, whose habits are known, and not a checkpoint's or a user's."""
    return type(module).__module__.startswith("transformers.")


def _is_causal(module: torch.nn.Module) -> bool:
    """Eager attention never reads a module's flag, so some of transformers' encoders have it set by mistake.

    In its own models the flag counts only in a layer that has a place in the cache. A config can always overrule it.
    """
    config = getattr(module, "config", None)
    may_decode = getattr(module, "layer_idx", None) is not None or not _is_built_in(module)
    is_allowed = getattr(config, "is_decoder", True) and getattr(config, "is_causal", True)
    return may_decode and is_allowed and getattr(module, "is_causal", False)


def is_in_tower(module: torch.nn.Module) -> bool:
    """Whether the layer belongs to one of transformers' own encoders of images or sound.

    Those pass their own offsets only to FlashAttention. Any that arrive here are the text's, handed on by the model.
    """
    if not _is_built_in(module) or _is_causal(module) or not hasattr(module, "config"):
        return False
    return not hasattr(type(module.config), "vocab_size")  # A checkpoint can give any config such an entry.


def unmasked(module: torch.nn.Module, shape: tuple[int, ...], keywords: dict[str, Any]) -> Keywords:
    causal = keywords.get("is_causal")
    if causal is None:
        causal = _is_causal(module)
    window = window_of(module) if "read_index" in keywords else keywords.get("sliding_window")
    if window and not causal:
        # transformers' own models apply a two-sided window through the mask. Without one they mean every key.
        if window < max(shape[2:]) and not _is_built_in(module):
            refuse(f"cannot tell what sliding_window={window} means with neither a mask nor causality", "pass a mask")
        window = None
    return rule(bool(causal), window)


def is_either(size: int, first: int, second: int) -> bool:
    return size == first or size == second  # Dynamo's `in` does not find a fixed size among symbolic ones.


def _table(table: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast as eager attention does, without a copy."""
    table = table[(None,) * (4 - table.ndim)]
    if table.ndim != 4 or not all(is_either(table.shape[axis], 1, shape[axis]) for axis in (0, 2, 3)):
        batch, _, queries, keys = shape
        raise ValueError(
            f"a mask or bias of shape {list(table.shape)} does not fit [{batch}, heads, {queries}, {keys}]"
        )
    return table.expand(-1, -1, *shape[2:])


def _masked(mask: Any, shape: tuple[int, ...]) -> Keywords:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask: expected a boolean or an additive floating-point tensor, got {found}")
    return {"causal": False, "custom_mask" if mask.dtype == torch.bool else "relative_bias": _table(mask, shape)}


def _restricted(calls: list[Keywords], seen: Tensor) -> list[Keywords]:
    return [{**call, "custom_mask": call["custom_mask"] & seen if "custom_mask" in call else seen} for call in calls]


def _same_sequence(q_offsets: Tensor, k_offsets: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Where the keys of each query's sequence start and end in its row. The offsets count through all rows."""
    batch, _, queries, keys = shape
    if q_offsets.shape != k_offsets.shape:
        raise ValueError(f"cu_seq_lens_k: expected the shape {list(q_offsets.shape)}, got {list(k_offsets.shape)}")
    bad = report_offsets("transformers attention", "cu_seq_lens_q", q_offsets, batch * queries)
    bad = bad | report_offsets("transformers attention", "cu_seq_lens_k", k_offsets, batch * keys)
    places = torch.arange(batch * queries, device=q_offsets.device).view(batch, queries)
    sequence = torch.bucketize(places, q_offsets.long(), right=True)
    edges = torch.cat([places.new_zeros(1), k_offsets.long(), places.new_full((1,), batch * keys)])
    row_start = places // queries * keys
    return edges[sequence] - row_start, edges[sequence + 1].masked_fill(bad, 0) - row_start


def _narrowed(call: Keywords, start: Tensor, end: Tensor) -> Keywords:
    if "kv_ranges" in call:  # Bounds count from the first live key.
        start, end = start - call["kv_ranges"][:, :1], end - call["kv_ranges"][:, :1]
    if "key_bounds" in call:
        start, end = start.maximum(call["key_bounds"][..., 0]), end.minimum(call["key_bounds"][..., 1])
    return {**call, "key_bounds": pairs(start, end)}


def _chosen(indices: Tensor, shape: tuple[int, ...], heads: int) -> Tensor:
    """A mask from each query's keys, `[batch, queries, count]` or with a head axis. Other numbers are fillers."""
    keys = shape[3]
    indices = (indices[:, None] if indices.ndim == 3 else indices).long()
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    chosen.scatter_(-1, torch.where((indices >= 0) & (indices < keys), indices, keys), True)
    if 1 < chosen.shape[1] < heads:  # A list for each KV head.
        chosen = chosen.repeat_interleave(heads // chosen.shape[1], 1)
    return _table(chosen[..., :keys], shape)
