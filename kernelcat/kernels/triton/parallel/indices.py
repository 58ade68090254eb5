"""Index bookkeeping for context parallelism."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import fault_if, first_of, report
from kernelcat.kernels.triton.common.scans import read, row_splits, write
from kernelcat.kernels.triton.common.tensors import Vector, vector
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_FILL_TILE = 1024
# Requests that a program compares with its own at a time.
_RIVALS = tl.constexpr(128)
_REQUEST_TILE = 128
_INT32_MAX = tl.constexpr(2**31 - 1)

_FILL_ALARM = Alarm(
    "attention.create_dcp_kv_indices",
    out="kv_indices_ptr",
    offsets="kv_indptr",
    prefix_lens="extend_prefix_lens_ptr",
    prefix_starts="extend_cu_prefix_lens_ptr",
    new_lens="extend_lens_ptr",
    new_starts="extend_cu_lens_ptr",
)
_DEAL_ALARM = Alarm(
    "attention.dsa_cp_interleave_q_seqs_kernel", lengths="in_seqs_ptr", shares="out_seqs_ptr", requests="bs_idx_ptr"
)


@triton.jit
def _claim(source: tl.tuple, room: tl.tensor, request: tl.tensor) -> tl.tuple:
    """A request's two offsets, its size, whether its start is out of place, and whether its entries do not fit."""
    offsets, prefix_lens, new_lens = source
    live = request < tl.num_programs(0)
    previous, offset = read(offsets, request - 1, live & (request > 0)), read(offsets, request, live)
    end, prefix, new = read(offsets, request + 1, live), read(prefix_lens, request, live), read(new_lens, request, live)
    # Below the previous offset lie other requests' entries. If that one is beyond the tensor, it is the bad one.
    misplaced = (offset < 0) | ((offset < previous) & (previous <= room))
    return offset, end, prefix + new, misplaced, (end < offset) | (prefix > end - offset - new)


@triton.jit
def _is_shared(source: tl.tuple, room: tl.tensor, request: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Whether another request that looks sound claims some of these entries, as after a run of bad offsets."""
    shared = tl.zeros([_RIVALS], tl.int32)
    for start in range(0, tl.num_programs(0), _RIVALS):
        rival = start + tl.arange(0, _RIVALS)
        offset, _, size, misplaced, cramped = _claim(source, room, rival)
        overlaps = tl.maximum(offset, first) < tl.minimum(offset + size, end)
        shared |= (overlaps & ~misplaced & ~cramped & (rival != request)).to(tl.int32)
    return tl.max(shared) != 0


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
    alarm: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    request, source = tl.program_id(0), (offsets, prefix_lens, new_lens)
    offset, end, size, misplaced, cramped = _claim(source, room, request)
    prefix, new = read(prefix_lens, request), read(new_lens, request)
    prefix_start, new_start = read(prefix_starts, request), read(new_starts, request)
    largest = tl.full([], (1 << (out.base.dtype.element_ty.primitive_bitwidth - 1)) - 1, tl.int64)

    fault = tl.maximum(fault_if(prefix < 0, "prefix_lens"), fault_if(new < 0, "new_lens"))
    shared = _is_shared(source, room, request, offset, offset + size)
    fault = first_of(fault, fault_if(misplaced | cramped | shared, "offsets"))
    fault = first_of(fault, fault_if((size > 0) & (size > room - offset), "out"))
    wraps = prefix_start > largest - (prefix - 1)
    fault = first_of(fault, fault_if((prefix > 0) & ((prefix_start < 0) | wraps), "prefix_starts"))
    wraps = new_start > largest - all_prefixes - (new - 1)
    fault = first_of(fault, fault_if((new > 0) & ((new_start < 0) | wraps), "new_starts"))

    # A bad request has -1 in all the entries that the offsets give it.
    size = tl.where(fault == 0, size, tl.where(misplaced | (end < offset), 0, tl.minimum(end, room) - offset))
    new_shift = all_prefixes + new_start - prefix
    for first in range(tl.program_id(1) * TILE, size, tl.num_programs(1) * TILE):
        place = first + tl.arange(0, TILE)
        index = tl.where(fault == 0, place + tl.where(place < prefix, prefix_start, new_shift), -1)
        write(out, offset + place, index, place < size)
    report(alarm, fault)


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
        _FILL_ALARM.on(device),
        _FILL_TILE,
    )


@triton.jit(do_not_specialize=["count", "share_room", "request_room", "rank"])
def _deal_tokens(
    shares: Vector,
    requests: Vector,
    lengths: Vector,
    count: tl.tensor,
    share_room: tl.tensor,
    request_room: tl.tensor,
    rank: tl.tensor,
    alarm: tl.tensor,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Of the batch's first n tokens, this rank holds (n + RANKS - 1 - rank) // RANKS.
    before, written = tl.cast(RANKS - 1 - rank, tl.int64), tl.cast(0, tl.int32)
    spoilt = tl.cast(0, tl.int32)
    for first in range(0, count, TILE):
        request = first + tl.arange(0, TILE)
        length = read(lengths, request, request < count)
        bad = ((length < 0) | (length > _INT32_MAX)).to(tl.int32)
        # A share depends on all earlier lengths, so from a bad one on, each request has an entry of -1.
        unknown = (spoilt + tl.cumsum(bad, 0) > 0) & (request < count)
        end = before + tl.cumsum(length, 0)
        share = tl.where(unknown, -1, end // RANKS - (end - length) // RANKS)
        present = (share != 0).to(tl.int32)
        place = written + tl.cumsum(present, 0) - 1
        write(shares, place, share, (share != 0) & (place < share_room))
        write(requests, place, tl.where(unknown, -1, request), (share != 0) & (place < request_room))
        before += tl.sum(length, 0)
        written += tl.sum(present, 0)
        spoilt += tl.sum(bad, 0)
    cramped = first_of(fault_if(written > share_room, "shares"), fault_if(written > request_room, "requests"))
    report(alarm, first_of(fault_if(spoilt > 0, "lengths"), cramped))


def dsa_cp_interleave_q_seqs_kernel(
    in_seqs_ptr: Tensor, out_seqs_ptr: Tensor, bs_idx_ptr: Tensor, tokens: int, cp_size: int, cp_rank: int
) -> None:
    device = in_seqs_ptr.device
    launch(
        _deal_tokens,
        (1,),
        device,
        vector(out_seqs_ptr),
        vector(bs_idx_ptr),
        vector(in_seqs_ptr),
        int(tokens),
        out_seqs_ptr.shape[0],
        bs_idx_ptr.shape[0],
        int(cp_rank),
        _DEAL_ALARM.on(device),
        int(cp_size),
        _REQUEST_TILE,
        num_warps=1,  # a scan is quickest within one warp
    )
