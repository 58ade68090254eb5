"""Each query's `key_bounds`, for the masks that `causal` and a window cannot express."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges, get_dcp_local_seq_lens


class LayerMask(NamedTuple):
    """What a layer adds to its bounds.

    With `image_spans`, the tokens of an image all see each other, unless `clamped` keeps the window's left edge.
    """

    window_left: int = -1
    image_spans: bool = False
    clamped: bool = False


def image_spans(common: Any, device: torch.device) -> Tensor | None:
    """The first and last position of each token's image, or -1 for text. None if the step has no image tokens."""
    spans = np.full((common.num_actual_tokens, 2), -1, np.int32)
    # The host's lengths are too large only for requests that are past their prompt, and so past their images.
    lengths = common.seq_lens_cpu_upper_bound
    found = fill_mm_prefix_query_ranges(spans, common.mm_req_doc_ranges, common.query_start_loc_cpu, lengths)
    return async_tensor_h2d(spans, device) if found else None


class KeyBounds:
    """A buffer `[tokens, 2]` for each mask of a group of layers. The buffers never move, so CUDA graphs follow them.

    Under decode context parallelism a rank stores every n-th run of a request's keys, in order. So a range of positions
    is a range of the rank's own keys too, and the bounds are given as such.
    """

    def __init__(self, masks: Iterable[LayerMask], vllm_config: Any, kv_cache_spec: Any, device: torch.device) -> None:
        scheduler = vllm_config.scheduler_config
        # A draft model may add tokens to each request of a full batch.
        most = scheduler.max_num_batched_tokens + scheduler.max_num_seqs * max_decode_query_len(vllm_config)
        self._tokens = torch.arange(most, dtype=torch.int32, device=device)
        self.buffers = {mask: torch.zeros(most, 2, dtype=torch.int32, device=device) for mask in masks}
        ranks, rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self.sharded = ranks > 1
        self._shard = ranks, rank, vllm_config.parallel_config.cp_kv_cache_interleave_size

    def local(self, positions: Tensor) -> Tensor:
        """How many of the keys before each position this rank stores."""
        return get_dcp_local_seq_lens(positions, *self._shard) if self.sharded else positions

    def fill(
        self, cu_seqlens_q: Tensor, seq_lens: Tensor, tokens: int, causal: bool | Tensor, spans: Tensor | None = None
    ) -> dict[LayerMask, Tensor]:
        """Work on the device, which alone knows the lengths while drafts are being verified.

        `seq_lens` count the keys of all ranks, and `causal` may have an entry for each request.
        """
        token, stops = self._tokens[:tokens], cu_seqlens_q[1:]
        request = torch.searchsorted(stops[:-1], token, right=True)
        length = seq_lens[request]
        position = length - stops[request] + token
        for mask, buffer in self.buffers.items():
            first, end = torch.zeros_like(position), length
            if mask.window_left >= 0:  # without causality, vLLM's windows are two-sided
                first, end = position - mask.window_left, position + (mask.window_left + 1)
            if isinstance(causal, Tensor):
                end = torch.where(causal[request.clamp(max=len(causal) - 1)] != 0, position + 1, end)
            elif causal:
                end = position + 1
            if spans is not None and mask.image_spans:
                start, last = spans.unbind(1)
                end = torch.maximum(end, last + 1)
                first = first if mask.clamped else torch.where(start >= 0, torch.minimum(first, start), first)
            bounds = torch.stack([first, end], 1).clamp_(min=0).minimum(length[:, None])
            buffer[:tokens] = self.local(bounds)
        return self.buffers
