"""Decode on the core over keys that are packed in consecutive rows."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Tile, Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.plan import tiles
from kernelcat.kernels.triton.attention.plan.kernels import Portable
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.tiles import halved_if_wide, qwen38_on_sm121
from kernelcat.kernels.triton.attention.slots import arguments
from kernelcat.kernels.triton.attention.slots.problem import SLOTS, SlotConstants, SlotProblem
from kernelcat.kernels.triton.common.tensors import heads, varying
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_ALARM = Alarm(
    "attention.kda_qwen38_qsa_sm121", q_offsets="cu_seqlens_q", kv_offsets="cu_seqlens_k", slots="cu_seqlens_k"
)


def _tile(gpu: Gpu, widths: tiles.Widths, rows: int) -> Tile:
    """Left to choose, ptxas squeezes this kernel into 168 registers, and spills."""
    return halved_if_wide(gpu, widths, rows)._replace(registers=248)


def _launcher(splits: Callable[[Gpu, int], bool], tile: tiles.Rule) -> Callable[..., Tensor]:
    """`splits(gpu, programs)` says whether to split the keys of a batch that has so many programs without it."""

    @replayable
    def qsa(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_k: int,
        softmax_scale: float,
    ) -> Tensor:
        keys, dims = arguments.cache(q, k, v, None)
        batch, scale, out = q.shape[0], float(softmax_scale), empty(q.shape, q.dtype, q.device)
        problem = SlotProblem(
            guard(_ALARM.on(q.device), batch),
            heads(q),
            q_rows=cu_seqlens_q.contiguous(),
            kv_offsets=cu_seqlens_k.contiguous(),
            listed_code=varying(len(k)),
            cached=keys,
            cached_scale=scale,
            v_scale=1.0,
        )
        variant = Variant(one_token=True, positive_scale=scale > 0)
        plan = plan_for(q.device, dims._replace(shared_kv=False), SLOTS, variant, Portable(tile), SlotConstants())
        if splits(gpu_of(q.device), batch * dims.kv_heads):
            plan.run(problem, destination(out), batch, batch, 1, min(k.shape[0], batch * int(max_seqlen_k)))
        else:
            plan.run_unsplit(problem, destination(out), batch, batch)
        return out

    return qsa


qsa = _launcher(lambda gpu, programs: True, _tile)
qsa_unsplit = _launcher(lambda gpu, programs: False, _tile)
# No request has more than 2055 keys, so none can hold up the rest for long. Once each SM has a program, the call is
# one launch without scratch or a merge.
qsa_sm121 = _launcher(lambda gpu, programs: programs < gpu.sm_count, qwen38_on_sm121)
