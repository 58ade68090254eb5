"""Qwen's Gated DeltaNet layer, with our convolution and delta rule between vLLM's projections and its gated norm."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kernelcat.engines.vllm import kernels
from kernelcat.engines.vllm.states import KernelcatStateBackend, StateBatch


def _line_up_drafts(windows: Tensor, blocks: Tensor, length: int) -> None:
    """Append the drafts' inputs to the window in each request's first block.

    Our convolution leaves a whole window of `length` inputs in each draft's block. But when vLLM moves a state for its
    prefix cache, it cuts the window out of a longer run of inputs that it expects in the first block.
    """
    newest = windows[:, :, length - 1][blocks[:, 1:]]
    windows[:, :, length : length + newest.shape[1]][blocks[:, 0]] = newest.mT


class KernelcatDeltaNet(QwenGatedDeltaNetAttention):
    # vLLM's fused kernel for drafts would bypass `_forward_core`. A property hides what its `__init__` has stored.
    enable_fused_gdn_spec_decode: Any = property(lambda self: False)

    def get_attn_backend(self) -> type[KernelcatStateBackend]:
        return KernelcatStateBackend

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """vLLM calls this from a custom op, at which it cuts its piecewise graphs."""
        rows, steps = len(mixed_qkv), get_forward_context().attn_metadata
        if isinstance(steps, dict) and self.prefix in steps:
            step, (windows, states) = steps[self.prefix], self.kv_cache
        else:  # vLLM is measuring its memory, and has no cache yet
            step = StateBatch.idle(rows, self.vllm_config, mixed_qkv.device)
            formats = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
            windows, states = (mixed_qkv.new_empty(2, *shape, dtype=dtype) for shape, dtype in formats)
        windows, length = windows if is_conv_state_dim_first() else windows.mT, self.conv_kernel_size - 1
        batch, taps = step.arguments(rows), self.conv1d.weight[:, 0]

        convolved = kernels.causal_conv1d(
            mixed_qkv, taps, windows[:, :, :length], **batch, bias=self.conv1d.bias, activation="silu"
        )
        if step.blocks is not None:
            _line_up_drafts(windows, step.blocks, length)
        key_width = self.key_dim // self.tp_size
        q, k = convolved[:, : 2 * key_width].unflatten(1, (-1, self.head_k_dim)).chunk(2, 1)
        v = convolved[:, 2 * key_width :].unflatten(1, (-1, self.head_v_dim))
        gates = a, b, self.A_log, self.dt_bias
        kernels.gated_delta_rule(q, k, v, *gates, states, **batch, max_beta=self.beta_scale, out=core_attn_out)
