"""MLA over the tokens that an indexer chooses, as in DeepSeek-V3.2, GLM-5 and GLM5-next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat import get_kernel
from kernelcat.layers.attention.latent import LatentAttention
from kernelcat.layers.attention.parts import KVCache
from kernelcat.layers.attention.weights import Checkpoint, Part
from kernelcat.layers.handover import Handover
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.sparse.indexed import IndexedLayer
from kernelcat.layers.sparse.indexer import E4M3, IndexedCache, Indexer

_pool = get_kernel("attention.pool_index_keys")
_write_rows = get_kernel("attention.write_fp8_rows")

_INDEX_NORM_EPS = 1e-6
# The bytes of FlashMLA's rows, by their latent and rotary features.
_ROW_BYTES = {(512, 64): 656, (512, 0): 528}
_SAVED_AS = {
    "index_norm_weight": "indexer.k_norm.weight",
    "index_norm_bias": "indexer.k_norm.bias",
    "index_gate_weight": "indexer.index_kpool_compress_gate",
    "index_gate_bias": "indexer.index_kpool_compress_ape",
}


class IndexedLatentAttention(IndexedLayer, LatentAttention):
    """`LatentAttention` in which each query attends only to the tokens that its indexer chooses.

    The indexer's queries come from the compressed query, through `index_q_proj`. `index_k_proj` gives its key and the
    heads' weights. With a `group_size`, a group's key is a gated mean of its tokens' keys, as in GLM5-next.

    Args:
        indexer: None for a layer that shares the selection of an earlier one.
        handover: the object that those two layers have in common.
        arguments: those of `LatentAttention`, without a hook, masks or biases.
    """

    _dense_inputs = 2
    _always_absorbs = True
    index_norm_weight: Tensor
    index_norm_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        indexer: Indexer | None,
        handover: Handover | None = None,
        **arguments: Any,
    ) -> None:
        LatentAttention.__init__(self, hidden_size, num_heads, **arguments)
        self._add_indexer(indexer, handover)
        if indexer is None:
            return
        dim = indexer.head_dim
        if self.q_lora_rank is None:
            raise ValueError("q_lora_rank: expected a size, since the indexer's queries come from the compressed query")
        if self.rope is not None and (indexer.group_size is not None or self.qk_rope_head_dim > dim):
            raise ValueError(f"rope: expected None, or an indexer without groups whose {dim} features it fits into")
        self._add_projection("index_q_proj", [Part.of("indexer.wq_b", indexer.heads * dim, self.q_lora_rank)], False)
        parts = [Part.of("indexer.wk", dim, hidden_size), Part.of("indexer.weights_proj", indexer.heads, hidden_size)]
        self._add_projection("index_k_proj", parts, False)
        self._add_norm_weight("index_norm_weight", dim)
        self.register_buffer("index_norm_bias", torch.zeros_like(self.index_norm_weight))
        if indexer.group_size is not None:
            self._unpooled_widths = dim, dim
            self.index_gate_weight = nn.Parameter(self._like.new_zeros(dim, hidden_size), requires_grad=False)
            self.register_buffer("index_gate_bias", self.index_norm_weight.new_zeros(indexer.group_size, dim))

    def new_cache(
        self, pages: int, page_size: int, dtype: torch.dtype | None = None, *, fp8_rows: bool = False, **form: Any
    ) -> IndexedCache:
        """With `fp8_rows` and the `dtype` e4m3, the latents are the rows of `attention.write_fp8_rows`.

        Those carry their own scales, and keep the rotary features in bf16.
        """
        if not fp8_rows:
            return super().new_cache(pages, page_size, dtype, **form)
        row_bytes = _ROW_BYTES.get((self.kv_lora_rank, self.qk_rope_head_dim))
        if row_bytes is None or dtype != E4M3 or form.keys() - {"index_dtype", "state_slots"}:
            expected = "512 latent and 64 or no rotary features, the dtype e4m3, and neither scales nor a layout"
            raise ValueError(f"fp8_rows: expected False, or {expected}")
        cache = super().new_cache(pages, page_size, dtype, **form)
        cache = replace(cache, k=cache.k.new_empty(0), k_scale=None)  # frees the plain rows first
        return replace(cache, k=cache.k.new_empty(pages, page_size, 1, row_bytes, dtype=torch.uint8))

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        for name, saved_as in _SAVED_AS.items():
            if (target := getattr(self, name, None)) is not None:
                checkpoint.plan(target, checkpoint.read(saved_as, target.shape))

    def _further_inputs(self, hidden: Tensor, compressed: Tensor, adapters: Tensor | None) -> Sequence[Tensor]:
        if self.indexer is None:
            return ()
        heads, dim = self.indexer.heads, self.indexer.head_dim
        q = self._project("index_q_proj", compressed, adapters).unflatten(1, (heads, dim))
        k, weights = self._project("index_k_proj", hidden, adapters).split([dim, heads], 1)
        norm = self.index_norm_weight, self.index_norm_bias
        k = nn.functional.layer_norm(k.to(norm[0].dtype), (dim,), *norm, _INDEX_NORM_EPS).to(q.dtype)
        gates = [] if self.indexer.group_size is None else [nn.functional.linear(hidden, self.index_gate_weight)]
        return q, weights, *(x[:, None] for x in (k, *gates))

    def _index(
        self, inputs: Sequence[Tensor], step: PagedStep, cache: IndexedCache, rope: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        q, weights, k, *gates = inputs
        if cache.unpooled is not None:
            self._store(None, [k, *gates], step, cache.unpooled)
            return q, weights, None
        if rope:
            q, (k,) = self._store(q, [k], step, None, **rope)
        return q, weights, k[:, 0]

    def _pool(self, unpooled: KVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
        assert unpooled.v is not None
        steps = {"gates": unpooled.v[:, :, 0], "gate_bias": self.index_gate_bias}
        return _pool(unpooled.k[:, :, 0], slots, self._group_size, **steps)

    def _store(
        self, q: Tensor | None, kv: Sequence[Tensor], step: PagedStep, cache: KVCache | None, **steps: Any
    ) -> tuple[Tensor, list[Any]]:
        if cache is None or cache.k.dtype != torch.uint8:
            return super()._store(q, kv, step, cache, **steps)
        rotated, (rows,) = super()._store(q, kv, step, None, **steps)
        _write_rows(rows[:, 0], cache.k, step.slots)
        return rotated, [cache.k, None]
