"""The `AttentionBackend` that SGLang calls."""

from __future__ import annotations

from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor

from kernelcat.engines.sglang import images, latent, refuse
from kernelcat.engines.sglang.layers import RadixLayer, attention_modules, find_writers
from kernelcat.engines.sglang.pools import Pools
from kernelcat.engines.sglang.steps import Buffers, ForwardMetadata, StepShape, fill_slots, fill_tables, fill_tree
from kernelcat.engines.sizes import round_up

# Masks that a batch may carry, which only some of SGLang's own backends apply.
_OTHER_MASKS = ("bidir_blocks", "cross_attention_custom_mask", "multi_item_delimiter_indices", "ragged_verify_layout")


class KernelcatBackend(AttentionBackend):
    """Every step stores its new keys and values, and then runs `paged_attention` on the cache."""

    needs_cpu_seq_lens = False
    # SGLang must not capture the filling of a step, whose tree mask and slots are new tensors each time.
    requires_eager_metadata = True
    max_window_sub_pools = 2**31

    def __init__(self, runner: Any) -> None:
        super().__init__()
        # SGLang's wrappers and models read these three off any backend.
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self._runner, self.pools = runner, Pools(runner)
        self.forward_metadata: Any = None

        stored, config = set(self.pools.router.layer_ids()), runner.model_config
        self.layers = {
            module: RadixLayer(module, parent, runner, self.pools)
            for module, parent in attention_modules(runner.model)
            if module.layer_id in stored and not (config.is_encoder_decoder and module.attn_type.name == "ENCODER_ONLY")
        }
        find_writers(self.layers.values())
        self._has_images = images.mark_layers(runner, self.layers.values())
        self.deterministic = get_exec().deterministic.enable_deterministic_inference

        spec, verifies = get_spec(), not runner.spec_algorithm.is_none() and not runner.is_draft_worker
        self.mask_has_prefixes = runner.spec_algorithm.is_ngram()
        self.verifies_trees = verifies and (self.mask_has_prefixes or spec.speculative_eagle_topk > 1)
        self.draft_tokens = runner.decode_num_tokens_per_req() if verifies else spec.speculative_num_draft_tokens
        self._verify_mask = None
        if verifies:
            # EAGLE then writes only the trees, and no row as long as a request.
            rows = len(self.pools.req_to_token)
            mask = torch.zeros(rows * self.draft_tokens**2, dtype=torch.bool, device=runner.device)
            self._verify_mask = VerifyMask(mask, TreeMaskMode.QLEN_ONLY, rows, self.verifies_trees)

    def buffers(self, requests: int, tokens: int, keys: int | None = None) -> Buffers:
        return Buffers(self.pools, requests, tokens, keys, self._runner.model_config.is_encoder_decoder)

    def _shape(self, batch: Any) -> StepShape:
        mode, requests = batch.forward_mode, batch.batch_size
        if mode.is_decode_or_idle():
            return StepShape(requests, requests, 1)
        if mode.is_target_verify() or mode.is_draft_extend_v2():
            given = getattr(batch.spec_info, "num_tokens_per_req", 0)
            count = given if given > 0 else self.draft_tokens
            return StepShape(requests, requests * count, count, mode.is_target_verify() and self.verifies_trees)
        return StepShape(requests, len(batch.input_ids), None)

    def _fill(self, step: ForwardMetadata, batch: Any, in_capture: bool = False) -> None:
        # Only a verify step's `seq_lens` leave its new tokens out.
        fill_tables(step, self.pools, batch, added=step.max_seqlen_q * batch.forward_mode.is_target_verify())
        fill_slots(step, self.pools, batch, in_capture)
        if step.prompt:
            torch.cumsum(batch.extend_seq_lens, 0, dtype=torch.int32, out=step.cu_seqlens_q[1:])
        elif step.options and batch.spec_info is not None:
            prefix_lens = batch.seq_lens[: batch.batch_size] if self.mask_has_prefixes else None
            fill_tree(step, batch.spec_info.custom_mask, prefix_lens)
        self.forward_metadata = step

    def init_forward_metadata(self, forward_batch: Any) -> None:
        batch, mode = forward_batch, forward_batch.forward_mode
        if mode.is_idle():
            self.forward_metadata = None
            return
        for name in _OTHER_MASKS:
            if getattr(batch, name, None) is not None:
                refuse(f"a batch with {name}")
        shape, keys = self._shape(batch), None
        if mode.is_draft_extend_v2() and batch.extend_seq_lens_cpu:
            count = batch.extend_seq_lens_cpu[0]
            shape = StepShape(shape.requests, shape.requests * count, count)
        if self._runner.spec_algorithm.is_none() and batch.seq_lens_cpu is not None and shape.requests:
            keys = round_up(max(int(batch.seq_lens_cpu.max()), 2), bits=1)
        step = self.buffers(shape.requests, shape.tokens, keys).step(shape)
        self._fill(step, batch)
        if step.prompt:
            step.max_seqlen_q = int(max(batch.extend_seq_lens_cpu, default=1))
            # A request's bits must not depend on whether a neighbour's image brings the bounds in.
            if self._has_images and (self.deterministic or batch.contains_image_inputs()):
                step.key_bounds = images.bounds_of(batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._graph_buffers = self.buffers(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """For decode and speculative steps. Attention runs between the pieces of a prefill graph, on an eager step."""
        self._fill(self._graph_buffers.step(self._shape(forward_batch)), forward_batch, in_capture)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """SGLang may plan a verify step on another stream, before EAGLE has drafted the tree."""
        if self.forward_metadata is not None:
            fill_tree(self.forward_metadata, spec_info.custom_mask, None)

    @torch.compiler.disable
    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        sinks: Tensor | None = None,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        return_lse: bool = False,
        **others: Any,
    ) -> Any:
        for name, value in others.items():
            if value is not None:
                refuse(f"a model that passes {name} to its attention")
        if layer not in self.layers:
            self.layers[layer] = RadixLayer(layer, None, self._runner, self.pools)
        ours, batch, step, heads = self.layers[layer], forward_batch, self.forward_metadata, layer.tp_q_head_num
        if q_rope is not None:
            q = torch.cat([q.reshape(len(q), heads, -1), q_rope.reshape(len(q), heads, -1)], -1)
        if k is not None and k_rope is not None:
            k = torch.cat([k, k_rope.reshape(*k.shape[:2], -1)], -1)
        q = q.reshape(-1, heads, layer.qk_head_dim)

        # Between the pieces of a prefill graph, SGLang has the output's place ready.
        out = batch._attn_output
        if out is not None:
            fits = out.dtype == (layer.out_dtype or q.dtype) and out.numel() == len(q) * heads * layer.v_head_dim
            out = out.view(-1, heads, layer.v_head_dim) if fits else None

        if ours.expanded:
            assert k is not None and v is not None and not save_kv_cache, "the model stores MLA's latent itself"
            offsets, chunk = latent.expanded_offsets(batch, step), bool(batch.attn_attend_prefix_cache)
            result, lse = ours.attend_expanded(q, k, v, offsets, step, chunk, sinks=sinks, out=out)
            return (result, lse) if return_lse or batch.mha_return_lse else result.flatten(1)

        slots = step.pages[ours.pages_name].slots
        if slots is None:
            slots = batch.encoder_out_cache_loc if ours.cross else batch.out_cache_loc
        result = ours.attend(
            q, k, v, slots if save_kv_cache else None, step, sinks=sinks, out=out, return_lse=return_lse
        )
        return (result[0].flatten(1), result[1]) if return_lse else result.flatten(1)

    forward_decode = forward_extend
