"""SGLang's KV pools: a layer's cache as pages, and how each sub-pool numbers its pages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sglang.srt.mem_cache.layout.paged_view import paged_kv_view, paged_view
from torch import Tensor

from kernelcat.engines.sglang import refuse

# By class name, since subclasses hold other formats, or more state that a write must keep up.
_KEYS_AND_VALUES = ("MHATokenToKVPool", "MHAView", "DraftMHAView")
_LATENTS = ("MLATokenToKVPool", "MLAView", "LayerMajorMLAView", "DraftMLAView")


@dataclass(frozen=True)
class SubPool:
    """The layers that share a block table. Layers with a window may have a sub-pool of their own, or several.

    Attributes:
        own_slots: whether new tokens go to other slots than the batch's `out_cache_loc`.
    """

    name: str
    own_slots: bool


class Pools:
    """A model runner's cache. Its tensors are looked up at each use, since SGLang may resize them after capture."""

    def __init__(self, runner: Any) -> None:
        self.ids, self._pool = runner.runner_ids, runner.token_to_kv_pool
        self.router, self._requests = self._pool.layer_router, runner.req_to_token_pool
        self.page_size: int = runner.page_size
        self.sub_pools: list[SubPool] = []
        for sub_pool in self.router.sub_pools():
            if sub_pool.layer_ids:
                stored = self.router.layer(sub_pool.layer_ids[0])
                if type(stored.view).__name__ not in _KEYS_AND_VALUES + _LATENTS:
                    refuse(f"a cache of the class {type(stored.view).__name__}")
                self.sub_pools.append(SubPool(sub_pool.name, not stored.owner))

    @property
    def req_to_token(self) -> Tensor:
        return self._requests.req_to_token

    def maps(self, sub_pool: SubPool) -> dict[str, Tensor]:
        """The keywords with which `fill_block_tables` turns the slots of `req_to_token` into this sub-pool's."""
        space = self.ids.space(sub_pool.name)
        if space.read_v2p is not None:
            return {"page_map": space.read_mapping()}
        return {} if space.write is None else {"slot_map": self._pool.full_to_swa_index_mapping}

    def holds_latents(self, layer_id: int) -> bool:
        return type(self.router.layer(layer_id).view).__name__ in _LATENTS

    def keys_and_values(self, layer: Any) -> tuple[Tensor, Tensor]:
        """`[pages, page size, heads, dim]`, once a load from host memory has brought the layer in."""
        keys, values = self.router.read(layer.layer_id).kv()
        return (
            paged_kv_view(keys, self.page_size, layer.tp_k_head_num, layer.qk_head_dim),
            paged_kv_view(values, self.page_size, layer.tp_v_head_num, layer.v_head_dim),
        )

    def latents(self, layer: Any) -> Tensor:
        return paged_view(self.router.read(layer.layer_id).key(), self.page_size)
