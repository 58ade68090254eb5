"""Index bookkeeping for context parallelism."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import cdiv, launch
from kernelcat.kernels.triton.ragged import (
    Vector,
    read,
    row_splits,
    vector,
    write,
)

_FILL_TILE = 1024
_REQUEST_TILE = 128


@triton.jit(do_not_specialize=["all_prefixes", "room"])
def _fill_indices(
    out: Vector,
    offsets: Vector,
    prefix_lens: Vector,
    prefix_starts: Vector,
    new_lens: Vector,
    new_starts: Vector,
    all_prefixes: tl.tensor,
    room: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    offset, prefix = read(offsets, request), read(prefix_lens, request)
    size = tl.minimum(prefix + read(new_lens, request), room - offset)
    prefix_shift, new_shift = read(prefix_starts, request), all_prefixes + read(new_starts, request) - prefix
    for first in range(tl.program_id(1) * TILE, size, tl.num_programs(1) * TILE):
        place = first + tl.arange(0, TILE)
        write(out, offset + place, place + tl.where(place < prefix, prefix_shift, new_shift), place < size)


def create_dcp_kv_indices(
    kv_indptr: Tensor,
    extend_lens_ptr: Tensor,
    extend_cu_lens_ptr: Tensor,
    extend_prefix_lens_ptr: Tensor,
    extend_cu_prefix_lens_ptr: Tensor,
    kv_indices_ptr: Tensor,
    extend_prefix_lens_sum: int,
    dcp_world_size: int,
) -> None:
    device, count, room = kv_indptr.device, extend_lens_ptr.shape[0], kv_indices_ptr.shape[0]
    launch(
        _fill_indices,
        (count, row_splits(device, count, cdiv(room, _FILL_TILE))),
        device,
        vector(kv_indices_ptr),
        vector(kv_indptr),
        vector(extend_prefix_lens_ptr),
        vector(extend_cu_prefix_lens_ptr),
        vector(extend_lens_ptr),
        vector(extend_cu_lens_ptr),
        int(extend_prefix_lens_sum),
        room,
        _FILL_TILE,
    )


@triton.jit(do_not_specialize=["count", "room", "rank"])
def _deal_tokens(
    shares: Vector,
    requests: Vector,
    lengths: Vector,
    count: tl.tensor,
    room: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Of the batch's first n tokens, this rank holds (n + RANKS - 1 - rank) // RANKS.
    before, written = tl.cast(RANKS - 1 - rank, tl.int64), tl.cast(0, tl.int32)
    for first in range(0, count, TILE):
        request = first + tl.arange(0, TILE)
        length = read(lengths, request, request < count)
        end = before + tl.cumsum(length, 0)
        share = end // RANKS - (end - length) // RANKS
        present = (share > 0).to(tl.int32)
        place = written + tl.cumsum(present, 0) - 1
        write(shares, place, share, (share > 0) & (place < room))
        write(requests, place, request, (share > 0) & (place < room))
        before += tl.sum(length, 0)
        written += tl.sum(present, 0)


def dsa_cp_interleave_q_seqs_kernel(
    in_seqs_ptr: Tensor, out_seqs_ptr: Tensor, bs_idx_ptr: Tensor, tokens: int, cp_size: int, cp_rank: int
) -> None:
    launch(
        _deal_tokens,
        (1,),
        in_seqs_ptr.device,
        vector(out_seqs_ptr),
        vector(bs_idx_ptr),
        vector(in_seqs_ptr),
        int(tokens),
        min(out_seqs_ptr.shape[0], bs_idx_ptr.shape[0]),
        int(cp_rank),
        int(cp_size),
        _REQUEST_TILE,
        num_warps=1,  # a scan is quickest within one warp
    )
