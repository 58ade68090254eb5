"""One kind of call on one device: what a card's kernels are made from."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kernelcat.kernels.triton.attention.core.config import Launching, Shape, Source, Tile, Variant, flattened
from kernelcat.kernels.triton.attention.plan.tiles import Widths
from kernelcat.kernels.triton.common.tensors import padded, split_width
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of


class Dims(NamedTuple):
    """A model's constants."""

    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    q_bytes: int
    kv_bytes: int
    shared_kv: bool = False  # the cached values are the start of the cached keys' rows
    int8_kv: bool = False
    main_width: int | None = None  # where the head dim must be cut, if its two parts lie apart


class Setup(NamedTuple):
    """`own` is the source's record of constants, if it has one."""

    device: torch.device
    gpu: Gpu
    dims: Dims
    shape: Shape
    source: Source
    variant: Variant
    own: Any

    @classmethod
    def of(cls, device: torch.device, dims: Dims, source: Source, variant: Variant, own: Any = None) -> Setup:
        gpu, main = gpu_of(device), dims.main_width or split_width(dims.head_dim)[0]
        tail, v_tile = dims.head_dim - main, padded(dims.v_dim)
        if gpu.has_wgmma:
            # Narrower values take another swizzle than the keys, which provokes the fault in `compat.ptxas`.
            v_tile = max(v_tile, min(padded(main), 64))
        shared_kv = dims.shared_kv and v_tile == padded(main) and dims.v_dim <= main
        widths = main, padded(main), tail, tail and padded(tail), dims.v_dim, v_tile
        return cls(
            device,
            gpu,
            dims,
            Shape(dims.kv_heads, dims.heads // dims.kv_heads, *widths, shared_kv),
            source,
            variant,
            own,
        )

    @property
    def widths(self) -> Widths:
        shape, dims = self.shape, self.dims
        keys = shape.main_tile + shape.tail_tile
        # New tokens' keys come in the queries' dtype, with values of their own.
        row_bytes = (keys + shape.v_tile) * dims.q_bytes
        if self.variant.one_token:
            row_bytes = (keys + shape.v_tile * (not shape.shared_kv)) * dims.kv_bytes
        return Widths(keys, shape.v_tile, dims.q_bytes, dims.kv_bytes, row_bytes, dims.int8_kv)

    def launch_options(self, tile: Tile, *records: Any) -> dict[str, Any]:
        """For a kernel with this tile, whose `C` also has the fields of the `records`."""
        pdl = self.gpu.has_pdl
        fixed = flattened(self.shape, self.source, self.variant, self.own, tile, Launching(pdl), *records)
        limit = {"maxnreg": tile.registers} if tile.registers else {}
        return {"C": fixed, "num_warps": tile.num_warps, "num_stages": 1, "launch_pdl": pdl, **limit}

    def count_tiles(self, batch: int, tokens: int, block_m: int) -> int:
        """At least as many tiles of queries as the batch has, over all KV heads."""
        group, kv_heads = self.shape.group, self.shape.kv_heads
        if self.variant.one_token:
            return batch * -(-group // block_m) * kv_heads
        return min(tokens * group // block_m + batch, batch * tokens * group) * kv_heads
