"""A step's metadata for recurrent layers: which states each request reads and writes.

vLLM gives a request one block for its state and one more for each draft token. A verification leaves the state after
its token `i` in block `i`, and the next step continues from that of the last accepted token.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID, mamba_get_block_table_tensor

from kernelcat import check_indices
from kernelcat.engines.vllm import compat
from kernelcat.engines.vllm.kernels import Options
from kernelcat.engines.vllm.metadata import paged_batch


@dataclass
class StateBatch:
    """A batch as the recurrent ops take it. `blocks` has each request's blocks, if vLLM may copy a draft's state."""

    state_slots: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    max_seqlen_q: int
    draft_slots: Tensor | None = None
    save_at: Tensor | None = None
    save_slots: Tensor | None = None
    blocks: Tensor | None = None

    @classmethod
    def idle(cls, rows: int, vllm_config: Any, device: torch.device) -> StateBatch:
        """A request without tokens, for which the ops compile the kernels and take the scratch of `rows` tokens."""
        zeros = torch.zeros(max(rows, 2), dtype=torch.int32, device=device)
        drafts = zeros if vllm_config.num_spec_tokens_for_verification else None
        saves = zeros[:1] if vllm_config.cache_config.enable_prefix_caching else None
        return cls(zeros[:1], zeros[:2], zeros[:1], rows, drafts, saves, saves)

    def arguments(self, rows: int) -> Options:
        return {
            "state_slots": self.state_slots,
            "cu_seqlens_q": self.cu_seqlens_q,
            "seq_lens": self.seq_lens,
            "max_seqlen_q": self.max_seqlen_q,
            "draft_slots": None if self.draft_slots is None else self.draft_slots[:rows],
            "save_at": self.save_at,
            "save_slots": self.save_slots,
        }


def _slots(blocks: Tensor) -> Tensor:
    """vLLM pads with its null block, and our ops with -1."""
    return blocks.masked_fill(blocks == NULL_BLOCK_ID, -1)


class KernelcatStateBuilder(GDNAttentionMetadataBuilder):
    """Fills buffers that never move, so CUDA graphs follow them.

    The base class matters because vLLM tells only its own kinds of builder how many drafts were accepted.
    """

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        compat.check_each_step()
        self._caches_prefixes = vllm_config.cache_config.enable_prefix_caching
        requests = vllm_config.scheduler_config.max_num_seqs
        rows = vllm_config.scheduler_config.max_num_batched_tokens + requests * max_decode_query_len(vllm_config)
        self._rows = torch.arange(rows, dtype=torch.int32, device=device)
        self._draft_slots = torch.full_like(self._rows, -1)
        self._state_slots, self._save_at, self._save_slots = (self._rows.new_full((requests,), -1) for _ in range(3))
        self._blocks = torch.zeros(requests, 1 + self.num_spec, dtype=torch.int64, device=device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> StateBatch:
        check_indices()  # as in `KernelcatBuilder`
        common, requests = common_attn_metadata, common_attn_metadata.num_reqs
        batch = paged_batch(common, self.vllm_config, self.kv_cache_spec.block_size)
        table = common.block_table_tensor[:requests], batch.seq_lens, self.kv_cache_spec
        blocks = mamba_get_block_table_tensor(*table, self._caches_prefixes, self.num_spec)[:, : 1 + self.num_spec]
        slots = _slots(blocks)
        latest = slots if num_accepted_tokens is None else slots.gather(1, num_accepted_tokens[:, None].long() - 1)
        state_slots = self._state_slots[:requests].copy_(latest[:, 0])
        step = StateBatch(state_slots, batch.query_start_loc, batch.seq_lens, batch.max_query_len)
        if self.num_spec:
            self._fill_draft_slots(slots, step.cu_seqlens_q, common.num_actual_tokens, num_decode_draft_tokens_cpu)
            step.draft_slots = self._draft_slots
        if self._caches_prefixes:
            step.save_at, step.save_slots = self._save_at[:requests], self._save_slots[:requests]
            if checkpoints := self.checkpoint_builder.build(common, list(range(requests))):
                step.save_at.copy_(checkpoints.checkpoint_offsets)
                step.save_slots.copy_(_slots(checkpoints.state_indices))
            else:
                step.save_slots.fill_(-1)
            if self.num_spec:
                step.blocks = self._blocks[:requests].copy_(blocks)
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> StateBatch:
        return self.build(0, common_attn_metadata)

    def _fill_draft_slots(self, slots: Tensor, cu_seqlens_q: Tensor, rows: int, drafts: Tensor | None) -> None:
        """A verification keeps the state after each token, and a prompt, whose `drafts` is -1, only its last.

        This works on the device, which alone knows the lengths under adaptive verification.
        """
        row, stops = self._rows[:rows], cu_seqlens_q[1:]
        request = torch.searchsorted(stops[:-1], row, right=True)
        first_kept = stops - 1
        if drafts is not None:
            first_kept = torch.where(async_tensor_h2d(drafts >= 0, self.device), cu_seqlens_q[:-1], first_kept)
        column = row - first_kept[request]
        self._draft_slots[:rows] = slots[request, column.clamp(0, self.num_spec)].masked_fill_(column < 0, -1)


class KernelcatStateBackend(GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "KERNELCAT"

    @staticmethod
    def get_builder_cls() -> type[KernelcatStateBuilder]:
        return KernelcatStateBuilder
