"""The attention layer of DeepSeek-V3.2 and GLM-5, on our ops from its projections on.

vLLM's own `forward` has no place for another indexer. It also writes the caches in kernels that need sm89, and on
sm100 in a format that only DeepGEMM reads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from kernelcat.engines.vllm import compat, kernels, refusals
from kernelcat.engines.vllm.kernels import FP8_CACHES, KernelcatMetadata
from kernelcat.engines.vllm.sparse_metadata import KernelcatIndexBackend


class _Pages(NamedTuple):
    """A cache `[blocks, block, width]`, the slots of a step's tokens in it, and the batch as the ops take it."""

    cache: Tensor
    slots: Tensor
    batch: tuple[Tensor, Tensor, Tensor, int]


def _pages(name: str, rows: int, device: torch.device) -> _Pages:
    step: KernelcatMetadata | None
    step, layer, cache, slots = get_attention_context(name)
    if step is not None:
        return _Pages(cache, slots[:rows], (step.block_table, step.query_start_loc, step.seq_lens, step.max_query_len))
    # vLLM is measuring its memory, and has no cache yet. A request without tokens compiles the kernels, and takes as
    # much scratch as the longest one.
    config = layer.vllm_config
    spec = layer.get_kv_cache_config(config).spec
    cache = torch.empty(2, spec.block_size, spec.state_content_size_bytes, dtype=torch.uint8, device=device)
    zeros = torch.zeros(1, config.model_config.max_model_len // spec.block_size + 2, dtype=torch.int32, device=device)
    slots = torch.full((rows,), -1, device=device)
    return _Pages(cache.view(spec.dtype), slots, (zeros, zeros[0, :2], zeros[0, :1], rows))


def _rotate(rope: Any, positions: Tensor, q: Tensor, k: Tensor) -> None:
    kernels.apply_rope(q, k[:, None], positions, rope.cos_sin_cache, is_neox=rope.is_neox_style, inplace=True)


class KernelcatIndexCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[KernelcatIndexBackend]:
        return KernelcatIndexBackend


class KernelcatSparseAttention(DeepseekV32Attention):
    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        rows, heads, rank = len(positions), self.num_heads, self.kv_lora_rank
        projected = self._project(self.fused_qkv_a_proj, hidden_states, rows)
        low_rank_q, latent, rotary = projected.split([self.q_lora_rank, rank, self.qk_rope_head_dim], 1)
        low_rank_q = self.q_a_layernorm(low_rank_q)
        q = self.q_b_proj(low_rank_q)[0].view(rows, heads, -1)

        queries = q.new_empty(rows, heads, self.head_size)
        plain = q[..., : self.qk_nope_head_dim]
        torch.bmm(plain.transpose(0, 1), self.W_UK_T, out=queries[..., :rank].transpose(0, 1))
        queries[..., rank:] = q[..., self.qk_nope_head_dim :]
        keys = torch.cat([self.kv_a_layernorm(latent), rotary], 1)
        with kernels.warming_up_at_start(self, "rotary_emb"):
            _rotate(self.rotary_emb, positions, queries[..., rank:], keys[:, rank:])

        # A layer without an indexer takes the selection of an earlier layer, and `skip_topk` that of an earlier draft.
        index: tuple[Tensor, ...] = ()
        if (indexer := self.indexer) is not None and not self.skip_topk:
            both = self._project(indexer.wk_weights_proj, hidden_states, rows)
            index_q = indexer.wq_b(low_rank_q)[0].view(rows, indexer.n_head, -1)
            index_k = indexer.k_norm(both[:, : indexer.head_dim])
            with kernels.warming_up_at_start(self, "indexer_rope_emb"):
                _rotate(self.indexer_rope_emb, positions, index_q, index_k)
            # The model's constant factors on the weights change no ranking.
            index = index_q, index_k, both[:, indexer.head_dim :]

        latents, values = q.new_empty(rows, heads, rank), q.new_empty(rows, heads, self.v_head_dim)
        self._attend(self.layer_name, queries, keys, latents, *index)
        torch.bmm(latents.transpose(0, 1), self.W_UV, out=values.transpose(0, 1))
        return self.o_proj(values.flatten(1))[0]

    def _project(self, linear: Any, hidden_states: Tensor, rows: int) -> Tensor:
        """Under sequence parallelism a rank has only its share of the rows, which for a single token is also one."""
        projected = linear(hidden_states)[0]
        return sp_all_gather(projected)[:rows] if self.sequence_parallel_moe or len(projected) < rows else projected

    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _attend(self, layer_name: str, queries: Tensor, keys: Tensor, out: Tensor, *index: Tensor) -> None:
        """All that depends on the step's requests, and so stays outside piecewise graphs."""
        chosen = self.topk_indices_buffer[: len(queries)]
        if index:
            self._select(chosen, *index)
        self._attend_to(chosen, layer_name, queries, keys, out)

    @kernels.warmed_up_at_start
    def _attend_to(self, chosen: Tensor, layer_name: str, queries: Tensor, keys: Tensor, out: Tensor) -> None:
        cache, slots, batch = _pages(layer_name, len(keys), keys.device)
        fp8 = FP8_CACHES.get(self.kv_cache_dtype)
        cache = (cache.view(fp8) if fp8 else cache)[:, :, None]
        scales = {"k_scale": self._k_scale, "v_scale": self._k_scale} if fp8 else {}
        if self.kv_cache_dtype == "fp8_ds_mla":
            kernels.write_fp8_rows(keys[: len(slots)], cache, slots)
            values = None
        else:
            kernels.write_paged_kv(None, cache, None, slots, k=keys[:, None], k_scale=scales.get("k_scale"))
            values = cache[..., : self.kv_lora_rank]
        kernels.sparse_attention(queries, cache, values, *batch, chosen, sm_scale=self.scale, out=out, **scales)

    @kernels.warmed_up_at_start
    def _select(self, out: Tensor, q: Tensor, k: Tensor, weights: Tensor) -> None:
        cache, slots, batch = _pages(self.indexer.k_cache.prefix, len(k), k.device)
        kernels.write_index_keys(k[: len(slots)], cache, slots, power_of_two_scales=True)
        kernels.select_keys(q, weights, cache, *batch, top_k=self.indexer.topk_tokens, out=out)


def take_over(layer: Any, vllm_config: Any) -> None:
    if type(layer) not in (DeepseekV32Attention, KernelcatSparseAttention):  # the latter if weights are loaded again
        raise ValueError(refusals.line(refusals.OTHER_SPARSE_LAYERS, refusals.DEFAULT))
    compat.take_over(layer, KernelcatSparseAttention, vllm_config)
    if layer.indexer is not None:
        compat.take_over(layer.indexer.k_cache, KernelcatIndexCache, vllm_config)
