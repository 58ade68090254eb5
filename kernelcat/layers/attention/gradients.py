"""A layer computes no gradients, so `backward()` through one raises rather than leave its part out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


# An op, so that `torch.compile` can trace the backward pass and still raise only when it runs.
@torch.library.custom_op("kernelcat_layers::refuse_backward", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError("kernelcat's attention layers are for inference, and compute no gradients")


_refuse.register_fake(lambda gradient: gradient.new_empty(()))


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        ctx.shapes = [source.shape for source in sources]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refused = _refuse(gradient)
        return None, *(refused.expand(shape) for shape in ctx.shapes)


def refusing_backward(out: Tensor, inputs: Iterable[object]) -> Tensor:
    """`out`, which raises in a backward pass to any of `inputs`."""
    sources = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    return _NoGradient.apply(out, *sources) if sources else out
