"""Prefill on Hopper. One program stays on each SM and takes units (see `core.units`) until none are left.

Two or three consumer warpgroups each hold 64 rows of a tile of queries, and share its keys. The other warps keep them
fed. Where TMA can read all the keys, those are single warps: the producer chooses works, `tma_warps` load keys and
values, and `io_warp`s move queries and results. Otherwise the producer is a warpgroup, and does all the loading.

At head dim 128 none of these is faster: taking turns between the warpgroups, a third stage of keys, a second of
queries, a third consumer, queries in registers (7% slower), and gathering all keys instead of using TMA (15% slower).
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.faults import finish_rows
from kernelcat.kernels.triton.attention.core.kernels import UNITS_VARYING
from kernelcat.kernels.triton.attention.core.units import Schedule, spare_rows
from kernelcat.kernels.triton.attention.gluon.dialect import fence_async_shared, gl, jit
from kernelcat.kernels.triton.attention.sm90.buffers import new_buffers
from kernelcat.kernels.triton.attention.sm90.consumer import consumer
from kernelcat.kernels.triton.attention.sm90.io_warps import io_warp
from kernelcat.kernels.triton.attention.sm90.partitions import count_partitions, partitions
from kernelcat.kernels.triton.attention.sm90.pipeline import SCAN
from kernelcat.kernels.triton.attention.sm90.producer import producer
from kernelcat.kernels.triton.attention.sm90.relay import relay
from kernelcat.kernels.triton.attention.sm90.tma_warps import issue_tma
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads


@jit(do_not_specialize=[*UNITS_VARYING, "queued"], do_not_specialize_on_alignment=["lse"])
def prefill_sm90(
    p: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    min_q_len: tl.tensor,
    buffer: tl.tensor,
    capacity: tl.tensor,
    programs: tl.tensor,
    queued: tl.tensor,
    k_desc: tl.tensor,
    k_tail_desc: tl.tensor,
    v_desc: tl.tensor,
    v_tail_desc: tl.tensor,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `attention_fwd`. The descriptors describe keys and values to TMA, or are None."""
    p = p  # see `core.kernels`
    TMA_WARPS: tl.constexpr = k_desc is not None and C.paged
    # Which tiles of keys the consumers must fence, because they come straight from `cp.async`.
    GATHERED: tl.constexpr = "none" if TMA_WARPS or C.relayed else "all" if k_desc is None else "some"
    buffers = new_buffers(p, o.base.dtype.element_ty, TMA_WARPS, C)
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    schedule = Schedule(buffer, capacity, batch, min_q_len, programs)
    scratch = (buffer, spare_rows(schedule, gl.program_id(0) * C.block_m, C) if C.invariant else buffer)
    k_tails, v_tails = k_desc if k_tail_desc is None else k_tail_desc, v_desc if v_tail_desc is None else v_tail_desc
    tma_descs = () if k_desc is None else (k_desc, k_tails, v_desc, v_tails, steps)
    fence_async_shared()
    wait_for_previous(C.pdl)
    COUNT: tl.constexpr = count_partitions(TMA_WARPS, C)
    gl.warp_specialize(
        [
            [
                (consumer, (p, output, scratch, buffers, 0, TMA_WARPS, GATHERED, C)),
                (consumer, (p, output, scratch, buffers, 1, TMA_WARPS, GATHERED, C)),
                (consumer, (p, output, scratch, buffers, 2, TMA_WARPS, GATHERED, C)),
                (relay, (buffers, C)),
                (producer, (p, () if TMA_WARPS else tma_descs, buffers, schedule, queued, C)),
                (io_warp, (p, output, buffers, 0, C)),
                (io_warp, (p, output, buffers, 1, C)),
                (io_warp, (p, output, buffers, 2, C)),
                (issue_tma, (p, tma_descs, buffers, False, 0, C)),
                (issue_tma, (p, tma_descs, buffers, False, 1, C)),
                (issue_tma, (p, tma_descs, buffers, True, 0, C)),
                (issue_tma, (p, tma_descs, buffers, True, 1, C)),
            ][partitions(TMA_WARPS, C)[i][0]]
            for i in (0, 1, 2, 3, 4, 5, 6, 7, 8)[:COUNT]
        ],
        [partitions(TMA_WARPS, C)[i][1] for i in (0, 1, 2, 3, 4, 5, 6, 7, 8)[1:COUNT]],
        [partitions(TMA_WARPS, C)[i][2] for i in (0, 1, 2, 3, 4, 5, 6, 7, 8)[1:COUNT]],
    )
    finish_rows(p, output, batch, gl.program_id(0) == gl.num_programs(0) - 1, gl.arange(0, 256, SCAN), C)
