"""A plain attention layer: of a decoder, of an encoder, or across the two."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_group, get_dcp_world_size_and_rank
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym, kNvfp4Dynamic
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from kernelcat.engines.vllm import kernels, recurrent, refusals
from kernelcat.engines.vllm.bounds import LayerMask
from kernelcat.engines.vllm.kernels import FP8_CACHES, KernelcatMetadata, LayerKernels, Options

_TRITON = "--attention-backend TRITON_ATTN"


def _quantised_output(scale: Tensor, block_scales: Tensor | None) -> Options:
    """vLLM divides an fp8 output by its scale, and multiplies an NVFP4 one."""
    if block_scales is None:
        return {"out_scale": scale.view(1)}
    return {"out_scale": scale.view(1).reciprocal(), "out_block_scales": block_scales, "out_scales_swizzled": True}


class KernelcatImpl(AttentionImpl[KernelcatMetadata]):
    can_return_lse_for_decode = supports_dcp = supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **unknown: Any,
    ) -> None:
        if use_alibi_sqrt:
            raise ValueError(refusals.line("ALiBi over the square root of the distance", _TRITON))
        if unknown:
            raise ValueError(refusals.line(f"attention layers with {', '.join(unknown)}", _TRITON))
        if alibi_slopes is not None and self.dcp_world_size > 1:
            raise ValueError(refusals.line("ALiBi with decode context parallelism", "--tensor-parallel-size alone"))
        kernels.follow_batch_invariance()
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.sinks, self.logits_soft_cap = float(scale), sinks, logits_soft_cap
        self.alibi_slopes: list[float] | Tensor | None = alibi_slopes
        self.window_left = -1 if sliding_window is None else sliding_window - 1
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        # Some layers bypass vLLM's selector, as MiMo-V2's do, or settle on their cache's format after it.
        if self._has_cache and (reason := refusals.of_cache(kv_cache_dtype, torch.get_default_dtype())):
            raise ValueError(reason)
        self._fp8 = FP8_CACHES.get(kv_cache_dtype) if self._has_cache else None
        self._write_is_compiled = False
        # As with vLLM's own backends, an e4m3 cache then meets e4m3 queries in the card's fp8 instructions.
        native_fp8 = self._fp8 == torch.float8_e4m3fn and current_platform.has_device_capability(89)
        self.supports_quant_query_input = native_fp8 and self.dcp_world_size == 1
        self._chosen_in = recurrent.config_if_chosen()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """vLLM's first call to a backend once the whole model is built."""
        if self._chosen_in is not None:
            recurrent.take_over_layers(self._chosen_in)

    def prepare(self, layer: Any, kv_cache_spec: Any, vllm_config: Any, device: torch.device) -> LayerMask:
        """Settle the layer's options and compile its kernels, now that the weights are loaded and the cache planned."""
        decoder = self.attn_type == AttentionType.DECODER
        sharded = self._has_cache and get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)[0] > 1
        # vLLM shards a draft's cache like its target's, even if it built the draft for one rank or split its KV heads.
        if sharded and (self.dcp_world_size == 1 or self.num_kv_heads > 1):
            instead = '"draft_decode_context_parallel_size": 1 in --speculative-config'
            raise ValueError(refusals.line("this draft model under decode context parallelism", instead))
        graphs = vllm_config.compilation_config
        breakable = graphs.use_breakable_cudagraph and graphs.cudagraph_mode.has_piecewise_cudagraphs()
        if vllm_config.cache_config.kv_sharing_fast_prefill and breakable:  # the logits come out wrong
            setting = "--kv-sharing-fast-prefill in breakable graphs"
            raise ValueError(refusals.line(setting, "VLLM_USE_BREAKABLE_CUDAGRAPH=0, or drop that flag"))
        if self.alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(self.alibi_slopes, dtype=torch.float32, device=device)
        images = decoder and vllm_config.model_config.is_mm_prefix_lm
        mask = LayerMask(self.window_left, layer.use_mm_prefix, layer.mm_prefix_clamp_sliding_window)
        # A shared cache holds the numbers of the layer that writes it, in that layer's scales.
        layers = vllm_config.compilation_config.static_forward_context
        self._writer = layers.get(layer.kv_sharing_target_layer_name, layer)
        all_to_all = vllm_config.parallel_config.dcp_comm_backend == "a2a"
        self._combine = dcp_a2a_lse_reduce if all_to_all else cp_lse_ag_out_rs

        options = {"sm_scale": self.scale, "logit_cap": self.logits_soft_cap or None, "alibi_slopes": self.alibi_slopes}
        options |= {"return_lse": True} if sharded else {"sinks": self.sinks}
        # A diffusion model's requests are causal in some steps and not in others.
        may_bound = images or sharded or vllm_config.diffusion_config is not None
        self._kernels = LayerKernels({name: x for name, x in options.items() if x is not None}, mask, may_bound)
        decoding = [True, False] if vllm_config.attention_config.use_non_causal else [True]
        # With a sharded cache, every step has bounds.
        causalities = [] if sharded else decoding if decoder else [False]
        self._warm_up(layer, self.dcp_world_size if sharded else 1, causalities, kv_cache_spec.block_size, device)
        return mask

    def _warm_up(self, layer: Any, ranks: int, causalities: list[bool], page_size: int, device: torch.device) -> None:
        dims = self.num_heads * ranks, self.num_kv_heads, self.head_size
        formats = {"v_dim": layer.head_size_v, "dtype": layer.dtype, "device": device}
        if self.supports_quant_query_input:
            formats |= {"dtype": self._fp8, "q_scale": layer._q_scale, "out_dtype": layer.dtype}
        if self._has_cache:
            cache = {"kv_dtype": self._fp8, "page_size": page_size, **self._scales(self._writer)}
            self._kernels.warm_up(*dims, causalities=causalities, **formats, **cache)
        else:
            kernels.warm_up_once(*dims, ops=["attention"], packed=True, **formats, **self._kernels.by_causality[False])

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        """Under context parallelism the ranks' outputs must first be added up."""
        return quant_key in (kFp8StaticTensorSym, kNvfp4Dynamic) and self.dcp_world_size == 1

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values of vLLM's `[blocks, heads, block, D + Dv]`, which has any strides."""
        typed = kv_cache.view(self._fp8) if self._fp8 else kv_cache
        keys, values = typed.split_with_sizes((self.head_size, typed.shape[3] - self.head_size), 3)
        return keys, values

    def _scales(self, writer: Any) -> Options:
        return {"k_scale": writer._k_scale, "v_scale": writer._v_scale} if self._fp8 else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache and kv_cache.numel():
            caches, scales = self._caches(kv_cache), self._scales(layer)
            with kernels.warming_up_if(not self._write_is_compiled):
                kernels.write_paged_kv(None, *caches, slot_mapping, k=key, v=value, kv_layout="HND", **scales)
            self._write_is_compiled = True

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: KernelcatMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = attn_metadata
        if step is None:  # vLLM is measuring its memory, and has no cache yet
            return output.fill_(0)
        more = self._scales(self._writer)
        if output_scale is not None:
            more |= _quantised_output(output_scale, output_block_scale)
        if query.itemsize == 1:
            more["q_scale"] = layer._q_scale
        if not self._has_cache:
            packing = {"cu_seqlens_q": step.query_start_loc, "cu_seqlens_k": step.query_start_loc}
            more |= self._kernels.by_causality[False]
            return kernels.attention(query, key, value, **packing, max_seqlen_q=step.max_query_len, out=output, **more)
        if not self._write_is_compiled:
            self._compile_write(layer, kv_cache, step)
        if step.sharded:
            return output.copy_(self._attend_across_ranks(query, kv_cache, step, more))
        return self._kernels.attend(query, *self._caches(kv_cache), step, out=output, **more)

    def _compile_write(self, layer: Any, kv_cache: Tensor, step: KernelcatMetadata) -> None:
        """Store nothing. In vLLM's start-up, cross attention gets no keys to store."""
        key, value = (kv_cache.new_zeros(2, *x.shape[1::2], dtype=layer.dtype) for x in self._caches(kv_cache))
        self.do_kv_cache_update(layer, key, value, kv_cache, step.seq_lens.new_full((2,), -1, dtype=torch.int64))

    def _attend_across_ranks(self, query: Tensor, kv_cache: Tensor, step: KernelcatMetadata, more: Options) -> Tensor:
        """Decode context parallelism: all ranks' heads attend to this rank's keys, and vLLM merges by the LSE."""
        group = get_dcp_group()
        queries = group.all_gather(query.contiguous(), dim=1)
        partial = self._kernels.attend(queries, *self._caches(kv_cache), step, **more)
        out, lse = self._combine(*partial, group, return_lse=True)
        # A sink counts once, so it joins the merged denominator.
        return out if self.sinks is None else out * torch.sigmoid(lse - self.sinks)[..., None]
