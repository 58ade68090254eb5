"""The two warpgroups of `mla_transposed_sm90` that hold the result, as `[features, rows]`."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import (
    gl,
    jit,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from kernelcat.kernels.triton.attention.gluon.work import Request
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.mla_fp8 import interleaved, widen_values
from kernelcat.kernels.triton.attention.sm90.mla_results import Result, fold_head, put_result
from kernelcat.kernels.triton.attention.sm90.mla_rings import (
    Relay,
    product_layout,
)
from kernelcat.kernels.triton.attention.sm90.mla_work import (
    Job,
    Task,
    first_position,
    has_rows,
    pieces_of,
    rows_for,
    task_at,
    tiles_of,
)
from kernelcat.kernels.triton.attention.sm90.registers import pinned
from kernelcat.kernels.triton.common.checks import nan_if, report

VALUE_WARPS = tl.constexpr(8)
# So many features of the values are widened at a time.
_VALUE_STEP = tl.constexpr(256)
# The pointers of more rows would not fit the registers beside the result.
_STORED_ROWS = tl.constexpr(16)
_CHECKED_KEYS = tl.constexpr(1024)


@triton.constexpr_function
def _result_layout(rows: int, width: int, run: int) -> object:
    """Where the product leaves a result `[rows, width]` whose threads have `run` consecutive features."""
    along = [[0, 1 << i] for i in range(width.bit_length() - 1)]
    down = [[1 << i, 0] for i in range(rows.bit_length() - 1)]
    own, along = along[: run - 1], along[run - 1 :]
    registers = [*own, along[3], *along[7:], down[0], *down[3:]]
    return gl.DistributedLinearLayout(registers, down[1:3] + along[:3], along[4:7], [], [rows, width])


@jit
def _has_bad_keys(p: tl.tuple, r: Request, segment: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Check and report all of a task's slots or pages, while its first tile is on its way."""
    key = gl.arange(0, _CHECKED_KEYS, gl.BlockedLayout([1], [32], [VALUE_WARPS], [0]))
    faults, end = key * 0, segment.last_tile * C.block_n
    for first in range(segment.first_tile * C.block_n, end, _CHECKED_KEYS):
        faults = gl.maximum(faults, C.key_faults(p, C.key_entries(p, r, gl.minimum(first + key, end - 1), C)))
    fault = gl.max(faults)
    report(p.guard.alarm, fault)
    return fault != 0


@jit
def _rescaled(accs: tl.tuple, alpha: tl.tensor) -> tl.tuple:
    """`alpha` lies in shared memory. Each warp looks at all of it, so that they agree without a barrier."""
    EACH_WARP: tl.constexpr = gl.BlockedLayout([2], [32], [VALUE_WARPS], [0])
    if gl.max((alpha.load(EACH_WARP) != 1).to(gl.int32)) != 0:
        factors = alpha.load(gl.SliceLayout(0, accs[0].type.layout))[None, :]
        accs = [acc * factors for acc in accs]
    return accs


@jit
def _add_values(
    accs: tl.tuple, latent: tl.tensor, weights: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """For fp8, `accs` holds each step's even features and then its odd ones."""
    if KEY_TYPE.is_fp8():
        sums: tl.tuple = ()
        running: tl.tuple = ()
        for i in gl.static_range(len(accs)):
            if i % 2 == 0:
                part = latent.slice(i // 2 * _VALUE_STEP // 2, _VALUE_STEP // 2, 1).permute((1, 0))
                pairs = part.load(gl.DotOperandLayout(0, accs[i].type.layout, 2))
            if i >= C.value_steps:
                sums += (warpgroup_mma_wait(C.value_steps - 1, [running[i - C.value_steps]]),)
            running += (warpgroup_mma(widen_values(pairs, i % 2, KEY_TYPE), weights, accs[i], is_async=True),)
        for i in gl.static_range(len(sums), len(accs)):
            sums += (warpgroup_mma_wait(0, [running[i]]),)
        return sums
    else:
        return (warpgroup_mma_wait(0, [warpgroup_mma(latent.permute((1, 0)), weights, accs[0], is_async=True)]),)


@jit
def _upper_and_lower(tile: tl.tensor) -> tl.tuple:
    return tile.reshape([2, tile.shape[0] // 2, tile.shape[1]]).permute((1, 2, 0)).split()


@jit
def _result(accs: tl.tuple, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """As `[rows, features]`, in parts of `_STORED_ROWS`. No number leaves its thread."""
    acc = interleaved(accs[0], accs[1]) if KEY_TYPE.is_fp8() else accs[0]
    if len(accs) == 4:
        acc = gl.join(acc, interleaved(accs[2], accs[3])).permute((2, 0, 1)).reshape([C.v_tile, C.block_m])
    parts: tl.tuple = _upper_and_lower(acc.permute((1, 0))) if C.block_m > _STORED_ROWS else (acc.permute((1, 0)),)
    if C.block_m > 2 * _STORED_ROWS:
        parts = _upper_and_lower(parts[0]) + _upper_and_lower(parts[1])
    LAYOUT: tl.constexpr = _result_layout(_STORED_ROWS, C.v_tile, 16 // KEY_TYPE.primitive_bitwidth)
    return [gl.convert_layout(part, LAYOUT, assert_trivial=True) for part in parts]


@jit
def _put_parts(
    p: tl.tuple,
    job: Job,
    task: Task,
    piece: tl.tensor,
    parts: tl.tuple,
    relay: Relay,
    n: tl.tensor,
    spoiled: tl.tensor,
    KEY_TYPE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The `relay`'s `n`-th message has the rows' factors and LSEs."""
    ROWS: tl.constexpr = gl.SliceLayout(1, parts[0].type.layout)
    value_scale = C.scales(p, rows_for(task, 0, parts[0], C), task.request, C)[1]
    stage = pipeline.consumer_wait(relay.pipe, n)
    for i in gl.static_range(len(parts)):
        factor = nan_if(spoiled, relay.factors.index(stage).slice(i * _STORED_ROWS, _STORED_ROWS).load(ROWS))
        lse = nan_if(spoiled, relay.lses.index(stage).slice(i * _STORED_ROWS, _STORED_ROWS).load(ROWS))
        result = Result(parts[i], factor, value_scale, lse, pinned(n * 0 + i * _STORED_ROWS))
        put_result(job, task, piece, result, 0, KEY_TYPE, C)
    pipeline.consumer_release(relay.pipe, n)


@jit
def accumulate_tasks(p: tl.tuple, job: Job, rings: tl.tuple, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> None:
    _queries, keys, relay = rings
    STEP: tl.constexpr = _VALUE_STEP // 2 if KEY_TYPE.is_fp8() else C.v_tile
    n, n_results, at = 0, 0, first_position(job, C)
    while tl.condition(at.start < job.share.end, disable_licm=True):
        task, at = task_at(p, job, at, C)
        if has_rows(task, C):
            spoiled = _has_bad_keys(p, C.describe(p, task.request), task.segment, C)
            first_piece, last_piece = pieces_of(task, C)
            for piece in tl.range(first_piece, last_piece, disable_licm=True):
                accs: tl.tuple = ()
                for _part in gl.static_range(C.v_tile // STEP):
                    accs += (gl.zeros([STEP, C.block_m], gl.float32, product_layout(VALUE_WARPS, C.block_m, 16)),)
                first_tile, last_tile = tiles_of(task, piece, C)
                for _tile in range(first_tile, last_tile):
                    # The scorer has fenced this tile of keys too, before it passed on the weights.
                    latent = keys.main.index(pipeline.consumer_wait(keys.pipe, n))
                    stage = pipeline.consumer_wait(relay.pipe, n + n_results)
                    accs = _rescaled(accs, relay.factors.index(stage))
                    accs = _add_values(accs, latent, relay.weights.index(stage).permute((1, 0)), KEY_TYPE, C)
                    pipeline.consumer_release(keys.pipe, n)
                    mbarrier.arrive(relay.pipe.empty.index(stage))  # the warps have just met
                    n += 1
                _put_parts(p, job, task, piece, _result(accs, KEY_TYPE, C), relay, n + n_results, spoiled, KEY_TYPE, C)
                fold_head(job, task, piece, 0, 2, C)
                n_results += 1
