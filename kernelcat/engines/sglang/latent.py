"""MLA: which of its two forms a step takes, and where the expanded form's keys lie."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.engines.sglang import NAME, refuse
from kernelcat.engines.sglang.layers import checkpoint_scale
from kernelcat.engines.sglang.steps import ForwardMetadata


def register_forms() -> None:
    """Choose as for FlashAttention 3: expanded for new prompts and after long prefixes, and otherwise absorbed."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    usual = AttentionBackendRegistry.get_handler("fa3")

    def choose(attention: Any, batch: Any) -> Any:
        # The expanded form stores and reads the latent without its scale, and its chunks lose the keys' positions.
        absorbed = attention.attn_mqa
        if checkpoint_scale(absorbed, "k_scale") != 1 or absorbed.sliding_window_size >= 0:
            return AttnForwardMethod.MLA
        return usual(attention, batch)

    AttentionBackendRegistry.register(NAME, choose)


def expanded_offsets(batch: Any, step: ForwardMetadata) -> Tensor:
    """The `cu_seqlens_k` of expanded keys: of a chunk of the prefixes, of whole requests, or of the new tokens."""
    if batch.attn_attend_prefix_cache:
        # A row of a table may start off a 16-byte boundary, for which the kernel would be compiled again.
        return batch.prefix_chunk_cu_seq_lens[batch.prefix_chunk_idx].clone()
    if batch.mha_one_shot:
        return torch.nn.functional.pad(batch.seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
    if batch.attn_attend_prefix_cache is None and any(batch.extend_prefix_lens_cpu):
        refuse("an expanded MLA prefill that leaves its cached prefix to the backend")
    return step.cu_seqlens_q
