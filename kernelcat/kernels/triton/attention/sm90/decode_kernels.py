"""`decode_sm90` as a plan takes it, with its tiles."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kernelcat.kernels.triton.attention.core.combine import scratch_size
from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.plan.combine import Combine, result_constants
from kernelcat.kernels.triton.attention.sm90.decode_combine import MOST_SPLITS, WARPS, combine_decodes_sm90
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import Arguments
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.sm90.decode import DecodeConstants, decode_sm90
from kernelcat.kernels.triton.attention.sm90.decode_producer import sizes_with_a_tile
from kernelcat.kernels.triton.common.tensors import padded
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, launch
from kernelcat.kernels.triton.runtime.replay import empty

MOST_ROWS = 64
X = dict(on=1, warps=4, ring=128, tile=32, trigger=1, per_sm=1, whole=4, combine=1, lean=1, cap=8)


class Early(NamedTuple):
    early: bool


def _options(setup: Setup, rows: int) -> tuple[Tile, dict[str, Any]]:
    dims, warps, team_rows = setup.dims, X["warps"], max(rows, 16)
    teams, key_tile = 16 * warps // team_rows, padded(dims.head_dim)
    row_bytes = (key_tile + setup.shape.v_tile) * dims.kv_bytes
    block_n = min(max(padded((X["tile"] << 10) // row_bytes), 16 * teams), 64 * teams)
    stages = max((X["ring"] << 10) // (block_n * row_bytes), 2)
    consumer = 232 if setup.shape.v_tile > 128 or rows == 64 else 184
    producer = 88
    if warps == 8:
        consumer = 168 if consumer < 200 else 208
    registers = cdiv(consumer * warps + producer * 4, 8 * (warps + 4)) * 8
    if X["per_sm"] == 2:
        consumer, registers = 184, 128
    tile = Tile(rows, block_n, 4, stages - 1, resident=1, registers=registers)
    own = DecodeConstants(warps, teams, team_rows, key_tile, 4 if team_rows * key_tile <= 2048 else 2, consumer, X["trigger"], X["lean"] > 0)
    source = replace(setup.source, sizes=sizes_with_a_tile, start_cost=0)
    return tile, setup._replace(source=source).launch_options(tile, own)


class Decode:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._combine, group = setup, Combine(setup), setup.shape.group
        heights = [rows for rows in (8, 16, 32, 64) if rows >= min(group, MOST_ROWS)]
        heights = heights[:1] if setup.variant.one_token else [rows for rows in heights if rows > 8]
        self._combining = {"C": result_constants(setup, Early(X["lean"] == 2)), "num_warps": WARPS, "launch_pdl": True}
        self._choices = [_options(setup, rows) for rows in heights]

    @staticmethod
    def serves(setup: Setup) -> bool:
        return bool(X["on"]) and setup.dims.head_dim <= 256 and not setup.variant.bounded

    def run(self, problem: Any, out: Arguments, load: Workload, keys: int, max_q_len: int) -> bool:
        shape, device, batch = self._setup.shape, self._setup.device, load.batch
        rows = max_q_len * shape.group
        tile, options = next((choice for choice in self._choices if choice[0].block_m >= rows), self._choices[-1])
        lanes = shape.kv_heads * cdiv(rows, tile.block_m)
        splits, whole = max(X["per_sm"] * self._setup.gpu.sm_count // lanes, 1), 0
        if load.most_tiles(tile) <= X["whole"]:
            whole = cdiv(batch, splits)
            splits = cdiv(batch, whole)
        else:
            splits = min(splits, MOST_SPLITS, keys // tile.block_n + batch)
        combines = splits > 1 and not whole
        buffer = empty(scratch_size(splits, rows, shape.kv_heads, shape.v_tile) * combines, torch.float32, device)
        args = problem, *out, batch, 1, buffer, splits, rows, whole
        first = launch(decode_sm90, (splits * lanes,), device, *args, **options)
        if combines and X["combine"] and X["lean"]:
            blocks = min(cdiv(rows * shape.kv_heads * shape.v_tile, 128 * WARPS), X["cap"] * lanes)
            launch(combine_decodes_sm90, (blocks, splits - 1), device, *out, buffer, splits, rows, **self._combining)
        elif combines and X["combine"]:
            self._combine.run(out, buffer, splits, rows, batch)
        return first

    def compile(self, problem: Any, out: Arguments) -> None:
        device = self._setup.device
        buffer = torch.empty(0, dtype=torch.float32, device=device)
        self._combine.compile(out, buffer)
        for _tile, options in self._choices:
            compile_ahead(decode_sm90, device, problem, *out, 0, 0, buffer, 0, 0, 0, **options)
