"""attention.context_attention_fwd on FlashInfer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import expand_ranges
from kernelcat.kernels.cuda.modules import arguments_of, load_attention
from kernelcat.kernels.cuda.paged import Keys, attend


def context_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    max_input_len: int,
    is_causal: bool = True,
    sm_scale: float | None = None,
) -> None:
    starts = b_start_loc[: len(b_seq_len)]
    offsets = torch.nn.functional.pad(b_seq_len.cpu().cumsum(0), (1, 0)).int()
    total = int(offsets[-1])
    if not total or not o.numel():
        return
    scale = q.shape[2] ** -0.5 if sm_scale is None else sm_scale
    if bool((starts.cpu() == offsets[:-1]).all()):
        attend(q[:total], offsets, Keys(k, v, offsets), o[:total], scale=scale, causal=is_causal)
        return
    # FlashInfer's queries and outputs have no gaps between sequences.
    rows = expand_ranges(starts, b_seq_len, total)
    out = o.new_empty(total, *o.shape[1:])
    attend(q[rows], offsets, Keys(k, v, offsets, rows), out, scale=scale, causal=is_causal)
    o[rows] = out


def prepare(*args: Any, **kwargs: Any) -> None:
    a = arguments_of(context_attention, args, kwargs)
    load_attention(a.q.dtype, a.q.dtype, a.q.shape[2], a.o.shape[2])
