"""MLA's prompts in the expanded form. vLLM expands the new tokens and each chunk of a prefix, and merges them."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from kernelcat.engines.vllm import kernels, refusals

_NAME = "KERNELCAT"


def choose_by_default(attention_config: Any) -> None:
    """vLLM has a separate setting for the kernels of MLA's prompts. Unless the user has set it, our one flag does."""
    if _NAME not in MLAPrefillBackendEnum.__members__:
        MLAPrefillBackendEnum.register(_NAME, f"{__name__}.{KernelcatPrefill.__name__}")
    if attention_config.mla_prefill_backend is None:
        if attention_config.use_prefill_query_quantization:
            raise ValueError(refusals.line("use_prefill_query_quantization", "mla_prefill_backend FLASHINFER with it"))
        attention_config.mla_prefill_backend = MLAPrefillBackendEnum[_NAME]


class KernelcatPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(refusals.WIDEST_HEADS)

    @staticmethod
    def get_name() -> str:
        return _NAME

    def supports_out(self) -> bool:
        return True

    def warm_up(self, device: torch.device) -> None:
        dims = self.num_heads, self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim
        layer = {"v_dim": self.v_head_dim, "dtype": self.vllm_config.model_config.dtype, "sm_scale": self.scale}
        for causal in (True, False):
            kernels.warm_up_once(
                *dims, ops=["attention"], packed=True, device=device, causal=causal, return_lse=True, **layer
            )

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        """The chunks' offsets are slices of one tensor. Off a 16-byte boundary, they would compile other kernels."""
        super().prepare_metadata(prefill_metadata)
        context = prefill_metadata.chunked_context
        for chunk in context.chunks[1:] if context else ():
            chunk.query_start_loc, chunk.cu_seq_lens = chunk.query_start_loc.clone(), chunk.cu_seq_lens.clone()

    def _attend(self, qkv: tuple[Tensor, ...], queries: Any, key_offsets: Tensor, **more: Any) -> tuple[Tensor, Tensor]:
        """The LSE costs next to nothing, and always asking for it spares a set of kernels."""
        packing = {"cu_seqlens_q": queries.query_start_loc, "max_seqlen_q": int(queries.max_query_len)}
        return kernels.attention(
            *qkv, cu_seqlens_k=key_offsets, sm_scale=self.scale, return_lse=True, **packing, **more
        )

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        prompts = self._prefill_metadata
        result, lse = self._attend((q, k, v), prompts, prompts.query_start_loc, out=out, out_scale=output_scale)
        return (result, lse.T.contiguous()) if return_softmax_lse else result

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        result, lse = self._attend((q, k, v), chunk, chunk.cu_seq_lens, causal=False, out=out)
        return result, lse.T.contiguous()
