"""Dividing a call between launches, from what the host knows of its batch."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention.core.combine import scratch_size
from kernelcat.kernels.triton.attention.core.config import FARTHEST, Source, Tile, Variant
from kernelcat.kernels.triton.attention.plan.combine import Combine
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Arguments, KernelsFor, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Dims, Setup
from kernelcat.kernels.triton.common.tensors import heads
from kernelcat.kernels.triton.runtime.launch import cdiv, launch
from kernelcat.kernels.triton.runtime.replay import empty

# With fewer tiles of keys than this for each SM, a call lasts as long as its chain of dependent loads.
_FEW_TILES = 16


def destination(o: Tensor, sinks: Tensor | None = None, lse: Tensor | None = None) -> Arguments:
    """The kernels' output arguments. The first two axes of `lse` are rows and heads."""
    sinks = None if sinks is None else sinks.contiguous()
    return (heads(o), sinks, None, 0, 0) if lse is None else (heads(o), sinks, lse, *lse.stride()[:2])


class Plan:
    """How one kind of call runs on one device, at any batch size and lengths. Get it from `plan_for`."""

    def __init__(self, setup: Setup, kernels: KernelsFor) -> None:
        self._setup, self._kernels, self._combine = setup, kernels(setup), Combine(setup)
        self._portable = self if self._kernels.suits is None else Plan(setup, PORTABLE)
        self._compiled_for: set[bool] = set()  # values of `may_split`

    def _plan_that_suits(self, problem: Any) -> Plan:
        """Selection sees strides but no addresses, which change from call to call."""
        return self if self._kernels.suits is None or self._kernels.suits(problem) else self._portable

    def run(
        self, problem: Any, out: Arguments, batch: int, tokens: int, longest: int, keys: int, reach: int = FARTHEST
    ) -> None:
        """Run with the kernels that suit.

        `longest` bounds a request's queries, `keys` the batch's earlier keys, and `reach` those that one query sees.
        """
        if batch == 0 or tokens == 0:
            return
        plan, first, longest = self._plan_that_suits(problem), False, max(min(longest, tokens), 1)
        load = Workload(batch, tokens, longest, keys, min(reach, keys + longest))
        all_keys = keys if self._setup.variant.one_token else keys + tokens
        split_tokens = plan._split_tokens(load)
        if split_tokens and plan._kernels.own_split:
            first = plan._kernels.own_split.run(problem, out, load, all_keys, split_tokens)
        elif split_tokens:
            first = plan._run_split(problem, out, batch, all_keys, split_tokens)
        if split_tokens < longest:
            first |= plan._kernels.query_tiled.run(problem, out, load, split_tokens + 1)
        plan._compile_once(problem, out, first, may_split=True)

    def run_unsplit(self, problem: Any, out: Arguments, batch: int, tokens: int) -> None:
        """Never split a request's keys, so that its bits do not depend on the rest of the batch."""
        if batch and tokens:
            plan = self._plan_that_suits(problem)
            first = plan._kernels.query_tiled.run(problem, out, Workload(batch, tokens, tokens, 0, 0), 1)
            plan._compile_once(problem, out, first, may_split=False)

    def _compile_once(self, problem: Any, out: Arguments, first: bool, may_split: bool) -> None:
        """Plans can share a compiled kernel, so a plan's first call need not be its kernel's `first`."""
        if first or may_split not in self._compiled_for:
            self.compile_all(problem, out, may_split)
            self._compiled_for.add(may_split)

    def compile_all(self, problem: Any, out: Arguments, may_split: bool) -> None:
        """Other lengths need the other kernels. Compiling them now keeps that stall out of a running server."""
        variant = self._setup.variant
        for kernel in self._kernels.split if may_split and not variant.invariant else ():
            self._compile_split(kernel, problem, out)
        if self._kernels.own_split and may_split and not variant.invariant:
            self._kernels.own_split.compile(problem, out)
        if variant.invariant or not variant.one_token or self._kernels.query_tiled_from < math.inf:
            self._kernels.query_tiled.compile(problem, out)

    def _split_tokens(self, load: Workload) -> int:
        """The most tokens of the requests that go to the split kernel. The others go by tiles of queries.

        Short requests are bound by reading keys, which the split kernel shares out exactly.
        """
        setup, kernels = self._setup, self._kernels
        if setup.variant.invariant:
            return 0
        if setup.variant.one_token or load.longest <= kernels.short_tokens:
            return load.longest if load.tokens < kernels.query_tiled_from else 0
        if kernels.prefers_split and load.batch * load.longest <= 2 * load.tokens:
            return load.longest
        return kernels.decode_tokens * load.is_mixed(kernels.decode_tokens, setup.dims.heads, setup.gpu.sm_count)

    def _split_kernel(self, rows: int, batch: int, keys: int) -> TiledKernel:
        """The one whose tile first holds the rows, or else the last.

        Two kernels may have the same rows. The second then has more warps, which shortens each step of a small batch.
        """
        kernels, setup = self._kernels.split, self._setup
        if self._kernels.choose_split is not None:
            return self._kernels.choose_split(keys)
        block_m = next((k.tile.block_m for k in kernels if k.tile.block_m >= rows), kernels[-1].tile.block_m)
        kv_heads, sm_count = setup.shape.kv_heads, setup.gpu.sm_count
        short = keys * kv_heads < 64 * _FEW_TILES * sm_count
        # On rows this long the second streams as fast with half the programs, which leaves fewer splits to combine.
        small = setup.shape.v_tile * setup.dims.kv_bytes >= 256 and batch * kv_heads <= 3 * sm_count
        return [k for k in kernels if k.tile.block_m == block_m][-1 if short or small else 0]

    def _count_splits(self, programs: int, tile: Tile, rows: int, batch: int, keys: int) -> int:
        """Into how many splits to cut the keys, if the card holds `programs` for each KV head and tile of rows."""
        source = self._setup.source
        work = keys // tile.block_n + batch * (source.start_cost + 1)
        splits = max(min(programs, work // source.min_split_tiles - source.start_cost), 1)
        # Each further split saves less. In the time of one tile of keys, `pace` of a request's splits are combined.
        large = tile.block_m * self._setup.shape.v_tile > 16 * 128
        pace = 32 if large or self._combine.deep_waves(rows, batch) == 1 else 5
        splits = min(splits, max(math.isqrt(pace * work * batch), batch))
        # At a small loss of programs, a batch of equal lengths is cut at its requests' ends, with less to combine.
        aligned = splits - splits % batch if splits >= batch else cdiv(batch, cdiv(batch, splits))
        return aligned if 16 * (splits - aligned) <= splits else splits

    def _run_split(self, problem: Any, out: Arguments, batch: int, keys: int, max_q_len: int) -> bool:
        shape, device = self._setup.shape, self._setup.device
        rows = max_q_len * shape.group
        kernel = self._split_kernel(rows, batch, keys)
        if not kernel.programs:
            self._compile_split(kernel, problem, out)

        def attempt(tile: Tile, options: dict[str, Any]) -> tuple[bool, Tensor, int]:
            lanes = shape.kv_heads * cdiv(rows, tile.block_m)
            splits = self._count_splits((kernel.programs or self._setup.gpu.sm_count) // lanes, tile, rows, batch, keys)
            size = scratch_size(splits, rows, shape.kv_heads, shape.v_tile) if splits > 1 else 0
            buffer = empty(size, torch.float32, device)
            args = problem, *out, batch, buffer, splits, rows
            return launch(kernel.kernel, (splits * lanes,), device, *args, **options), buffer, splits

        first, buffer, splits = kernel.fitted(attempt)
        if splits > 1:
            (kernel.combine or self._combine).run(out, buffer, splits, rows, batch)
        return first

    def _compile_split(self, kernel: TiledKernel, problem: Any, out: Arguments) -> None:
        buffer = torch.empty(0, dtype=torch.float32, device=self._setup.device)
        (kernel.combine or self._combine).compile(out, buffer)
        kernel.load(problem, *out, 0, buffer, 0, 0)


@functools.lru_cache(maxsize=None, typed=True)
def plan_for(
    device: torch.device, dims: Dims, source: Source, variant: Variant, kernels: KernelsFor = PORTABLE, own: Any = None
) -> Plan:
    """`own` is the source's record of constants, if it has one."""
    return Plan(Setup.of(device, dims, source, variant, own), kernels)
