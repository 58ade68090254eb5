"""Steps of the softmax on tiles in a product's layout, written in PTX where the compiler's own form is slower."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit
from kernelcat.kernels.triton.attention.sm90.pipeline import mma_layout

# For `online_softmax`, as in FlashAttention-4. A weight may then be 256 times what it would be, which fp16 holds.
RESCALE_THRESHOLD = tl.constexpr(8)
_VOTE_ON_SUMS = tl.constexpr("""{
    .reg .pred p;
    setp.lt.f32 p, $0, 0.0;
    setp.lt.or.f32 p, $1, 0.0, p;
    vote.sync.any.pred p, p, -1;
    selp.f32 $0, 0.0, $0, p;
}""")


@triton.constexpr_function
def _opening_vote(limit: float) -> str:
    tests = f"setp.geu.f32 large, $2, {limit}; setp.geu.or.f32 large, $3, {limit}, large;"
    return f"{{ .reg .pred large; {tests} vote.sync.any.pred large, large, -1; mov.b32 $0, 0; mov.b32 $1, 0;"


@triton.constexpr_function
def _rescale_text(count: int) -> str:
    # A thread's elements belong to its two rows in turn, two at a time.
    factors = 2 * count, 2 * count + 2
    products = "".join([f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count)])
    test = f"setp.neu.f32 p, ${factors[0]}, 1.0; setp.neu.or.f32 p, ${factors[1]}, 1.0, p; vote.sync.any.pred p, p, -1;"
    return f"{{ .reg .pred p; {test} @!p bra.uni DONE; {products} DONE: }}"


@triton.constexpr_function
def _rescale_operands(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@jit
def rescaled(acc: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """`acc * alpha[:, None]`. A warp whose factors are all 1 skips it, which a branch in Gluon could not decide."""
    factors = gl.convert_layout(alpha, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    COUNT: tl.constexpr = acc.shape[1] // 2
    return gl.inline_asm_elementwise(
        _rescale_text(COUNT), _rescale_operands(COUNT), [acc, factors], gl.float32, is_pure=True, pack=COUNT
    )


@jit
def packed(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounded, two to a register. Carried round a loop as 16-bit values, they would be unpacked and packed again."""
    even, odd = gl.split(gl.reshape(weights, [64, weights.shape[1] // 2, 2]))
    TEXT: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)


@jit
def operand(pairs: tl.tensor, DTYPE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`packed` weights as the left side of a product that is `WIDTH` wide."""
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(DTYPE, bitcast=True)
    LAYOUT: tl.constexpr = gl.DotOperandLayout(0, mma_layout(WIDTH), 2)
    return gl.convert_layout(gl.reshape(halves, [64, 2 * pairs.shape[1]]), LAYOUT, assert_trivial=True)


@jit
def thread_sums(weights: tl.tensor) -> tl.tensor:
    """Four sums for each row, one in each of the threads that share it. Adding those up can wait for the last tile."""
    return gl.sum(gl.sum(gl.reshape(weights, [64, weights.shape[1] // 8, 4, 2]), 3), 1)


@jit
def anchored(sums: tl.tensor) -> tl.tensor:
    """`thread_sums` unchanged, since none is negative. But their exponentials must now be computed before this point.

    ptxas would move them down to where the weights are used, after the product that they are meant to run beside.
    It leaves a vote where it is.
    """
    return gl.inline_asm_elementwise(_VOTE_ON_SUMS, "=f,=f,0,1", [sums], gl.float32, is_pure=False, pack=2)


@jit
def any_too_large(sums: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Whether any of this warp's `thread_sums` is NaN or reaches the limit. Other warps may get another answer.

    Gluon has no way from a tile to a scalar within one warp. So one piece of PTX opens a scope, and a second ends it.
    """
    gl.inline_asm_elementwise(_opening_vote(LIMIT), "=r,=r,f,f", [sums], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, large; }", "=r", [], gl.int32, is_pure=False, pack=1) != 0


@jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Two products as one, in which `right` repeats until it is as wide as `left`. No register moves."""
    if right.shape[1] < left.shape[1]:
        return side_by_side(left, side_by_side(right, right))
    else:
        both = gl.reshape(gl.permute(gl.join(left, right), (0, 2, 1)), [64, 2 * left.shape[1]])
        return gl.convert_layout(both, mma_layout(2 * left.shape[1]), assert_trivial=True)


@triton.constexpr_function
def _runs_of(columns: int, width: int) -> object:
    """A product's layout, after the four threads of each row have traded for so many consecutive `columns`."""
    lanes = [8, 4] if columns == 4 else [8, 16]
    own = [[0, 1 << bit] for bit in range(width.bit_length() - 1) if 1 << bit not in lanes]
    rows = [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        [*own, [8, 0]], [[0, n] for n in lanes] + rows, [[16, 0], [32, 0]], [], [64, width]
    )


@jit
def in_runs(x: tl.tensor) -> tl.tensor:
    """A product with 8 consecutive columns in each thread. In two steps, Triton shuffles and takes no shared memory."""
    halfway = gl.convert_layout(x, _runs_of(4, x.shape[1]))
    # The empty instruction keeps Triton from merging the steps.
    PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    halfway = gl.inline_asm_elementwise("", "=r,0", [halfway], x.dtype, is_pure=True, pack=PACK)
    return gl.convert_layout(halfway, _runs_of(8, x.shape[1]))


@jit
def pinned(value: tl.tensor) -> tl.tensor:
    """`value`, but not before this point: the compiler would otherwise run a branch that uses it on every pass."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@jit
def between(first: tl.tensor, oldest: tl.tensor, newest: tl.tensor, s: tl.tensor) -> tl.tensor:
    """Whether each column of `s`, counted from `first`, is within its row's bounds. `oldest` may be None."""
    # Bits 1 and 2 of a column are the thread's. With them moved to the bounds, the columns are constants and take no
    # registers.
    column = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))
    fixed, shift = (column & ~6)[None, :], pinned(first) + (column & 6)[None, :]
    seen = fixed <= newest[:, None] - shift
    if oldest is not None:
        seen &= fixed >= oldest[:, None] - shift
    return seen
