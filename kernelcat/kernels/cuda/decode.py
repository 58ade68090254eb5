"""attention.decode_attention_fwd on FlashInfer's tensor-core kernels, which take any GQA group."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import host_offsets
from kernelcat.kernels.cuda.mla import LATENT, ROTARY, attend_latent, load_mla
from kernelcat.kernels.cuda.modules import arguments_of, load_attention
from kernelcat.kernels.cuda.paged import Keys, attend, finish


def _is_latent(q: Tensor) -> bool:
    """The spec for this width also demands `has_mla`, one KV head and no cap."""
    return q.shape[2] == LATENT + ROTARY


def decode(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale: float,
    k_scale: float,
    v_scale: float,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    enable_lean: bool | None = None,
    lean_Mp: Tensor | None = None,
    lean_Lp: Tensor | None = None,
    lean_Op: Tensor | None = None,
    lean_locks: Tensor | None = None,
) -> None:
    """The specs decline temperatures and score functions. FlashInfer chooses its own splits."""
    if not o.numel():
        return
    batch = len(q)
    listed, offsets = host_offsets(kv_indptr[: batch + 1])
    keys = Keys(k_buffer, v_buffer, offsets, kv_indices[listed])
    if _is_latent(q):
        lse = attend_latent(q, keys, o, scale=sm_scale * k_scale)
    else:
        lse = attend(q, torch.arange(batch + 1, dtype=torch.int32), keys, o, scale=sm_scale * k_scale, cap=logit_cap)
    finish(o, lse, v_scale, sinks)
    attn_lse[:batch, : q.shape[1], 0] = lse


@functools.wraps(decode)
def decode_latent(q: Tensor, k_buffer: Tensor, v_buffer: Tensor, *args: Any, **kwargs: Any) -> None:
    """The MLA kernel reads the values out of the keys. Selection cannot see whether the two share an address."""
    if (v_buffer.data_ptr(), v_buffer.stride(0)) != (k_buffer.data_ptr(), k_buffer.stride(0)):
        raise ValueError(
            f"attention.decode_attention_fwd: v_buffer: expected k_buffer[..., :{LATENT}], since has_mla is set, "
            "got other memory"
        )
    decode(q, k_buffer, v_buffer, *args, **kwargs)


def prepare(*args: Any, **kwargs: Any) -> None:
    a = arguments_of(decode, args, kwargs)
    if _is_latent(a.q):
        load_mla(a.q.dtype, a.q.device)
    else:
        load_attention(a.q.dtype, a.k_buffer.dtype, a.q.shape[2], a.o.shape[2], cap=a.logit_cap)
