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

# Of keys and values: in a tile, and in the ring of tiles, which is enough to keep the memory busy.
_TILE_BYTES, _RING_BYTES = 32 << 10, 128 << 10
# What the large buffers may take of shared memory. The rest is for the small ones, and for the next kernel's start.
_BUFFER_BYTES = 212 << 10
# Reading so many tiles in one program takes less time than a launch that combines them.
_WHOLE_TILES = 4
# Programs of `combine_decodes_sm90`: the numbers of a result that each takes, and the most for each of `decode_sm90`.
_COMBINED_NUMBERS, _COMBINING_PROGRAMS = 512, 8


def _heights(setup: Setup) -> list[int]:
    """The rows of the tiles. That of 64 is multiplied from shared memory, so it cannot widen fp8."""
    heights = [8, 16, 32, 64] if setup.dims.kv_bytes == 2 else [8, 16, 32]
    holding = [rows for rows in heights if rows >= setup.shape.group]
    return (holding or heights[-1:])[:1] if setup.variant.one_token else [rows for rows in holding if rows > 8]


def serves(setup: Setup) -> bool:
    """Wider results would not fit a warp's registers, and key bounds may hide a NaN among any of the keys."""
    return setup.dims.head_dim <= 256 and not setup.variant.bounded and bool(_heights(setup))


def _choice(setup: Setup, rows: int) -> tuple[Tile, dict[str, Any]]:
    """The tile of so many rows, and the options that launch it."""
    dims, shape, team_rows = setup.dims, setup.shape, max(rows, 16)
    teams, key_tile = 64 // team_rows, padded(dims.head_dim)
    row_bytes, query_bytes = (key_tile + shape.v_tile) * dims.kv_bytes, team_rows * key_tile * dims.q_bytes
    block_n = min(max(padded(_TILE_BYTES // row_bytes), 16 * teams, rows), max(64 * teams, 128))
    work_stages = 4 if query_bytes <= 4096 else 2
    merging_bytes = teams * rows * shape.v_tile * 4 if teams > 1 else 0
    stages = min(_RING_BYTES, _BUFFER_BYTES - work_stages * query_bytes - merging_bytes) // (block_n * row_bytes)
    # The fewer registers this kernel takes, the more programs of the next can start beside it.
    consumer, producer = (240, 80) if key_tile > 128 or block_n // teams > 32 else (184, 72)
    tile = Tile(rows, block_n, 4, min(stages, 6) - 1, resident=1, registers=(consumer + producer) // 2)
    # Storing a tall result takes as long as a tile of keys.
    lanes, start_units = shape.kv_heads * cdiv(shape.group, rows), int(rows >= 32)
    own = DecodeConstants(lanes, teams, team_rows, key_tile, work_stages, start_units, consumer)
    return tile, setup.launch_options(tile, own)


class Decode:
    """Serves decodes, and requests of up to `most_tokens` tokens, with the lowest tile that holds their rows."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._choices = setup, [_choice(setup, rows) for rows in _heights(setup)]
        self._combining = {"C": result_constants(setup), "num_warps": 4, "launch_pdl": setup.gpu.has_pdl}
        self.most_tokens = self._choices[-1][0].block_m // setup.shape.group

    def _most_splits(self, lanes: int) -> int:
        return max(min(self._setup.gpu.sm_count // lanes, MOST_SPLITS), 1)

    def run(self, problem: Any, out: Arguments, load: Workload, keys: int, max_q_len: int) -> bool:
        shape, device, batch = self._setup.shape, self._setup.device, load.batch
        rows = max_q_len * shape.group
        tile, options = next((choice for choice in self._choices if choice[0].block_m >= rows), self._choices[-1])
        lanes = shape.kv_heads * cdiv(rows, tile.block_m)
        splits = self._most_splits(lanes)
        if splits == 1 or load.most_tiles(tile) <= _WHOLE_TILES:
            whole, words = cdiv(batch, splits), 0
            splits = cdiv(batch, whole)
        else:
            # Beside its full tiles, a request has a partial one and a start.
            whole, splits = 0, min(splits, keys // tile.block_n + 2 * batch)
            words = scratch_size(splits, rows, shape.kv_heads, shape.v_tile)
        buffer = empty(words, torch.float32, device)
        args = problem, *out, batch, buffer, splits, rows, whole
        first = launch(decode_sm90, (splits * lanes,), device, *args, **options)
        if not whole:
            programs = min(cdiv(rows * shape.kv_heads * shape.v_tile, _COMBINED_NUMBERS), _COMBINING_PROGRAMS * lanes)
            launch(combine_decodes_sm90, (programs, splits - 1), device, *out, buffer, splits, rows, **self._combining)
        return first

    def compile(self, problem: Any, out: Arguments) -> None:
        device = self._setup.device
        buffer = torch.empty(0, dtype=torch.float32, device=device)
        compile_ahead(combine_decodes_sm90, device, *out, buffer, 0, 0, **self._combining)
        for _tile, options in self._choices:
            compile_ahead(decode_sm90, device, problem, *out, 0, buffer, 0, 0, 0, **options)
