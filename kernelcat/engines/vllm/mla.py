"""An MLA layer. vLLM absorbs the queries of decodes, which attend to the latent cache here, and expands prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len

from kernelcat import check_indices
from kernelcat.engines.vllm import compat, kernels, mla_prefill
from kernelcat.engines.vllm.bounds import KeyBounds, LayerMask
from kernelcat.engines.vllm.kernels import FP8_CACHES, KernelcatMetadata, LayerKernels, Options


@dataclass
class _Decodes(MLACommonDecodeMetadata):
    step: KernelcatMetadata


class KernelcatMLABuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    """Requests of up to `reorder_batch_threshold` new tokens are decodes. Making a builder compiles the kernels."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = supports_non_causal_multi_token_dcp = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True)
        compat.check_each_step()
        self._bounds = KeyBounds([LayerMask()], vllm_config, kv_cache_spec, device)
        self.supports_draft_decode_metadata_update = not self._bounds.sharded
        if envs.VLLM_BATCH_INVARIANT:
            # The expanded form rounds otherwise, and cuts a prefix where the batch's other prefixes leave room.
            self.reorder_batch_threshold = vllm_config.model_config.max_model_len
        elif isinstance(self._prefill_backend, mla_prefill.KernelcatPrefill):
            self._prefill_backend.warm_up(device)
        # A request's only query sees all of this rank's keys, and needs no bounds.
        may_bound = self._bounds.sharded and self.reorder_batch_threshold > 1
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            layer.impl.prepare(layer, kv_cache_spec.block_size, self.dcp_world_size, may_bound, device)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return max_decode_query_len(vllm_config)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: Any,
    ) -> _Decodes:
        step = KernelcatMetadata(block_table_tensor, query_start_loc_device, seq_lens_device, int(max_query_len))
        return _Decodes(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, step)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> MLACommonMetadata:
        check_indices()  # as in `KernelcatBuilder`
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if (decodes := metadata.decode) is not None:
            step = decodes.step
            step.causal = metadata.causal
            if not step.causal:  # a block of drafts, which vLLM's threshold does not bound
                step.max_query_len = int(metadata.max_query_len)
            elif self._bounds.sharded and self.reorder_batch_threshold > 1:
                batch = step.query_start_loc, decodes.dcp_tot_seq_lens, metadata.num_decode_tokens
                step.key_bounds = self._bounds.fill(*batch, causal=True)
        return metadata

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """A draft's steps have only vLLM's own buffers, which vLLM advances."""


class KernelcatMLAImpl(MLACommonImpl[MLACommonMetadata]):
    can_return_lse_for_decode = supports_dcp = supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        kernels.follow_batch_invariance()
        mla_prefill.choose_by_default(get_current_vllm_config().attention_config)
        # Queries keep their precision over an fp8 cache.
        self.supports_quant_query_input = False
        self._fp8 = FP8_CACHES.get(self.kv_cache_dtype)
        self._dtype = torch.get_default_dtype()
        self._write_is_compiled = False

    def prepare(self, layer: Any, page_size: int, ranks: int, may_bound: bool, device: torch.device) -> None:
        """Settle the options of decodes and compile their kernels. `ranks` share the cache, and pool their heads."""
        self._kernels = LayerKernels({"sm_scale": self.scale, "return_lse": ranks > 1}, LayerMask(), may_bound)
        causalities = [not getattr(layer, "non_causal_multi_token_decode", False)]
        cache = {"v_dim": self.kv_lora_rank, "shared_kv": True, "kv_dtype": self._fp8, "page_size": page_size}
        cache |= self._scales(layer._k_scale)
        dims = self.num_heads * ranks, 1, self.head_size
        self._kernels.warm_up(*dims, causalities=causalities, dtype=self._dtype, device=device, **cache)

    def _rows(self, kv_cache: Tensor) -> Tensor:
        """vLLM's `[blocks, block, latent + rotary]` as a cache of one head."""
        return (kv_cache.view(self._fp8) if self._fp8 else kv_cache).unsqueeze(1)

    def _scales(self, scale: Tensor) -> Options:
        return {"k_scale": scale, "v_scale": scale} if self._fp8 else {}

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """The latent and the rotary part are stored as a key and a value, so that nothing has to join them first.

        `skip_scale` says that the scale is 1, which changes nothing.
        """
        if not kv_cache.numel():
            return
        latent, rotary = self._rows(kv_cache).split_with_sizes((self.kv_lora_rank, self.qk_rope_head_dim), 3)
        parts = {"k": kv_c_normed[:, None], "kv_layout": "HND", **self._scales(k_scale)}
        with kernels.warming_up_if(not self._write_is_compiled):
            if self.qk_rope_head_dim:
                values = k_pe[:, None] if k_pe.dim() == 2 else k_pe
                kernels.write_paged_kv(None, latent, rotary, slot_mapping.flatten(), v=values, **parts)
            else:
                kernels.write_paged_kv(None, latent, None, slot_mapping.flatten(), **parts | {"v_scale": None})
        self._write_is_compiled = True

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        queries, rows = torch.cat(q, -1) if isinstance(q, tuple) else q, self._rows(kv_c_and_k_pe_cache)
        step, scales = attn_metadata.decode.step, self._scales(layer._k_scale)
        result = self._kernels.attend(queries, rows, rows[..., : self.kv_lora_rank], step, **scales)
        return result if isinstance(result, tuple) else (result, None)
