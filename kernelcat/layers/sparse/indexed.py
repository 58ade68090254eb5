"""What the layers with an indexer share: their caches, the selection, and the attention over it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.call import AttentionCall
from kernelcat.layers.attention.layer import Layer
from kernelcat.layers.attention.parts import KVCache, check_part
from kernelcat.layers.handover import Handover
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.sparse.indexer import E4M3, IndexedCache, Indexer, index_pages, move_index_keys
from kernelcat.layers.sparse.trees import Paths, select_groups, tokens_of

_write_keys = get_kernel("attention.write_index_keys")
_select = get_kernel("attention.select_keys")
_sparse_attention = get_kernel("attention.sparse_attention")

_TREE_OPTIONS = ("position_offsets", "tree_mask")
_OWN_PAGE_SIZE = 64


class IndexedLayer(Layer):
    """It goes before a dense layer among a class's bases, and turns that layer's attention step into a sparse one.

    `_project_inputs` appends the indexer's inputs to the dense layer's `_dense_inputs`, and `_index` takes them.
    """

    indexer: Indexer | None
    _dense_inputs: int
    _unpooled_widths: tuple[int, int]

    def _add_indexer(self, indexer: Indexer | None, handover: Handover | None) -> None:
        check_part("indexer", indexer, Indexer)
        check_part("handover", handover, Handover)
        if indexer is None and handover is None:
            raise ValueError("indexer: expected one, or the handover of the layer whose selection this one shares")
        if self.hook is not None:
            raise ValueError("hook: expected None, since the indexer decides what this layer attends to")
        if self.parallel._exchanges or self.parallel._tokens is not None or self.parallel._keys.size > 1:
            name = type(self.parallel).__name__
            raise ValueError(f"parallel: expected TensorParallel or DataParallel with an indexer, got {name}")
        _refuse_options({**self._options, **dict.fromkeys(self._tensor_options)})
        self.indexer, self.handover = indexer, handover

    @property
    def _group_size(self) -> int:
        return (self.indexer and self.indexer.group_size) or 1

    def new_cache(
        self,
        pages: int,
        page_size: int,
        dtype: torch.dtype | None = None,
        *,
        state_slots: int | None = None,
        index_dtype: torch.dtype | None = None,
        **form: Any,
    ) -> IndexedCache:
        """As for the dense layer, with `dtype` a float type or fp8. Every rank holds all of the indexer's keys.

        Args:
            index_dtype: that of the index keys: the queries', e4m3, or uint8 for MXFP4. By default it is e4m3 if
                `dtype` is fp8, and otherwise `dtype`.
        """
        dtype = dtype or self._like.dtype
        if not dtype.is_floating_point:
            raise ValueError(f"dtype: expected a float type or fp8, since sparse attention reads no other, got {dtype}")
        dense = vars(super().new_cache(pages, page_size, dtype, **form))
        if self.indexer is None:
            return IndexedCache(**dense)
        if page_size % self._group_size:
            raise ValueError(f"page_size: expected a multiple of the group_size {self._group_size}, got {page_size}")
        index_dtype = index_dtype or (E4M3 if dtype.itemsize == 1 else dtype)
        keys = index_pages(pages, page_size // self._group_size, self.indexer.head_dim, index_dtype, self._like.device)
        unpooled = None
        if self.indexer.group_size is not None:
            plain = self._like.dtype if dtype.itemsize == 1 else dtype
            k, v = (self._like.new_empty(pages, page_size, 1, width, dtype=plain) for width in self._unpooled_widths)
            unpooled = KVCache(k, v)
        return IndexedCache(**dense, index_keys=keys, unpooled=unpooled)

    def _move_tokens(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        cache = self._checked(cache)
        # Rows of bytes would be taken for NVFP4.
        dense = replace(cache, k=cache.k.view(E4M3)) if cache.k.dtype == torch.uint8 else cache
        super()._move_tokens(dense, sources, destinations)
        if cache.index_keys is None:
            return
        if cache.unpooled is None:
            move_index_keys(cache.index_keys, sources, destinations)
        else:
            super()._move_tokens(cache.unpooled, sources, destinations)
            keys, slots = self._pool(cache.unpooled, destinations)
            _write_keys(keys, cache.index_keys, slots)

    def _checked(self, cache: KVCache) -> IndexedCache:
        """It raises before anything is written."""
        if not isinstance(cache, IndexedCache):
            raise TypeError(f"cache: expected the IndexedCache of new_cache, got {type(cache).__name__}")
        if self.indexer is not None:
            keys, pooled = cache.index_keys, self.indexer.group_size is not None
            fits = keys is not None and keys.shape[1] * self._group_size == cache._page_size()
            if not fits or pooled != (cache.unpooled is not None):
                raise ValueError("cache: expected the indexer's pages, as this layer's new_cache makes them")
        return cache

    def _own_pages(self, step: PagedStep, dtype: torch.dtype) -> tuple[PagedStep, IndexedCache]:
        """A cache for a call without one."""
        paged, pages = on_own_pages(step, self._group_size)
        return paged, self.new_cache(pages, paged.page_size, dtype)

    def _attend(
        self,
        hidden: Tensor,
        qkv: Sequence[Tensor],
        step: PagedStep,
        cache: KVCache | None,
        rope: dict[str, Any],
        options: dict[str, Any],
        may_quantize: bool,
    ) -> tuple[Any, Tensor | None]:
        _refuse_options({name: value for name, value in options.items() if name not in _TREE_OPTIONS})
        paged, cache = self._own_pages(step, qkv[0].dtype) if cache is None else (step, self._checked(cache))
        if self.indexer is not None:
            selection = self._selection(self.indexer, qkv[self._dense_inputs :], paged, cache, rope)
            if self.handover is not None:
                self.handover.give(step, selection)
        else:
            assert self.handover is not None
            selection = self.handover.take(step)
        # The selection holds only a draft's ancestors, so the attention needs no tree.
        options = {"sm_scale": options["sm_scale"], **selection}
        return super()._attend(hidden, qkv[: self._dense_inputs], paged, cache, rope, options, may_quantize=False)

    def _selection(
        self, indexer: Indexer, inputs: Sequence[Tensor], step: PagedStep, cache: IndexedCache, rope: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The lists of `sparse_attention`."""
        if rope:
            rope = rope | {"is_neox": indexer.is_neox}
        q, weights, keys = self._index(inputs, step, cache, rope)
        slots = step.slots
        if cache.unpooled is not None:
            if step.tree_mask is not None and self._group_size > 1:
                return self._selection_in_tree(indexer, q, weights, Paths.of(step), cache)
            keys, slots = self._pool(cache.unpooled, slots)
        _write_keys(keys, cache.index_keys, slots)
        batch = step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q
        groups = {"group_size": self._group_size, "as_tokens": True, "with_tail": indexer.with_tail}
        top_k = indexer.budget // self._group_size
        chosen = _select(q, weights, cache.index_keys, *batch, top_k, **groups, tree_mask=step.tree_mask)
        return {"indices": chosen, "counts": (chosen >= 0).sum(1, dtype=torch.int32)}

    def _selection_in_tree(
        self, indexer: Indexer, q: Tensor, weights: Tensor | None, paths: Paths, cache: IndexedCache
    ) -> dict[str, Tensor]:
        assert cache.unpooled is not None and cache.unpooled.v is not None and cache.index_keys is not None
        step, size, members = paths.step, self._group_size, paths.latest(self._group_size)
        # Each token gets a page with its path's last tokens. The ops report a bad entry of the tables.
        entries = (members // step.page_size).clamp(0, step.block_tables.shape[1] - 1)
        pages = step.block_tables[paths.requests[:, None], entries].clamp(0, cache.index_keys.shape[0] - 1)
        rows = members % step.page_size
        own = KVCache(cache.unpooled.k[pages, rows], cache.unpooled.v[pages, rows])
        keys, completed = self._pool(own, (paths.own_slots(size) + 1) * size - 1)
        _write_keys(keys, cache.index_keys, (step.slots // size).where((completed >= 0) & paths.is_in_place(), -1))
        top_k = indexer.budget // size
        groups = select_groups(paths, q, weights, keys, cache.index_keys, step.block_tables, size, top_k)
        positions, counts = tokens_of(groups, size), (groups >= 0).sum(1, dtype=torch.int32) * size
        if indexer.with_tail:
            tail = paths.length // size * size + torch.arange(size - 1, device=q.device)
            positions, counts = torch.cat([tail, positions], 1), counts + (size - 1)
        return {"indices": paths.places(positions), "counts": counts}

    def _run(self, call: AttentionCall) -> Any:
        step, options, k, v = call.step, dict(call.options), call.k, call.v
        if options.pop("kv_layout") == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        batch = step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q
        return _sparse_attention(call.q, k, None if k.dtype == torch.uint8 else v, *batch, **options)

    def _index(
        self, inputs: Sequence[Tensor], step: PagedStep, cache: IndexedCache, rope: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The indexer's queries and weights, and the step's new keys, or None once it has stored them as unpooled.

        Positive factors that a query's scores share are left out, since they do not change its choice.
        """
        raise NotImplementedError

    def _pool(self, unpooled: KVCache, slots: Tensor) -> tuple[Tensor, Tensor]:
        """`pool_index_keys` with this layer's steps."""
        raise NotImplementedError


def on_own_pages(step: PagedStep, group_size: int) -> tuple[PagedStep, int]:
    """The step of a call without a cache, as if it had one, and the pages that this needs.

    Each request starts a new page, at most one page later than when packed.
    """
    size, tokens, requests = math.lcm(_OWN_PAGE_SIZE, group_size), step.slots.shape[0], step.seq_lens.shape[0]
    numbers: dict[str, Any] = {"dtype": step.cu_seqlens_q.dtype, "device": step.slots.device}
    first = step.cu_seqlens_q // size + torch.arange(requests + 1, **numbers)
    tables = first[:-1, None] + torch.arange(-(-min(step.max_seqlen_q, tokens) // size), **numbers)
    slots = torch.where(step.slots >= 0, first[step.requests] * size + step.positions, -1)
    return replace(step, block_tables=tables, slots=slots, page_size=size), tokens // size + requests


def _refuse_options(options: Mapping[str, Any]) -> None:
    if names := [name for name in options if name != "sm_scale"]:
        raise ValueError(f"{', '.join(names)}: cannot be honoured in a layer with an indexer")
