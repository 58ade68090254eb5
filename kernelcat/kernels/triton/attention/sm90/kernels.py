"""The sm90 kernels as a plan takes them, with their tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.core.unit_kernels import clear_counter
from kernelcat.kernels.triton.attention.core.units import SMALL_BATCH
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Arguments, Kernels, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Dims, Setup
from kernelcat.kernels.triton.attention.plan.units import CLEARING, Room, Units, blank_arguments, dividing
from kernelcat.kernels.triton.attention.sm90.mla_decode import mla_decode_sm90
from kernelcat.kernels.triton.attention.sm90.prefill import Buffering, prefill_sm90
from kernelcat.kernels.triton.runtime.launch import compile_ahead, ensure_context, launch

_MLA_TILE = Tile(block_m=64, block_n=64, num_warps=4, prefetch=1, resident=1)
# Up to so many tokens a request, the MLA kernel's speed outweighs the programs that shorter requests leave idle.
_MLA_DRAFTS = 8
# One request's units are dealt out in advance, which saves a launch, unless there are more rounds of them than this.
_DEALT_ROUNDS = 5


def aligned(*tensors: Tensor) -> bool:
    """Asynchronous copies move 16 bytes. Strides are the specs' concern, but addresses change from call to call."""
    return not any(tensor.data_ptr() % 16 for tensor in tensors)


def _prefill_tile(dims: Dims, narrow: bool) -> Tile:
    if narrow and dims.head_dim <= 128:
        # A window wastes less of a short tile, and a third warpgroup hides the frequent starts and ends.
        return Tile(block_m=192, block_n=32, num_warps=4, prefetch=5)
    block_n = 64 if dims.v_dim > 128 else 128
    return Tile(block_m=128, block_n=block_n, num_warps=4, prefetch=3 if dims.head_dim == 64 else 1, resident=1)


@dataclass(frozen=True, eq=False)
class Prefill:
    """Makes `Kernels` whose tiles of queries go to `prefill_sm90`. Decodes are bound by memory, and stay portable."""

    loader: Loader
    suits: Callable[[Any], bool]
    buffering: Callable[[Setup, Tile], Buffering]
    tma_descs: Callable[[Setup, Tile, Any], Arguments]  # for a problem: the kernel's last four arguments

    def __call__(self, setup: Setup) -> Kernels:
        kernels = PORTABLE(setup)._replace(unsplit=_PersistentPrefill(setup, self), suits=self.suits)
        if setup.variant.one_token:
            return kernels
        # Decodes among longer requests stay in the one launch, where they use the memory while others compute.
        split = [kernel for kernel in kernels.split if kernel.tile.block_m <= 16 and setup.shape.group <= 8]
        return kernels._replace(split=split, decode_tokens=0, short_tokens=16 // setup.shape.group if split else 0)


class _PersistentPrefill:
    """`prefill_sm90`, with one program on each SM. Its TMA descriptors are made for its tile, so that never shrinks."""

    def __init__(self, setup: Setup, prefill: Prefill) -> None:
        self._setup, self._tma_descs = setup, prefill.tma_descs
        self._tile = tile = _prefill_tile(setup.dims, setup.variant.narrow)
        # Values are freed late in a step and needed early in one. At this width there is room for a further tile.
        spare = int(setup.dims.head_dim == 128 and tile.block_m == 128)
        buffering, record = prefill.buffering(setup, tile)._replace(spare_values=spare), dividing(setup, min_height=8)
        if setup.variant.aligned:
            buffering = buffering._replace(key_step=tile.block_n)
        self._options, self._units = (
            setup.launch_options(tile, prefill.loader, buffering, record),
            Units(setup, tile, record),
        )

    def _descs(self, problem: Any) -> Arguments:
        if self._setup.device.type == "cuda":
            ensure_context()
        return self._tma_descs(self._setup, self._tile, problem)

    def run(self, problem: Any, out: Arguments, load: Workload, min_q_len: int) -> bool:
        setup, block_m, sm_count = self._setup, self._tile.block_m, self._setup.gpu.sm_count
        tiles, capacity = setup.count_tiles(load.batch, load.tokens, block_m), self._units.capacity(load, sm_count)
        programs = sm_count if capacity else min(tiles, sm_count)
        queued = tiles > sm_count * (_DEALT_ROUNDS if load.batch == 1 else 1) or load.batch > SMALL_BATCH.value

        def attend(*args: Any) -> bool:
            own = int(queued), *self._descs(problem)
            return launch(prefill_sm90, (programs,), setup.device, *args, *own, **self._options)

        room = Room(capacity, programs, queued, programs * block_m * setup.variant.invariant)
        return self._units.run(problem, out, load.batch, min_q_len, room, attend)

    def compile(self, problem: Any, out: Arguments) -> None:
        device, blank = self._setup.device, blank_arguments(self._setup.device)
        compile_ahead(prefill_sm90, device, problem, *out, *blank, 0, *self._descs(problem), **self._options)
        compile_ahead(clear_counter, device, blank[2], 0, **CLEARING)
        self._units.compile(problem, out)


@dataclass(frozen=True, eq=False)
class Mla:
    """Makes `Kernels` in which decodes and drafts go to `mla_decode_sm90`, if their values are a part of their keys."""

    loader: Loader
    suits: Callable[[Any], bool] | None
    query_tails: Any = None  # the producer's function, for a problem whose head dim lies in two parts

    def __call__(self, setup: Setup) -> Kernels:
        if not setup.dims.shared_kv:
            return PORTABLE(setup)
        loader = self.loader._replace(query_tails=self.query_tails if setup.dims.main_width else None)
        split, tokens = TiledKernel(mla_decode_sm90, setup, _MLA_TILE, loader), max(64 // setup.shape.group, 1)
        return Kernels(
            PORTABLE(setup).unsplit, [split], tokens, max(tokens, _MLA_DRAFTS), self.suits, prefers_split=True
        )
