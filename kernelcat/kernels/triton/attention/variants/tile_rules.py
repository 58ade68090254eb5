"""Rules that the variants give to `plan_for` in place of `tiles.key_tile`."""

from __future__ import annotations

from kernelcat.kernels.triton.attention.tiles import Tile, Widths, key_tile
from kernelcat.kernels.triton.hardware import Gpu


def halved_if_wide(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """At most 32 KiB of 16-bit keys and values a tile, where that leaves 32 keys.

    More programs then share an SM, and a small batch can be cut into twice as many parts.
    """
    tile = key_tile(gpu, widths, rows)
    if tile.keys > 32 and tile.keys * widths.row_bytes > 32 * 1024:
        return tile._replace(keys=tile.keys // 2, ahead=min(2 * tile.ahead, 2))
    return tile


def few_keys(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For requests of about one tile of keys. Many small programs hide the latency, since loading ahead cannot."""
    rows = key_tile(gpu, widths, rows).rows
    return Tile(rows, keys=16, warps=min(max(rows * widths.values // 2048, 1), 8), ahead=0)


def qwen38_on_sm121(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For 12 query heads of width 256 in bf16, in 99 KiB of shared memory.

    A key and its value take 1 KiB, so two tiles of 32 can be in flight. All tiles but a request's last go unmasked.
    """
    return Tile(rows=16, keys=32, warps=4, ahead=2, one_loop=False)


def short_of_registers(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For keys that pass through registers in fp32, with several more tiles of their size."""
    rows = key_tile(gpu, widths, rows).rows
    return Tile(rows, keys=32 if widths.keys <= 256 else 16, warps=4 if widths.keys <= 128 else 8, ahead=0)
