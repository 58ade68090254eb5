"""Grouped-query attention over the blocks of tokens that each KV head's indexer chooses, as in MiniMax-M3."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.standard import Attention
from kernelcat.layers.attention.weights import Checkpoint, Part, features
from kernelcat.layers.mixer import check_sizes
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.sparse.indexed import IndexedLayer
from kernelcat.layers.sparse.indexer import IndexedCache, Indexer
from kernelcat.layers.sparse.trees import Paths, tokens_of

_write_keys = get_kernel("attention.write_index_keys")
_select = get_kernel("attention.select_blocks")


class BlockIndexedAttention(IndexedLayer, Attention):
    """`Attention` in which the queries of each KV head attend only to the blocks that its index head chooses.

    `index_proj` gives an index head for each of this rank's KV heads, and then the one key that they all score. Both
    are normed and turned like the layer's own heads.

    Args:
        index_dim: the width of the index heads and their key.
        top_blocks: how many blocks of `block_size` tokens a query attends to.
        local_blocks: how many of those are always the latest, which end with the query's own.
        arguments: those of `Attention`, with a `qk_norm`, and without a hook, masks, biases or shared KV.
    """

    _dense_inputs = 3

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *sizes: int | None,
        index_dim: int,
        block_size: int,
        top_blocks: int,
        local_blocks: int = 1,
        **arguments: Any,
    ) -> None:
        Attention.__init__(self, hidden_size, num_heads, *sizes, **arguments)
        check_sizes(index_dim=index_dim, block_size=block_size, top_blocks=top_blocks)
        self._add_indexer(Indexer(self.num_kv_heads, index_dim, block_size * top_blocks), None)
        if not 0 <= local_blocks <= top_blocks:
            raise ValueError(f"local_blocks: expected 0 to the {top_blocks} top_blocks, got {local_blocks}")
        if self.rope is not None and self.rope.table.shape[-1] > index_dim:
            raise ValueError(f"rope: expected one that turns at most the indexer's {index_dim} features")
        if self.qk_norm is None:
            raise ValueError("qk_norm: expected a QKNorm, whose eps and offset the indexer's norms have too")
        if self.kv_from is not None or self.kv_to is not None:
            raise ValueError("kv_from and kv_to: expected None in a layer with an indexer")
        self.index_dim, self.block_size, self._index_norm = index_dim, block_size, self.qk_norm
        self.top_blocks, self.local_blocks = top_blocks, local_blocks
        parts = [
            Part.of("indexer.q_proj", self.num_kv_heads * index_dim, hidden_size, features(self.kv_heads, index_dim)),
            Part.of("indexer.k_proj", index_dim, hidden_size),
        ]
        self._add_projection("index_proj", parts, bias=False)
        self._add_norm_weight("index_q_norm", index_dim)
        self._add_norm_weight("index_k_norm", index_dim)

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        for role in "qk":
            weight = checkpoint.read(f"indexer.{role}_norm.weight", [self.index_dim])
            checkpoint.plan(self.get_buffer(f"index_{role}_norm"), weight.double() + self._index_norm.offset)

    def _project_inputs(self, hidden: Tensor, adapters: Tensor | None) -> tuple[Sequence[Tensor], Tensor | None]:
        qkv, gate = super()._project_inputs(hidden, adapters)
        heads = len(self.kv_heads)
        packed = self._project("index_proj", hidden, adapters).unflatten(1, (heads + 1, self.index_dim))
        return (*qkv, *packed.split([heads, 1], 1)), gate

    def _selection(
        self, indexer: Indexer, inputs: Sequence[Tensor], step: PagedStep, cache: IndexedCache, rope: dict[str, Any]
    ) -> dict[str, Any]:
        norms = {"q_norm": self.index_q_norm, "k_norm": self.index_k_norm, "norm_eps": self._index_norm.eps}
        q, (keys,) = self._store(inputs[0], inputs[1:], step, None, **norms, **rope)
        _write_keys(keys[:, 0], cache.index_keys, step.slots)
        batch = step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q
        options = {"local_blocks": self.local_blocks, "tree_mask": step.tree_mask}
        chosen = _select(q, cache.index_keys, *batch, self.block_size, self.top_blocks, **options)
        if step.tree_mask is None:
            return {"indices": chosen, "block_size": self.block_size, "counts": step.positions // self.block_size + 1}
        paths = Paths.of(step)
        return {"indices": paths.places(tokens_of(chosen, self.block_size)), "counts": paths.length[:, 0].int()}
