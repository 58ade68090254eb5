"""Two partial results into one, in a single pass over memory."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.lse import canonical, merge_two
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty_like, replayable

# Elements per program: with four warps, two 16-byte loads a thread from each 16-bit input.
_TILE = 2048
_MAX_WIDTH = 1024


@triton.jit
def _addresses(tensor: tl.tuple, token: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    base, token_stride, head_stride, column_stride = tensor
    return base + (token * token_stride + head * head_stride)[:, None] + column[None, :] * column_stride


# An LSE is often the transpose of [heads, tokens], so its head stride changes with the batch.
@triton.jit(do_not_specialize=["rows", "a_head", "b_head", "out_head"])
def _merge_state(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    a_lse: tl.tensor,
    a_token: tl.tensor,
    a_head: tl.tensor,
    b_lse: tl.tensor,
    b_token: tl.tensor,
    b_head: tl.tensor,
    out_lse: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head, live = row // HEADS, row % HEADS, row < rows
    first = canonical(tl.load(a_lse + token * a_token + head * a_head, live))
    second = canonical(tl.load(b_lse + token * b_token + head * b_head, live))
    for start in tl.static_range(0, max(DIM, 1), WIDTH):
        column = start + tl.arange(0, WIDTH).to(tl.int64)
        inside = live[:, None] & (column < DIM)[None, :]
        x = tl.load(_addresses(a, token, head, column), inside).to(tl.float32)
        y = tl.load(_addresses(b, token, head, column), inside).to(tl.float32)
        merged, lse = merge_two(x, first, y, second)
        tl.store(_addresses(out, token, head, column), merged, inside)
    # The output LSE may be one of the inputs, which other warps of this program are still to read.
    tl.debug_barrier()
    tl.store(out_lse + token * out_token + head * out_head, lse, live)


@replayable
def merge_state(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output: Tensor | None = None,
    output_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if output is None:
        output = empty_like(prefix_output)
    if output_lse is None:
        output_lse = empty_like(prefix_lse)
    tokens, heads, dim = prefix_output.shape
    width = min(next_power_of_2(dim), _MAX_WIDTH)
    rows = min(_TILE // width, 128)
    pdl = gpu_of(prefix_output.device).has_pdl
    launch(
        _merge_state,
        (cdiv(tokens * heads, rows),),
        prefix_output.device,
        (prefix_output, *prefix_output.stride()),
        (suffix_output, *suffix_output.stride()),
        (output, *output.stride()),
        prefix_lse,
        *prefix_lse.stride(),
        suffix_lse,
        *suffix_lse.stride(),
        output_lse,
        *output_lse.stride(),
        tokens * heads,
        heads,
        dim,
        rows,
        width,
        pdl,
        launch_pdl=pdl,
    )
    return output, output_lse
