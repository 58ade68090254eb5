"""What the host knows of a batch, and from that, which launches it can do without.

How the work is divided is decided on the device. A launch that finds nothing to do still takes a microsecond or two.
"""

from __future__ import annotations

from typing import NamedTuple

from kernelcat.kernels.triton.attention.core.balance import NEVER_SPLIT
from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.runtime.launch import cdiv

# Requests with no more keys than this are too short for one of them to hold up a busy card.
_SHORT = 2048
# In pairs of a row and a key for each SM. Beside a call this long, a launch that finds no work is negligible.
_LONG_CALL = 50 * 128 * 128


class Workload(NamedTuple):
    """`batch` requests with `tokens` queries in all, at most `longest` each, behind `keys` earlier keys in all.

    No query sees more than `reach` keys.
    """

    batch: int
    tokens: int
    longest: int
    keys: int
    reach: int

    def most_tiles(self, tile: Tile) -> int:
        return cdiv(self.reach, tile.block_n)

    def may_split(self, group: int, kv_heads: int, tile: Tile, programs: int) -> bool:
        """Whether splitting keys could pay: to even out long and short requests, or to fill the card's last round."""
        if self.most_tiles(tile) <= NEVER_SPLIT.value:
            return False
        if self.batch > 1 and self.reach > _SHORT:
            return True
        rounds = cdiv(self.tokens * group, tile.block_m) * kv_heads / programs
        fills_the_card = rounds >= min(0.9 * -(-rounds // 1), 4)
        # A long prompt's last tiles take twice as long as the mean.
        return not fills_the_card or (rounds < 2 and self.longest > _SHORT)

    def is_mixed(self, few: int, heads: int, sm_count: int) -> bool:
        """Whether requests of `few` tokens may stand among the others, and are worth a launch of their own."""
        if self.tokens > (self.batch - 1) * self.longest + few:
            return False
        pairs = self.tokens * heads * (self.keys / self.batch + self.longest / 2)
        most_are_short = self.batch * self.longest > 3 * self.tokens
        return pairs > _LONG_CALL * sm_count or (most_are_short and self.keys > self.batch * 1024)
