"""RMS norm on FlashInfer."""

from __future__ import annotations

from torch import Tensor

from kernelcat.kernels.cuda.layout import packed


def rms_normalize(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    # The CUDA module itself: `flashinfer.rmsnorm` prefers a kernel that needs a further package and its own build.
    from flashinfer.norm import get_norm_module

    if x.numel() == 0:
        return x
    rows = packed(x).view(-1, x.shape[-1])
    normalised = rows.new_empty(rows.shape)
    weight = x.new_ones(x.shape[-1]) if weight is None else packed(weight)
    get_norm_module().rmsnorm(normalised, rows, weight, float(eps), False)
    return x.copy_(normalised.view(x.shape))
