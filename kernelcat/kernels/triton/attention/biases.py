"""What is added to the scores last: ALiBi, and a relative bias from a table or from T5's buckets."""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.masks import look_up
from kernelcat.kernels.triton.attention.queries import Rows, row_starts
from kernelcat.kernels.triton.attention.scores import Scoring
from kernelcat.kernels.triton.lse import LOG2E, NEG_INF

_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _bucket(ahead: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first `C.exact_buckets` distances have a bucket each, and a further one begins at each of `C.bucket_starts`.

    Keys ahead of the query have the buckets from `C.buckets_ahead` on, unless that is 0. Counting the edges that a
    distance has passed is exact, which a logarithm is not where it matters: on them.
    """
    distance = tl.abs(ahead) if C.buckets_ahead > 0 else tl.maximum(-ahead, 0)
    bucket = tl.minimum(distance, C.exact_buckets)
    for i in tl.static_range(C.bucket_edges):
        bucket += (distance >= C.bucket_starts[i]).to(tl.int32)
    return bucket + tl.where(ahead > 0, C.buckets_ahead, 0)


@triton.jit
def _plus(s: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return s * factor[:, None] + addend, factor * 0 + 1


@triton.jit
def _in_scores_units(entries: tl.tensor) -> tl.tensor:
    """Tables that also mask hold their dtype's lowest number, which must stay finite."""
    wide = entries.to(tl.float32)
    return tl.where(wide == NEG_INF, wide, tl.maximum(wide * LOG2E, _LOWEST, tl.PropagateNan.ALL))


@triton.jit
def biased(
    s: tl.tensor,
    factor: tl.tensor,
    scoring: Scoring,
    rows: Rows,
    q_pos: tl.tensor,
    index: tl.tensor,
    kv_pos: tl.tensor,
    seen: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Takes and returns what `score` returns, for the keys number `index`. Only a table needs that, and `seen`."""
    if scoring.slopes is not None:
        slope = -tl.load(scoring.slopes + rows.head).to(tl.float32) * LOG2E
        s, factor = _plus(s, factor, slope[:, None] * tl.abs((kv_pos[None, :] - q_pos[:, None]).to(tl.float32)))
    if scoring.buckets is not None:
        entries = tl.load(row_starts(scoring.buckets, _bucket(kv_pos[None, :] - q_pos[:, None], C), rows.head[:, None]))
        s, factor = _plus(s, factor, _in_scores_units(entries))
    if scoring.table is not None:
        entries = look_up(scoring.table, scoring.table_stride, index, seen & rows.live[:, None])
        s, factor = _plus(s, factor, _in_scores_units(entries))
    return s, factor
