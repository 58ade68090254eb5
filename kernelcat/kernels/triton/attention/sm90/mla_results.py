"""Where the MLA kernels' results go: to the output, to the scratch, or into the running result of a head."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.combine import Scratch
from kernelcat.kernels.triton.attention.core.epilogue import store, with_sinks, write
from kernelcat.kernels.triton.attention.core.fixed_splits import rounded
from kernelcat.kernels.triton.attention.core.scheduler import store_result
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, sync_warps
from kernelcat.kernels.triton.attention.sm90 import mla_partials
from kernelcat.kernels.triton.attention.sm90.mla_partials import Partials, merging_layout, partials_at
from kernelcat.kernels.triton.attention.sm90.mla_pieces import OWN_PLACES, partials_of
from kernelcat.kernels.triton.attention.sm90.mla_work import Job, Task, rows_at, rows_for
from kernelcat.kernels.triton.attention.sm90.registers import in_runs, pinned
from kernelcat.kernels.triton.common.tensors import count_of

# For each warpgroup, so many halves of rows are folded at a time.
_FOLDED_ROWS = tl.constexpr(16)


class Result(NamedTuple):
    """The output is `sums` times each row's `factor`, times the `value_scale`. The rows are the tile's from `first`."""

    sums: tl.tensor
    factor: tl.tensor
    value_scale: tl.tensor
    lse: tl.tensor
    first: tl.tensor


@triton.constexpr_function
def _traded(width: int, steps: int) -> object:
    """A transposed product of fp8 values, after so many trades of a lane's bit for a register's."""
    registers = [[0, 1], [0, 2], [1, 0] if steps == 1 else [0, 4], [8, 0]] + [[0, 256]] * (width > 256)
    lanes = [[2, 0], [4, 0], [0, 16], [0, 4] if steps == 1 else [1, 0], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 32], [0, 64], [0, 128]], [], [16, width])


@jit
def _for_storing(x: tl.tensor, KEY_TYPE: tl.constexpr) -> tl.tensor:
    """16-bit numbers, with 16 consecutive bytes in each thread. Only the last way takes shared memory."""
    if x.shape[0] == 64:
        return in_runs(x)
    elif KEY_TYPE.is_fp8():
        halfway = gl.convert_layout(x, _traded(x.shape[1], 1))
        # As in `in_runs`, the empty instruction keeps Triton from merging the steps.
        halfway = gl.inline_asm_elementwise("", "=r,0", [halfway], x.dtype, is_pure=True, pack=2)
        return gl.convert_layout(halfway, _traded(x.shape[1], 2))
    else:
        return gl.convert_layout(x, gl.BlockedLayout([1, 8], [1, 32], [8, 1], [1, 0]))


@jit
def _scaled(result: Result) -> tl.tensor:
    return result.sums * (result.factor * result.value_scale)[:, None]


@jit
def _columns(x: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    return FIRST + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))


@jit
def _write(
    job: Job,
    task: Task,
    first: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    FIRST_COLUMN: tl.constexpr,
    KEY_TYPE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The core's `write`, for the tile's rows from `first`."""
    values, lse = with_sinks(job.output, rows_for(task, first, values, C), values, lse, C)
    DTYPE: tl.constexpr = job.output.o.base.dtype.element_ty
    if DTYPE.primitive_bitwidth == 16:
        values = _for_storing(values.to(DTYPE), KEY_TYPE)
        lse = gl.convert_layout(lse, gl.SliceLayout(1, values.type.layout))
    store(job.output, rows_for(task, first, values, C), _columns(values, FIRST_COLUMN), values, lse, C)


@jit
def _powers_for(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that puts a magnitude near 2^14, and its inverse.

    Beside an infinity the other values round to 0. The inverse is then infinite too, which makes them NaN.
    """
    exponent = gl.maximum(largest.to(gl.int32, bitcast=True) >> 23 & 255, 15) - 14
    inverse = gl.where(largest == float("inf"), largest, (exponent << 23).to(gl.float32, bitcast=True))
    return ((254 - exponent) << 23).to(gl.float32, bitcast=True), inverse


@jit
def _by_half(left: tl.tensor, right: tl.tensor, x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For the columns of `x`, which begin at a half's first."""
    return gl.where((_columns(x, 0) < C.v_tile // 2)[None, :], left, right)


@jit
def _larger_two(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return gl.maximum(a, c), gl.maximum(b, d)


@jit
def _in_fp16(result: Result, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """The values, and the units of their first and their last half.

    A mean of e4m3 values has their narrow range, so its unit is known beforehand.
    """
    sums, scale = result.sums, result.factor * result.value_scale
    if KEY_TYPE.is_fp8e4nv():
        GAIN: tl.constexpr = 64.0
        unit = (gl.zeros_like(scale) + 1 / GAIN) * result.value_scale
        return (sums * (result.factor * GAIN)[:, None]).to(gl.float16), (unit, unit)
    elif sums.shape[1] < C.v_tile:
        gain, unit = _powers_for(gl.max(gl.abs(sums), 1))
        return (sums * gain[:, None]).to(gl.float16), (unit * scale, unit * scale)
    else:
        halves = _by_half(gl.abs(sums), 0.0, sums, C), _by_half(0.0, gl.abs(sums), sums, C)
        largest = gl.reduce(halves, 1, _larger_two)
        left, right = _powers_for(largest[0]), _powers_for(largest[1])
        gain = _by_half(left[0][:, None], right[0][:, None], sums, C)
        return (sums * gain).to(gl.float16), (left[1] * scale, right[1] * scale)


@jit
def _as_folded(result: Result, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The bits that a row's only piece has in a longer request, where it is stored and folded with empty ones."""
    values, units = _in_fp16(result, KEY_TYPE, C)
    return values.to(gl.float32) * _by_half(units[0][:, None], units[1][:, None], values, C) + 0.0  # never -0


@jit
def _tile_places(task: Task, C: tl.constexpr) -> tl.tensor:
    """How far the tile's places are from the request's first. All its rows of one KV head lie together."""
    return 2 * (task.kv_head * task.segment.tokens * C.group + task.first_row)


@jit
def _places(task: Task, first_place: tl.tensor, first: tl.tensor, x: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The left places of the tile's rows from `first`, in the layout of `x`, and which rows the request has."""
    row = first + gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))
    return first_place + 2 * row, row < task.segment.tokens * C.group - task.first_row


@jit
def _store_partial(
    partials: Partials,
    first_place: tl.tensor,
    task: Task,
    result: Result,
    FIRST_COLUMN: tl.constexpr,
    KEY_TYPE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    HALF: tl.constexpr = C.v_tile // 2
    values, units = _in_fp16(result, KEY_TYPE, C)
    place, live = _places(task, first_place, result.first, values, C)
    for i in gl.static_range(values.shape[1] // HALF):
        mla_partials.store_numbers(partials, place + (FIRST_COLUMN // HALF + i), live, result.lse, units[i])
    values = _for_storing(values, KEY_TYPE)
    place, live = _places(task, first_place, result.first, values, C)
    gl.store(mla_partials.values_at(partials, place, _columns(values, FIRST_COLUMN), C), values, live[:, None])


@jit
def split_partials(scratch: Scratch, C: tl.constexpr) -> Partials:
    """They take the front of the core's scratch, and leave its records where they are."""
    return partials_at(scratch.base, split_place(scratch, scratch.splits, 0, C), C)


@jit
def split_place(scratch: Scratch, split: tl.tensor, opens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first of a split's places for the request that `opens` in it, or for the one that goes on from before."""
    return (2 * split + opens) * (2 * C.kv_heads * scratch.rows)


@jit
def _own_place(job: Job, C: tl.constexpr) -> tl.tensor:
    return count_of(job.scratch.capacity_code) + gl.program_id(0) * (OWN_PLACES * C.block_m)


@jit
def _has_one_piece(task: Task) -> tl.tensor:
    return task.segment.whole & (task.segment.last_piece == 1)


@jit
def put_result(
    job: Job,
    task: Task,
    piece: tl.tensor,
    result: Result,
    FIRST_COLUMN: tl.constexpr,
    KEY_TYPE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Some rows of a piece's result, in all columns or in one half. After its last rows, call `fold_head`."""
    segment, share = task.segment, job.share
    if C.invariant:
        if _has_one_piece(task):
            values = _as_folded(result, KEY_TYPE, C)
            _write(job, task, result.first, values, rounded(result.lse), FIRST_COLUMN, KEY_TYPE, C)
        else:
            earlier = piece - share.head + gl.where(share.head > 0, 2, 0)
            place = segment.place + earlier * segment.tokens * (2 * C.kv_heads * C.group) + _tile_places(task, C)
            place = gl.where(piece < share.head, _own_place(job, C), place)
            _store_partial(partials_of(job.scratch, C), place, task, result, FIRST_COLUMN, KEY_TYPE, C)
    elif not C.compact:
        rows, column = rows_for(task, result.first, result.sums, C), _columns(result.sums, FIRST_COLUMN)
        store_result(job.output, job.scratch, share, segment, rows, column, _scaled(result), result.lse, C)
    elif segment.opens & (segment.stop <= share.end):
        _write(job, task, result.first, _scaled(result), result.lse, FIRST_COLUMN, KEY_TYPE, C)
    else:
        place = split_place(job.scratch, share.split, segment.opens, C) + _tile_places(task, C)
        _store_partial(split_partials(job.scratch, C), place, task, result, FIRST_COLUMN, KEY_TYPE, C)


@jit
def fold_head(
    job: Job, task: Task, piece: tl.tensor, FIRST_HALF: tl.constexpr, HALVES: tl.constexpr, C: tl.constexpr
) -> None:
    """If the piece is in a head, fold the halves that these warps have just stored, as `mla_combine_sm90` would."""
    if C.invariant:
        if (piece < job.share.head) & ~_has_one_piece(task):
            HALF: tl.constexpr = C.v_tile // 2
            ROWS: tl.constexpr = min(_FOLDED_ROWS * HALVES, C.block_m)
            LAYOUT: tl.constexpr = merging_layout(4 * HALVES, HALF, 8)
            segment, partials, own = task.segment, partials_of(job.scratch, C), pinned(_own_place(job, C))
            sums = gl.where(segment.whole, own + 2 * C.block_m, segment.place + 2 * _tile_places(task, C))
            column = gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))
            sync_warps()
            for step in tl.range(0, C.block_m // ROWS * HALVES, loop_unroll_factor=1, disable_licm=True):
                first, half = step // HALVES * ROWS, FIRST_HALF + step % HALVES
                rows = rows_at(task, first, ROWS, LAYOUT, C)
                number = 2 * (first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))) + half
                place, latest = sums + 2 * number, own + number
                running = mla_partials.load_running(partials, place, rows.live & (piece > 0), column, C)
                running = mla_partials.fold(running, mla_partials.load_partial(partials, latest, rows.live, column, C))
                if segment.whole & (piece + 1 == segment.last_piece):
                    values, lse = mla_partials.finished(running)
                    write(job.output, rows, half * HALF + column, values, lse, C)
                else:
                    mla_partials.store_running(partials, place, rows.live, column, running, C)
