"""The short convolution in front of a recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat import get_kernel
from kernelcat.layers.attention.buffers import PreciseBuffers
from kernelcat.layers.attention.weights import Checkpoint, Part

_causal_conv1d = get_kernel("attention.causal_conv1d")


class Convolution(nn.Module):
    """A causal convolution of each channel, followed by a SiLU.

    Its channels are the `rows` of the `parts`, end to end. Each part names one of the checkpoint's depthwise
    convolutions, whose `shape` is (channels, width). `like` gives the dtype and the device.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, parts: Sequence[Part], like: Tensor) -> None:
        super().__init__()
        channels, width = sum(len(part.rows) for part in parts), parts[0].shape[1]
        if width < 2:
            raise ValueError(f"conv_width: expected at least 2, got {width}")
        self._parts, self.state_shape = parts, (channels, width - 1)
        # Until weights are loaded, it passes each token's own input on.
        self.register_buffer("weight", like.new_zeros(channels, width))
        self.weight[:, -1] = 1
        self.register_buffer("bias", like.new_zeros(channels) if parts[0].bias else None)

    def plan(self, checkpoint: Checkpoint, parts: Sequence[Part] | None = None) -> None:
        """`parts` are for a checkpoint that holds the same channels under other names."""
        parts = parts or self._parts
        weights = [checkpoint.read(f"{p.name}.weight", (p.shape[0], 1, p.shape[1]), p.rows) for p in parts]
        checkpoint.plan(self.weight, torch.cat(weights)[:, 0])
        if self.bias is not None:
            biases = [checkpoint.read(f"{part.name}.bias", part.shape[:1], part.rows) for part in parts]
            checkpoint.plan(self.bias, torch.cat(biases))

    def forward(self, x: Tensor, states: Tensor, batch: dict[str, Any]) -> Tensor:
        return _causal_conv1d(x, self.weight, states, bias=self.bias, activation="silu", **batch)


class PreciseConvolution(Convolution, PreciseBuffers):
    """One whose weights are at least fp32, and which `to` does not round."""

    def __init__(self, parts: Sequence[Part], like: Tensor) -> None:
        super().__init__(parts, like.to(torch.promote_types(like.dtype, torch.float32)))
