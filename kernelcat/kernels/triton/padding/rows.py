"""One kernel that copies rows between a packed batch and a padded one, in either direction."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import cdiv, launch, next_power_of_2
from kernelcat.kernels.triton.ragged import (
    Vector,
    read,
    vector,
)

# Bytes per program: with four warps, two 16-byte loads a thread.
_TILE_BYTES = 4096


@triton.jit
def _within_row(tensor: tl.tuple, column: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    _, _, head_stride, dim_stride = tensor
    return ((column // DIM).to(tl.int64) * head_stride + (column % DIM).to(tl.int64) * dim_stride)[None, :]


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
    TILES: tl.constexpr = max((SIZE + WIDTH - 1) // WIDTH, 1)
    tile = tl.program_id(0) % TILES
    row = (tl.program_id(0) // TILES).to(rows.dtype) * ROWS + tl.arange(0, ROWS)
    request, place = (row // padded_length).to(tl.int64), (row % padded_length).to(tl.int64)
    token = read(starts, request, row < rows) + place
    real = (place < read(lengths, request, row < rows)) & (token >= 0) & (token < packed_rows)
    column = tile * WIDTH + tl.arange(0, WIDTH)
    inside = (column < SIZE)[None, :]
    in_packed = packed[0] + (token * packed[1])[:, None] + _within_row(packed, column, DIM)
    start = request * request_stride * ALIGN + place * padded[1]
    in_padded = padded[0] + start[:, None] + _within_row(padded, column, DIM)
    live = real[:, None] & inside
    if UNPAD:
        tl.store(in_packed, tl.load(in_padded, live), live)
    elif mask is None:
        tl.store(in_padded, tl.load(in_packed, live), live)
    else:
        tl.store(in_padded, tl.load(in_packed, live, other=0), (row < rows)[:, None] & inside)
        tl.store(mask + row, real, (row < rows) & (tile == 0))


def _move(
    packed: Tensor, padded: Tensor, starts: Tensor, lengths: Tensor, *, unpad: bool, mask: Tensor | None = None
) -> None:
    """`packed` is `[T, H, D]` and `padded` `[>= bs, S, H, D]`."""
    itemsize = packed.element_size()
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
        packed.device,
        (packed, *packed.stride()),
        (padded, *strides),
        mask,
        vector(starts),
        vector(lengths),
        request_stride // align,
        rows,
        padded_length,
        packed.shape[0],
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
    _move(input_emb.unsqueeze(1), output.unsqueeze(2), offsets, lengths, unpad=False, mask=mask)
    return count, output, mask


def pad_draft_extend_query(q: Tensor, padded_q: Tensor, seq_lens_q: Tensor, cu_seqlens_q: Tensor) -> Tensor:
    _move(q, padded_q, cu_seqlens_q, seq_lens_q, unpad=False)
    return padded_q


def unpad_draft_extend_output(
    raw_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens_q: Tensor,
    sum_seq_lens_q: int,
    unpad_output_buffer: Tensor | None = None,
) -> Tensor:
    if unpad_output_buffer is None:
        out = raw_out.new_empty(sum_seq_lens_q, *raw_out.shape[2:])
    else:
        out = unpad_output_buffer[:sum_seq_lens_q].to(raw_out.dtype)
    _move(out, raw_out, cu_seqlens_q, seq_lens_q, unpad=True)
    return out
