"""Numbering the segments into which long requests are cut, so that programs can take turns at them.

Segment `k` of a request is its new tokens from `k * size` on, at most `size` of them. Short requests have none, so the
decodes of a mixed batch take no programs.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.tensors import count_of
from kernelcat.kernels.triton.recurrent.batch import Batch, span_of

# Requests that are numbered at a time.
_STEP = tl.constexpr(128)


@triton.jit
def find_segment(batch: Batch, number: tl.tensor, size: tl.tensor, short: tl.tensor, FIRST: tl.constexpr) -> tl.tuple:
    """The request and the `k` of a segment, and the number of segments. Without such a segment, the request is `B`.

    Only requests of more than `short` tokens count, and only their segments from `k = FIRST` on.
    """
    requests = count_of(batch.requests)
    total, found = tl.zeros((), tl.int32), tl.zeros([_STEP], tl.int64) + (requests.to(tl.int64) << 32)
    for start in range(0, requests, _STEP):
        index = start + tl.arange(0, _STEP)
        begin, end, misplaced = span_of(batch, index)
        count = tl.where(misplaced | (index >= requests), 0, end - begin).to(tl.int32)
        segments = tl.where(count > short, (count - 1) // size + 1 - FIRST, 0)
        place = number - total - (tl.cumsum(segments, 0) - segments)
        # With the request in the high half and `k` in the low one, one reduction finds both.
        found = tl.where((place >= 0) & (place < segments), (index.to(tl.int64) << 32) + place + FIRST, found)
        total += tl.sum(segments)
    both = tl.min(found)
    return (both >> 32).to(tl.int32), both.to(tl.int32), total
