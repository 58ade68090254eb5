"""Layers whose indexer has chosen each query's keys: from what the model hands over to a call of `sparse_attention`."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.huggingface.masks import StepMask
from kernelcat.layers.huggingface.ranges import Keywords
from kernelcat.layers.huggingface.refusals import refuse
from kernelcat.layers.huggingface.visibility import unmasked

_sparse_attention = get_kernel("attention.sparse_attention")

# A dense kernel reads a key once for about so many rows of queries. A sparse one reads it again for each token.
_DENSE_ROWS = 64
# Reading so many more keys takes about as long as preparing the dense call does.
_NEGLIGIBLE_READS = 2**20


def tokens_of_blocks(module: torch.nn.Module, keys: int, keywords: dict[str, Any]) -> Tensor:
    """MiniMax-M3's `block_indices` as `indices`. Only the keys that each query may see are listed."""
    if (size := getattr(getattr(module, "config", None), "index_block_size", None)) is None:
        refuse("can apply block_indices only in the layers of MiniMax-M3", "leave them out")
    if (counts := keywords.get("token_counts")) is None:
        # The indexer of 5.17 takes positions for places in the cache, and so chooses blocks of padding.
        refuse("runs MiniMax-M3's sparse layers only in transformers 5.27 or later", "upgrade it")
    blocks = keywords["block_indices"].int()
    tokens = (blocks[..., None] * size + torch.arange(size, dtype=torch.int32, device=blocks.device)).flatten(-2)
    # The counts of real tokens end with the step's last one, and begin with a static cache's unused room.
    room = -counts[:, :1]
    is_real = counts.diff().gather(1, (torch.arange(keys, device=blocks.device) + room).clamp_max(counts.shape[1] - 2))
    own = keywords["cache_position"][:, None]
    seen = (tokens <= own) & (is_real > 0).gather(1, tokens.flatten(1).clamp(0, keys - 1).long()).view(tokens.shape)
    return tokens.masked_fill(~seen, -1)


def _mask_repeats_indices(module: torch.nn.Module) -> bool:
    """Whether the model makes its mask from the indices, which are then all that it gives to FlashAttention."""
    return hasattr(sys.modules.get(type(module).__module__), "build_attention_mask_from_topk")


def _dense_is_faster(q: Tensor, k: Tensor, listed: int) -> bool:
    """So it is for a long prompt whose heads share few keys, as in MLA once transformers has expanded the latents."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    tiles = (queries * (heads // kv_heads) + _DENSE_ROWS - 1) // _DENSE_ROWS
    return batch * kv_heads * (queries * listed - tiles * keys) > _NEGLIGIBLE_READS


def sparse_call(
    module: torch.nn.Module, mask: StepMask | Tensor | None, q: Tensor, k: Tensor, keywords: dict[str, Any]
) -> Keywords | None:
    """The lists and the causality for `q` and `k [batch, tokens, heads, dim]`, or None if a dense mask is to serve."""
    if (indices := keywords.get("indices")) is None or keywords.get("position_bias") is not None:
        return None
    (batch, queries, _, _), (_, keys, kv_heads, _) = q.shape, k.shape
    lists, causal = indices[:, None] if indices.ndim == 3 else indices, False
    if lists.ndim != 4 or lists.shape[:3] not in ((batch, 1, queries), (batch, kv_heads, queries)) or not keys:
        return None
    if mask is not None and _dense_is_faster(q, k, lists.shape[3]):
        return None
    if isinstance(mask, Tensor) and _mask_repeats_indices(module):
        pass
    elif keywords.get("cu_seq_lens_q") is not None:
        return None
    elif mask is None and keywords.get("block_indices") is None:
        rule = unmasked(module, (batch, 1, queries, keys), keywords)
        if len(rule) > 1:
            return None
        causal = rule["causal"]
    elif mask is not None:
        seen = mask.visible() if isinstance(mask, StepMask) and mask.table is None else mask
        if not isinstance(seen, Tensor) or seen.dtype != torch.bool or seen.shape != (batch, 1, queries, keys):
            return None
        listed = seen.expand(-1, lists.shape[1], -1, -1).gather(3, lists.clamp(0, keys - 1).long())
        lists = lists.masked_fill(~listed, -1)
    return {"indices": _each_once(lists, keys).transpose(1, 2).flatten(0, 1).squeeze(1), "causal": causal}


def _each_once(lists: Tensor, keys: int) -> Tensor:
    """To transformers a list is a set, and any number that is no key's is a filler."""
    ordered = lists.clamp(-1, keys).int().sort().values
    return ordered.masked_fill((ordered.diff(prepend=ordered[..., :1] - 1) == 0) | (ordered == keys), -1)


def _as_pages(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """Pages of one token, whose size thus never changes, and how many of them lie between two rows of the batch."""
    batch, keys = k.shape[:2]
    if not torch.compiler.is_compiling() and k.stride(1) and v.stride(1):
        step = k.stride(0) // k.stride(1)
        if all(x.stride(0) == step * x.stride(1) for x in (k, v)):
            pages = (batch - 1) * step + keys
            k, v = (x.as_strided((pages, 1, *x.shape[2:]), (x.stride(1), *x.stride()[1:])) for x in (k, v))
            return k, v, step
    return k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], keys


def attend_sparsely(q: Tensor, k: Tensor, v: Tensor, call: Keywords, scoring: Keywords) -> Any:
    """The results have the batch's rows end to end."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    k_pages, v_pages, step = _as_pages(k, v)
    rows = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    tables = rows[:-1, None] * step + torch.arange(keys, dtype=torch.int32, device=q.device)
    requests = tables, rows * queries, rows.new_full((batch,), keys), queries
    return _sparse_attention(q.flatten(0, 1), k_pages, v_pages, *requests, **call, **scoring)
