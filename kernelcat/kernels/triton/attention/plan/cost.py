"""What the host knows of a batch, and from that, whether splitting its keys or its kinds of request pays.

Times are counted in tiles of 128 rows by 128 keys on one SM, and were fitted on an H200.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kernelcat.kernels.triton.runtime.launch import cdiv

_TILE = 128
# What a call takes besides its tiles: run whole, split, and split so that programs start more than one request.
_WHOLE, _SPLIT, _SPLIT_ACROSS_REQUESTS = 2, 8, 10
# Beside a call this long, a launch that finds no work is negligible.
_LONG_CALL = 50


class Workload(NamedTuple):
    """`batch` requests with `tokens` queries in all, at most `longest` each, behind `keys` earlier keys in all."""

    batch: int
    tokens: int
    longest: int
    keys: int

    def times(self, group: int, kv_heads: int, sm_count: int) -> tuple[float, float]:
        """Estimates for running each tile of queries whole, and for splitting the keys."""
        batch, lanes = self.batch, cdiv(self.longest * group, _TILE)
        mean, last = ((self.keys / batch + self.longest * share) / _TILE for share in (0.5, 1))
        waves = cdiv(kv_heads * min(cdiv(self.tokens * group, _TILE) + batch // 2, batch * lanes), sm_count)
        # The longest of several requests ends last.
        whole = max(mean * waves, last * (1.25 if batch > 1 else 1)) + _WHOLE
        # Every request gets programs for as many rows as the longest, which short ones leave idle.
        splits = sm_count // (lanes * kv_heads)
        overhead = _SPLIT if splits >= 2 * batch else _SPLIT_ACROSS_REQUESTS
        return whole, last * batch / splits + overhead if splits else math.inf

    def is_mixed(self, few: int, time: float) -> bool:
        """Whether requests of `few` tokens may stand among the others, and are worth a launch of their own."""
        if self.tokens > (self.batch - 1) * self.longest + few:
            return False
        most_are_short = self.batch * self.longest > 3 * self.tokens
        return time > _LONG_CALL or (most_are_short and self.keys > self.batch * _TILE * _SPLIT)

    def long_part(self) -> Workload:
        """A guess at the rest of a mixed batch: as few requests as can hold its tokens."""
        batch = cdiv(self.tokens, self.longest)
        return self._replace(batch=batch, keys=self.keys * batch // self.batch)
