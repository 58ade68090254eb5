"""From block scores to selection rows.

One program a row bisects for a threshold that the wanted number of scores reach, and then lists those blocks in
order. That needs no sort, takes any `topk` and any number of blocks, and gives a tie to the earlier block.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.checks import report
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import Constants, constants, launch
from kernelcat.kernels.triton.sparse.block_scores import ROW_UNIT, Choice
from kernelcat.kernels.triton.sparse.indexer import Indexer, extent

# The rank of a block that does not compete. No score has it.
_ABSENT = tl.constexpr(-(2**31) + 1)
_HIGHEST = tl.constexpr(2**31 - 1)
_FILL = tl.constexpr(128)


@triton.jit
def _ranks(scores: tl.tensor, start: tl.tensor, end: tl.tensor, CHUNK: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Integers in the order of the scores of `CHUNK` blocks from `start`. Blocks from `end` on do not compete."""
    block = start + tl.arange(0, CHUNK)
    bits = tl.load(scores + block, block < tl.cdiv(end, ROW_UNIT) * ROW_UNIT, 0.0).to(tl.int32, bitcast=True)
    rank = tl.maximum(bits ^ ((bits >> 31) & _HIGHEST), _ABSENT + 1)
    return tl.where((block >= C.init_blocks) & (block < end), rank, _ABSENT)


@triton.jit
def _threshold(
    held: tl.tensor, scores: tl.tensor, end: tl.tensor, MORE: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A rank, and how many blocks of exactly that rank are chosen along with all those above it."""
    CHUNK: tl.constexpr = held.shape[0]
    WANTED: tl.constexpr = C.topk - C.init_blocks - C.local_blocks
    if MORE:
        low, high = tl.full([], _ABSENT + 1, tl.int32), tl.full([], _HIGHEST, tl.int32)
    else:
        low, high = tl.min(tl.where(held == _ABSENT, _HIGHEST, held)), tl.max(held)
    # `reach` blocks have a rank of at least `low`, and `above` have one over `high`.
    reach, above = end - C.init_blocks, end * 0
    while (reach > WANTED) & (low < high):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        hits = (held >= middle).to(tl.int32)
        if MORE:
            for start in range(CHUNK, end, CHUNK):
                hits += (_ranks(scores, start, end, CHUNK, C) >= middle).to(tl.int32)
        found = tl.sum(hits)
        enough = found >= WANTED
        low, reach = tl.where(enough, middle, low), tl.where(enough, found, reach)
        high, above = tl.where(enough, high, middle - 1), tl.where(enough, above, found)
    return low, WANTED - above


@triton.jit
def _list(
    ranks: tl.tensor, start: tl.tensor, threshold: tl.tuple, before: tl.tuple, row: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Write a chunk's chosen blocks. `before` counts the earlier chunks' blocks above the threshold, and at it."""
    low, ties = threshold
    # Both counts fit in half an integer, so one scan serves.
    marks = (ranks > low).to(tl.int32) + ((ranks == low).to(tl.int32) << 16)
    running = tl.cumsum(marks, 0)
    higher, equal = before[0] + (running & 0xFFFF), before[1] + (running >> 16)
    chosen = (ranks > low) | ((ranks == low) & (equal <= ties))
    place = C.init_blocks + higher + tl.minimum(equal, ties) - 1
    tl.store(row + place, start + tl.arange(0, ranks.shape[0]), chosen)
    total = tl.sum(marks)
    return before[0] + (total & 0xFFFF), before[1] + (total >> 16)


@triton.jit
def _choose(
    scores: tl.tensor, end: tl.tensor, row: tl.tensor, CHUNK: tl.constexpr, MORE: tl.constexpr, C: tl.constexpr
) -> None:
    """The first `CHUNK` scores stay in registers. With `MORE`, there are others, which are read again each round."""
    held = _ranks(scores, 0, end, CHUNK, C)
    threshold = _threshold(held, scores, end, MORE, C)
    before = _list(held, 0, threshold, (end * 0, end * 0), row, C)
    if MORE:
        for start in range(CHUNK, end, CHUNK):
            before = _list(_ranks(scores, start, end, CHUNK, C), start, threshold, before, row, C)


@triton.jit(do_not_specialize=["count", "width_units"])
def _top_blocks(
    p: Indexer,
    scores: tl.tensor,
    lengths: tl.tensor,
    selection: tl.tensor,
    count: tl.tensor,
    width_units: tl.tensor,
    C: tl.constexpr,
) -> None:
    wait_for_previous(C.pdl)
    if lengths is None:
        request = extent(p, tl.program_id(0) % count, count > 0)
        report(p.limits.alarm, request.fault)
        length = request.position + request.tokens
    else:
        length = tl.load(lengths + tl.program_id(0) % count)
    index, width = tl.program_id(0).to(tl.int64), width_units * ROW_UNIT
    blocks = tl.minimum(tl.cdiv(length, C.block_size), width)
    own, row, end = scores + index * width, selection + index * C.topk, blocks - C.local_blocks

    # The entries that no score affects.
    for start in range(0, C.topk, _FILL):
        place = start + tl.arange(0, _FILL)
        local = place >= C.topk - C.local_blocks
        block = tl.where(local & (blocks > C.topk), place + blocks - C.topk, place)
        fixed = (blocks <= C.topk) | (place < C.init_blocks) | local
        tl.store(row + place, tl.where(block < blocks, block, -1), fixed & (place < C.topk))

    if blocks > C.topk:
        # A round takes time in proportion to the chunk, so short rows get a smaller one.
        if end <= C.chunk // 8:
            _choose(own, end, row, C.chunk // 8, False, C)
        elif end <= C.chunk // 2:
            _choose(own, end, row, C.chunk // 2, False, C)
        elif end <= C.chunk:
            _choose(own, end, row, C.chunk, False, C)
        else:
            _choose(own, end, row, C.chunk, True, C)


def _warps(one_token: bool) -> int:
    """Prefill has rows enough to fill the card with single warps, which count without a barrier."""
    return 4 if one_token else 1


@functools.cache
def _constants(choice: Choice, warps: int, pdl: bool) -> Constants:
    return constants(**choice._asdict(), chunk=1024 * min(warps, 2), pdl=pdl)


def top_blocks(p: Indexer | None, scores: Tensor, choice: Choice, lengths: Tensor | None = None) -> Tensor:
    """The selection `[heads, rows, topk]`. Prefill gives its rows' `lengths`; in decode, a row is a request."""
    (heads, count, width), device, one_token = scores.shape, scores.device, lengths is None
    selection = torch.empty(heads, count, choice.topk, dtype=torch.int32, device=device)
    warps, pdl = _warps(one_token), one_token and gpu_of(device).has_pdl
    arguments = p if one_token else None, scores, lengths, selection, count, width // ROW_UNIT.value
    fixed = _constants(choice, warps, pdl)
    launch(_top_blocks, (heads * count,), device, *arguments, C=fixed, num_warps=warps, launch_pdl=pdl)
    return selection
