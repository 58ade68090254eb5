"""Which warps the prefill kernel has, and how they share an SM's registers."""

from __future__ import annotations

import triton

from kernelcat.kernels.triton.runtime.launch import Constants

# Places in the list of all roles in `prefill_sm90`.
_CONSUMERS, _RELAY, _PRODUCER, _LOADERS = (0, 1, 2), 3, 4, (5, 6, 7)


@triton.constexpr_function
def partitions(has_tma_warps: bool, C: Constants) -> tuple[tuple[int, int, int], ...]:
    """The role, the warps, and the registers of a thread, for each partition. Triton gives the first what is left.

    The warps of a warpgroup have the same number of registers. The numbers of four warpgroups add up to at most 512,
    and those of three to 504.
    """
    consumers, relayed = C.block_m.value // 64, C.relayed.value
    relay = [(_RELAY, 4, 40)] * relayed
    if relayed:
        each, rest = 208, 56
    elif has_tma_warps:
        each, rest = (216, 72) if consumers == 2 else (160, 32) if C.speculative.value else (152, 56)
    else:
        each, rest = (208, 88) if consumers == 2 else (144, 80) if C.narrow.value else (152, 56)
    single_warps = [(role, 1, rest) for role in (_PRODUCER, *_LOADERS)]
    others = relay + single_warps if has_tma_warps else [(_PRODUCER, 4, rest), *relay]
    return (*((role, 4, each) for role in _CONSUMERS[:consumers]), *others)


@triton.constexpr_function
def count_partitions(has_tma_warps: bool, C: Constants) -> int:
    return len(partitions(has_tma_warps, C))
