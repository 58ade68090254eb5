"""The `score_mod` functions that ship with the catalog."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def relative_bias(
    s: tl.tensor,
    q_pos: tl.tensor,
    kv_pos: tl.tensor,
    q_row: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    aux: tl.tensor,
    aux_stride_row: tl.tensor,
    aux_stride_head: tl.tensor,
    aux_len: tl.tensor,
) -> tl.tensor:
    """With `r = q_pos - kv_pos`, add `aux[q_row, head, r]` where `0 <= r < aux_len`."""
    r = q_pos - kv_pos
    bias = tl.load(aux + q_row * aux_stride_row + head * aux_stride_head + r, valid & (r >= 0) & (r < aux_len), 0.0)
    return s + bias.to(tl.float32)


def _relative_bias_twin(s: Tensor, q_pos: Tensor, kv_pos: Tensor, q_row: Tensor, head: Tensor, aux: Tensor) -> Tensor:
    if aux.shape[-1] == 0:
        return s
    r = q_pos - kv_pos
    return s + torch.where((r >= 0) & (r < aux.shape[-1]), aux[q_row, head, r.clamp(0, aux.shape[-1] - 1)], 0).to(s)


relative_bias.torch_twin = _relative_bias_twin
