"""Launching a kernel that takes units, with the kernels that schedule them and combine their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelcat.kernels.triton.attention.core.config import Tile, UnitConstants
from kernelcat.kernels.triton.attention.core.unit_kernels import (
    SCHEDULE_WARPS,
    clear_counter,
    combine_units,
    schedule_units,
)
from kernelcat.kernels.triton.attention.core.units import SMALL_BATCH, partial_words, scratch_words
from kernelcat.kernels.triton.attention.plan.combine import result_constants
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, launch
from kernelcat.kernels.triton.runtime.replay import empty

# The scratch holds the partial results of so many rounds of programs, or else so many numbers. Fixed splits cannot be
# made longer to fit, so they get more.
_USUAL_SCRATCH, _INVARIANT_SCRATCH = (3, 8 << 20), (8, 16 << 20)
# About how many programs of `combine_units` an SM holds.
_RESIDENT = 4
# Counted in requests that a program schedules for itself: what it takes besides those, and what `schedule_units` takes.
_FIXED_COST, _TABLE_COST = 5, 36
CLEARING = {"num_warps": 1, "launch_pdl": True}


def unit_constants(setup: Setup, min_height: int) -> UnitConstants:
    return UnitConstants(min_height, combine_rows=max(min(1024 // setup.shape.v_tile, 16), 2))


def blank_arguments(device: torch.device) -> tuple[Any, ...]:
    """Those of `attention_fwd` from `batch` on, to compile it with."""
    return 0, 0, torch.empty(0, dtype=torch.float32, device=device), 0, 0


class UnitLaunch(NamedTuple):
    """What a launch is given. The card holds so many of its `programs` at once."""

    capacity: int  # rows of scratch for partial results
    programs: int
    queued: bool = False  # tickets come from the counter, which must start at 0
    spare_rows: int = 0  # further rows, for the kernel's own use
    starts: float = 0  # how often an SM starts a new set of programs, if they do not stay


class Units:
    """For one tile of the attention kernel, whose `C` has the fields of `record`."""

    def __init__(self, setup: Setup, tile: Tile, record: UnitConstants) -> None:
        self._setup, self._tile, self._record = setup, tile, record
        # With fewer fields than the attention kernel's `C`, more plans share these kernels.
        blocks, pdl = Tile(tile.block_m, tile.block_n, SCHEDULE_WARPS, 0), setup.gpu.has_pdl
        self._scheduling = setup.launch_options(blocks, record)
        rows = Tile(tile.block_m, 0, 0, 0)
        self._combining = {"C": result_constants(setup, rows, record), "num_warps": 4, "launch_pdl": pdl}

    def capacity(self, load: Workload, programs: int) -> int:
        """The rows of scratch for partial results: none, if the host can tell that no request should be split."""
        shape, tile = self._setup.shape, self._tile
        if not load.may_split(shape.group, shape.kv_heads, tile, programs):
            return 0
        units = self._setup.count_tiles(load.batch, load.tokens, tile.block_m) * load.most_tiles(tile)
        rounds, numbers = _INVARIANT_SCRATCH if self._setup.variant.invariant else _USUAL_SCRATCH
        return min(min(units, rounds * programs) * tile.block_m, numbers // shape.v_tile)

    def run(
        self,
        problem: Any,
        out: tuple[Any, ...],
        batch: int,
        min_q_len: int,
        given: UnitLaunch,
        attend: Callable[..., bool],
    ) -> bool:
        """Call `attend` with the arguments of `attention_fwd`, between the other two launches."""
        capacity, device, v_tile = given.capacity, self._setup.device, self._setup.shape.v_tile
        words = scratch_words(capacity + given.spare_rows, v_tile, batch)
        has_table = batch > SMALL_BATCH.value or given.starts * (batch + _FIXED_COST) > _TABLE_COST
        buffer = empty(words if capacity or has_table or given.queued or given.spare_rows else 0, torch.float32, device)
        args = batch, min_q_len, buffer, capacity, given.programs
        if has_table:
            launch(schedule_units, (1,), device, problem, *args, **self._scheduling)
        elif given.queued:
            launch(clear_counter, (1,), device, buffer, partial_words(capacity, v_tile), **CLEARING)
        first = attend(problem, *out, *args[:-1], 0 if has_table else given.programs)
        if capacity:
            blocks = min(cdiv(capacity, 2 * self._record.combine_rows), _RESIDENT * self._setup.gpu.sm_count)
            launch(combine_units, (blocks,), device, *out, batch, buffer, capacity, **self._combining)
        return first

    def compile(self, problem: Any, out: tuple[Any, ...]) -> None:
        device = self._setup.device
        batch, min_q_len, buffer, capacity, programs = blank_arguments(device)
        compile_ahead(schedule_units, device, problem, batch, min_q_len, buffer, capacity, programs, **self._scheduling)
        compile_ahead(combine_units, device, *out, batch, buffer, capacity, **self._combining)
