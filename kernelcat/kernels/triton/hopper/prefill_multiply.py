"""The multiplying warpgroups of the prefill kernel."""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.keys import Span
from kernelcat.kernels.triton.attention.masks import Mask, key_bounds, reach
from kernelcat.kernels.triton.attention.output import Output, store, with_sinks
from kernelcat.kernels.triton.attention.queries import Rows, rows_at
from kernelcat.kernels.triton.attention.ragged import Ragged
from kernelcat.kernels.triton.attention.scores import score
from kernelcat.kernels.triton.attention.softmax import State, normalise, weigh
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import (
    fence_async_shared,
    gl,
    jit,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.hopper.pipes import COPY, COPY_ROWS, Ring, product_layout
from kernelcat.kernels.triton.hopper.prefill_work import Work, keys_of, read
from kernelcat.kernels.triton.lse import NEG_INF


@jit
def _start_dots(q: tl.tuple, k_ring: Ring, n: tl.tensor, C: tl.constexpr) -> tl.tensor:
    stage = pipes.await_tile(k_ring.pipe, n)
    fence_async_shared()
    blank = gl.zeros([64, C.keys], gl.float32, product_layout(C.keys))
    dots = warpgroup_mma(q[0], k_ring.main.index(stage).permute((1, 0)), blank, use_acc=False, is_async=True)
    if C.tail > 0:
        dots = warpgroup_mma(q[1], k_ring.tail.index(stage).permute((1, 0)), dots, is_async=True)
    return dots


@jit
def _start_values(weights: tl.tensor, acc: tl.tensor, v_ring: Ring, n: tl.tensor, C: tl.constexpr) -> tl.tensor:
    stage = pipes.await_tile(v_ring.pipe, n)
    fence_async_shared()
    return warpgroup_mma(_operand(weights, v_ring.main.dtype, C), v_ring.main.index(stage), acc, is_async=True)


@jit
def _weigh(
    p: Ragged,
    work: Work,
    rows: Rows,
    tile: tl.tensor,
    dots: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    first, end = keys_of(work, tile, C)
    mask, column = Mask(work.prefix, p.window, None), gl.arange(0, C.keys, gl.SliceLayout(0, dots.type.layout))
    scale = gl.full([64], 1.0, gl.float32, top.type.layout) * p.fresh_scale
    s, factor = score(dots, scale, p.scoring, rows, work.prefix + rows.token, column, None, C)
    _lo, _hi, clear_lo, clear_hi = key_bounds(rows.first_token, rows.last_token, Span(0, 0, 0, end), mask, C.causal)
    if (first < clear_lo) | (first + C.keys > clear_hi):
        # Bits 1 and 2 of a column are the thread's. With them moved to the bounds, the columns are constants
        # and take no registers.
        fixed, shift = (column & ~6)[None, :], pipes.pinned(first) + (column & 6)[None, :]
        oldest, newest = reach(rows, mask, C.causal)
        seen = fixed <= gl.minimum(newest, end - 1)[:, None] - shift
        if p.window is not None:
            seen &= fixed >= oldest[:, None] - shift
        s = gl.where(seen, s, NEG_INF)
    return weigh(top, mass, s, factor)


@jit
def _per_value_row(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, product_layout(C.v_tile)), assert_trivial=True)


@jit
def _packed(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounded, two to a register. Carried round a loop as 16-bit values, they would be unpacked and packed again."""
    even, odd = gl.split(gl.reshape(weights, [64, weights.shape[1] // 2, 2]))
    TEXT: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)


@jit
def _operand(pairs: tl.tensor, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(DTYPE, bitcast=True)
    return gl.convert_layout(
        gl.reshape(halves, [64, C.keys]), gl.DotOperandLayout(0, product_layout(C.v_tile), 2), assert_trivial=True
    )


@jit
def _finish(output: Output, work: Work, kv_head: tl.tensor, start: tl.tensor, state: State, C: tl.constexpr) -> None:
    values, lse = normalise(state)
    rows = rows_at(work.first_row, work.tokens, kv_head, start, gl.arange(0, 64, lse.type.layout), C)
    values, lse = with_sinks(output, rows, values, lse, C)
    # A product's layout would store 4 bytes at a time. Going through shared memory for 16 saves 4% of a causal call.
    values = gl.convert_layout(values.to(output.o.base.dtype.element_ty), COPY)
    rows = rows_at(work.first_row, work.tokens, kv_head, start, gl.arange(0, 64, COPY_ROWS), C)
    store(output, rows, gl.arange(0, C.v_tile, gl.SliceLayout(0, COPY)), values, gl.convert_layout(lse, COPY_ROWS), C)


@jit
def multiply(p: Ragged, output: Output, rings: tl.tuple, note: tl.tensor, PART: tl.constexpr, C: tl.constexpr) -> None:
    """Rows `64 * PART` onwards of each tile of queries. `n` counts tiles of keys, and `turn` tiles of queries."""
    q_ring, k_ring, v_ring = rings
    DTYPE: tl.constexpr = q_ring.main.dtype
    ROWS: tl.constexpr = gl.SliceLayout(1, product_layout(C.keys))
    q = (q_ring.main.index(PART), q_ring.tail.index(PART))
    n, turn = 0, 0
    pipes.await_tile(q_ring.pipe, turn)
    work, kv_head = read(note, C)
    while work.tiles > 0:
        start = work.start + 64 * PART
        rows = rows_at(work.first_row, work.tokens, kv_head, start, gl.arange(0, 64, ROWS), C)
        top, mass = gl.full([64], NEG_INF, gl.float32, ROWS), gl.zeros([64], gl.float32, ROWS)
        acc = gl.zeros([64, C.v_tile], gl.float32, product_layout(C.v_tile))
        dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, n, C)])
        pipes.release(k_ring.pipe, n)
        s, shrink, top, mass = _weigh(p, work, rows, 0, dots, top, mass, C)
        weights = _packed(s, DTYPE)
        for tile in range(1, work.tiles):
            # This tile's softmax runs beside the product of the last one's weights and values.
            pending = _start_dots(q, k_ring, n + 1, C)
            later = _start_values(weights, acc, v_ring, n, C)
            dots = warpgroup_mma_wait(1, [pending])
            pipes.release(k_ring.pipe, n + 1)
            s, shrink, top, mass = _weigh(p, work, rows, tile, dots, top, mass, C)
            # Long since filled. The wait ends a basic block, or ptxas would move the next one above the exponentials.
            pipes.await_tile(v_ring.pipe, n)
            acc, s = warpgroup_mma_wait(0, [later, s])
            pipes.release(v_ring.pipe, n)
            weights, acc = _packed(s, DTYPE), acc * _per_value_row(shrink, C)[:, None]
            n += 1
        pipes.release(q_ring.pipe, turn)
        acc = warpgroup_mma_wait(0, [_start_values(weights, acc, v_ring, n, C)])
        pipes.release(v_ring.pipe, n)
        _finish(output, work, kv_head, start, State(acc, _per_value_row(top, C), _per_value_row(mass, C)), C)
        n, turn = n + 1, turn + 1
        pipes.await_tile(q_ring.pipe, turn)
        work, kv_head = read(note, C)
