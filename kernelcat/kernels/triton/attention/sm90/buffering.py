"""How the prefill kernel brings keys and values to its consumers, by the kind of call."""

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
KNOBS = {}


class Buffering(NamedTuple):
    """It is part of `C`."""

    v_main: int  # the columns of values in a tile's main part
    v_tail: int  # and in its tail, or 0
    v_step: int  # and in one instruction
    passes: int  # over the keys, each for `v_main` columns of the result
    spare_values: int  # stages of values beyond those of the keys
    overlaps: bool  # a consumer multiplies during its own softmax
    shuffles: bool  # results reach the layout of their stores by shuffles, not through shared memory
    box: int = 0  # the rows of a page that TMA moves at once, or 0 if pages are gathered
    run: int = 1  # the consecutive rows of a page that one thread gathers
    key_step: int = 1  # tiles begin at multiples of this, which keeps each box and run within a page
    relayed: bool = False  # tiles pass through the `relay`
    fp8_stages: int = 0  # of tiles that wait to be widened
    tree: bool = False  # there is a tree mask
    placed: bool = False  # there are position offsets
    late: bool = False
    turns: bool = False
    tma_warps: bool = False
    q_stages: int = 1
    eager: bool = False


def _drafts(setup: Setup) -> tuple[bool, bool]:
    """Whether a call has position offsets, and whether it has a tree mask."""
    return (setup.own.extras[2], setup.own.extras[3]) if isinstance(setup.own, PagedConstants) else (False, False)


def is_relayed(setup: Setup) -> bool:
    return setup.dims.kv_bytes == 1


def for_slots(setup: Setup, tile: Tile) -> Buffering:
    dims, shape = setup.dims, setup.shape
    main, tail = (shape.main_tile, shape.tail_tile) if dims.v_dim == dims.head_dim else (shape.v_tile, 0)
    passes = -(-main // _WIDEST_VALUES)
    # Values are freed late in a step and needed early in one. At this width there is room for a further tile.
    spare = int(dims.head_dim == 128 and tile.block_m == 128 and dims.kv_bytes == 2)
    overlaps = tile.block_m == 128 or tile.block_n < 128
    return Buffering(main // passes, tail, main // passes, passes, spare, overlaps, passes > 1 or dims.kv_bytes == 1)


def for_pages(setup: Setup, tile: Tile) -> Buffering:
    """Short tiles gain nothing from `tma_warps`, which also leave too few registers for values 256 wide."""
    dims, page, relayed = setup.dims, setup.own.page, KNOBS.get("relayed", is_relayed(setup))
    box, run = math.gcd(page or tile.block_n, tile.block_n), math.gcd(page or 1, tile.block_n // 16)
    box = box if box == tile.block_n or (box >= _SMALLEST_BOX and not (setup.variant.narrow and tile.block_m == 192)) else 0
    warps = 0 < box < tile.block_n and KNOBS.get('warps', tile.block_m == 128)
    (placed, tree), plain = _drafts(setup), for_slots(setup, tile)
    return plain._replace(
        # With four warpgroups the kernel starts with 128 registers, and ptxas refuses an instruction that needs more.
        v_step=min(plain.v_main, 128) if relayed or warps else plain.v_step,
        box=box,
        tma_warps=warps,
        run=run,
        key_step=tile.block_n if setup.variant.invariant else max(box, run) if page else 1,
        relayed=relayed,
        fp8_stages=1 if dims.head_dim * dims.q_bytes == 512 else 2,
        late=dims.head_dim == 512,
        tree=tree,
        placed=placed,
    )._replace(**{k: v for k, v in KNOBS.items() if k in Buffering._fields})
