"""Causal attention on the core over a paged cache that already holds the queries' own keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.paged.arguments import pages_of, view
from kernelcat.kernels.triton.attention.paged.body import PAGED
from kernelcat.kernels.triton.attention.paged.problem import Extents, Factor, PagedConstants, PagedProblem, Scales
from kernelcat.kernels.triton.attention.plan.kernels import Portable
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.attention.plan.tiles import halved_if_wide
from kernelcat.kernels.triton.common.tensors import pack_count
from kernelcat.kernels.triton.runtime.replay import replayable

# A split's result, fp32 for every draft and head, weighs as much as several tiles of fp8 keys.
_SOURCE = replace(PAGED, min_split_tiles=8)
_ALARM = Alarm(
    "attention.unified_attention_3d_mtp_func",
    q_offsets="cu_seqlens_q",
    longest="max_seqlen_q",
    lengths="seqused_k",
    pages="block_table",
)


def _launcher(split: bool) -> Callable[..., Tensor]:
    @replayable
    def mtp(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        cu_seqlens_q: Tensor,
        seqused_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        softmax_scale: float,
        block_table: Tensor,
        k_descale: Tensor | None,
        v_descale: Tensor | None,
    ) -> Tensor:
        (tokens, query_heads, head_dim), (_, page, kv_heads, v_dim) = q.shape, v.shape
        batch, scale = seqused_k.numel(), float(softmax_scale)
        k_factor, v_factor = (Factor() if descale is None else Factor(descale, 0) for descale in (k_descale, v_descale))
        problem = PagedProblem(
            guard(_ALARM.on(q.device), tokens, max_seqlen_q),
            view(q, False),
            view(k, False),
            view(v, False),
            Extents(cu_seqlens_q.contiguous(), size_code=pack_count(tokens)),
            *pages_of(block_table, seqused_k, len(k), page),
            Scales(scale, 1.0, k=k_factor, v=v_factor),
            Scoring(),
        )
        dims = Dims(query_heads, kv_heads, head_dim, v_dim, q.itemsize, k.itemsize)
        positive = scale > 0 and k_descale is None
        variant = Variant(causal=True, positive_scale=positive, invariant=not split)
        plan = plan_for(q.device, dims, _SOURCE, variant, Portable(halved_if_wide), PagedConstants(page))
        reach = min(int(max_seqlen_k), block_table.shape[1] * page)
        plan.run(problem, destination(out), batch, tokens, int(max_seqlen_q), batch * reach, reach)
        return out

    return mtp


mtp = _launcher(split=True)
mtp_unsplit = _launcher(split=False)
