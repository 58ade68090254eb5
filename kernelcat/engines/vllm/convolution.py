"""The first half of every recurrent layer: finding the step's states, and the short convolution."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kernelcat.engines.vllm import kernels
from kernelcat.engines.vllm.kernels import Options
from kernelcat.engines.vllm.states import StateBatch


def _line_up_drafts(windows: Tensor, blocks: Tensor, length: int) -> None:
    """Append the drafts' inputs to the window in each request's first block.

    Our convolution leaves a whole window of `length` inputs in each draft's block. But when vLLM moves a state for its
    prefix cache, it cuts the window out of a longer run of inputs that it expects in the first block.
    """
    newest = windows[:, :, length - 1][blocks[:, 1:]]
    windows[:, :, length : length + newest.shape[1]][blocks[:, 0]] = newest.mT


def convolve(layer: Any, x: Tensor) -> tuple[Tensor, Options]:
    """Returns the convolved `x`, and the arguments that give the recurrence its states and its batch."""
    steps = get_forward_context().attn_metadata
    if isinstance(steps, dict) and layer.prefix in steps:
        step, (windows, states) = steps[layer.prefix], layer.kv_cache
    else:  # vLLM is measuring its memory, and has no cache yet
        step = StateBatch.idle(len(x), layer.vllm_config, x.device)
        formats = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        windows, states = (x.new_empty(2, *shape, dtype=dtype) for shape, dtype in formats)
    windows = windows if is_conv_state_dim_first() else windows.mT
    batch, conv, length = step.arguments(len(x)), layer.conv1d, layer.conv_kernel_size - 1
    out = kernels.causal_conv1d(x, conv.weight[:, 0], windows[..., :length], **batch, bias=conv.bias, activation="silu")
    if step.blocks is not None:
        _line_up_drafts(windows, step.blocks, length)
    return out, batch | {"states": states}
