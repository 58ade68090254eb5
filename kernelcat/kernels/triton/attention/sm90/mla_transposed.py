"""MLA decode on Hopper with the latent on the left of its products, for fp8 caches and for few heads.

The left side of a product has 64 rows and may come from registers, and the right side can be as narrow as the heads
are few. So 16 heads waste nothing, and an fp8 latent is widened in registers, with no second copy in shared memory.
The weights stay in 16 bits (see `core.mainloop`), so only the scores of e4m3 queries use the fp8 instructions.

Tiles pass through three stages, which run side by side. `mla_producer` gathers them. `mla_scorer` turns them into
weights, which it leaves in shared memory (see `mla_rings`). The two warpgroups of `mla_values` hold the result.

Shared memory leaves little L1 cache, so a spilled register costs a trip to L2, and 80 of them cost each request 4 us.
That is why nothing is hoisted out of the loops over requests. Starting the next scores before the softmax, widening
values before their weights arrive, and a second buffer for 64 rows of queries, are no faster.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.kernels import VARYING
from kernelcat.kernels.triton.attention.gluon.dialect import (
    gl,
    jit,
)
from kernelcat.kernels.triton.attention.sm90.mla_producer import produce
from kernelcat.kernels.triton.attention.sm90.mla_rings import (
    gather,
    key_base,
    new_rings,
)
from kernelcat.kernels.triton.attention.sm90.mla_scorer import score_tasks
from kernelcat.kernels.triton.attention.sm90.mla_values import VALUE_WARPS, accumulate_tasks
from kernelcat.kernels.triton.attention.sm90.mla_work import (
    Job,
    run_job,
)
from kernelcat.kernels.triton.common.tensors import Heads


class TransposedConstants(NamedTuple):
    """This kernel's own part of `C`. The scorer has the registers that the others leave."""

    key_bytes: int
    query_stages: int
    value_registers: int
    producer_registers: int
    # A widened step holds its 16 registers until its product ends. So many steps may be running.
    key_steps: int
    value_steps: int


@jit
def _produce(p: tl.tuple, job: Job, rings: tl.tuple, C: tl.constexpr) -> None:
    produce(p, job, rings, gather, C)


@jit
def _work(p: tl.tuple, job: Job, rings: tl.tuple, C: tl.constexpr) -> None:
    KEY_TYPE: tl.constexpr = key_base(p, C).dtype.element_ty
    gl.warp_specialize(
        [
            (score_tasks, (p, job, rings, KEY_TYPE, C)),
            (accumulate_tasks, (p, job, rings, KEY_TYPE, C)),
            (_produce, (p, job, rings, C)),
        ],
        [VALUE_WARPS, 4],
        [C.value_registers, C.producer_registers],
    )


@jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["lse"])
def mla_transposed_sm90(
    p: tl.tuple,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    batch: tl.tensor,
    buffer: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Takes the place of the core's `attention_split_kv`. `run_job` says what differs in the batch-invariant mode."""
    p, output = p, Output(o, sinks, lse, lse_row_stride, lse_head_stride)  # see `core.kernels`
    run_job(_work, new_rings(p, C), p, output, batch, buffer, splits, rows, C)
