"""Storing a Hopper consumer's result 16 bytes at a time. Short lists otherwise spend much of their time on it."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.layout import QueryRows, row_starts
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.sparse.paged_problem import store_lse

_WIDTH = tl.constexpr(256)
# As the layout of a product, but a thread has 8 of every 32 columns in a row.
_RUNS = tl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64], [0, 128]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, _WIDTH.value],
    )
)
_OPERANDS = tl.constexpr(",".join(["=r"] * 8 + [str(i) for i in range(8)]))


@triton.constexpr_function
def _trade_text() -> str:
    """Transposes the 4 by 4 words that four threads have of a row. A thread's words belong to its two rows in turn."""
    text = ""
    for bit in (1, 2):
        text += f"and.b32 word, lane, {bit}; setp.ne.b32 odd, word, 0;"
        for low in range(8):
            if not low & 2 * bit:
                a, b = f"${low}", f"${low + 2 * bit}"
                text += f"selp.b32 word, {a}, {b}, odd; shfl.sync.bfly.b32 word, word, {bit}, 31, -1;"
                text += f"selp.b32 {a}, word, {a}, odd; selp.b32 {b}, {b}, word, odd;"
    return f"{{ .reg .b32 lane, word; .reg .pred odd; mov.b32 lane, %laneid; {text} }}"


@jit
def store(
    output: Output, rows: QueryRows, column: tl.tensor, values: tl.tensor, lse: tl.tensor, C: tl.constexpr
) -> None:
    ROWS: tl.constexpr = gl.SliceLayout(1, _RUNS)
    values = values.to(output.o.base.dtype.element_ty)
    traded = gl.inline_asm_elementwise(_trade_text(), _OPERANDS, [values], values.dtype, is_pure=False, pack=16)
    runs = traded.reshape([64, _WIDTH // 32, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([64, _WIDTH])
    starts = gl.convert_layout(row_starts(output.o, rows.q_row, rows.head), ROWS, assert_trivial=True)
    own = gl.min(column) // _WIDTH * _WIDTH + gl.arange(0, _WIDTH, gl.SliceLayout(0, _RUNS))
    live = gl.convert_layout(rows.live, ROWS, assert_trivial=True)
    gl.store(starts[:, None] + own[None, :], gl.convert_layout(runs, _RUNS, assert_trivial=True), live[:, None])
    store_lse(output, rows, lse)
