"""A step's metadata for the two caches of a sparse layer: that of its latents, and that of its index keys."""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder

from kernelcat import check_indices
from kernelcat.engines.vllm import compat
from kernelcat.engines.vllm.kernels import KernelcatMetadata
from kernelcat.engines.vllm.metadata import paged_batch


class KernelcatSparseBuilder(AttentionMetadataBuilder[KernelcatMetadata]):
    """Prompts, decodes and drafts all take the same kernels."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compat.check_each_step()

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> KernelcatMetadata:
        check_indices()  # as in `KernelcatBuilder`
        return paged_batch(common_attn_metadata, self.vllm_config, self.kv_cache_spec.block_size)

    def update_draft_decode_metadata(self, metadata: KernelcatMetadata) -> None:
        """A draft's steps have only vLLM's own buffers, which vLLM advances."""


class KernelcatIndexBackend(AttentionBackend):
    """vLLM takes an indexer's cache for a layer of its own."""

    @staticmethod
    def get_name() -> str:
        return "KERNELCAT"

    @staticmethod
    def get_builder_cls() -> type[KernelcatSparseBuilder]:
        return KernelcatSparseBuilder
