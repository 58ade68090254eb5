"""From dot products to scores.

`score` applies the scale, log-n scaling, the logit cap, the temperature and `score_mod`. `biased` then adds ALiBi, and
a relative bias from a table or from T5's buckets.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import QueryRows, row_starts
from kernelcat.kernels.triton.attention.core.mask import look_up
from kernelcat.kernels.triton.common.lse import LOG2E, NEG_INF
from kernelcat.kernels.triton.common.tensors import Heads


class Scoring(NamedTuple):
    """The steps after the scale. Each is None when it is off.

    The last ones are left to `biased`: ALiBi's slope for each head, a bias for each bucket and head, or a table like
    a mask's.
    """

    cap: tl.tensor = None
    temperature_len: tl.tensor = None
    aux: Heads | None = None
    aux_len: tl.tensor = None
    logn_length: tl.tensor = None
    slopes: tl.tensor = None
    buckets: Heads | None = None
    table: tl.tensor = None
    table_stride: tl.tensor = None


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the exponential form cancels, and a large cap would magnify that error.
    square = x * x
    series = x * (1.0 + square * (square * (2.0 / 15.0) - 1.0 / 3.0))
    return tl.where(square < 1.0 / 64.0, series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2E)) + 1.0))


@triton.jit
def _stretched(factor: tl.tensor, count: tl.tensor, length: tl.tensor, ones: tl.tensor) -> tl.tensor:
    """`factor` times the logarithm of `count` to the base `length`, where that is above 1."""
    return factor * tl.log(tl.maximum(count.to(tl.float32), length)) / tl.log(ones * length)


@triton.jit
def score(
    dots: tl.tensor,
    scale: tl.tensor,
    scoring: Scoring,
    rows: QueryRows,
    q_pos: tl.tensor,
    kv_pos: tl.tensor,
    seen: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile and a positive factor for each row, whose product is the score in units of ln 2.

    The factor is kept apart because the softmax applies it for free, in the multiply-add before each exponential.
    """
    s, factor = dots, scale
    ones = (q_pos * 0 + 1).to(tl.float32)  # in the layout of the rows, which a Gluon kernel cannot infer
    if not C.positive_scale:
        s, factor = s * factor[:, None], ones
    if scoring.logn_length is not None:
        factor = _stretched(factor, q_pos + 1, scoring.logn_length, ones)
    if scoring.cap is not None:
        s, factor = _tanh(s * (factor / scoring.cap)[:, None]), ones * scoring.cap
    if scoring.temperature_len is not None:
        factor = _stretched(factor, q_pos, scoring.temperature_len, ones)
    if scoring.aux is not None:
        aux = scoring.aux
        s = C.score_mod(
            s * factor[:, None],
            q_pos[:, None],
            kv_pos[None, :],
            rows.q_row[:, None],
            rows.head[:, None].to(tl.int64),
            seen & rows.live[:, None],
            aux.base,
            aux.row_stride,
            aux.head_stride,
            scoring.aux_len,
        )
        factor = ones
    # A scale that underflows to 0 would turn a hidden key's -inf into NaN.
    return s, tl.maximum(factor * LOG2E, 1e-37, tl.PropagateNan.ALL)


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
    rows: QueryRows,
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
