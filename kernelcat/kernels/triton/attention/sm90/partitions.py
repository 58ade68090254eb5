"""Which warps the prefill kernel has, and how they share an SM's registers."""

from __future__ import annotations

import triton

from kernelcat.kernels.triton.runtime.launch import Constants

# Places in the list of all roles in `prefill_sm90`. There are up to 3 consumers and `io_warp`s, and 4 `tma_warps`.
_CONSUMER, _RELAY, _PRODUCER, _IO, _KEYS, _VALUES = 0, 3, 4, 5, 8, 10


@triton.constexpr_function
def partitions(has_tma_warps: bool, C: Constants) -> tuple[tuple[int, int, int], ...]:
    """The role, the warps, and the registers of a thread, for each partition. Triton gives the first what is left.

    The warps of a warpgroup have the same number of registers. The numbers of all warpgroups add up to at most 512,
    and to 504 or 480 if there are three or five.
    """
    consumers, relayed = C.block_m.value // 64, C.relayed.value
    relay = [(_RELAY, 4, 40)] * relayed
    if not has_tma_warps:
        each, rest = (208, 56 if relayed else 88) if consumers == 2 else (144, 80) if C.narrow.value else (152, 56)
        others = [(_PRODUCER, 4, rest), *relay]
    else:
        roles = [_PRODUCER, *range(_IO, _IO + C.io_warps.value)]
        roles += [first + share for first in (_KEYS, _VALUES) for share in range(C.tma_warps.value)]
        if relayed or len(roles) > 4:
            each, rest = (208 if consumers == 2 else 120), 56
        else:
            each, rest = (216, 72) if consumers == 2 else (160, 32) if C.speculative.value else (152, 56)
        # Triton fills up the last warpgroup with idle warps, and places a pair of them ahead of the single ones.
        leading = len(roles) if consumers == 3 else 2 if len(roles) % 4 in (1, 2) else 4
        others = relay + [(role, 1, rest if place < leading else 40) for place, role in enumerate(roles)]
    return (*((_CONSUMER + i, 4, each) for i in range(consumers)), *others)


@triton.constexpr_function
def count_partitions(has_tma_warps: bool, C: Constants) -> int:
    return len(partitions(has_tma_warps, C))
