"""The kernels that a plan chooses between, and the portable ones that every card has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from triton.runtime.errors import OutOfResources

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.core.kernels import attention_fwd, attention_split_kv
from kernelcat.kernels.triton.attention.plan import tiles
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.plan.units import UnitLaunch, Units, blank_arguments, unit_constants
from kernelcat.kernels.triton.runtime.launch import compile_ahead, launch, resident_programs

Arguments = tuple[Any, ...]
# The last arguments of `attention_fwd`, where it needs no schedule.
_IN_ORDER = 1, None, 0, 0


class TiledKernel:
    """A kernel with its tile, which shrinks if the compiled kernel turns out not to fit the card.

    The tile rules can only estimate shared memory: masks, a `score_mod` and the compiler's version all add to it.
    """

    combine: Any = None
    """Stands in for the plan's `Combine`, if the kernel's partial results have a format of their own."""

    def __init__(self, kernel: Any, setup: Setup, tile: Tile, *records: Any) -> None:
        self.kernel, self._setup, self._records = kernel, setup, records
        self._use(tile)

    def _use(self, tile: Tile) -> None:
        # One assignment, so that another thread never pairs a tile with another's options.
        self._choice = tile, self._setup.launch_options(tile, *self._records)
        self.programs = 0
        """How many programs the card holds at once, or 0 before `load`."""

    @property
    def tile(self) -> Tile:
        return self._choice[0]

    def fitted(self, attempt: Callable[[Tile, dict[str, Any]], Any]) -> Any:
        """Call `attempt(tile, options)` until it fits. A kernel that does not is refused before it is launched."""
        while True:
            tile, options = self._choice
            try:
                return attempt(tile, options)
            except OutOfResources:
                if (less := tiles.smaller(tile)) is None:
                    raise
                self._use(less)

    def load(self, *args: Any) -> None:
        device, gpu = self._setup.device, self._setup.gpu
        compiled = self.fitted(lambda _, options: compile_ahead(self.kernel, device, *args, **options))
        self.programs = gpu.sm_count * min(resident_programs(compiled, gpu), self.tile.resident)


class QueryTiled(Protocol):
    """A kernel that goes by tiles of queries."""

    def run(self, problem: Any, out: Arguments, load: Workload, min_q_len: int) -> bool:
        """Serve the requests of `min_q_len` tokens or more. Returns whether the kernel ran for the first time."""

    def compile(self, problem: Any, out: Arguments) -> None: ...


class OwnSplit(Protocol):
    """A kernel for short requests that counts its splits and combines them by itself."""

    def run(self, problem: Any, out: Arguments, load: Workload, keys: int, max_q_len: int) -> bool:
        """Serve the requests of up to `max_q_len` tokens, which have at most so many `keys` with their new ones."""

    def compile(self, problem: Any, out: Arguments) -> None: ...


class PortableQueryTiled:
    """`attention_fwd`, with one program for each unit."""

    def __init__(self, setup: Setup, tile: Tile) -> None:
        # The grid must cover as many units as the scratch has room for, so each takes a whole tile's rows.
        record = unit_constants(setup, min_height=tile.block_m)
        self._setup, self._tiled = setup, TiledKernel(attention_fwd, setup, tile, record)
        self._units = functools.cache(lambda tile: Units(setup, tile, record))
        self._in_order = setup.variant.one_token and not setup.variant.invariant

    def run(self, problem: Any, out: Arguments, load: Workload, min_q_len: int) -> bool:
        device = self._setup.device
        if not (self._tiled.programs or self._in_order):
            self._load(problem, out)

        def attempt(tile: Tile, options: dict[str, Any]) -> bool:
            tiles = self._setup.count_tiles(load.batch, load.tokens, tile.block_m)
            if self._in_order:
                return launch(attention_fwd, (tiles,), device, problem, *out, load.batch, *_IN_ORDER, **options)
            units, programs = self._units(tile), self._tiled.programs or self._setup.gpu.sm_count
            capacity = units.capacity(load, programs)
            grid = tiles + capacity // tile.block_m
            attend = functools.partial(launch, attention_fwd, (grid,), device, **options)
            given = UnitLaunch(capacity, programs, starts=grid / programs if load.batch > 1 else 0)
            return units.run(problem, out, load.batch, min_q_len, given, attend)

        return self._tiled.fitted(attempt)

    def _load(self, problem: Any, out: Arguments) -> None:
        self._tiled.load(problem, *out, *((0, *_IN_ORDER) if self._in_order else blank_arguments(self._setup.device)))

    def compile(self, problem: Any, out: Arguments) -> None:
        self._load(problem, out)
        if not self._in_order:
            self._units(self._tiled.tile).compile(problem, out)


class Kernels(NamedTuple):
    """A card's kernels for one `Setup`."""

    query_tiled: QueryTiled
    split: Sequence[TiledKernel]  # with the arguments of `attention_split_kv`, in order of their rows
    decode_tokens: int  # the most tokens with which a request among longer ones gets a launch of the split kernel
    short_tokens: int  # the most with which it is still bound by reading keys, and so always split
    suits: Callable[[Any], bool] | None = None  # if false for a problem's addresses, the portable kernels serve it
    choose_split: Callable[[int], TiledKernel] | None = None  # by the batch's keys, in place of the plan's rule
    query_tiled_from: float = math.inf  # the number of tokens from which even decodes are not split
    prefers_split: bool = False  # the split kernel is the faster one for longer requests too, unless they are uneven
    own_split: OwnSplit | None = None  # in place of `split`


KernelsFor = Callable[[Setup], Kernels]
"""It is part of a plan's key, so it must be hashable."""


@dataclass(frozen=True)
class Portable:
    """Makes the portable `Kernels`."""

    key_tile: tiles.Rule | None = None  # the one tile of the split kernel, in place of `tiles.key_tiles`
    max_rows: int | None = None  # of every tile
    one_warp_registers: int | None = None  # for the tile that has a single warp

    def __call__(self, setup: Setup) -> Kernels:
        gpu, widths, group, one_token = setup.gpu, setup.widths, setup.shape.group, setup.variant.one_token
        max_rows = self.max_rows or 64
        if self.key_tile is None:
            key_tiles = tiles.key_tiles(gpu, widths, group, one_token, max_rows)
        else:
            key_tiles = [self.key_tile(gpu, widths, min(group if one_token else 64, max_rows))]
        query_tile = key_tiles[0] if one_token else key_tiles[-1]
        if not (one_token or self.max_rows):
            query_tile = tiles.query_tile(gpu, widths, setup.variant.narrow)
        if setup.variant.invariant:  # the folded result takes as many registers as the accumulator
            query_tile = query_tile._replace(registers=None)
        if key_tiles[0].num_warps == 1 and self.one_warp_registers:
            key_tiles[0] = key_tiles[0]._replace(registers=self.one_warp_registers, resident=8)
        split = [TiledKernel(attention_split_kv, setup, tile) for tile in key_tiles]
        decode_tokens, short_tokens = (max(key_tiles[i].block_m // group, 1) for i in (0, -1))
        return Kernels(PortableQueryTiled(setup, query_tile), split, decode_tokens, short_tokens)


PORTABLE = Portable()
