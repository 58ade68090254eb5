"""Qwen's Gated DeltaNet layer, with our convolution and delta rule between vLLM's projections and its gated norm."""

from __future__ import annotations

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from kernelcat.engines.vllm import kernels
from kernelcat.engines.vllm.convolution import convolve
from kernelcat.engines.vllm.states import KernelcatStateBackend


class KernelcatDeltaNet(QwenGatedDeltaNetAttention):
    @property
    def enable_fused_gdn_spec_decode(self) -> bool:
        """vLLM's fused kernel for drafts would bypass `_forward_core`. A property hides what `__init__` has stored."""
        return False

    def get_attn_backend(self) -> type[KernelcatStateBackend]:
        return KernelcatStateBackend

    @kernels.warmed_up_at_start
    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """vLLM calls this from a custom op, at which it cuts its piecewise graphs."""
        convolved, batch = convolve(self, mixed_qkv)
        values_start = 2 * self.key_dim // self.tp_size
        q, k = convolved[:, :values_start].unflatten(1, (-1, self.head_k_dim)).chunk(2, 1)
        v = convolved[:, values_start:].unflatten(1, (-1, self.head_v_dim))
        gates = a, b, self.A_log, self.dt_bias
        kernels.gated_delta_rule(q, k, v, *gates, **batch, max_beta=self.beta_scale, out=core_attn_out)
