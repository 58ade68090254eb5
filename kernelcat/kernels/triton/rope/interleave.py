"""One row of cosines or sines a token, gathered lane by lane from the rows of its three axes."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.rope.axes import lane_axes, sectioned
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_TILE = 512


@triton.jit(do_not_specialize=["axis_stride", "token_stride", "lane_stride", "count"])
def _interleave(
    x: tl.tensor,
    axis_stride: tl.tensor,
    token_stride: tl.tensor,
    lane_stride: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    LANES: tl.constexpr,
    AXES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    token, lane = index // LANES, (index % LANES).to(tl.int32)
    source = x + lane_axes(lane, AXES) * axis_stride + token * token_stride + lane.to(tl.int64) * lane_stride
    tl.store(out + index, tl.load(source, index < count), index < count)


def interleave(x: Tensor, mrope_section: Sequence[int]) -> Tensor:
    _, tokens, lanes = x.shape
    out, count, axes = x.new_empty(tokens, lanes), tokens * lanes, sectioned("interleaved", mrope_section)
    launch(_interleave, (cdiv(count, _TILE),), x.device, x, *x.stride(), out, count, lanes, axes, _TILE)
    return out
