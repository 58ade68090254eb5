"""The matrix products of `decode_sm90`, and the merging of its teams' results.

Each of the four consumer warps holds 16 rows. A tile of 64 rows is multiplied by all of them together, with wgmma. For
a lower one the warps form *teams*, which use the matrix instructions of a single warp. Each team takes its own part of
every tile of keys and has a softmax of its own, so few rows cost few instructions, and no barrier.

Outside the products, the teams' rows are stacked as one matrix of 64 rows.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from kernelcat.kernels.triton.attention.core.layout import Query, for_keys
from kernelcat.kernels.triton.attention.core.softmax import State
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, reinterpret, warpgroup_mma
from kernelcat.kernels.triton.attention.sm90.mla_fp8 import widen_values
from kernelcat.kernels.triton.attention.sm90.pipeline import mma_layout, swizzled
from kernelcat.kernels.triton.common.lse import pivot
from kernelcat.kernels.triton.runtime.launch import Constants

STACKED = tl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
STACKED_ROWS = tl.constexpr(gl.SliceLayout(1, STACKED.value))


@triton.constexpr_function
def _by_team(C: Constants) -> object:
    """Of a product `[teams, rows, columns]`."""
    return gl.NVMMADistributedLayout([2, 0], [C.teams.value, 4 // C.teams.value, 1], [1, 16, 8])


@triton.constexpr_function
def _operand(side: int, dtype: tl.dtype, C: Constants) -> object:
    """Of such a product's left or right side. A thread has as many consecutive elements as 32 bits of `dtype` hold."""
    return gl.DotOperandLayout(side, _by_team(C), 32 // dtype.primitive_bitwidth)


@triton.constexpr_function
def _tile_layout(width: int, dtype: tl.dtype, over_keys: bool, C: Constants) -> object:
    """A tile `[keys, width]` as the right side of the teams' products, which sum over its features or `over_keys`."""
    keys, teams = C.block_n.value, C.teams.value
    down = [[1 << i, 0] for i in range(keys.bit_length() - 1)]
    along = [[0, 1 << i] for i in range(width.bit_length() - 1)]
    own, run = (keys // teams).bit_length() - 1, 16 // dtype.primitive_bitwidth
    summed, kept = (down[:own], along) if over_keys else (along, down[:own])
    registers, lanes = summed[:run] + summed[run + 2 :] + kept[3:], summed[run : run + 2] + kept[:3]
    warps = [[0, 0]] * ((4 // teams).bit_length() - 1) + down[own:]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [keys, width])


@triton.constexpr_function
def _merging_layout(C: Constants) -> object:
    """Of `[teams, rows, features]`, with all the teams in each thread."""
    across = min(max(128 // C.block_m.value, 8), C.v_tile.value // 4)
    return gl.BlockedLayout([C.teams.value, 1, 4], [1, 32 // across, across], [1, 4, 1], [2, 1, 0])


@jit
def _as(x: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@jit
def _typed(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_fp8():
        return reinterpret(tile, DTYPE, [tile.shape[0], 2 * tile.shape[1]], swizzled(2 * tile.shape[1], 8))
    else:
        return tile


@jit
def _for_teams(stacked: tl.tensor, LAYOUT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return _as(stacked.reshape([C.teams, stacked.shape[0] // C.teams, stacked.shape[1]]), LAYOUT)


@jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`total + left @ right` for each team. The `total` is stacked."""
    return _as(mma_v2(left, right, _for_teams(total, _by_team(C), C)).reshape(total.shape), STACKED)


@jit
def _team_dots(q: tl.tensor, tile: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    k = _typed(tile, KEY_TYPE).load(_tile_layout(q.shape[2], KEY_TYPE, False, C)).to(q.dtype)
    k = _as(k.reshape([C.teams, C.block_n // C.teams, q.shape[2]]).permute((0, 2, 1)), _operand(1, KEY_TYPE, C))
    return _product(q, k, gl.zeros([64, C.block_n // C.teams], gl.float32, STACKED), C)


@jit
def take_queries(tile: tl.tensor, QUERY_TYPE: tl.constexpr, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The queries as `dots_of` takes them, and the gain of the stacked rows. Beside an fp8 cache they are in fp16."""
    if C.teams == 1:
        return tile, gl.full([64], 1.0, gl.float32, STACKED_ROWS)
    else:
        q = _typed(tile, QUERY_TYPE).load(gl.SliceLayout(0, _operand(0, KEY_TYPE, C)))
        q = q.to(gl.float16) if QUERY_TYPE.is_fp8() else q
        query = for_keys(
            Query(q, q, gl.full([C.team_rows], 1.0, gl.float32, gl.SliceLayout(1, q.type.layout))), KEY_TYPE
        )
        gain = query.gain[:, None][None, :, :].broadcast_to([C.teams, C.team_rows, 1]).reshape([64])
        return query.main[None, :, :].broadcast_to([C.teams, C.team_rows, C.key_tile]), _as(gain, STACKED_ROWS)


@jit
def dots_of(q: tl.tensor, tile: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Of the stacked rows, each with its team's keys."""
    if C.teams == 1:
        blank = gl.zeros([64, C.block_n], gl.float32, mma_layout(C.block_n))
        return _as(warpgroup_mma(q, tile.permute((1, 0)), blank, use_acc=False), STACKED)
    else:
        return _team_dots(q, tile, KEY_TYPE, C)


@jit
def nan_marks(values: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """In the shape of the dots: NaN for a key whose value is not finite, and 0 for the others."""
    zeros = gl.full([C.teams, C.team_rows, C.v_tile], 0, values.dtype, _operand(0, KEY_TYPE, C))
    return _team_dots(zeros, values, KEY_TYPE, C)


@jit
def empty_sums(KEY_TYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """For fp8, one matrix sums the even features and another the odd ones (see `mla_fp8`)."""
    zeros = gl.zeros([64, C.v_tile * KEY_TYPE.primitive_bitwidth // 16], gl.float32, STACKED)
    return (zeros, zeros) if KEY_TYPE.is_fp8() else (zeros,)


@jit
def add_values(
    sums: tl.tuple, weights: tl.tensor, tile: tl.tensor, KEY_TYPE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    if C.teams == 1:
        left = _as(weights.to(tile.dtype), gl.DotOperandLayout(0, mma_layout(C.v_tile), 2))
        return (_as(warpgroup_mma(left, tile, _as(sums[0], mma_layout(C.v_tile))), STACKED),)
    else:
        left = _for_teams(weights.to(tile.dtype), _operand(0, tile.dtype, C), C)
        v = _for_teams(tile.load(_tile_layout(tile.shape[1], tile.dtype, True, C)), _operand(1, tile.dtype, C), C)
        if KEY_TYPE.is_fp8():
            even, odd = widen_values(v, False, KEY_TYPE), widen_values(v, True, KEY_TYPE)
            return _product(left, even, sums[0], C), _product(left, odd, sums[1], C)
        else:
            return (_product(left, v, sums[0], C),)


@jit
def _own_rows(stacked: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """As `[teams, rows]` or `[teams, rows, features]`, without the rows that only fill up the matrix instruction."""
    if C.block_m == C.team_rows:
        return stacked.reshape([C.teams, C.block_m] if len(stacked.shape) == 1 else [C.teams, C.block_m, C.v_tile])
    elif len(stacked.shape) == 1:
        return stacked.reshape([C.teams, 2, C.block_m]).permute((0, 2, 1)).split()[0]
    else:
        return stacked.reshape([C.teams, 2, C.block_m, C.v_tile]).permute((0, 2, 3, 1)).split()[0]


@jit
def _shared(stacked: tl.tensor, LAYOUT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    own = _own_rows(stacked, C)
    return gl.allocate_shared_memory(own.dtype, own.shape, LAYOUT, own)


@jit
def merged(sums: tl.tuple, row_max: tl.tensor, row_sum: tl.tensor, C: tl.constexpr) -> State:
    """The teams' states as one, by way of shared memory."""
    if C.teams == 1:
        return State(sums[0], row_max, row_sum)
    else:
        LAYOUT: tl.constexpr = _merging_layout(C)
        PLAIN: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        acc = gl.join(sums[0], sums[1]).reshape([64, C.v_tile]) if len(sums) == 2 else sums[0]
        accs = _shared(acc, gl.SwizzledSharedLayout(8 * len(sums), 1, 4 // len(sums), [2, 1, 0]), C)
        maxima, totals = _shared(row_max, PLAIN, C), _shared(row_sum, PLAIN, C)
        maxima, totals = maxima.load(gl.SliceLayout(2, LAYOUT)), totals.load(gl.SliceLayout(2, LAYOUT))
        largest = gl.max(maxima, 0)
        weights = gl.exp2(maxima - pivot(largest)[None, :])
        acc = gl.sum(accs.load(LAYOUT) * weights[:, :, None], 0)
        ROWS: tl.constexpr = gl.SliceLayout(1, acc.type.layout)
        return State(acc, _as(largest, ROWS), _as(gl.sum(totals * weights, 0), ROWS))
