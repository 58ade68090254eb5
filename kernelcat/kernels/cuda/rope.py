"""Rotary embeddings on FlashInfer."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import is_packed, packed, readable


def _lookup(table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A packed fp32 table below 2^31 entries, and positions in it. Of any other, the rows in use are copied."""
    if table.dtype == torch.float32 and is_packed(table) and table.numel() < 2**31:
        return table, positions.contiguous()
    return packed(table[positions].float()), torch.arange(len(positions), device=table.device)


def apply_rope(
    q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, *, is_neox: bool = True, inplace: bool = False
) -> tuple[Tensor, Tensor | None]:
    import flashinfer

    def result(x: Tensor, turned: Tensor) -> Tensor:
        return x.copy_(turned) if inplace else turned.contiguous()

    if not len(q):
        return result(q, q.clone()), None if k is None else result(k, k.clone())
    table, positions = _lookup(table, positions)
    # FlashInfer always turns keys too.
    pair = readable(q), (readable(k) if k is not None else q.new_zeros(len(q), 1, q.shape[2]))
    if inplace:
        flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, *pair, q.shape[2], table, bool(is_neox))
    else:
        pair = flashinfer.apply_rope_with_cos_sin_cache(positions, *pair, q.shape[2], table, bool(is_neox))
    return result(q, pair[0]), None if k is None else result(k, pair[1])


def mla_rope_to_fp8(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    pos_ids: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    from flashinfer.rope import mla_rope_quantize_fp8

    shapes = (*q_nope.shape[:2], kv_lora_rank + qk_rope_head_dim), k_nope.shape, k_rope.shape
    q, nope, rope = (q_nope.new_empty(shape, dtype=torch.float8_e4m3fn) for shape in shapes)
    if len(q):
        mla_rope_quantize_fp8(
            *map(readable, (q_rope, k_rope, q_nope, k_nope)),
            *_lookup(cos_sin_cache, pos_ids),
            is_neox=bool(is_neox),
            q_nope_out=q[..., :kv_lora_rank],
            q_rope_out=q[..., kv_lora_rank:],
            k_nope_out=nope,
            k_rope_out=rope,
        )
    return q, nope, rope
