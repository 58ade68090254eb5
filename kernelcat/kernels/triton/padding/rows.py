"""One kernel that copies rows between a packed batch and a padded one, in either direction."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import fault_if, report
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector, vector
from kernelcat.kernels.triton.runtime.launch import cdiv, launch, next_power_of_2

# Bytes per program: with four warps, two 16-byte loads a thread.
_TILE_BYTES = 4096

_DRAFT_ROLES = {"starts": "cu_seqlens_q", "lengths": "seq_lens_q"}
_SEQUENCES_ALARM = Alarm("attention.pad_sequence_with_mask", "lengths", starts="offsets")
_PAD_ALARM = Alarm("attention.pad_draft_extend_query", **_DRAFT_ROLES)
_UNPAD_ALARM = Alarm("attention.unpad_draft_extend_output", **_DRAFT_ROLES)


@triton.constexpr_function
def _signed(itemsize: int) -> tl.dtype:
    return tl.dtype(f"int{8 * itemsize}")


@triton.jit
def _within_row(tensor: tl.tuple, column: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    _, _, head_stride, dim_stride = tensor
    return ((column // DIM).to(tl.int64) * head_stride + (column % DIM).to(tl.int64) * dim_stride)[None, :]


@triton.jit
def _segments(starts: Vector, lengths: Vector, limits: tl.tuple, request: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The requests' first packed rows, their numbers of rows, and their faults.

    `limits` is the padded length, the number of packed rows and the number of requests.
    """
    padded_length, packed_rows = limits[0], limits[1]
    start, length = read(starts, request, live), read(lengths, request, live)
    size = tl.minimum(length, padded_length)
    strays = (size > 0) & ((start < 0) | (start > packed_rows - size))
    return start, size, tl.maximum(fault_if(length < 0, "lengths"), fault_if(strays, "starts"))


@triton.jit
def _claims(starts: Vector, lengths: Vector, limits: tl.tuple, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each span of packed rows, how many requests that lie within the tensor have rows in it."""
    STEP: tl.constexpr = max(128 // first.shape[0], 16)
    claims = tl.zeros([first.shape[0], STEP], tl.int32)
    for step in range(0, limits[2], STEP):
        request = step + tl.arange(0, STEP)[None, :]
        start, size, fault = _segments(starts, lengths, limits, request, request < limits[2])
        claims += ((fault == 0) & (size > 0) & (start < end[:, None]) & (start + size > first[:, None])).to(tl.int32)
    return tl.sum(claims, 1)


@triton.jit(do_not_specialize=["request_stride", "rows", "padded_length", "packed_rows"])
def _move_rows(
    packed: tl.tuple,
    padded: tl.tuple,
    mask: tl.tensor,
    starts: Vector,
    lengths: Vector,
    request_stride: tl.tensor,
    rows: tl.tensor,
    padded_length: tl.tensor,
    packed_rows: tl.tensor,
    alarm: tl.tensor,
    ITEMSIZE: tl.constexpr,
    UNPAD: tl.constexpr,
    ALIGN: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`packed` and `padded` are an address and the strides of a row, a head and an element.

    A row has `SIZE` elements, in heads of `DIM`. With a `mask`, padding rows are zeroed and marked there.
    `request_stride` follows from the padded length, so it comes in units of `ALIGN` instead of being specialised.
    """
    # Rows are copied as integers, of which the largest is a NaN in every float format.
    BITS: tl.constexpr = _signed(ITEMSIZE)
    TILES: tl.constexpr = max((SIZE + WIDTH - 1) // WIDTH, 1)
    tile = tl.program_id(0) % TILES
    row = (tl.program_id(0) // TILES).to(rows.dtype) * ROWS + tl.arange(0, ROWS)
    request, place = (row // padded_length).to(tl.int64), (row % padded_length).to(tl.int64)
    limits = padded_length, packed_rows, rows // padded_length
    start, size, fault = _segments(starts, lengths, limits, request, row < rows)
    real = (place < size) & (fault == 0)
    column = tile * WIDTH + tl.arange(0, WIDTH)
    inside = (column < SIZE)[None, :]
    in_row = packed[0].to(tl.pointer_type(BITS)) + _within_row(packed, column, DIM)
    in_packed = in_row + ((start + place) * packed[1])[:, None]
    padded_row = request * request_stride * ALIGN + place * padded[1]
    in_padded = padded[0].to(tl.pointer_type(BITS)) + padded_row[:, None] + _within_row(padded, column, DIM)
    live = real[:, None] & inside
    nan = tl.full([1, 1], (1 << (8 * ITEMSIZE - 1)) - 1, BITS)
    if UNPAD:
        # Loaded first, so that the search for requests that share rows takes place while it is on its way.
        values = tl.load(in_padded, live)
        shared = real & (_claims(starts, lengths, limits, start, start + size) > 1)
        tl.store(in_packed, tl.where(shared[:, None], nan, values), live)
        fault = tl.maximum(fault, fault_if(shared, "starts"))
        if tl.max(fault, 0) != 0:
            # Nothing says where a bad request's rows belong, so it spoils all those that no other request has.
            for first in range(0, packed_rows, padded_length):
                token = first + place
                free = (fault != 0) & (token < packed_rows) & (_claims(starts, lengths, limits, token, token + 1) == 0)
                tl.store(in_row + (token * packed[1])[:, None], nan, free[:, None] & inside)
    else:
        # Any of its rows may be real if a request's length is bad.
        spoilt = (fault != 0) & ((place < size) | (size < 0))
        values = tl.where(spoilt[:, None], nan, tl.load(in_packed, live, other=0))
        if mask is None:
            tl.store(in_padded, values, (real | spoilt)[:, None] & inside)
        else:
            tl.store(in_padded, values, (row < rows)[:, None] & inside)
            tl.store(mask + row, real | spoilt, (row < rows) & (tile == 0))
    report(alarm, fault)


def _move(
    alarm: Alarm,
    packed: Tensor,
    padded: Tensor,
    starts: Tensor,
    lengths: Tensor,
    *,
    unpad: bool,
    mask: Tensor | None = None,
) -> None:
    """`packed` is `[T, H, D]` and `padded` `[>= bs, S, H, D]`."""
    itemsize, device = packed.element_size(), packed.device
    if itemsize == 1:  # older cards cannot compile a pointer to e4m3
        packed, padded = packed.view(torch.uint8), padded.view(torch.uint8)
    _, padded_length, heads, dim = padded.shape
    request_stride, *strides = padded.stride()
    align = 1 if request_stride % 16 or strides[0] % 16 else 16
    rows, size, tile = lengths.shape[0] * padded_length, heads * dim, _TILE_BYTES // itemsize
    width = min(next_power_of_2(size), tile)
    rows_each = min(tile // width, 128)
    launch(
        _move_rows,
        (cdiv(rows, rows_each) * max(cdiv(size, width), 1),),
        device,
        (packed, *packed.stride()),
        (padded, *strides),
        mask,
        vector(starts),
        vector(lengths),
        request_stride // align,
        rows,
        padded_length,
        packed.shape[0],
        alarm.on(device),
        itemsize,
        unpad,
        align,
        size,
        max(dim, 1),
        rows_each,
        width,
    )


def pad_sequence_with_mask(
    input_emb: Tensor, offsets: Tensor, lengths: Tensor, max_len: int
) -> tuple[int, Tensor, Tensor]:
    count = offsets.shape[0]
    output = input_emb.new_empty(count, max_len, input_emb.shape[1])
    mask = torch.empty(count * max_len, dtype=torch.bool, device=output.device)
    _move(_SEQUENCES_ALARM, input_emb.unsqueeze(1), output.unsqueeze(2), offsets, lengths, unpad=False, mask=mask)
    return count, output, mask


def pad_draft_extend_query(q: Tensor, padded_q: Tensor, seq_lens_q: Tensor, cu_seqlens_q: Tensor) -> Tensor:
    _move(_PAD_ALARM, q, padded_q, cu_seqlens_q, seq_lens_q, unpad=False)
    return padded_q


def unpad_draft_extend_output(
    raw_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens_q: Tensor,
    sum_seq_lens_q: int,
    unpad_output_buffer: Tensor | None = None,
) -> Tensor:
    if unpad_output_buffer is None:
        out = raw_out.new_zeros(sum_seq_lens_q, *raw_out.shape[2:])
    else:
        out = unpad_output_buffer[:sum_seq_lens_q].to(raw_out.dtype)
    _move(_UNPAD_ALARM, out, raw_out, cu_seqlens_q, seq_lens_q, unpad=True)
    return out
