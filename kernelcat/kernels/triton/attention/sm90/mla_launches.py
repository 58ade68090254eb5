"""The MLA kernels' launches that a plan does not make itself: their merge, and the batch-invariant mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.plan.combine import result_constants
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import Arguments, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.sm90.mla_combine import Merging, mla_combine_sm90
from kernelcat.kernels.triton.attention.sm90.mla_pieces import OWN_PLACES, Cuts, PieceScratch, scratch_words
from kernelcat.kernels.triton.common.tensors import pack_count
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, constants, launch
from kernelcat.kernels.triton.runtime.replay import empty

# The programs of `mla_combine_sm90` for each SM.
MERGERS = [4]
# For the results of all requests' pieces.
_SHARED_BYTES = 72 << 20
# So many programs at most take one pass side by side.
_WIDEST_PASS = 12


SHAPES = [None]


class MlaCombine:
    """Launches `mla_combine_sm90`."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    @property
    def _options(self):
        half = self._setup.shape.v_tile // 2
        shapes = SHAPES[0] or [(4096 // half, 1, half, 8, 2), (1024 // half, 1, half, 8, 8)]
        names = "rows", "ways", "width", "run", "depth"
        merging = Merging(tuple(tl.constexpr(constants(**dict(zip(names, s)))) for s in shapes))
        return {"C": result_constants(self._setup, merging), "num_warps": 4, "launch_pdl": True}

    def run(self, out: Arguments, buffer: Any, splits: int, rows: int, batch: int) -> None:
        self.launch(out, buffer, splits, rows, min(batch, splits))

    def launch(self, out: Arguments, buffer: Any, splits: int, rows: int, records: int) -> None:
        setup = self._setup
        blocks = max(
            cdiv(rows * setup.shape.kv_heads, s.value.rows.value) * setup.shape.v_tile // s.value.width.value
            for s in self._options["C"].shapes.value
        )
        programs = cdiv(blocks, cdiv(blocks * records, int(MERGERS[0] * setup.gpu.sm_count)))
        launch(mla_combine_sm90, (records, programs), setup.device, *out, buffer, splits, rows, **self._options)

    def compile(self, out: Arguments, buffer: Any) -> None:
        compile_ahead(mla_combine_sm90, self._setup.device, *out, buffer, 0, 0, **self._options)


class InvariantMla:
    """Serves requests of any length by `mla_pieces`. All the `kernels`, in order of their rows, give the same bits."""

    def __init__(
        self, setup: Setup, kernels: Sequence[TiledKernel], cuts: Cuts, choose: Callable[[int, int], TiledKernel]
    ) -> None:
        self._cuts, self._choose = cuts, choose
        self._setup, self._kernels, self._combine = setup, kernels, MlaCombine(setup)

    def run(self, problem: Any, out: Arguments, load: Workload, min_q_len: int) -> bool:
        setup, shape = self._setup, self._setup.shape
        kernel = self._choose(load.longest, load.keys + load.tokens)

        def attempt(tile: Tile, options: dict[str, Any]) -> bool:
            # A pass is as wide as the mean request, so that few of its programs are idle.
            tiles = cdiv(max(load.tokens // load.batch, 1) * shape.group, tile.block_m)
            tiles = tiles if tiles * shape.kv_heads <= _WIDEST_PASS else 1
            splits = max(setup.gpu.sm_count // (tiles * shape.kv_heads), 1)
            programs = splits * tiles * shape.kv_heads
            needed = 2 * load.tokens * setup.dims.heads * self._cuts.most_pieces(load.most_tiles(tile))
            capacity = min(needed, _SHARED_BYTES // shape.v_tile)
            places = capacity + programs * tile.block_m * OWN_PLACES.value
            buffer = empty(scratch_words(places, shape.v_tile, load.batch), torch.float32, setup.device)
            scratch = PieceScratch(buffer, pack_count(capacity), pack_count(places))
            args = problem, *out, load.batch, min_q_len, scratch, splits, tiles * tile.block_m
            first = launch(kernel.kernel, (programs,), setup.device, *args, **options)
            # Each token that is merged has taken at least two places for each head.
            self._combine.launch(
                out, scratch, load.batch, shape.group, min(load.tokens, capacity // (2 * setup.dims.heads))
            )
            return first

        return kernel.fitted(attempt)

    def compile(self, problem: Any, out: Arguments) -> None:
        scratch = PieceScratch(
            torch.empty(0, dtype=torch.float32, device=self._setup.device), pack_count(0), pack_count(0)
        )
        self._combine.compile(out, scratch)
        for kernel in self._kernels:
            kernel.load(problem, *out, 0, 0, scratch, 0, 0)
