"""Grouped-query attention over the groups of tokens that an indexer chooses, as in Qwen4."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.parts import KVCache
from kernelcat.layers.attention.standard import Attention
from kernelcat.layers.attention.weights import Checkpoint, Part
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.sparse.indexed import IndexedLayer
from kernelcat.layers.sparse.indexer import IndexedCache, Indexer

_pool = get_kernel("attention.pool_index_keys")


class IndexedAttention(IndexedLayer, Attention):
    """`Attention` in which each query attends only to the groups of tokens that its indexer chooses.

    `index_proj` gives the indexer's query heads and then its key. A group's key is the mean of its tokens' keys, normed
    like the layer's own heads, and turned by the position of the group's first token.

    Args:
        indexer: it needs a `group_size`.
        arguments: those of `Attention`, with a `rope` and a `qk_norm`, and without a hook, masks, biases or shared KV.
    """

    indexer: Indexer
    _dense_inputs = 3
    _unturned: Tensor

    def __init__(
        self, hidden_size: int, num_heads: int, *sizes: int | None, indexer: Indexer, **arguments: Any
    ) -> None:
        Attention.__init__(self, hidden_size, num_heads, *sizes, **arguments)
        self._add_indexer(indexer, None)
        dim = indexer.head_dim
        if indexer.group_size is None or not indexer.is_neox:
            raise ValueError(f"indexer: expected one with a group_size and is_neox, got {indexer}")
        if self.rope is None or (turned := self.rope.table.shape[-1]) > dim:
            raise ValueError(f"rope: expected one that turns at most the indexer's {dim} features")
        if self.qk_norm is None:
            raise ValueError("qk_norm: expected a QKNorm, whose eps and offset the indexer's norms have too")
        if self.kv_from is not None or self.kv_to is not None:
            raise ValueError("kv_from and kv_to: expected None in a layer with an indexer")
        part = Part.of("indexer.index_qk_proj", (indexer.heads + 1) * dim, hidden_size)
        self._add_projection("index_proj", [part], bias=False)
        self._add_norm_weight("index_q_norm", dim)
        self._add_norm_weight("index_k_norm", dim)
        self._unpooled_widths, self._index_norm = (dim, turned), self.qk_norm
        # RoPE turns this head into a token's cosines and sines, also under multimodal positions.
        self._add_constant("_unturned", (torch.arange(turned, device="cpu") < turned // 2).float(), persistent=False)
        self.to(self._like.device)

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        for role in "qk":
            weight = checkpoint.read(f"indexer.{role}_layernorm.weight", [self.indexer.head_dim])
            checkpoint.plan(self.get_buffer(f"index_{role}_norm"), weight.double() + self._index_norm.offset)

    def _project_inputs(self, hidden: Tensor, adapters: Tensor | None) -> tuple[Sequence[Tensor], Tensor | None]:
        qkv, gate = super()._project_inputs(hidden, adapters)
        heads, dim = self.indexer.heads, self.indexer.head_dim
        packed = self._project("index_proj", hidden, adapters).unflatten(1, (heads + 1, dim))
        return (*qkv, *packed.split([heads, 1], 1)), gate

    def _index(
        self, inputs: Sequence[Tensor], step: PagedStep, cache: IndexedCache, rope: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        (q, k), eps = inputs, self._index_norm.eps
        assert cache.unpooled is not None and cache.unpooled.v is not None
        keys, angles = cache.unpooled.k, cache.unpooled.v
        # The writer turns what it is given as keys, and stores what it is given as values unchanged.
        written = [self._unturned.to(k.dtype).expand(k.shape[0], 1, -1), k]
        q = self._store(q, written, step, KVCache(angles, keys), q_norm=self.index_q_norm, norm_eps=eps, **rope)[0]
        return q, None, None

    def _pool(self, unpooled: KVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
        assert unpooled.v is not None
        steps = {"norm_weight": self.index_k_norm, "norm_eps": self._index_norm.eps, "cos_sin": unpooled.v[:, :, 0]}
        return _pool(unpooled.k[:, :, 0], slots, self._group_size, **steps)
