"""Tile shapes, as rules on the head dims, the dtypes and the card's limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.common.tensors import padded
from kernelcat.kernels.triton.runtime.hardware import Gpu


class Widths(NamedTuple):
    """Padded widths, and bytes: of an element of the queries, of a cached one, and of a row of K and V as loaded."""

    keys: int
    values: int
    q_bytes: int
    kv_bytes: int
    row_bytes: int
    int8_kv: bool


Rule = Callable[[Gpu, Widths, int], Tile]
"""Gives the tile for requests of about so many rows."""


def _shared_bytes(tile: Tile, gpu: Gpu, widths: Widths) -> int:
    """An estimate. Hopper and sm100 multiply straight from shared memory, which takes one more buffer."""
    in_place = (gpu.has_wgmma or gpu.has_tensor_memory) and tile.block_m >= 64
    buffers = max(tile.prefetch + in_place, 1) * tile.block_n * (widths.row_bytes + 8)
    widened = tile.block_n * widths.keys * widths.q_bytes if in_place and widths.kv_bytes == 1 else 0
    return tile.block_m * (widths.keys * widths.q_bytes + 4 * tile.block_n * (not in_place)) + buffers + widened


def smaller(tile: Tile) -> Tile | None:
    """The next smaller tile, giving up first what matters least."""
    for field, least in (
        ("block_n", 64),
        ("prefetch", 1),
        ("block_n", 32),
        ("block_m", 16),
        ("block_n", 16),
        ("prefetch", 0),
    ):
        if getattr(tile, field) > least:
            return tile._replace(**{field: getattr(tile, field) // 2})
    return None


def _fitted(tile: Tile, gpu: Gpu, widths: Widths) -> Tile:
    while _shared_bytes(tile, gpu, widths) > gpu.shared_bytes and (less := smaller(tile)):
        tile = less
    return tile._replace(num_warps=min(tile.num_warps, 4)) if tile.block_m * widths.values <= 64 * 128 else tile


def query_tile(gpu: Gpu, widths: Widths, narrow: bool) -> Tile:
    """For many queries, where the matrix units are the limit, unless each sees only a `narrow` band of keys."""
    if widths.q_bytes == 4:
        return _fitted(Tile(32, 32, 4, 0), gpu, widths)
    if widths.values > 256:
        return _fitted(Tile(64 if gpu.has_wgmma else 32, 32, 8, 1), gpu, widths)
    if narrow:
        return _fitted(Tile(64, 32, 4, 2), gpu, widths)
    if gpu.has_wgmma and widths.keys <= 128 and widths.values <= 128 and widths.kv_bytes == 2:
        # Two programs then share an SM, and one's softmax runs beside the other's products.
        return Tile(128, 64, 8, 1, one_loop=False, registers=128)
    # Each warp takes rows of its own and all the keys, unless the values are wider than the tile is tall.
    widen_once = gpu.multiplies_from_registers and widths.kv_bytes == 1 and widths.values <= 128
    return _fitted(Tile(128, 64, 8, 2, one_loop=False, widen_once=widen_once), gpu, widths)


def key_tile(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For requests of about `rows` rows, where reading the keys is the limit."""
    rows = min(padded(rows), 64)
    if widths.q_bytes == 4:
        tile = Tile(16, 32, 4, 0)
    elif widths.values > 256:
        tile = Tile(
            rows if gpu.has_wgmma else min(rows, 32), 64, 4 if rows == 16 else 8, 1, recompute_invariants=rows == 64
        )
    elif rows > 16:
        tile = Tile(rows, 64, 4, 2)
    elif widths.kv_bytes == 1 and widths.values <= 128:
        # With half the bytes to read, the barriers of a softmax across warps would be the limit. One warp needs none.
        # Unmasked tiles save int8 a fifth of its time. They save fp8 up to 4% on long requests, and cost 15% on short.
        tile = Tile(16, 32, 1, 2, one_loop=not widths.int8_kv)
    elif widths.values <= 64:
        # Four programs keep the memory busy. More would only cut more requests into splits.
        tile = Tile(16, 64, 2, 2, resident=4)
    elif widths.values > 128 and widths.kv_bytes == 2:
        tile = Tile(16, 32, 4, 2)
    else:
        tile = Tile(16, 64, 2 if widths.values <= 128 else 4, 1)
    return _fitted(tile, gpu, widths)


def key_tiles(gpu: Gpu, widths: Widths, group: int, one_token: bool, max_rows: int) -> list[Tile]:
    """The tiles for requests of one token, and unless there are only those, of a few. They come in order of rows."""
    found = [key_tile(gpu, widths, min(group, max_rows))]
    if found[0].num_warps < 4:
        # For a batch too small to fill the memory system: more warps and loads, so that each step is short.
        found.append(_fitted(Tile(16, 64, 4, 2), gpu, widths))
    if not one_token and (tall := key_tile(gpu, widths, max_rows)).block_m > found[0].block_m:
        found.append(tall)
    return found


def halved_if_wide(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """At most 32 KiB of 16-bit keys and values a tile, where that leaves 32 keys.

    More programs then share an SM, and a small batch can be cut into twice as many splits.
    """
    tile = key_tile(gpu, widths, rows)
    if tile.block_n > 32 and tile.block_n * widths.row_bytes > 32 * 1024:
        return tile._replace(block_n=tile.block_n // 2, prefetch=min(2 * tile.prefetch, 2))
    return tile


def few_keys(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For requests of about one tile of keys. Many small programs hide the latency, since loading ahead cannot."""
    rows = key_tile(gpu, widths, rows).block_m
    return Tile(rows, block_n=16, num_warps=min(max(rows * widths.values // 2048, 1), 8), prefetch=0)


def qwen38_on_sm121(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For 12 query heads of width 256 in bf16, in 99 KiB of shared memory.

    A key and its value take 1 KiB, so two tiles of 32 can be in flight. All tiles but a request's last go unmasked.
    """
    return Tile(block_m=16, block_n=32, num_warps=4, prefetch=2, one_loop=False)


def short_of_registers(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For keys that pass through registers in fp32, with several more tiles of their size."""
    rows = key_tile(gpu, widths, rows).block_m
    return Tile(rows, block_n=32 if widths.keys <= 256 else 16, num_warps=4 if widths.keys <= 128 else 8, prefetch=0)
