"""What vLLM needs of a sparse MLA backend. The work is in `sparse_layer`, which replaces the layer's `forward`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl

from kernelcat.engines.vllm import refusals
from kernelcat.engines.vllm.kernels import KernelcatMetadata


class KernelcatSparseImpl(MLAAttentionImpl[KernelcatMetadata]):
    is_sparse = True
    supports_dense_mha_prefill = supports_pcp = False

    def __init__(self, num_heads: int, head_size: int, scale: float, **layer: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self._vllm_config = get_current_vllm_config()
        if self._vllm_config.attention_config.indexer_logits_dtype == "bfloat16":  # vLLM's default on sm100
            refusals.log.warning_once("kernelcat keeps the indexer's scores in float32, despite indexer_logits_dtype.")

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        # Other models need not wait for this import.
        from kernelcat.engines.vllm import sparse_layer

        layers = self._vllm_config.compilation_config.static_forward_context.values()
        [layer] = (layer for layer in layers if getattr(layer, "impl", None) is self)
        sparse_layer.take_over(layer, self._vllm_config)

    def forward_mqa(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Only a layer that we have not taken over gets here."""
        raise ValueError(refusals.line(refusals.OTHER_SPARSE_LAYERS, refusals.DEFAULT))
