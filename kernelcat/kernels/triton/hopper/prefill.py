"""Prefill on Hopper. One program stays on each SM and takes tiles of queries from a counter until none are left.

One warpgroup loads: it gathers queries and cached keys row by row, and hands whole tiles of new keys to TMA. The
others each hold 64 rows of the tile and share its keys. While they finish one tile, the next one's loads are under way.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.keys import Span
from kernelcat.kernels.triton.attention.masks import Mask, key_bounds, reach
from kernelcat.kernels.triton.attention.output import Output, write
from kernelcat.kernels.triton.attention.queries import Heads, Rows, row_starts, rows_at
from kernelcat.kernels.triton.attention.ragged import Ragged, prefix_of, queries_of
from kernelcat.kernels.triton.attention.schedules import VARYING
from kernelcat.kernels.triton.attention.scores import score
from kernelcat.kernels.triton.attention.softmax import State, normalise, weigh
from kernelcat.kernels.triton.hopper import pipes
from kernelcat.kernels.triton.hopper.dialect import (
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.hopper.pipes import COPY_ROWS, LOADER_THREADS, Pipe, product_layout
from kernelcat.kernels.triton.hopper.prefill_work import Work, keys_of, new_note, post, read, work_at
from kernelcat.kernels.triton.lse import NEG_INF


class Ring(NamedTuple):
    """Tiles as a main part and a tail. Without a tail, `tail` repeats `main`."""

    main: tl.tensor
    tail: tl.tensor
    pipe: Pipe


@jit
def _new_ring(
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    STAGES: tl.constexpr,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
) -> Ring:
    main = pipes.new_tiles(TILES, ROWS, MAIN, DTYPE)
    tail = pipes.new_tiles(TILES, ROWS, TAIL, DTYPE) if TAIL > 0 else main
    return Ring(main, tail, pipes.new_pipe(STAGES, LOADER_THREADS + 1, C.rows // 64))


@jit
def _gather(ring: Ring, place: tl.tensor, starts: tl.tensor, live: tl.tensor, TAIL: tl.constexpr) -> None:
    pipes.copy_rows(ring.main.index(place), starts, live)
    if TAIL > 0:
        pipes.copy_rows(ring.tail.index(place), starts + ring.main.shape[2], live)


@jit
def _load_tile(
    ring: Ring,
    n: tl.tensor,
    cached: Heads,
    fresh: Heads,
    maps: tl.tuple,
    where: tl.tuple,
    TAIL: tl.constexpr,
    C: tl.constexpr,
) -> None:
    kv_head, is_cached, whole, first_row, rows, live = where
    stage = pipes.await_room(ring.pipe, n)
    filled = ring.pipe.filled.index(stage)
    if whole:
        mbarrier.expect(filled, C.keys * (ring.main.shape[2] + TAIL) * 2)
        tma_load(maps[0], [first_row, kv_head * fresh.head_stride], filled, ring.main.index(stage))
        if TAIL > 0:
            tma_load(maps[1], [first_row, kv_head * fresh.head_stride + C.main], filled, ring.tail.index(stage))
    else:
        source = Heads(
            gl.where(is_cached, cached.base, fresh.base),
            gl.where(is_cached, cached.row_stride, fresh.row_stride),
            gl.where(is_cached, cached.head_stride, fresh.head_stride),
        )
        _gather(ring, stage, row_starts(source, rows, kv_head), live, TAIL)
        mbarrier.arrive(filled)
    pipes.signal_copies(filled)


@jit
def _slots(p: Ragged, origin: tl.tensor, work: Work, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    j = work.cached_lo + tile * C.keys + gl.arange(0, C.keys, COPY_ROWS)
    if p.cached_scale is None:
        return j
    else:
        # The low half is enough, and saves registers.
        WORDS: tl.constexpr = p.cached.slots.dtype.element_ty.primitive_bitwidth // 32
        return gl.load((p.cached.slots + origin).to(gl.pointer_type(gl.int32)) + j * WORDS, j < work.prefix, 0)


@jit
def _load(
    p: Ragged, maps: tl.tuple, rings: tl.tuple, note: tl.tensor, queue: tl.tuple, batch: tl.tensor, C: tl.constexpr
) -> None:
    q_ring, k_ring, v_ring = rings
    counter, queued = queue
    cached = p.fresh if p.cached_scale is None else p.cached
    n, turn, request, before, unit = 0, 0, 0, 0, gl.program_id(0)
    while request < batch:
        first_row, tokens = queries_of(p, request, request < batch)
        after = before + gl.cdiv(tokens * C.group, C.rows) * C.kv_heads
        if unit >= after:
            request, before = request + 1, after
        else:
            origin, prefix, oldest = prefix_of(p, request, request < batch)
            # Backwards, so that under a causal mask a request's longest tiles start first.
            start, kv_head = (after - 1 - unit) // C.kv_heads * C.rows, unit % C.kv_heads
            work = work_at(p, first_row, tokens, start, prefix, oldest, C)
            slots = _slots(p, origin, work, 0, C)
            for tile in range(work.tiles):
                first, end = keys_of(work, tile, C)
                is_cached, row = tile < work.cached_tiles, first_row + first - prefix
                lane = gl.arange(0, C.keys, COPY_ROWS)
                # TMA would read on into the next request, whose NaN a weight of 0 does not cancel.
                whole = ~is_cached & (first + C.keys <= end) & C.tma
                where = (kv_head, is_cached, whole, row, gl.where(is_cached, slots, row + lane), lane < end - first)
                slots = _slots(p, origin, work, tile + 1, C)
                _load_tile(k_ring, n, cached.k, p.fresh.k, (maps[0], maps[1]), where, C.tail, C)
                if tile == 0:
                    pipes.await_room(q_ring.pipe, turn)
                    post(note, work, kv_head, C)
                    for part in gl.static_range(C.rows // 64):
                        rows = rows_at(first_row, tokens, kv_head, start + 64 * part, gl.arange(0, 64, COPY_ROWS), C)
                        _gather(q_ring, part, row_starts(p.q, rows.q_row, rows.head), rows.live, C.tail)
                    pipes.signal_copies(q_ring.pipe.filled.index(0))
                    pipes.signal(q_ring.pipe.filled.index(0))
                _load_tile(v_ring, n, cached.v, p.fresh.v, (maps[2],), where, 0, C)
                n += 1
            turn += 1
            if queued != 0:
                unit = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
            else:
                request = batch
    pipes.await_room(q_ring.pipe, turn)
    post(note, Work(0, 0, n * 0, 0, 0, 0, 0, 0), 0, C)
    pipes.signal_copies(q_ring.pipe.filled.index(0))
    pipes.signal(q_ring.pipe.filled.index(0))


@jit
def _start_dots(q: tl.tuple, k_ring: Ring, n: tl.tensor, C: tl.constexpr) -> tl.tensor:
    stage = pipes.await_tile(k_ring.pipe, n)
    if C.fence:
        fence_async_shared()
    blank = gl.zeros([64, C.keys], gl.float32, product_layout(C.keys))
    dots = warpgroup_mma(q[0], k_ring.main.index(stage).permute((1, 0)), blank, use_acc=False, is_async=True)
    if C.tail > 0:
        dots = warpgroup_mma(q[1], k_ring.tail.index(stage).permute((1, 0)), dots, is_async=True)
    return dots


@jit
def _start_values(weights: tl.tensor, acc: tl.tensor, v_ring: Ring, n: tl.tensor, C: tl.constexpr) -> tl.tensor:
    stage = pipes.await_tile(v_ring.pipe, n)
    if C.fence:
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
    TEXT: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)


@jit
def _operand(pairs: tl.tensor, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(DTYPE, bitcast=True)
    return gl.convert_layout(
        gl.reshape(halves, [64, C.keys]), gl.DotOperandLayout(0, product_layout(C.v_tile), 2), assert_trivial=True
    )


@jit
def _multiply(p: Ragged, output: Output, rings: tl.tuple, note: tl.tensor, PART: tl.constexpr, C: tl.constexpr) -> None:
    q_ring, k_ring, v_ring = rings
    DTYPE: tl.constexpr = q_ring.main.dtype
    SCORES: tl.constexpr = product_layout(C.keys)
    VALUES: tl.constexpr = product_layout(C.v_tile)
    n, turn = 0, 0
    pipes.await_tile(q_ring.pipe, turn)
    work, kv_head = read(note, C)
    while work.tiles > 0:
        start = work.start + 64 * PART
        rows = rows_at(work.first_row, work.tokens, kv_head, start, gl.arange(0, 64, gl.SliceLayout(1, SCORES)), C)
        if C.q_in_registers:
            LEFT: tl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
            q = (q_ring.main.index(PART).load(LEFT), q_ring.tail.index(PART).load(LEFT))
            pipes.release(q_ring.pipe, turn)
        else:
            q = (q_ring.main.index(PART), q_ring.tail.index(PART))
        top = gl.full([64], NEG_INF, gl.float32, gl.SliceLayout(1, SCORES))
        mass, acc = gl.zeros_like(top), gl.zeros([64, C.v_tile], gl.float32, VALUES)
        if C.order == 0:
            for tile in range(work.tiles):
                dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, n, C)])
                pipes.release(k_ring.pipe, n)
                if not C.q_in_registers:
                    if tile == work.tiles - 1:
                        pipes.release(q_ring.pipe, turn)
                s, shrink, top, mass = _weigh(p, work, rows, tile, dots, top, mass, C)
                weights = _packed(s, DTYPE)
                later = _start_values(weights, acc * _per_value_row(shrink, C)[:, None], v_ring, n, C)
                acc = warpgroup_mma_wait(0, [later])
                pipes.release(v_ring.pipe, n)
                n += 1
        else:
            dots = warpgroup_mma_wait(0, [_start_dots(q, k_ring, n, C)])
            pipes.release(k_ring.pipe, n)
            s, shrink, top, mass = _weigh(p, work, rows, 0, dots, top, mass, C)
            weights = _packed(s, DTYPE)
            for tile in range(1, work.tiles):
                pending = _start_dots(q, k_ring, n + 1, C)
                if C.order == 2:
                    acc = acc * _per_value_row(shrink, C)[:, None]
                later = _start_values(weights, acc, v_ring, n, C)
                dots = warpgroup_mma_wait(1, [pending])
                pipes.release(k_ring.pipe, n + 1)
                s, shrink, top, mass = _weigh(p, work, rows, tile, dots, top, mass, C)
                if C.split_block:
                    pipes.await_tile(v_ring.pipe, n)
                acc, s = warpgroup_mma_wait(0, [later, s])
                pipes.release(v_ring.pipe, n)
                weights = _packed(s, DTYPE)
                if C.order == 1:
                    acc = acc * _per_value_row(shrink, C)[:, None]
                n += 1
            if not C.q_in_registers:
                pipes.release(q_ring.pipe, turn)
            if C.order == 2:
                acc = acc * _per_value_row(shrink, C)[:, None]
            acc = warpgroup_mma_wait(0, [_start_values(weights, acc, v_ring, n, C)])
            pipes.release(v_ring.pipe, n)
            n += 1
        values, lse = normalise(State(acc, _per_value_row(top, C), _per_value_row(mass, C)))
        if C.wide_store and output.sinks is None:
            values = gl.convert_layout(values.to(output.o.base.dtype.element_ty), pipes.COPY)
            lse = gl.convert_layout(lse, COPY_ROWS)
        place = rows_at(work.first_row, work.tokens, kv_head, start, gl.arange(0, 64, lse.type.layout), C)
        write(output, place, gl.arange(0, C.v_tile, gl.SliceLayout(0, values.type.layout)), values, lse, C)
        turn += 1
        pipes.await_tile(q_ring.pipe, turn)
        work, kv_head = read(note, C)


@jit(do_not_specialize=[*VARYING, "queued"], do_not_specialize_on_alignment=["lse"])
def prefill(
    p: Ragged,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    counter: tl.tensor,
    queued: tl.tensor,
    k_map: tl.tensor,
    k_tail_map: tl.tensor,
    v_map: tl.tensor,
    C: tl.constexpr,
) -> None:
    """If there may be more tiles than programs, `queued` is set and `counter` starts at 0.

    The maps describe the new keys and values to TMA, with all heads in one row."""
    p = p  # see `schedules`
    DTYPE: tl.constexpr = p.q.base.dtype.element_ty
    rings = (
        _new_ring(C.rows // 64, 64, C.main, C.tail, 1, DTYPE, C),
        _new_ring(C.stages, C.keys, C.main, C.tail, C.stages, DTYPE, C),
        _new_ring(C.stages, C.keys, C.v_tile, 0, C.stages, DTYPE, C),
    )
    note, output = new_note(), Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    fence_async_shared()
    maps = (k_map, k_tail_map, v_map)
    if C.rows == 128:
        gl.warp_specialize(
            [
                (_multiply, (p, output, rings, note, 0, C)),
                (_multiply, (p, output, rings, note, 1, C)),
                (_load, (p, maps, rings, note, (counter, queued), batch, C)),
            ],
            [4, 4],
            [C.registers, 504 - 2 * C.registers],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (p, output, rings, note, 0, C)),
                (_multiply, (p, output, rings, note, 1, C)),
                (_multiply, (p, output, rings, note, 2, C)),
                (_load, (p, maps, rings, note, (counter, queued), batch, C)),
            ],
            [4, 4, 4],
            [C.registers, C.registers, 512 - 3 * C.registers],
        )
