"""Writing a finished result. The sink joins here, so it counts once however the keys were split."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import QueryRows, row_starts
from kernelcat.kernels.triton.common.lse import NEG_INF, merge_two
from kernelcat.kernels.triton.common.tensors import Heads

_LARGEST = tl.constexpr(3.4e38)


class Output(NamedTuple):
    """`o` is `Heads`, unless the op has a `store` of its own. `lse` is `[rows, heads]`. It and `sinks` may be None."""

    o: tl.tuple
    sinks: tl.tensor
    lse: tl.tensor
    lse_row_stride: tl.tensor
    lse_head_stride: tl.tensor


@triton.jit
def with_sinks(
    output: Output, rows: QueryRows, values: tl.tensor, lse: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if output.sinks is not None:
        sinks = tl.load(output.sinks + rows.head).to(tl.float32)
        # A sink of +inf takes all the weight, but would give inf - inf.
        sinks = tl.where(sinks > _LARGEST, _LARGEST, sinks)
        values, total = merge_two(values, lse, 0.0, sinks)
        if C.sink_in_lse:
            lse = total
    return values, lse


@triton.jit
def store(
    output: Output, rows: QueryRows, column: tl.tensor, values: tl.tensor, lse: tl.tensor, C: tl.constexpr
) -> None:
    """An op whose `o` is more than `Heads` gives a function like this one as `C.store`."""
    if C.store is not None:
        C.store(output, rows, column, values, lse, C)
    else:
        starts = row_starts(output.o, rows.q_row, rows.head)
        tl.store(starts[:, None] + column[None, :], values, rows.live[:, None] & (column < C.v_width)[None, :])
        if output.lse is not None:
            if C.empty_lse_is_positive:
                lse = tl.where(lse == NEG_INF, float("inf"), lse)
            lses = Heads(output.lse, output.lse_row_stride, output.lse_head_stride)
            tl.store(row_starts(lses, rows.q_row, rows.head), lse, rows.live)


@triton.jit
def write(
    output: Output, rows: QueryRows, column: tl.tensor, values: tl.tensor, lse: tl.tensor, C: tl.constexpr
) -> None:
    values, lse = with_sinks(output, rows, values, lse, C)
    store(output, rows, column, values, lse, C)
