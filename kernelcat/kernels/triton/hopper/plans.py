"""The core's launchers, with the Hopper kernels in place of the portable ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.triton.attention import context, decode, extend
from kernelcat.kernels.triton.attention.plan import Arguments, Dims, Plan
from kernelcat.kernels.triton.attention.tiled import Tiled, options_for
from kernelcat.kernels.triton.attention.tiles import Tile
from kernelcat.kernels.triton.hopper import slot_source
from kernelcat.kernels.triton.hopper.dialect import TensorDescriptor
from kernelcat.kernels.triton.hopper.latent import latent_decode
from kernelcat.kernels.triton.hopper.pipes import SWIZZLED
from kernelcat.kernels.triton.hopper.prefill import prefill, prefill_by_keys, reset
from kernelcat.kernels.triton.launch import compile_ahead, ensure_context, launch
from kernelcat.kernels.triton.replay import empty

_PREFILL_HOOKS = "describe", "scales", "query_starts", "keys_to_check", "key_entries", "key_faults", "look_up", "fetch"
_LATENT_HOOKS = "describe", "scales", "query_starts", "key_entries", "key_faults", "list_keys", "key_rows"
# Up to so many tokens a request, the MLA kernel's speed outweighs the programs that shorter requests leave idle.
_LATENT_DRAFTS = 8


def aligned(*tensors: Tensor) -> bool:
    """Asynchronous copies move 16 bytes. Strides are the specs' concern, but addresses change from call to call."""
    return not any(tensor.data_ptr() % 16 for tensor in tensors)


def prefill_tile(dims: Dims, narrow: bool) -> Tile:
    if narrow and dims.head_dim <= 128:
        # A window wastes less of a short tile, and a third warpgroup hides the frequent starts and ends.
        return Tile(rows=192, keys=32, warps=4, ahead=5)
    keys = 64 if dims.v_dim > 128 else 128
    return Tile(rows=128, keys=keys, warps=4, ahead=3 if dims.head_dim == 64 else 1, resident=1)


class HopperPlan(Plan):
    """Leaves to a portable plan the calls whose addresses do not suit it, which selection cannot see.

    The `source` of keys reads a `Ragged`. Subclasses with another one read other problems.
    """

    source: Any = slot_source

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any], **own: Any) -> None:
        self.portable = Plan(device, dims, dict(options))
        super().__init__(device, dims, options | own)

    def suits(self, p: Any) -> bool:
        raise NotImplementedError

    def run(self, problem: Arguments, out: Arguments, batch: int, tokens: int, longest: int, keys: int) -> None:
        Plan.run(self if self.suits(problem) else self.portable, problem, out, batch, tokens, longest, keys)


class PrefillPlan(HopperPlan):
    """Tiles of queries go to the Hopper kernel. Calls with few queries, bound by memory, split their keys as usual."""

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        super().__init__(device, dims, options)
        hooks = {name: getattr(self.source, name) for name in _PREFILL_HOOKS}
        self.tile, wide = prefill_tile(dims, self.constants["narrow"]), prefill_tile(dims, False)
        # Values are freed late in a step and needed early in one. At this width there is room for a further tile.
        spare = int(dims.head_dim == 128 and self.tile == wide)
        fixed = {"bounded": False} | self.constants | hooks | {"spare_values": 0}
        self._options = options_for(self.tile, fixed | self.source_constants(self.tile) | {"spare_values": spare})
        by_keys = Tiled(prefill_by_keys, wide, fixed | self.source_constants(wide), device)
        self._reset_is_compiled = False
        if not self.constants["one_token"]:
            self._splits = [split for split in self._splits if split.choice[0].rows <= 16] + [by_keys]

    def suits(self, p: Any) -> bool:
        keys = (p.fresh,) if p.cached is None else (p.fresh, p.cached)
        return aligned(p.q.base, *(side.base for pair in keys for side in (pair.k, pair.v)))

    def source_constants(self, tile: Tile) -> dict[str, Any]:
        return {"paged": False}

    def maps(self, p: Any) -> Arguments:
        def described(tensor: Tensor, width: int) -> Any:
            (rows, heads, dim), (row_stride, head_stride, _) = tensor.shape, tensor.stride()
            shape = [rows, (heads - 1) * head_stride + dim]
            return TensorDescriptor(tensor, shape, [row_stride, 1], [self.tile.keys, width], SWIZZLED.value)

        k, v, tail = p.fresh.k.base, p.fresh.v.base, self.constants["tail"]
        return (
            described(k, self.constants["main"]),
            described(k, tail) if tail else None,
            described(v, self.dims.v_dim),
            0,
        )

    def _own_arguments(self, p: Any, queued: bool) -> Arguments:
        counter = empty(1, torch.int32, self.device)
        if queued:
            launch(reset, (1,), self.device, counter, num_warps=1, launch_pdl=True)
        elif not self._reset_is_compiled:
            compile_ahead(reset, self.device, counter, num_warps=1, launch_pdl=True)
        self._reset_is_compiled = True
        if self.device.type == "cuda":
            ensure_context()
        return counter, int(queued), *self.maps(p)

    def run_unsplit(self, problem: Arguments, out: Arguments, batch: int, tokens: int, fewest: int = 1) -> bool:
        tiles = self.count_tiles(batch, tokens, self.tile.rows)
        programs = min(tiles, self.gpu.sm_count)
        if programs == 0 or not self.suits(problem):
            return self.portable.run_unsplit(problem, out, batch, tokens, fewest)
        args = problem, *out, batch, fewest, *self._own_arguments(problem, tiles > programs)
        return launch(prefill, (programs,), self.device, *args, **self._options)

    def compile_unsplit(self, problem: Arguments, out: Arguments) -> None:
        own = self._own_arguments(problem, False)
        # The maps are made for this tile, so it must not shrink.
        compile_ahead(prefill, self.device, problem, *out, 0, 0, *own, **self._options)


def latent_tile(*_: Any) -> Tile:
    return Tile(rows=64, keys=64, warps=4, ahead=1, resident=1)


class LatentPlan(HopperPlan):
    split_kernel = latent_decode
    fillers = False
    query_tails: Any = None

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        hooks = {name: getattr(self.source, name) for name in _LATENT_HOOKS}
        own = {"key_tile": latent_tile, "fillers": self.fillers, "causal": options.get("causal", False)}
        super().__init__(device, dims, options, **hooks, **own, query_tails=self.query_tails)
        self.short = max(self.short, _LATENT_DRAFTS)

    def suits(self, p: Any) -> bool:
        return self.dims.shared_kv and aligned(p.q.base, p.cached.k.base)


hopper_extend = extend.launcher(kind=PrefillPlan)
hopper_context = context.launcher(kind=PrefillPlan)
hopper_decode = decode.launcher(kind=LatentPlan)
