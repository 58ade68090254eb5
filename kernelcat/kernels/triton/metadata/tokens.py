"""One entry a new token, with programs taking turns at tiles of tokens however the requests divide them."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report_if
from kernelcat.kernels.triton.common.scans import first_cursor, locate, read, token_programs, write, write_scan
from kernelcat.kernels.triton.common.tensors import Vector, vector
from kernelcat.kernels.triton.metadata.requests import beyond, sound_sizes
from kernelcat.kernels.triton.runtime.launch import launch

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


def _programs(device: torch.device, tokens: int) -> int:
    """Even without tokens one program runs, to check the sizes."""
    return max(token_programs(device, tokens, _TILE), 1)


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
    sound, cursor = sound_sizes(alarm, new_lens, count, tokens, False), first_cursor()
    for first in range(tl.program_id(0).to(tl.int64) * TILE, tokens, tl.num_programs(0) * TILE):
        token = first + tl.arange(0, TILE)
        owner, place, cursor = locate(read, new_lens, sound, cursor, first, TILE)
        seen = _keys_seen(alarm, seq_lens, new_lens, owner, place, owner < sound, False)
        tl.store(out + token, tl.where(owner < sound, seen, tl.where(sound < count, -1, 0)), token < tokens)


def seqlens_expand_triton(extend_seq_lens: Tensor, seq_lens: Tensor, total_len: int, max_q_len: int) -> Tensor:
    device, tokens = seq_lens.device, int(total_len)
    out = torch.empty(tokens, dtype=torch.int32, device=device)
    launch(
        _causal_lengths,
        (_programs(device, tokens),),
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
    sound = sound_sizes(alarm, new_lens, count, tokens, False)
    if tl.program_id(0) == 0:
        write_scan(starts, read, new_lens, sound, sound - 1)
        for lost in range(sound, count, TILE):
            request = lost + tl.arange(0, TILE)
            write(starts, request, -1, request < count)
    else:
        cursor = first_cursor()
        for first in range((tl.program_id(0) - 1).to(tl.int64) * TILE, tokens, (tl.num_programs(0) - 1) * TILE):
            token = first + tl.arange(0, TILE)
            owner, place, cursor = locate(read, new_lens, sound, cursor, first, TILE)
            if prefix_lens is not None:
                place += read(prefix_lens, owner, owner < sound)
            tl.store(out + token, tl.where(owner < sound, place, tl.where(sound < count, -1, 0)), token < tokens)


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
    sound, cursor = sound_sizes(alarm, new_lens, count, tokens, True), first_cursor()
    for first in range(tl.program_id(0).to(tl.int64) * TILE, padded, tl.num_programs(0) * TILE):
        token = first + tl.arange(0, TILE)
        # A tile of nothing but padding looks up the last real token instead.
        owner, place, cursor = locate(read, new_lens, sound, cursor, tl.minimum(first, tl.maximum(tokens - 1, 0)), TILE)
        real = (token < tokens) & (owner < sound)
        seen = _keys_seen(alarm, seq_lens, new_lens, owner, place, real, True)
        seen = tl.where(real, seen, tl.where(token < tokens, -1, 1))
        tl.store(visible + token, seen, token < padded)
        if first + TILE > tokens:
            last = tl.max(tl.where(owner < sound, owner, -1), 0)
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
        (_programs(device, padded),),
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
