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
    spare_values: int  # stages of values beyond those of the keys, or -1 for one fewer
    key_step: int  # tiles begin at multiples of this, which keeps each box and run within a page
    speculative: bool  # the softmax is `weights.speculative_step`
    values_first: bool  # a step ends its product of values before it starts that of keys
    key_parts: int = 1  # a tile of keys takes so many stages, each with some of its columns
    box: int = 0  # the rows of a page that TMA moves at once, or 0 if pages are gathered
    lead: int = 2  # the next ticket is drawn when so many tiles remain to be loaded
    run: int = 1  # the consecutive rows of a page that one thread gathers
    relayed: bool = False  # the cache is e4m3, and its tiles pass through the `relay`
    fp8_stages: int = 0  # of tiles that wait there to be widened
    placed: bool = False  # the call has position offsets
    tree: bool = False  # and a tree mask


def _parts_of_keys(setup: Setup) -> int:
    """Beside queries of dim 512, shared memory holds two tiles of 32 keys, or the two halves of one tile of 64.

    A product with 32 keys waits for shared memory, from which it reads twice as many queries as keys. But the taller
    tile leaves the values a single stage, and `hidden_keys` needs a second. In the batch-invariant mode a call has the
    same bits with and without key bounds, and so the same tile.
    """
    if not isinstance(setup.own, PagedConstants) or setup.dims.v_dim <= _WIDEST_VALUES:
        return 1
    _mask, _bias, _placed, tree, *_ = setup.own.extras
    return 1 if tree or setup.variant.bounded or setup.variant.invariant else 2


def prefill_tile(setup: Setup) -> Tile:
    dims, variant = setup.dims, setup.variant
    # The relay has the place of a third consumer.
    if variant.narrow and dims.head_dim <= 128 and dims.kv_bytes == 2:
        # A window wastes less of a short tile, and a third warpgroup hides the frequent starts and ends.
        return Tile(block_m=192, block_n=32, num_warps=4, prefetch=5)
    block_n = 128 if dims.v_dim <= 128 else 64 if dims.v_dim <= 256 else 32 * _parts_of_keys(setup)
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
    # The small pages of a narrow window are gathered, since `tma_warps` start a short call more slowly.
    smallest = _SMALLEST_BOX if tile.block_m == 128 else tile.block_n
    box, relayed = box if box >= smallest else 0, dims.kv_bytes == 1
    _mask, _bias, placed, tree, *_ = setup.own.extras
    # A third consumer has the registers to speculate only on the narrowest heads, and with a simple mask.
    simple = box > 0 and dims.head_dim <= 64 and not (setup.variant.bounded or placed or tree)
    parts = _parts_of_keys(setup)
    return plain._replace(
        key_parts=parts,
        spare_values=plain.spare_values - (parts - 1),
        # With four warpgroups the kernel starts with 128 registers, and ptxas refuses an instruction that needs more.
        v_step=min(plain.v_main, 128) if relayed else plain.v_main,
        speculative=plain.speculative or (plain.values_first and simple),
        # Triton 3.9 copies the weights for each of two instructions, and at dim 256 those do not fit beside scores.
        values_first=plain.values_first or (relayed and tile.block_n == 64),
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
