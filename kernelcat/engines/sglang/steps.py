"""The metadata of one forward pass, which all layers share. Nothing here waits for the GPU."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.engines.sglang.pools import Pools

fill_block_tables = get_kernel("attention.fill_block_tables")
pack_tree_mask = get_kernel("attention.pack_tree_mask")

ENCODER = "encoder tokens"


class PoolPages(NamedTuple):
    """What the layers of one sub-pool read, and where they write unless that is the batch's `out_cache_loc`."""

    block_tables: Tensor
    seq_lens: Tensor
    slots: Tensor | None


@dataclass
class ForwardMetadata:
    """The batch, as `paged_attention` takes it.

    Attributes:
        pages: by the sub-pool's name, and for cross attention under `ENCODER`.
        options: further keywords for every layer, such as a draft tree.
        prompt: whether the queries are prompt tokens, among which a model may attend both ways.
        key_bounds: if the prompts have images whose tokens see each other.
    """

    cu_seqlens_q: Tensor
    max_seqlen_q: int
    pages: dict[str, PoolPages]
    options: dict[str, Any] = field(default_factory=dict)
    prompt: bool = False
    key_bounds: Tensor | None = None


class StepShape(NamedTuple):
    """A step's requests and tokens. `per_request` counts each one's new tokens. It is None for prompts."""

    requests: int
    tokens: int
    per_request: int | None
    tree: bool = False


class Buffers:
    """Memory for steps of up to so many requests, tokens and keys. A CUDA graph finds its step here at every replay."""

    def __init__(self, pools: Pools, requests: int, tokens: int, keys: int | None, encoder: bool) -> None:
        self._device = pools.req_to_token.device
        self._steps: dict[StepShape, ForwardMetadata] = {}
        width = -(-(keys or pools.req_to_token.shape[1]) // pools.page_size)

        def pages(width: int, own_slots: bool) -> PoolPages:
            slots = self._empty(tokens, dtype=torch.int64) if own_slots else None
            return PoolPages(self._empty(requests, width), self._empty(requests), slots)

        self._pages = {pool.name: pages(width, pool.own_slots) for pool in pools.sub_pools}
        if encoder:
            self._pages[ENCODER] = pages(pools.req_to_token.shape[1], False)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def step(self, shape: StepShape) -> ForwardMetadata:
        if shape not in self._steps:
            self._steps[shape] = self._new_step(shape)
        return self._steps[shape]

    def _new_step(self, shape: StepShape) -> ForwardMetadata:
        requests, tokens, count, tree = shape
        pages = {
            name: PoolPages(tables[:requests], lengths[:requests], None if slots is None else slots[:tokens])
            for name, (tables, lengths, slots) in self._pages.items()
        }
        if count is None:
            return ForwardMetadata(self._empty(requests + 1).zero_(), tokens, pages, prompt=True)
        step = ForwardMetadata(torch.arange(0, tokens + 1, count, dtype=torch.int32, device=self._device), count, pages)
        if tree:
            step.options["tree_mask"] = self._empty(tokens, -(-count // 32)).zero_()
            step.options["position_offsets"] = self._empty(tokens).zero_()
        return step


def fill_tables(step: ForwardMetadata, pools: Pools, batch: Any, **layout: int) -> None:
    """`layout` holds those keywords of `fill_block_tables` that place tokens beyond the batch's `seq_lens`."""
    requests = batch.batch_size
    source = pools.req_to_token, batch.req_pool_indices[:requests]
    encoder_lens = batch.encoder_lens[:requests] if ENCODER in step.pages else None
    for pool in pools.sub_pools:
        tables, lengths, _ = step.pages[pool.name]
        options = {"first_columns": encoder_lens, **pools.maps(pool), **layout}
        fill_block_tables(tables, lengths, *source, batch.seq_lens[:requests], pools.page_size, **options)
    if encoder_lens is not None:
        fill_block_tables(*step.pages[ENCODER][:2], *source, encoder_lens, pools.page_size)


def fill_slots(step: ForwardMetadata, pools: Pools, batch: Any, in_capture: bool) -> None:
    """Padding tokens, and all tokens during capture, write to slot 0, which SGLang keeps for them."""
    for name, (_, _, slots) in step.pages.items():
        if slots is not None:
            given = None if in_capture else pools.ids.write_ids(batch, name)
            count = 0 if given is None else min(len(given), len(slots))
            if given is not None:
                slots[:count].copy_(given[:count])
            if count < len(slots):
                slots[count:].zero_()


def fill_tree(step: ForwardMetadata, mask: Tensor | None, prefix_lens: Tensor | None) -> None:
    """An idle rank of a data-parallel group replays the graph with no mask."""
    if mask is not None and "tree_mask" in step.options:
        pack_tree_mask(
            step.options["tree_mask"], step.options["position_offsets"], mask, step.max_seqlen_q, prefix_lens
        )
