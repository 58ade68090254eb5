"""Decode on the core over keys that are packed in consecutive rows."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention import arguments, ragged, tiles
from kernelcat.kernels.triton.attention.plan import destination, heads, plan_for
from kernelcat.kernels.triton.attention.queries import Rows
from kernelcat.kernels.triton.attention.ragged import Ragged
from kernelcat.kernels.triton.attention.softmax import State
from kernelcat.kernels.triton.attention.variants.tile_rules import halved_if_wide, qwen38_on_sm121
from kernelcat.kernels.triton.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.replay import empty, replayable


class Packed(NamedTuple):
    """Decode requests, and the row of each one's query."""

    requests: Ragged
    q_rows: tl.tensor


@triton.jit
def sizes(p: Packed, request: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    _, tokens, key_tiles = ragged.sizes(p.requests, request, live, C)
    return tl.load(p.q_rows + request, live, 0).to(tl.int32), tokens, key_tiles


@triton.jit
def body(
    p: Packed, request: tl.tensor, rows: Rows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    return ragged.body(p.requests, request, rows, first_tile, last_tile, C)


def _launcher(splits: Callable[[Gpu, int], bool], tile: Callable[..., tiles.Tile]) -> Callable[..., Tensor]:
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
        requests = Ragged(heads(q), kv_offsets=cu_seqlens_k.contiguous(), cached=keys, cached_scale=scale, v_scale=1.0)
        problem = Packed(requests, cu_seqlens_q.contiguous())
        plan = plan_for(
            q.device,
            dims._replace(shared_kv=False),
            sys.modules[__name__],
            one_token=True,
            positive_scale=scale > 0,
            masked_prefix=False,
            key_tile=tile,
        )
        if splits(gpu_of(q.device), batch * dims.kv_heads):
            plan.run(problem, destination(out), batch, batch, 1, min(k.shape[0], batch * int(max_seqlen_k)))
        else:
            plan.run_unsplit(problem, destination(out), batch, batch)
        return out

    return qsa


qsa = _launcher(lambda gpu, programs: True, halved_if_wide)
qsa_unsplit = _launcher(lambda gpu, programs: False, halved_if_wide)
# No request has more than 2055 keys, so none can hold up the rest for long. Once each SM has a program, the call is
# one launch without scratch or a merge.
qsa_sm121 = _launcher(lambda gpu, programs: programs < gpu.sm_count, qwen38_on_sm121)
