"""What the sparse kernels share: queries of any stride, and the latent tile rule."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import DeviceFunction, Source, Tile
from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, for_keys
from kernelcat.kernels.triton.attention.plan.tiles import Widths
from kernelcat.kernels.triton.common.assembly import untraced
from kernelcat.kernels.triton.common.checks import fault_if, outside
from kernelcat.kernels.triton.common.fp8 import storage, widen
from kernelcat.kernels.triton.common.rows import load_columns, rows_at
from kernelcat.kernels.triton.runtime.hardware import Gpu


def listed_source(sizes: DeviceFunction, body: DeviceFunction) -> Source:
    """A tile of gathered latent rows takes several microseconds, so a small batch is cut into single tiles."""
    return Source(sizes, body, start_cost=0)


@triton.jit
def tiles_for(keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """At least one: with no cost for starting, a query without tiles would fall to no program."""
    return tl.maximum(tl.cdiv(keys, C.block_n), 1)


def operand(tensor: Tensor, gpu: Gpu) -> tuple[Any, ...]:
    """A `[rows, heads, width]` tensor as `rows_at` takes it. e4m3fnuz, which no NVIDIA card has, goes as int8."""
    stored = tensor.view(torch.int8) if tensor.dtype is torch.float8_e4m3fnuz else storage(tensor, gpu)
    return stored, *tensor.stride()


@triton.jit
def clamped(j: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Lanes past the end repeat the last entry. That takes far fewer instructions than masking their loads."""
    return tl.minimum(j, end - 1)


@triton.jit
def listed_rows(slot: tl.tensor, rows: tl.tensor, ROLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which entries of a list name a row that may be read, and their faults. Negative ones are fillers."""
    return ~outside(slot, rows), fault_if(slot >= rows, ROLE)


@triton.jit
def load_heads(
    tensor: tl.tuple, rows: QueryRows, first: tl.constexpr, end: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Columns of the queries' rows. e4m3 comes back as fp16, which holds it exactly."""
    tile = load_columns(rows_at(tensor, rows.q_row, rows.head.to(tl.int64), rows.live), first, end, WIDTH)
    if tile.dtype.primitive_bitwidth == 8:
        return untraced(widen(tile, tl.float16))
    else:
        return tile


@triton.jit
def as_query(main: tl.tensor, tail: tl.tensor, KEY_TYPE: tl.constexpr) -> Query:
    return for_keys(Query(main, tail, tl.full([main.shape[0]], 1.0, tl.float32)), KEY_TYPE)


def is_roomy(gpu: Gpu) -> bool:
    """Data-centre cards have 163 KiB of shared memory or more, and the others 99."""
    return gpu.shared_bytes >= 160 << 10


def latent_tile(gpu: Gpu, widths: Widths, heads: int) -> Tile:
    """For heads that share rows up to 640 wide. Every tile is masked, since a filler may stand anywhere in a list."""
    ahead = 2 // widths.kv_bytes
    if heads > 32 and gpu.has_wgmma:
        # Hopper's matrix instructions take 64 rows, and two warp groups share their 512 columns of output.
        return Tile(64, 64 if widths.keys <= 576 else 32, 8, ahead, one_loop=True, recompute_invariants=True)
    # Decoding e4m3 without the hardware's help takes the registers of half the keys.
    wide = is_roomy(gpu) and (widths.kv_bytes == 2 or gpu.has_e4m3)
    return Tile(16, 64 if wide else 32, 4, ahead, one_loop=True)
