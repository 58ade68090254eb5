"""The host side of the core: constants for a call's dims, the choice of schedule, and the launches."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention import schedules, tiles
from kernelcat.kernels.triton.attention.merging import Merge
from kernelcat.kernels.triton.attention.queries import Heads
from kernelcat.kernels.triton.attention.splits import scratch_size
from kernelcat.kernels.triton.attention.tiled import Tiled
from kernelcat.kernels.triton.attention.workload import Workload
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.launch import cdiv, launch
from kernelcat.kernels.triton.replay import empty

# With fewer tiles of keys than this for each SM, a call lasts as long as its chain of dependent loads.
_FEW_TILES = 16
# See `shares`. Idle SMs cost a short call more than merging many parts does.
_DEFAULTS: dict[str, Any] = {"start_cost": 1, "shortest_part": 1, "narrow": False, "aligned": False}
_DEFAULTS |= {"unordered": False, "fill_row": None, "clear": None}

Arguments = tuple[Any, ...]


class Dims(NamedTuple):
    """A model's constants. With `shared_kv`, the cached values are the start of the cached keys' rows."""

    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    q_bytes: int
    kv_bytes: int
    shared_kv: bool = False
    int8_kv: bool = False


def heads(tensor: Tensor) -> Heads:
    row_stride, head_stride, _ = tensor.stride()
    return Heads(tensor, row_stride, head_stride)


def destination(o: Tensor, sinks: Tensor | None = None, lse: Tensor | None = None) -> Arguments:
    """The kernels' output arguments. The first two axes of `lse` are rows and heads."""
    sinks = None if sinks is None else sinks.contiguous()
    return (heads(o), sinks, None, 0, 0) if lse is None else (heads(o), sinks, lse, *lse.stride()[:2])


class Plan:
    """How one kind of call runs on one device, at any batch size and lengths. Get it from `plan_for`."""

    split_kernel = schedules.by_keys

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        self.device, self.gpu, self.dims = device, gpu_of(device), dims
        self.group = dims.heads // dims.kv_heads
        self._one_token = options["one_token"]
        key_tile, most_rows = options.pop("key_tile", tiles.key_tile), options.pop("most_rows", None)
        main, tail = options.pop("split", None) or tiles.split_width(dims.head_dim)
        main_tile, tail_tile, self._v_tile = tiles.padded(main), tail and tiles.padded(tail), tiles.padded(dims.v_dim)
        if self.gpu.sm == 90:
            # Narrower values take another swizzle than the keys, which provokes the fault in `machine_code`.
            self._v_tile = max(self._v_tile, min(main_tile, 64))
        shared_kv = dims.shared_kv and self._v_tile == main_tile and dims.v_dim <= main
        # New tokens' keys come in the queries' dtype, with values of their own.
        row_bytes = (main_tile + tail_tile + self._v_tile) * dims.q_bytes
        if self._one_token:
            row_bytes = (main_tile + tail_tile + self._v_tile * (not shared_kv)) * dims.kv_bytes
        widths = tiles.Widths(main_tile + tail_tile, self._v_tile, dims.q_bytes, dims.kv_bytes, row_bytes, dims.int8_kv)

        result = {"kv_heads": dims.kv_heads, "group": self.group, "v_width": dims.v_dim, "v_tile": self._v_tile}
        result |= {name: options.pop(name, False) for name in ("sink_in_lse", "empty_lse_is_positive")}
        result["overlap"] = self.gpu.overlaps_launches
        result["store"] = options.pop("store", None)
        keys = {"main_width": main, "main": main_tile, "tail_width": tail, "tail": tail_tile, "shared_kv": shared_kv}
        self.constants: dict[str, Any] = result | keys | _DEFAULTS | options

        key_tiles = [key_tile(self.gpu, widths, min(self.group if self._one_token else 64, most_rows or 64))]
        if key_tile is tiles.key_tile:
            key_tiles = tiles.key_tiles(self.gpu, widths, self.group, self._one_token, most_rows or 64)
        self._splits = [Tiled(self.split_kernel, tile, self.constants, device) for tile in key_tiles]
        query_tile = key_tiles[0] if self._one_token else key_tiles[-1]
        if not (self._one_token or most_rows):
            query_tile = tiles.query_tile(self.gpu, widths, self.constants["narrow"])
        self._unsplit = Tiled(schedules.by_queries, query_tile, self.constants, device)
        self._merge = Merge(device, result)
        # The most tokens with which a request runs like a decode, and with which it is still bound by reading keys.
        self._decodes, self.short = (max(key_tiles[i].rows // self.group, 1) for i in (0, -1))
        self._has_run = False

    def run(self, problem: Arguments, out: Arguments, batch: int, tokens: int, longest: int, keys: int) -> None:
        """Run with the schedule that suits. `longest` bounds a request's queries, and `keys` the batch's keys."""
        if batch == 0 or tokens == 0:
            return
        first = False
        for fewest, most, split in self._shares(Workload(batch, tokens, max(min(longest, tokens), 1), keys)):
            if split:
                first |= self._run_split(problem, out, batch, keys + tokens * (not self._one_token), fewest, most)
            else:
                first |= self.run_unsplit(problem, out, batch, tokens, fewest)
        # Plans can share a compiled kernel, so a plan's first call need not be its kernel's.
        if first or not self._has_run:
            self.compile_all(problem, out)
            self._has_run = True

    def compile_all(self, problem: Arguments, out: Arguments) -> None:
        """Other lengths need the other kernels. Compiling them now keeps that stall out of a running server."""
        for split in self._splits:
            self._compile_split(split, problem, out)
        if not self._one_token:
            self.compile_unsplit(problem, out)

    def run_unsplit(self, problem: Arguments, out: Arguments, batch: int, tokens: int, fewest: int = 1) -> bool:
        """One program for each tile of queries, so a request's bits do not depend on the rest of the batch.

        It serves the requests of `fewest` tokens or more, and `tokens` bounds the batch's queries. Returns whether the
        kernel ran for the first time.
        """

        def attempt(tile: tiles.Tile, options: dict[str, Any]) -> bool:
            grid = (self.count_tiles(batch, tokens, tile.rows),)
            return launch(schedules.by_queries, grid, self.device, problem, *out, batch, fewest, **options)

        return self._unsplit.fitted(attempt)

    def compile_unsplit(self, problem: Arguments, out: Arguments) -> None:
        self._unsplit.compile(problem, *out, 0, 0)

    def count_tiles(self, batch: int, tokens: int, rows: int) -> int:
        """At least as many tiles of `rows` rows as the batch has, over all KV heads."""
        if self._one_token:
            return batch * cdiv(self.group, rows) * self.dims.kv_heads
        return min(tokens * self.group // rows + batch, batch * tokens * self.group) * self.dims.kv_heads

    def _shares(self, load: Workload) -> list[tuple[int, int, bool]]:
        """For each launch, the fewest and the most tokens of its requests, and whether it splits their keys.

        Short requests are bound by reading keys, and always split. Decodes among prompts run as they would alone.
        """
        if self._one_token or load.longest <= self.short:
            return [(1, load.longest, True)]
        card = self.group, self.dims.kv_heads, self.gpu.sm_count
        whole, split = load.times(*card)
        if not load.is_mixed(self._decodes, min(whole, split)):
            return [(1, load.longest, split < whole)]
        whole, split = load.long_part().times(*card)
        return [(1, self._decodes, True), (self._decodes + 1, load.longest, split < whole)]

    def _split_for(self, rows: int, batch: int, keys: int) -> Tiled:
        """The first tile that holds the rows, or else the last. A quick twin follows a tile of the same rows."""
        fitting = [split for split in self._splits if split.choice[0].rows >= rows] or self._splits[-1:]
        twins = [split for split in self._splits if split.choice[0].rows == fitting[0].choice[0].rows]
        kv_heads, sm_count = self.dims.kv_heads, self.gpu.sm_count
        short = keys * kv_heads < 64 * _FEW_TILES * sm_count
        # On rows this long the twin streams as fast with half the programs, so a small batch has fewer parts to merge.
        small = self._v_tile * self.dims.kv_bytes >= 256 and batch * kv_heads <= 3 * sm_count
        return twins[-1 if short or small else 0]

    def _count_parts(self, programs: int, tile: tiles.Tile, rows: int, batch: int, keys: int) -> int:
        """Into how many runs to cut the keys, if the card holds `programs` for each KV head and tile of rows."""
        work = keys // tile.keys + batch * (self.constants["start_cost"] + 1)
        parts = max(min(programs, work // self.constants["shortest_part"] - self.constants["start_cost"]), 1)
        # A part more saves less and less. In the time of a tile of keys the merge gets through `pace` of a request's.
        pace = 32 if tile.rows * self._v_tile > 16 * 128 or self._merge.deep_waves(rows, batch) == 1 else 5
        parts = min(parts, max(math.isqrt(pace * work * batch), batch))
        # At a small loss of programs, a batch of equal lengths is cut at its requests' ends and needs less merging.
        aligned = parts - parts % batch if parts >= batch else cdiv(batch, cdiv(batch, parts))
        return aligned if 16 * (parts - aligned) <= parts else parts

    def _run_split(self, problem: Arguments, out: Arguments, batch: int, keys: int, fewest: int, most: int) -> bool:
        """Serve the requests of `fewest` to `most` tokens."""
        kv_heads, device, rows = self.dims.kv_heads, self.device, most * self.group
        split = self._split_for(rows, batch, keys)
        if not split.programs:
            self._compile_split(split, problem, out)

        def attempt(tile: tiles.Tile, options: dict[str, Any]) -> tuple[bool, Tensor, int]:
            lanes = kv_heads * cdiv(rows, tile.rows)
            parts = self._count_parts((split.programs or self.gpu.sm_count) // lanes, tile, rows, batch, keys)
            buffer = empty(scratch_size(parts, rows, kv_heads, self._v_tile) if parts > 1 else 0, torch.float32, device)
            args = problem, *out, batch, fewest, buffer, parts, rows
            return launch(split.kernel, (parts * lanes,), device, *args, **options), buffer, parts

        first, buffer, parts = split.fitted(attempt)
        if parts > 1:
            self._merge.run(out, buffer, parts, rows, batch)
        return first

    def _compile_split(self, split: Tiled, problem: Arguments, out: Arguments) -> None:
        buffer = torch.empty(0, dtype=torch.float32, device=self.device)
        self._merge.compile(out, buffer)
        split.compile(problem, *out, 0, 0, buffer, 0, 0)


@functools.cache
def plan_for(
    device: torch.device,
    dims: Dims,
    requests: Any,
    *,
    kind: Any = Plan,
    one_token: bool = False,
    positive_scale: bool = True,
    score_mod: Any = None,
    sink_in_lse: bool = True,
    **options: Any,
) -> Plan:
    """The plan for an op whose `sizes` and `body` are those of the module `requests`.

    `kind` is a subclass of `Plan`. `one_token` allows each request one token. `split` fixes the widths of the main
    part and the tail, `key_tile` replaces the rule `tiles.key_tile`, and `most_rows` caps every tile's rows.
    `empty_lse_is_positive` gives a row without keys the LSE +inf. `narrow` says that a query sees only a few tiles of
    keys, and `aligned` is explained in `sweep`. Other `options` become constants for the op's own device functions.
    """
    named = {
        "one_token": one_token,
        "positive_scale": positive_scale,
        "score_mod": score_mod,
        "sink_in_lse": sink_in_lse,
    }
    return kind(device, dims, {"sizes": requests.sizes, "body": requests.body, **named, **options})
