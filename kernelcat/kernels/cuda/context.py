"""attention.context_attention_fwd on FlashInfer."""

from __future__ import annotations

from torch import Tensor

from kernelcat.kernels.cuda.layout import expand_ranges, offsets_of
from kernelcat.kernels.cuda.paged import Keys, attend, attend_rows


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
    offsets = offsets_of(b_seq_len)
    total = int(offsets[-1])
    if not total or not o.numel():
        return
    scale = q.shape[2] ** -0.5 if sm_scale is None else sm_scale
    if bool((starts.cpu() == offsets[:-1]).all()):
        attend(q[:total], offsets, Keys(k, v, offsets), o[:total], scale=scale, causal=is_causal)
    else:
        rows = expand_ranges(starts, b_seq_len, total)
        attend_rows(q, rows, offsets, Keys(k, v, offsets, rows), o, scale=scale, causal=is_causal)
