"""`decode_sm90` as a plan takes it, with its tiles."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.kernels.triton.attention.core.combine import scratch_size
from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.plan.combine import result_constants
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import Arguments
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.sm90.decode import DecodeConstants, decode_sm90
from kernelcat.kernels.triton.attention.sm90.decode_combine import MOST_SPLITS, combine_decodes_sm90
from kernelcat.kernels.triton.common.tensors import padded
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, launch
from kernelcat.kernels.triton.runtime.replay import empty

X = dict(ring=128, start=1, warm=1, tall=0, whole=4, combine=1, cap=4, tile=32)
# Of keys and values: in a tile, and in the ring of tiles, which is enough to keep the memory busy.
_TILE_BYTES, _RING_BYTES = 32 << 10, 128 << 10
# What the large buffers may take of shared memory. The rest is for the small ones, and for the next kernel's start.
_BUFFER_BYTES = 212 << 10
# Reading so many tiles in one program takes less time than a launch that combines them.
_WHOLE_TILES = 4
# Programs of `combine_decodes_sm90`: the numbers of a result that each takes, and the most for each of `decode_sm90`.
_COMBINED_NUMBERS, _COMBINING_PROGRAMS = 512, 4


def serves(setup: Setup) -> bool:
    """Wider results would not fit a warp's registers, and key bounds may hide a NaN among any of the keys."""
    return setup.dims.head_dim <= 256 and not setup.variant.bounded


def _heights(setup: Setup) -> list[int]:
    """The rows of the tiles. That of 64 is multiplied from shared memory, so it cannot widen fp8."""
    heights = [8, 16, 32, 64] if setup.dims.kv_bytes == 2 else [8, 16, 32]
    if X["tall"]:
        heights.remove(32)
    holding = [rows for rows in heights if rows >= setup.shape.group]
    return (holding or heights[-1:])[:1] if setup.variant.one_token else [rows for rows in holding if rows > 8]


def _choice(setup: Setup, rows: int) -> tuple[Tile, dict[str, Any]]:
    dims, shape, team_rows = setup.dims, setup.shape, max(rows, 16)
    teams, key_tile = 64 // team_rows, padded(dims.head_dim)
    row_bytes, query_bytes = (key_tile + shape.v_tile) * dims.kv_bytes, team_rows * key_tile * dims.q_bytes
    block_n = min(max(padded((X["tile"] << 10) // row_bytes), 16 * teams, rows), max(64 * teams, 128))
    query_stages, merging_bytes = 4 if query_bytes <= 4096 else 2, (teams > 1) * teams * rows * shape.v_tile * 4
    ring_bytes = min(X["ring"] << 10, _BUFFER_BYTES - query_stages * query_bytes - merging_bytes)
    stages = min(ring_bytes // (block_n * row_bytes), 6)
    # The fewer registers this kernel takes, the more programs of the next can start beside it.
    consumer, producer = (240, 80) if key_tile > 128 or block_n // teams > 32 else (184, 72)
    tile = Tile(rows, block_n, 4, stages - 1, resident=1, registers=(consumer + producer) // 2)
    lanes = shape.kv_heads * cdiv(shape.group, rows)
    own = DecodeConstants(
        lanes, teams, team_rows, key_tile, query_stages, X["start"] * (rows >= 32), consumer, X["warm"]
    )
    return tile, setup.launch_options(tile, own)


class Decode:
    """Serves requests of up to `most_tokens` tokens, with the lowest tile that holds their rows."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._choices = setup, [_choice(setup, rows) for rows in _heights(setup)]
        self._combining = {"C": result_constants(setup), "num_warps": 4, "launch_pdl": setup.gpu.has_pdl}
        self.most_tokens = self._choices[-1][0].block_m // setup.shape.group if self._choices else 0

    def run(self, problem: Any, out: Arguments, load: Workload, keys: int, max_q_len: int) -> bool:
        shape, device, batch = self._setup.shape, self._setup.device, load.batch
        rows = max_q_len * shape.group
        tile, options = next((choice for choice in self._choices if choice[0].block_m >= rows), self._choices[-1])
        lanes = shape.kv_heads * cdiv(rows, tile.block_m)
        splits = max(self._setup.gpu.sm_count // lanes, 1)
        if splits == 1 or load.most_tiles(tile) <= _WHOLE_TILES:
            whole, words = cdiv(batch, splits), 0
            splits = cdiv(batch, whole)
        else:
            whole, splits = 0, min(splits, MOST_SPLITS, keys // tile.block_n + 2 * batch)
            words = scratch_size(splits, rows, shape.kv_heads, shape.v_tile)
        buffer = empty(words, torch.float32, device)
        first = launch(
            decode_sm90, (splits * lanes,), device, problem, *out, batch, buffer, splits, rows, whole, **options
        )
        if not whole and X["combine"]:
            programs = min(cdiv(rows * shape.kv_heads * shape.v_tile, _COMBINED_NUMBERS), X["cap"] * lanes)
            launch(combine_decodes_sm90, (programs, splits - 1), device, *out, buffer, splits, rows, **self._combining)
        return first

    def compile(self, problem: Any, out: Arguments) -> None:
        device = self._setup.device
        buffer = torch.empty(0, dtype=torch.float32, device=device)
        compile_ahead(combine_decodes_sm90, device, *out, buffer, 0, 0, **self._combining)
        for _tile, options in self._choices:
            compile_ahead(decode_sm90, device, problem, *out, 0, buffer, 0, 0, 0, **options)
