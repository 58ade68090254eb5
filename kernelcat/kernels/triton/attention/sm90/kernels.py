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
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Arguments, Kernels
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.plan.units import CLEARING, UnitLaunch, Units, blank_arguments, unit_constants
from kernelcat.kernels.triton.attention.sm90 import decode_kernels
from kernelcat.kernels.triton.attention.sm90.buffering import Buffering, prefill_tile
from kernelcat.kernels.triton.attention.sm90.prefill import prefill_sm90
from kernelcat.kernels.triton.runtime.launch import compile_ahead, ensure_context, launch

# One request's units are dealt out in advance, which saves a launch, unless there are more rounds of them than this.
_DEALT_ROUNDS = 5


def aligned(*tensors: Tensor) -> bool:
    """Asynchronous copies move 16 bytes. Strides are the specs' concern, but addresses change from call to call."""
    return not any(tensor.data_ptr() % 16 for tensor in tensors)


@dataclass(frozen=True, eq=False)
class Prefill:
    """Makes `Kernels` whose tiles of queries go to `prefill_sm90`.

    A batch of only decodes and drafts goes to `decode_sm90` if that serves it, and otherwise stays portable.
    """

    loader: Loader
    suits: Callable[[Any], bool]
    buffering: Callable[[Setup, Tile], Buffering]
    tma_descs: Callable[[Setup, Tile, Any], Arguments]  # for a problem: the kernel's last five arguments

    def __call__(self, setup: Setup) -> Kernels:
        kernels = PORTABLE(setup)._replace(query_tiled=_PersistentPrefill(setup, self), suits=self.suits)
        if self.loader.paged and decode_kernels.serves(setup):
            decode = decode_kernels.Decode(setup)
            return kernels._replace(split=(), own_split=decode, decode_tokens=0, short_tokens=decode.most_tokens)
        if setup.variant.one_token:
            return kernels
        # Decodes among longer requests stay in the one launch, where they use the memory while others compute.
        split = [kernel for kernel in kernels.split if kernel.tile.block_m <= 16 and setup.shape.group <= 8]
        return kernels._replace(split=split, decode_tokens=0, short_tokens=16 // setup.shape.group if split else 0)


class _PersistentPrefill:
    """`prefill_sm90`, with one program on each SM. Its TMA descriptors are made for its tile, so that never shrinks."""

    def __init__(self, setup: Setup, prefill: Prefill) -> None:
        self._setup, self._tma_descs = setup, prefill.tma_descs
        self._tile = tile = prefill_tile(setup)
        record = unit_constants(setup, min_height=8)
        self._options = setup.launch_options(tile, prefill.loader, prefill.buffering(setup, tile), record)
        self._units = Units(setup, tile, record)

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

        given = UnitLaunch(capacity, programs, queued, programs * block_m * setup.variant.invariant)
        return self._units.run(problem, out, load.batch, min_q_len, given, attend)

    def compile(self, problem: Any, out: Arguments) -> None:
        device, blank = self._setup.device, blank_arguments(self._setup.device)
        compile_ahead(prefill_sm90, device, problem, *out, *blank, 0, *self._descs(problem), **self._options)
        compile_ahead(clear_counter, device, blank[2], 0, **CLEARING)
        self._units.compile(problem, out)
