"""The host side of the core: constants for a call's dims, the choice of schedule, and the launches."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention import schedules, tiles
from kernelcat.kernels.triton.attention.queries import Heads
from kernelcat.kernels.triton.attention.splits import merge_splits, scratch_size
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.launch import cdiv, compile_ahead, constants, launch, resident_programs

# The elements that one program of the merge holds at a time.
_MERGE_TILE = 4096


class Dims(NamedTuple):
    """A model's constants. With `shared_kv`, the cached values are the start of the cached keys' rows."""

    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    q_bytes: int
    kv_bytes: int
    shared_kv: bool = False


def heads(tensor: Tensor) -> Heads:
    row_stride, head_stride, _ = tensor.stride()
    return Heads(tensor, row_stride, head_stride)


def destination(o: Tensor, sinks: Tensor | None = None, lse: Tensor | None = None) -> tuple[Any, ...]:
    """The kernels' output arguments. The first two axes of `lse` are rows and heads."""
    sinks = None if sinks is None else sinks.contiguous()
    return (heads(o), sinks, None, 0, 0) if lse is None else (heads(o), sinks, lse, *lse.stride()[:2])


class Plan:
    """How one kind of call runs on one device, at any batch size and lengths. Get it from `plan_for`."""

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        self._device, self._gpu, self._dims = device, gpu_of(device), dims
        self._group = dims.heads // dims.kv_heads
        self._one_token = options["one_token"]
        key_tile = options.pop("key_tile", tiles.key_tile)
        main, tail = options.pop("split", None) or tiles.split_width(dims.head_dim)
        v_tile = tiles.padded(dims.v_dim)
        shared_kv = dims.shared_kv and v_tile == tiles.padded(main) and dims.v_dim <= main
        main_tile, tail_tile = tiles.padded(main), tail and tiles.padded(tail)
        # New tokens' keys come in the queries' dtype, with values of their own.
        row_bytes = (main_tile + tail_tile + v_tile) * dims.q_bytes
        if self._one_token:
            row_bytes = (main_tile + tail_tile + v_tile * (not shared_kv)) * dims.kv_bytes
        widths = tiles.Widths(main_tile + tail_tile, v_tile, dims.q_bytes, dims.kv_bytes, row_bytes)
        result = {
            "kv_heads": dims.kv_heads,
            "group": self._group,
            "v_width": dims.v_dim,
            "v_tile": v_tile,
            "sink_in_lse": options.pop("sink_in_lse"),
            "empty_lse_is_positive": options.pop("empty_lse_is_positive", False),
            "overlap": self._gpu.overlaps_launches,
        }
        keys = {
            "main_width": main,
            "main": main_tile,
            "tail_width": tail,
            "tail": tail_tile,
            "shared_kv": shared_kv,
        }

        def launch_options(tile: tiles.Tile) -> dict[str, Any]:
            fixed = constants(
                **result,
                **keys,
                **options,
                rows=tile.rows,
                keys=tile.keys,
                ahead=tile.ahead,
                one_loop=tile.one_loop,
                edge_stages=tile.edge_stages,
                tight=tile.tight,
            )
            limit = {"maxnreg": tile.registers} if tile.registers else {}
            return {"C": fixed, "num_warps": tile.warps, "num_stages": 1, **limit}

        self._key_tile = key_tile(self._gpu, widths, self._group if self._one_token else 64)
        self._query_tile = self._key_tile if self._one_token else tiles.query_tile(self._gpu, widths)
        self._by_keys, self._by_queries = launch_options(self._key_tile), launch_options(self._query_tile)
        self._merge = {"C": constants(**result, merge_parts=_MERGE_TILE // v_tile), "launch_pdl": result["overlap"]}
        self._v_tile = v_tile
        self._programs = 0

    def run_unsplit(self, problem: tuple[Any, ...], out: tuple[Any, ...], batch: int, tokens: int) -> bool:
        """One program for each tile of queries, so a request's bits do not depend on the rest of the batch.

        `tokens` bounds the batch's queries. Returns whether the kernel ran for the first time.
        """
        rows = self._query_tile.rows
        count = (
            batch * cdiv(self._group, rows)
            if self._one_token
            else min(tokens * self._group // rows + batch, tokens * self._group)
        )
        grid = (count * self._dims.kv_heads if batch else 0,)
        return launch(schedules.by_queries, grid, self._device, problem, *out, batch, **self._by_queries)

    def run(
        self, problem: tuple[Any, ...], out: tuple[Any, ...], batch: int, tokens: int, longest: int, keys: int
    ) -> None:
        """Run with the schedule that suits. `longest` bounds a request's queries, and `keys` the batch's keys."""
        if batch == 0 or tokens == 0:
            return
        rows = max(min(longest, tokens), 1) * self._group
        if self._one_token or self._splits_pay(batch, tokens, rows, keys):
            first = self._run_split(problem, out, batch, rows, keys)
        else:
            first = self.run_unsplit(problem, out, batch, tokens)
        if first:
            self._compile_all(problem, out)

    def _splits_pay(self, batch: int, tokens: int, rows: int, keys: int) -> bool:
        """Requests that fit one tile are bound by reading keys; a few longer ones would leave SMs idle."""
        if rows <= self._key_tile.rows:
            return True
        programs = cdiv(tokens * self._group, self._query_tile.rows) * self._dims.kv_heads
        return 2 * programs <= self._gpu.sm_count and keys >= batch * 4 * _SHORTEST_PART * self._key_tile.keys

    def _run_split(self, problem: tuple[Any, ...], out: tuple[Any, ...], batch: int, rows: int, keys: int) -> bool:
        tile, kv_heads, device = self._key_tile, self._dims.kv_heads, self._device
        if not self._programs:
            kernel = self._compile_split(problem, out)
            self._programs = self._gpu.sm_count * min(resident_programs(kernel, self._gpu), tile.resident)
        lanes = kv_heads * cdiv(rows, tile.rows)
        work = keys // tile.keys + batch * (_START_COST + 1)
        parts = max(min(self._programs // lanes, work // _SHORTEST_PART), 1)
        # At a small loss of programs, a batch of equal lengths is cut at its requests' ends and needs less merging.
        if 16 * (parts % batch) <= parts:
            parts -= parts % batch
        elif batch > parts and 16 * (parts - cdiv(batch, cdiv(batch, parts))) <= parts:
            parts = cdiv(batch, cdiv(batch, parts))
        size = scratch_size(parts, rows, kv_heads, self._v_tile) if parts > 1 else 0
        buffer = torch.empty(size, dtype=torch.float32, device=device)
        first = launch(
            schedules.by_keys, (parts * lanes,), device, problem, *out, batch, buffer, parts, rows, **self._by_keys
        )
        if parts > 1:
            launch(
                merge_splits, (min(batch, parts) * kv_heads * rows,), device, *out, buffer, parts, rows, **self._merge
            )
        return first

    def _compile_split(self, problem: tuple[Any, ...], out: tuple[Any, ...]) -> Any:
        buffer = torch.empty(0, dtype=torch.float32, device=self._device)
        compile_ahead(merge_splits, self._device, *out, buffer, 0, 0, **self._merge)
        return compile_ahead(schedules.by_keys, self._device, problem, *out, 0, buffer, 0, 0, **self._by_keys)

    def _compile_all(self, problem: tuple[Any, ...], out: tuple[Any, ...]) -> None:
        """Other lengths need the other kernels. Compiling them now keeps that stall out of a running server."""
        self._compile_split(problem, out)
        if not self._one_token:
            compile_ahead(schedules.by_queries, self._device, problem, *out, 0, **self._by_queries)


_START_COST, _SHORTEST_PART = schedules.START_COST.value, schedules.SHORTEST_PART.value


@functools.cache
def plan_for(
    device: torch.device,
    dims: Dims,
    requests: Any,
    *,
    one_token: bool = False,
    positive_scale: bool = True,
    score_mod: Any = None,
    sink_in_lse: bool = True,
    **options: Any,
) -> Plan:
    """The plan for an op whose `sizes` and `body` are those of the module `requests`.

    `one_token` says that request `b` is row `b`. `split` fixes the widths of the main part and the tail, and
    `key_tile` replaces the rule `tiles.key_tile`. `empty_lse_is_positive` gives a row without keys the LSE +inf.
    Other `options` become constants for the op's own device functions.
    """
    named = {
        "one_token": one_token,
        "positive_scale": positive_scale,
        "score_mod": score_mod,
        "sink_in_lse": sink_in_lse,
    }
    return Plan(device, dims, {"sizes": requests.sizes, "body": requests.body, **named, **options})
