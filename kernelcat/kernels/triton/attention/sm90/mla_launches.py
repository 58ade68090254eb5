"""The MLA kernels' launches that a plan does not make itself: their merge, and the batch-invariant mode."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.plan.combine import result_constants
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import Arguments, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.sm90.mla_combine import MergeConstants, mla_combine_sm90
from kernelcat.kernels.triton.attention.sm90.mla_pieces import OWN_PLACES, CutConstants, PieceScratch, scratch_words
from kernelcat.kernels.triton.common.tensors import pack_count
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, launch
from kernelcat.kernels.triton.runtime.replay import empty

# The merge has a program for each block, since the card evens those out best, but at most so many for each SM.
_MERGERS = 32
# For the results of all requests' pieces. With the programs' own places, the scratch stays below 160 MiB.
_SHARED_BYTES = 128 << 20
# So many programs at most take one pass side by side.
_WIDEST_PASS = 12


def _cuts_for(group: int) -> CutConstants:
    """A small batch waits for its longest piece. A large one pays for each piece's result, which grows with the heads.

    At the position 16,000, a piece then has 6 or 9 tiles of keys, and at 128,000 it has 16 or 23.
    """
    return CutConstants(3, 32) if group <= 32 else CutConstants(4, 16)


def _mergings(setup: Setup) -> dict[float, MergeConstants]:
    """By the most rows that a launch may have. A few rows wait for trips to L2, and many for the memory."""
    half = setup.shape.v_tile // 2
    deep, wide = MergeConstants(4, 32, 8, 8, merge_ways=8), MergeConstants(2048 // half, half, 8, 4)
    if setup.variant.invariant:
        # With two rows in a thread, ptxas would wait for some loads before it starts the others.
        deep, wide = MergeConstants(4, 64, 2, 20), MergeConstants(1024 // half, half, 8, 4)
    return {256: deep, 2048: MergeConstants(1024 // half, half, 8, 8), math.inf: wide}


class MlaCombine:
    """Launches `mla_combine_sm90`, in place of a plan's `Combine`."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._mergings = setup, _mergings(setup)
        self._options: dict[MergeConstants, dict[str, Any]] = {
            merging: {"C": result_constants(setup, merging), "num_warps": 4, "launch_pdl": setup.gpu.has_pdl}
            for merging in self._mergings.values()
        }

    def run(self, out: Arguments, buffer: Tensor, splits: int, rows: int, batch: int) -> None:
        self.merge((*out, buffer, splits, rows), min(batch, splits), rows * self._setup.shape.kv_heads)

    def merge(self, args: Arguments, records: int, rows: int) -> None:
        """Each of the `records` has so many `rows` at most."""
        if records:
            setup, merging = self._setup, next(m for most, m in self._mergings.items() if records * rows <= most)
            blocks = cdiv(rows, merging.merge_rows) * (setup.shape.v_tile // merging.merge_width)
            programs = cdiv(blocks, cdiv(blocks * records, _MERGERS * setup.gpu.sm_count))
            launch(mla_combine_sm90, (records, programs), setup.device, *args, **self._options[merging])

    def compile(self, out: Arguments, buffer: Tensor | PieceScratch) -> None:
        for options in self._options.values():
            compile_ahead(mla_combine_sm90, self._setup.device, *out, buffer, 0, 0, **options)


class InvariantMla:
    """Serves requests of any length by `mla_pieces`.

    `kernels_with(cuts)` makes the attention kernels, in order of their rows. They all give the same bits.
    """

    def __init__(self, setup: Setup, kernels_with: Callable[[CutConstants], Sequence[TiledKernel]]) -> None:
        self._setup, self._cuts, self._combine = setup, _cuts_for(setup.shape.group), MlaCombine(setup)
        self._kernels = kernels_with(self._cuts)

    def run(self, problem: Any, out: Arguments, load: Workload, min_q_len: int) -> bool:
        """In this mode no other kernel takes the short requests, so `min_q_len` is 1."""
        setup, shape, heads = self._setup, self._setup.shape, self._setup.dims.heads
        kernel = next((k for k in self._kernels if k.tile.block_m >= load.longest * shape.group), self._kernels[-1])

        def attempt(tile: Tile, options: dict[str, Any]) -> bool:
            # A pass is as wide as the mean request, so that few of its programs are idle.
            tiles = cdiv(max(load.tokens // load.batch, 1) * shape.group, tile.block_m)
            tiles = tiles if tiles * shape.kv_heads <= _WIDEST_PASS else 1
            splits = max(setup.gpu.sm_count // (tiles * shape.kv_heads), 1)
            programs = splits * tiles * shape.kv_heads
            needed = 2 * load.tokens * heads * self._cuts.most_pieces(load.most_tiles(tile))
            capacity = min(needed, _SHARED_BYTES // shape.v_tile)
            places = capacity + programs * tile.block_m * OWN_PLACES.value
            buffer = empty(scratch_words(places, shape.v_tile, load.batch), torch.float32, setup.device)
            scratch = PieceScratch(buffer, pack_count(capacity), pack_count(places))
            args = problem, *out, load.batch, scratch, splits, tiles * tile.block_m
            first = launch(kernel.kernel, (programs,), setup.device, *args, **options)
            # A token that is left to the merge has at least two results in the scratch.
            self._combine.merge((*out, scratch, load.batch, 0), min(load.tokens, capacity // (4 * heads)), heads)
            return first

        return kernel.fitted(attempt)

    def compile(self, problem: Any, out: Arguments) -> None:
        buffer = torch.empty(0, dtype=torch.float32, device=self._setup.device)
        scratch = PieceScratch(buffer, pack_count(0), pack_count(0))
        self._combine.compile(out, scratch)
        for kernel in self._kernels:
            kernel.load(problem, *out, 0, scratch, 0, 0)
