"""The sm90 kernels as a plan takes them, with their tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Arguments, Kernels, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Dims, Setup
from kernelcat.kernels.triton.attention.sm90.prefill import (
    Buffering,
    prefill_sm90,
    prefill_split_kv_sm90,
    reset_counter,
)
from kernelcat.kernels.triton.runtime.launch import compile_ahead, ensure_context, launch
from kernelcat.kernels.triton.runtime.replay import empty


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
        tile = _prefill_tile(setup.dims, narrow=False)
        turns = TiledKernel(prefill_split_kv_sm90, setup, tile, self.loader, self.buffering(setup, tile))
        return kernels._replace(split=[*(kernel for kernel in kernels.split if kernel.tile.block_m <= 16), turns])


class _PersistentPrefill:
    """`prefill_sm90`, with one program on each SM. Its TMA descriptors are made for its tile, so that never shrinks."""

    def __init__(self, setup: Setup, prefill: Prefill) -> None:
        self._setup, self._tma_descs = setup, prefill.tma_descs
        self._tile = tile = _prefill_tile(setup.dims, setup.variant.narrow)
        # Values are freed late in a step and needed early in one. At this width there is room for a further tile.
        spare = int(setup.dims.head_dim == 128 and tile.block_m == 128)
        self._options = setup.launch_options(
            tile, prefill.loader, prefill.buffering(setup, tile)._replace(spare_values=spare)
        )
        self._reset_is_compiled = False

    def _own_arguments(self, problem: Any, queued: bool) -> Arguments:
        device = self._setup.device
        counter = empty(1, torch.int32, device)
        if queued:
            launch(reset_counter, (1,), device, counter, num_warps=1, launch_pdl=True)
        elif not self._reset_is_compiled:
            compile_ahead(reset_counter, device, counter, num_warps=1, launch_pdl=True)
        self._reset_is_compiled = True
        if device.type == "cuda":
            ensure_context()
        return counter, int(queued), *self._tma_descs(self._setup, self._tile, problem)

    def run(self, problem: Any, out: Arguments, batch: int, tokens: int, min_q_len: int) -> bool:
        tiles = self._setup.count_tiles(batch, tokens, self._tile.block_m)
        programs = min(tiles, self._setup.gpu.sm_count)
        args = problem, *out, batch, min_q_len, *self._own_arguments(problem, tiles > programs)
        return launch(prefill_sm90, (programs,), self._setup.device, *args, **self._options)

    def compile(self, problem: Any, out: Arguments) -> None:
        own = self._own_arguments(problem, False)
        compile_ahead(prefill_sm90, self._setup.device, problem, *out, 0, 0, *own, **self._options)
