"""The prefill kernel's tile for a kind of call, and how keys and values reach its consumers."""

from __future__ import annotations

import math
from typing import NamedTuple

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.paged.problem import PagedConstants
from kernelcat.kernels.triton.attention.plan.setup import Setup

# A box of fewer rows would leave TMA with more instructions than it saves.
_SMALLEST_BOX = 16
# The sums of more columns would not fit a consumer's registers.
_WIDEST_VALUES = 256


class Buffering(NamedTuple):
    """It is part of `C`."""

    v_main: int  # the columns of values in a tile's main part
    v_tail: int  # and in its tail, or 0
    v_step: int  # and in one instruction
    passes: int  # over the keys, each for `v_main` columns of the result
    spare_values: int  # stages of values beyond those of the keys
    key_step: int  # tiles begin at multiples of this, which keeps each box and run within a page
    speculative: bool  # the softmax is `weights.speculative_step`
    values_first: bool  # a step ends its product of values before it starts that of keys
    box: int = 0  # the rows of a page that TMA moves at once, or 0 if pages are gathered
    tma_warps: int = 1  # for the keys, and as many for the values
    io_warps: int = 1  # if there is one for each consumer, they store the results too
    lead: int = 2  # the next ticket is drawn when so many tiles remain to be loaded
    run: int = 1  # the consecutive rows of a page that one thread gathers
    relayed: bool = False  # the cache is e4m3, and its tiles pass through the `relay`
    fp8_stages: int = 0  # of tiles that wait there to be widened
    placed: bool = False  # the call has position offsets
    tree: bool = False  # and a tree mask


def prefill_tile(setup: Setup) -> Tile:
    dims, variant = setup.dims, setup.variant
    # The relay has the place of a third consumer.
    if variant.narrow and dims.head_dim <= 128 and dims.kv_bytes == 2:
        # A window wastes less of a short tile, and a third warpgroup hides the frequent starts and ends.
        return Tile(block_m=192, block_n=32, num_warps=4, prefetch=5)
    block_n = 128 if dims.v_dim <= 128 else 64 if dims.v_dim <= 256 else 32
    prefetch = 3 if dims.head_dim <= 64 else 2 if dims.head_dim <= 96 or dims.q_bytes == 1 else 1
    # Narrow heads are bound by the softmax, and a third consumer gains 10% where there is no diagonal to waste it on.
    # It cannot always speculate, so in the batch-invariant mode it would have other bits.
    whole = isinstance(setup.own, PagedConstants) and (setup.own.page or block_n) % block_n == 0
    three = whole and dims.head_dim <= 96 and dims.kv_bytes == 2 and not (variant.causal or variant.invariant)
    return Tile(block_m=192 if three else 128, block_n=block_n, num_warps=4, prefetch=prefetch, resident=1)


def for_slots(setup: Setup, tile: Tile) -> Buffering:
    dims, shape = setup.dims, setup.shape
    main, tail = (shape.main_tile, shape.tail_tile) if dims.v_dim == dims.head_dim else (shape.v_tile, 0)
    width = min(main, _WIDEST_VALUES)
    # Values are freed late in a step and needed early in one. At this width there is room for a further tile.
    spare = int(dims.head_dim == 128 and tile.block_m == 128 and dims.kv_bytes == 2)
    step = tile.block_n if setup.variant.invariant else 1
    # Wider heads spend little of their time on the softmax, and in a narrow window most rows' maxima keep moving.
    speculative, values_first = tile.block_n == 128 and tile.block_m == 128, tile.block_n == 128 and tile.block_m == 192
    return Buffering(width, tail, width, main // width, spare, step, speculative, values_first)


def for_pages(setup: Setup, tile: Tile) -> Buffering:
    dims, page, plain = setup.dims, setup.own.page, for_slots(setup, tile)
    box, run = math.gcd(page or tile.block_n, tile.block_n), math.gcd(page or 1, tile.block_n // 16)
    box, relayed = box if box >= _SMALLEST_BOX else 0, dims.kv_bytes == 1
    _mask, _bias, placed, tree, *_ = setup.own.extras
    # A fourth warpgroup has the warps that store results and those that share the boxes, unless it is the relay or a
    # third consumer. Only the consumers of narrow windows leave registers for a fifth, and those of dim 256 need all.
    further = box > 0 and not relayed and not plain.values_first and tile.block_n != 64
    shares = 2 if further and tile.block_m == 128 else 1
    box = min(box, tile.block_n // shares)
    # A third consumer has the registers to speculate only on the narrowest heads, and with a simple mask.
    simple = box > 0 and dims.head_dim <= 64 and not (setup.variant.bounded or placed or tree)
    return plain._replace(
        # With four warpgroups the kernel starts with 128 registers, and ptxas refuses an instruction that needs more.
        v_step=min(plain.v_main, 128) if relayed or shares > 1 else plain.v_main,
        speculative=plain.speculative or (plain.values_first and simple),
        # Triton 3.9 copies the weights for each of two instructions, and at dim 256 those do not fit beside scores.
        values_first=plain.values_first or (relayed and tile.block_n == 64),
        tma_warps=shares,
        # Beside wider heads, shared memory has no room for the results.
        io_warps=tile.block_m // 64 if further and dims.head_dim <= 128 else 1,
        lead=8 if tile.block_m > 4 * tile.block_n else 2,
        key_step=max(plain.key_step, box if page else 1, run),
        box=box,
        run=run,
        relayed=relayed,
        # Beside 16-bit queries of dim 256, shared memory holds only one.
        fp8_stages=1 if dims.head_dim * dims.q_bytes > 256 else 2,
        placed=placed,
        tree=tree,
    )
