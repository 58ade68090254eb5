"""One entry a new token, with programs taking turns at tiles of tokens however the requests divide them."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.checks import report_if
from kernelcat.kernels.triton.launch import launch
from kernelcat.kernels.triton.metadata.requests import beyond, check_total, overruns, packed_sizes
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
_ROLES = {"sizes": "extend_seq_lens", "lengths": "seq_lens"}
_LENGTHS = Alarm("attention.seqlens_expand_triton", **_ROLES)
_POSITIONS = Alarm("attention.compute_position_triton", **_ROLES)
_PREFILL = Alarm("attention.expand_prefill_causally", **_ROLES | {"lengths": "seq_lens (at least extend_seq_lens)"})


@triton.jit
def _keys_seen(
    alarm: tl.tensor,
    seq_lens: Vector,
    new_lens: Vector,
    owner: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """-1 for a bad length. With `WHOLE`, that is also one below the request's number of new tokens."""
    length, new = read(seq_lens, owner, live), read(new_lens, owner, live)
    bad = beyond(length)
    if WHOLE:
        bad |= length < new
    report_if(alarm, bad, "lengths")
    return tl.where(bad, -1, tl.maximum(length - new + place + 1, 0))


@triton.jit
def _first_tile(TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's first token, and the distance to its next tile. Program 0 has none: it checks the sizes."""
    return (tl.program_id(0) - 1).to(tl.int64) * TILE, (tl.num_programs(0) - 1) * TILE


@triton.jit(do_not_specialize=["count", "tokens"])
def _causal_lengths(
    out: tl.tensor,
    seq_lens: Vector,
    new_lens: Vector,
    count: tl.tensor,
    tokens: tl.tensor,
    alarm: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:
        check_total(alarm, new_lens, count, tokens, False)
    else:
        cursor = first_cursor()
        start, step = _first_tile(TILE)
        for first in range(start, tokens, step):
            token = first + tl.arange(0, TILE)
            owner, place, cursor = locate(packed_sizes, new_lens, count, cursor, first, TILE)
            live = owner < count
            seen = tl.where(live, _keys_seen(alarm, seq_lens, new_lens, owner, place, live, False), 0)
            lost = overruns(new_lens, owner, token - place, live, tokens)
            tl.store(out + token, tl.where(lost, -1, seen), token < tokens)


def seqlens_expand_triton(extend_seq_lens: Tensor, seq_lens: Tensor, total_len: int, max_q_len: int) -> Tensor:
    device, tokens = seq_lens.device, int(total_len)
    out = torch.empty(tokens, dtype=torch.int32, device=device)
    launch(
        _causal_lengths,
        (1 + token_programs(device, tokens, _TILE),),
        device,
        out,
        vector(seq_lens),
        vector(extend_seq_lens),
        seq_lens.shape[0],
        tokens,
        _LENGTHS.on(device),
        _TILE,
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
    alarm: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:
        write_scan(starts, packed_sizes, new_lens, count, count - 1)
        check_total(alarm, new_lens, count, tokens, False)
    else:
        cursor = first_cursor()
        start, step = _first_tile(TILE)
        for first in range(start, tokens, step):
            token = first + tl.arange(0, TILE)
            owner, place, cursor = locate(packed_sizes, new_lens, count, cursor, first, TILE)
            lost = overruns(new_lens, owner, token - place, owner < count, tokens)
            if prefix_lens is not None:
                place += read(prefix_lens, owner, owner < count)
            tl.store(out + token, tl.where(lost, -1, tl.where(owner < count, place, 0)), token < tokens)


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
        _POSITIONS.on(device),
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
    alarm: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:
        check_total(alarm, new_lens, count, tokens, True)
    else:
        cursor = first_cursor()
        start, step = _first_tile(TILE)
        for first in range(start, padded, step):
            token = first + tl.arange(0, TILE)
            # A tile of nothing but padding looks up the last real token instead.
            looked_up = tl.minimum(first, tl.maximum(tokens - 1, 0))
            owner, place, cursor = locate(packed_sizes, new_lens, count, cursor, looked_up, TILE)
            real = (token < tokens) & (owner < count)
            real &= ~overruns(new_lens, owner, token - place, real, tokens)
            seen = _keys_seen(alarm, seq_lens, new_lens, owner, place, real, True)
            seen = tl.where(real, seen, tl.where(token < tokens, -1, 1))
            tl.store(visible + token, seen, token < padded)
            if first + TILE > tokens:
                last = tl.max(tl.where(owner < count, owner, -1), 0)
                owner = tl.where(real, owner, tl.where(last < 0, count - 1, last))
            pool_row = read(pool_rows, owner, (owner >= 0) & (owner < count))
            tl.store(token_rows + token, tl.where(seen < 0, -1, pool_row), token < padded)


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
        (1 + token_programs(device, padded, _TILE),),
        device,
        visible,
        token_rows,
        vector(req_pool_indices),
        vector(seq_lens),
        vector(extend_seq_lens),
        seq_lens.shape[0],
        int(num_tokens),
        padded,
        _PREFILL.on(device),
        _TILE,
    )
    return SimpleNamespace(seq_lens_casual=visible, req_pool_indices_repeated=token_rows)
