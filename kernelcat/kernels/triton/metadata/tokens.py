"""One entry a new token, with programs taking turns at tiles of tokens however the requests divide them."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import launch
from kernelcat.kernels.triton.ragged import (
    Vector,
    first_cursor,
    locate,
    read,
    token_programs,
    vector,
    write_scan,
)

_TILE = 128


@triton.jit
def _keys_seen(seq_lens: Vector, new_lens: Vector, owner: tl.tensor, place: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.maximum(read(seq_lens, owner, live) - read(new_lens, owner, live) + place + 1, 0)


@triton.jit(do_not_specialize=["count", "tokens"])
def _causal_lengths(
    out: tl.tensor, seq_lens: Vector, new_lens: Vector, count: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr
) -> None:
    cursor = first_cursor()
    for first in range(tl.program_id(0).to(tl.int64) * TILE, tokens, tl.num_programs(0) * TILE):
        token = first + tl.arange(0, TILE)
        owner, place, cursor = locate(read, new_lens, count, cursor, first, TILE)
        live = owner < count
        tl.store(out + token, tl.where(live, _keys_seen(seq_lens, new_lens, owner, place, live), 0), token < tokens)


def seqlens_expand_triton(extend_seq_lens: Tensor, seq_lens: Tensor, total_len: int, max_q_len: int) -> Tensor:
    device, tokens = seq_lens.device, int(total_len)
    out = torch.empty(tokens, dtype=torch.int32, device=device)
    grid = (token_programs(device, tokens, _TILE),)
    launch(
        _causal_lengths, grid, device, out, vector(seq_lens), vector(extend_seq_lens), seq_lens.shape[0], tokens, _TILE
    )
    return out


@triton.jit(do_not_specialize=["count", "tokens"])
def _positions(
    out: tl.tensor,
    starts: Vector,
    prefix_lens: Vector,
    new_lens: Vector,
    count: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:
        write_scan(starts, None, read, new_lens, count, count - 1)
    else:
        cursor = first_cursor()
        for first in range((tl.program_id(0) - 1).to(tl.int64) * TILE, tokens, (tl.num_programs(0) - 1) * TILE):
            token = first + tl.arange(0, TILE)
            owner, place, cursor = locate(read, new_lens, count, cursor, first, TILE)
            if prefix_lens is not None:
                place += read(prefix_lens, owner, owner < count)
            tl.store(out + token, tl.where(owner < count, place, 0), token < tokens)


def compute_position_triton(
    extend_prefix_lens: Tensor, extend_seq_lens: Tensor, extend_seq_lens_sum: int
) -> tuple[Tensor, Tensor]:
    device, count, tokens = extend_seq_lens.device, extend_seq_lens.shape[0], int(extend_seq_lens_sum)
    positions = torch.empty(tokens, dtype=torch.int64, device=device)
    starts = torch.empty(count, dtype=torch.int32, device=device)
    launch(
        _positions,
        (1 + token_programs(device, tokens, _TILE),),
        device,
        positions,
        vector(starts),
        vector(extend_prefix_lens) if 0 < extend_prefix_lens.shape[0] == count else None,
        vector(extend_seq_lens),
        count,
        tokens,
        _TILE,
    )
    return positions, starts


@triton.jit(do_not_specialize=["count", "tokens", "padded"])
def _expand_prefill(
    visible: tl.tensor,
    token_rows: tl.tensor,
    pool_rows: Vector,
    seq_lens: Vector,
    new_lens: Vector,
    count: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    cursor = first_cursor()
    for first in range(tl.program_id(0).to(tl.int64) * TILE, padded, tl.num_programs(0) * TILE):
        token = first + tl.arange(0, TILE)
        # A tile of nothing but padding looks up the last real token instead.
        owner, place, cursor = locate(read, new_lens, count, cursor, tl.minimum(first, tl.maximum(tokens - 1, 0)), TILE)
        real = (token < tokens) & (owner < count)
        tl.store(visible + token, tl.where(real, _keys_seen(seq_lens, new_lens, owner, place, real), 1), token < padded)
        if first + TILE > tokens:
            last = tl.max(tl.where(owner < count, owner, -1), 0)
            owner = tl.where(real, owner, tl.where(last < 0, count - 1, last))
        tl.store(token_rows + token, read(pool_rows, owner, (owner >= 0) & (owner < count)), token < padded)


def expand_prefill_causally(
    *,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    extend_seq_lens: Tensor,
    extend_start_loc: Tensor | None,
    seq_lens_cpu: Sequence[int] | None,
    extend_seq_lens_cpu: Sequence[int] | None,
    num_tokens: int,
    padded_num_tokens: int | None,
) -> SimpleNamespace:
    device, padded = seq_lens.device, int(max(num_tokens, padded_num_tokens or 0))
    visible = torch.empty(padded, dtype=torch.int32, device=device)
    token_rows = req_pool_indices.new_empty(padded)
    launch(
        _expand_prefill,
        (token_programs(device, padded, _TILE),),
        device,
        visible,
        token_rows,
        vector(req_pool_indices),
        vector(seq_lens),
        vector(extend_seq_lens),
        seq_lens.shape[0],
        int(num_tokens),
        padded,
        _TILE,
    )
    return SimpleNamespace(seq_lens_casual=visible, req_pool_indices_repeated=token_rows)
