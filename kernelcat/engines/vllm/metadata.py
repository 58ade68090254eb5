"""A step's metadata for plain attention layers. Nothing is planned ahead, so it is mostly vLLM's own tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from kernelcat import check_indices
from kernelcat.engines.sizes import round_up
from kernelcat.engines.vllm import compat
from kernelcat.engines.vllm.bounds import KeyBounds, image_spans
from kernelcat.engines.vllm.kernels import KernelcatMetadata


def _stands_for_any_batch(common: Any, vllm_config: Any) -> bool:
    """A graph of mixed batches is replayed with other requests than it was captured with.

    One of them may have all the tokens, which vLLM's diffusion models do not state, or images, which no capture has.
    """
    graphs = vllm_config.compilation_config
    mixed = graphs.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return mixed and common.num_actual_tokens <= graphs.max_cudagraph_capture_size


def paged_batch(common: Any, vllm_config: Any, page_size: int) -> KernelcatMetadata:
    """A causal step, as views of vLLM's own buffers."""
    requests = common.num_reqs
    lengths = common.query_start_loc[: requests + 1], common.seq_lens[:requests], int(common.max_query_len)
    step = KernelcatMetadata(common.block_table_tensor[:requests], *lengths, slot_mapping=common.slot_mapping)
    if _stands_for_any_batch(common, vllm_config):
        step.max_query_len = int(common.num_actual_tokens)
    elif step.max_query_len > 1:
        # The kernels judge a batch's work by the table's width, and cut it up better when that is the real one.
        columns = -(-common.max_seq_len // page_size)
        step.block_table = step.block_table[:, : round_up(columns, bits=3)]
        step.max_query_len = round_up(step.max_query_len, bits=3)
    return step


class KernelcatBuilder(AttentionMetadataBuilder[KernelcatMetadata]):
    """Serves a group of layers with one kind of cache. Making it compiles their kernels."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compat.check_each_step()
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        masks = [layer.impl.prepare(layer, kv_cache_spec, vllm_config, device) for layer in layers]
        self._bounds = KeyBounds(masks, vllm_config, kv_cache_spec, device)
        self._local_lens = torch.zeros(vllm_config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)
        self.supports_draft_decode_metadata_update = not self._bounds.sharded

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> KernelcatMetadata:
        check_indices()  # Only one of a model's ranks hands out an output, and a replayed graph calls no op.
        common, bounds = common_attn_metadata, self._bounds
        step = paged_batch(common, self.vllm_config, self.kv_cache_spec.block_size)
        cu_seqlens_q, seq_lens, causal = step.query_start_loc, step.seq_lens, common.causal
        any_batch = _stands_for_any_batch(common, self.vllm_config)
        has_images = common.mm_req_doc_ranges is not None
        spans = image_spans(common, self.device) if has_images else None
        if spans is not None or (has_images and any_batch) or isinstance(causal, Tensor) or bounds.sharded:
            step.key_bounds = bounds.fill(cu_seqlens_q, seq_lens, common.num_actual_tokens, causal, spans)
        else:
            step.causal = causal
        if bounds.sharded:
            step.seq_lens, step.sharded = self._local_lens[: common.num_reqs].copy_(bounds.local(seq_lens)), True
        return step

    def update_draft_decode_metadata(self, metadata: KernelcatMetadata) -> None:
        """A draft's steps have only vLLM's own buffers, which vLLM advances."""
