"""Any number of partial results into one. Each is read once, and several are in flight together."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.lse import LN2, LOG2E, NEG_INF, canonical, pivot, reciprocal, weighted
from kernelcat.kernels.triton.common.rows import in_units, load_floats, rows_at, store_columns, tile_rows
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, constants, launch, next_power_of_2

# Elements of one part that a program takes.
_TILE = 512
_WARPS = 1
_MAX_WIDTH = 512
# Parts that are in flight together.
_MAX_PARTS = 8
# Unless it is given this many, ptxas saves registers by putting off half of a full tile's loads until they are needed.
_REGISTERS = 168

_NATURAL_LOG = constants(base_e=True, nan_is_empty=False)


@triton.jit
def _load_lse(pointers: tl.tensor, live: tl.tensor, LSE: tl.constexpr) -> tl.tensor:
    lse = canonical(tl.load(pointers, live, other=NEG_INF))
    if LSE.nan_is_empty:
        lse = tl.where(lse != lse, NEG_INF, lse)
    return lse


@triton.jit
def _mass(lse: tl.tensor, row_max: tl.tensor, LSE: tl.constexpr) -> tl.tensor:
    # The base is changed after the subtraction, which is exact however large the LSEs are.
    return tl.exp2((lse - pivot(row_max)) * (LOG2E if LSE.base_e else 1.0))


@triton.jit(
    do_not_specialize=[
        *("part_stride", "token_stride", "head_stride", "out_token", "out_head"),
        *("lse_part", "lse_token", "lse_head", "total_token", "total_head"),
        *("tokens", "parts", "only"),
    ],
    do_not_specialize_on_alignment=["lses", "total"],
)
def _merge_states(
    outputs: tl.tensor,
    UNIT: tl.constexpr,
    part_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    column_stride: tl.tensor,
    out: tl.tensor,
    OUT_UNIT: tl.constexpr,
    out_token: tl.tensor,
    out_head: tl.tensor,
    out_column: tl.tensor,
    lses: tl.tensor,
    lse_part: tl.tensor,
    lse_token: tl.tensor,
    lse_head: tl.tensor,
    total: tl.tensor,
    total_token: tl.tensor,
    total_head: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    only: tl.tensor,
    LSE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    token, head, live = tile_rows(tl.program_id(0), tokens, HEADS, ROWS)
    lse_rows = lses + token * lse_token + head * lse_head
    source = rows_at((outputs, token_stride, head_stride, column_stride), token * UNIT, head * UNIT, live)
    target = rows_at((out, out_token, out_head, out_column), token * OUT_UNIT, head * OUT_UNIT, live)
    for column in tl.static_range(0, max(DIM, 1), WIDTH):
        if only is not None:
            own = load_floats(source, column, DIM, WIDTH)
            own_lse = _load_lse(lse_rows + only.to(tl.int64) * lse_part, live, LSE)
        row_max, row_sum = tl.full([ROWS], NEG_INF, tl.float32), tl.zeros([ROWS], tl.float32)
        merged = tl.zeros([ROWS, WIDTH], tl.float32)
        for start in range(0, parts, PARTS):
            # Triton lays threads along the columns and then the first axis, so each thread holds all the parts.
            part = (start + tl.arange(0, PARTS)[None, :]).to(tl.int64)
            present = (part < parts) & live[:, None]
            lse = _load_lse(lse_rows[:, None] + part * lse_part, present, LSE)
            if only is None:
                pointers = source[0][:, :, None] + (part * UNIT * part_stride)[:, :, None]
                x = load_floats((pointers, source[1], present[:, :, None]), column, DIM, WIDTH)
            new_top = tl.maximum(row_max, tl.max(lse, 1))
            kept, masses = _mass(row_max, new_top, LSE), _mass(lse, new_top[:, None], LSE)
            row_max, row_sum = new_top, row_sum * kept + tl.sum(masses, 1)
            if only is None:
                merged = merged * kept[:, None] + tl.sum(weighted(x, lse, masses), 1)
        if only is None:
            merged *= reciprocal(row_sum)[:, None]
        else:
            merged = weighted(own, own_lse, _mass(own_lse, row_max, LSE) * reciprocal(row_sum))
        store_columns(target, column, DIM, merged)
    if total is not None:
        # The merged LSE may replace one of the inputs, which other warps of this program are still to read.
        tl.debug_barrier()
        merged_lse = pivot(row_max) + tl.log2(row_sum) * (LN2 if LSE.base_e else 1.0)
        tl.store(total + token * total_token + head * total_head, merged_lse, live)


def merge_into(
    out: Tensor, total: Tensor | None, outputs: Tensor, lses: Tensor, convention: Constants, only: int | None = None
) -> None:
    """Merge `outputs [N, T, H, D]` with `lses [N, T, H]` into `out [T, H, D]`, and the LSE into `total [T, H]`.

    `convention` holds `base_e` and `nan_is_empty`. With `only`, `outputs` is `[T, H, D]`, the output of that one part,
    and `out` receives its term of the sum.
    """
    parts, tokens, heads = lses.shape
    dim, gpu = out.shape[2], gpu_of(out.device)
    width = min(next_power_of_2(dim), _MAX_WIDTH)
    rows = min(_TILE // width, 128)
    together = min(next_power_of_2(parts), _MAX_PARTS)
    strides = outputs.stride() if only is None else (0, *outputs.stride())
    out_strides = out.stride()
    launch(
        _merge_states,
        (cdiv(tokens * heads, rows),),
        out.device,
        storage(outputs, gpu),
        *in_units(*strides[:3]),
        strides[3],
        storage(out, gpu),
        *in_units(*out_strides[:2]),
        out_strides[2],
        lses,
        *lses.stride(),
        total,
        *((0, 0) if total is None else total.stride()),
        tokens,
        parts,
        only,
        convention,
        heads,
        dim,
        rows,
        width,
        together,
        num_warps=_WARPS,
        maxnreg=_REGISTERS if only is None and together == _MAX_PARTS else None,
    )


def merge_states(
    outputs: Tensor, lses: Tensor, *, output: Tensor | None = None, output_lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if output is None:
        output = torch.empty(outputs.shape[1:], dtype=outputs.dtype, device=outputs.device)
    if output_lse is None:
        output_lse = torch.empty(lses.shape[1:], dtype=lses.dtype, device=lses.device)
    merge_into(output, output_lse, outputs, lses, _NATURAL_LOG)
    return output, output_lse
