"""One rank's partial outputs and LSEs into the send buffers of an all-to-all exchange."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.rows import in_units, load_columns, store_columns, tile_rows
from kernelcat.kernels.triton.runtime.launch import cdiv, launch, next_power_of_2

_TILE_BYTES = 4096
_WARPS = 4
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit(
    do_not_specialize=[
        *("out_token", "out_head", "dst_rank", "dst_token", "dst_head"),
        *("lse_token", "lse_head", "dst_lse_rank", "dst_lse_token", "dst_lse_head", "tokens"),
    ],
    do_not_specialize_on_alignment=["lse", "dst_lse"],
)
def _pack(
    out: tl.tensor,
    OUT_UNIT: tl.constexpr,
    out_token: tl.tensor,
    out_head: tl.tensor,
    dst: tl.tensor,
    DST_UNIT: tl.constexpr,
    dst_rank: tl.tensor,
    dst_token: tl.tensor,
    dst_head: tl.tensor,
    lse: tl.tensor,
    lse_token: tl.tensor,
    lse_head: tl.tensor,
    dst_lse: tl.tensor,
    dst_lse_rank: tl.tensor,
    dst_lse_token: tl.tensor,
    dst_lse_head: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, head, live = tile_rows(tl.program_id(0), tokens, HEADS, ROWS)
    rank, local = head // GROUP, head % GROUP
    row_lse = tl.load(lse + token * lse_token + head * lse_head, live)
    source = out + ((token * out_token + head * out_head) * OUT_UNIT)[:, None]
    target = dst + ((rank * dst_rank + token * dst_token + local * dst_head) * DST_UNIT)[:, None]
    for first in range(0, WORDS, WIDTH):
        words = load_columns((source, 1, live[:, None]), first, WORDS, WIDTH)
        store_columns((target, 1, live[:, None]), first, WORDS, words)
    tl.store(dst_lse + rank * dst_lse_rank + token * dst_lse_token + local * dst_lse_head, row_lse, live)


def _as_words(out: Tensor, dst: Tensor) -> tuple[Tensor, Tensor]:
    """Both as integers, which copy bit for bit: 4 bytes wide if every row allows it, or else as wide as they do."""
    size = out.element_size()
    starts = (out.storage_offset(), dst.storage_offset(), out.data_ptr() // size, dst.data_ptr() // size)
    word = _WORDS[size * math.gcd(max(4 // size, 1), out.shape[2], *starts, *out.stride()[:2], *dst.stride()[:3])]
    return out.view(word), dst.view(word)


def pack_send(cp_attn_out: Tensor, cp_attn_lse: Tensor, dst_o: Tensor, dst_lse: Tensor) -> None:
    tokens, heads = cp_attn_lse.shape
    if 0 in (tokens, heads):
        return
    out, dst = _as_words(cp_attn_out, dst_o)
    words, tile = out.shape[2], _TILE_BYTES // out.element_size()
    width = min(next_power_of_2(words), tile)
    rows = min(tile // width, 128)
    launch(
        _pack,
        (cdiv(tokens * heads, rows),),
        out.device,
        out,
        *in_units(*out.stride()[:2]),
        dst,
        *in_units(*dst.stride()[:3]),
        cp_attn_lse,
        *cp_attn_lse.stride(),
        dst_lse,
        *dst_lse.stride(),
        tokens,
        heads,
        dst_lse.shape[2],
        words,
        rows,
        width,
        num_warps=_WARPS,
    )
