"""The plug-in's kernels. Each launcher has the signature of its op, and gets only the calls that its spec allows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _output_gate(x: tl.tensor, gate: tl.tensor, out: tl.tensor, count: tl.int64, SWISH: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    g = tl.load(gate + i, i < count).to(tl.float32)
    factor = tl.sigmoid(g)
    if SWISH:
        factor *= g
    tl.store(out + i, tl.load(x + i, i < count).to(tl.float32) * factor, i < count)


def output_gate(x: Tensor, gate: Tensor, swish: bool = False) -> Tensor:
    out = torch.empty_like(x)
    with torch.cuda.device_of(x):
        _output_gate[(triton.cdiv(x.numel(), 1024),)](x, gate, out, x.numel(), SWISH=bool(swish))
    return out


@triton.jit
def _rms_normalize(x: tl.tensor, width: int, eps: float, BLOCK: tl.constexpr) -> None:
    lanes = tl.arange(0, BLOCK)
    row = x + tl.program_id(0).to(tl.int64) * width + lanes
    values = tl.load(row, lanes < width, 0).to(tl.float32)
    tl.store(row, values * tl.rsqrt(tl.sum(values * values) / width + eps), lanes < width)


def rms_normalize(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    width = x.shape[-1]
    with torch.cuda.device_of(x):
        _rms_normalize[(x.numel() // width,)](x, width, float(eps), BLOCK=triton.next_power_of_2(width))
    return x
