"""Rotary embeddings on FlashInfer."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.guards.indices import report_outside
from kernelcat.kernels.cuda.layout import packed, readable


def _lookup(op: str, name: str, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens' rows as a packed fp32 table, and their places in it. A position outside `table` gets a row of NaN."""
    outside = report_outside(op, name, positions, len(table))
    rows = table[positions.masked_fill(outside, 0)] if len(table) else table.new_empty(len(positions), table.shape[1])
    rows = rows.float().masked_fill_(outside[:, None], torch.nan)
    return packed(rows), torch.arange(len(positions), device=table.device)


def apply_rope(
    q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, *, is_neox: bool = True, inplace: bool = False
) -> tuple[Tensor, Tensor | None]:
    import flashinfer

    def result(x: Tensor, turned: Tensor) -> Tensor:
        return x.copy_(turned) if inplace else turned.contiguous()

    if not len(q):
        return result(q, q.clone()), None if k is None else result(k, k.clone())
    table, positions = _lookup("attention.apply_rope", "positions", table, positions)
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
            *_lookup("attention.mla_quantize_and_rope_for_fp8", "pos_ids", cos_sin_cache, pos_ids),
            is_neox=bool(is_neox),
            q_nope_out=q[..., :kv_lora_rank],
            q_rope_out=q[..., kv_lora_rank:],
            k_nope_out=nope,
            k_rope_out=rope,
        )
    return q, nope, rope
