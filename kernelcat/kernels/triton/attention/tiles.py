"""Tile shapes, as rules on the head dims, the dtypes and the card's limits."""

from __future__ import annotations

from typing import NamedTuple

from kernelcat.kernels.triton.hardware import Gpu
from kernelcat.kernels.triton.launch import next_power_of_2


class Widths(NamedTuple):
    """Padded widths, and bytes: of an element of the queries, of a cached one, and of a row of K and V as loaded."""

    keys: int
    values: int
    q_bytes: int
    kv_bytes: int
    row_bytes: int
    int8_kv: bool


class Tile(NamedTuple):
    """Rows of queries by keys. The loads of `ahead` tiles of keys are in flight while one is used."""

    rows: int
    keys: int
    warps: int
    ahead: int
    one_loop: bool = True
    resident: int = 16
    registers: int | None = None
    # With `one_loop`: compute loop invariants anew in each step, since holding them would spill registers.
    tight: bool = False


def padded(width: int) -> int:
    """Matrix instructions need a power of two, and at least 16."""
    return max(next_power_of_2(width), 16)


def split_width(width: int) -> tuple[int, int]:
    """Cut a head dim into two parts that pad to less than the whole would: 192 is 128 + 64, but 112 stays whole."""
    main = padded(width) // 2
    return (main, width - main) if main >= 32 and padded(width - main) < main else (width, 0)


def _shared_bytes(tile: Tile, gpu: Gpu, widths: Widths) -> int:
    """An estimate. Hopper and sm100 multiply straight from shared memory, which takes one more buffer."""
    in_place = gpu.sm // 10 in (9, 10, 11) and tile.rows >= 64
    buffers = max(tile.ahead + in_place, 1) * tile.keys * (widths.row_bytes + 8)
    widened = tile.keys * widths.keys * widths.q_bytes if in_place and widths.kv_bytes == 1 else 0
    return tile.rows * (widths.keys * widths.q_bytes + 4 * tile.keys * (not in_place)) + buffers + widened


def smaller(tile: Tile) -> Tile | None:
    """The next smaller tile, giving up first what matters least."""
    for field, least in (("keys", 64), ("ahead", 1), ("keys", 32), ("rows", 16), ("keys", 16), ("ahead", 0)):
        if getattr(tile, field) > least:
            return tile._replace(**{field: getattr(tile, field) // 2})
    return None


def _fitted(tile: Tile, gpu: Gpu, widths: Widths) -> Tile:
    while _shared_bytes(tile, gpu, widths) > gpu.shared_bytes and (less := smaller(tile)):
        tile = less
    return tile._replace(warps=min(tile.warps, 4)) if tile.rows * widths.values <= 64 * 128 else tile


def query_tile(gpu: Gpu, widths: Widths, narrow: bool) -> Tile:
    """For many queries, where the matrix units are the limit, unless each sees only a `narrow` band of keys."""
    if widths.q_bytes == 4:
        return _fitted(Tile(32, 32, 4, 0), gpu, widths)
    if widths.values > 256:
        return _fitted(Tile(64 if gpu.sm == 90 else 32, 32, 8, 1), gpu, widths)
    if narrow:
        return _fitted(Tile(64, 32, 4, 2), gpu, widths)
    if gpu.sm == 90 and widths.keys <= 128 and widths.values <= 128 and widths.kv_bytes == 2:
        # Two programs then share an SM, and one's softmax runs beside the other's products.
        return Tile(128, 64, 8, 1, one_loop=False, registers=128)
    return _fitted(Tile(128, 64, 8, 2, one_loop=False), gpu, widths)


def key_tile(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    """For requests of about `rows` rows, where reading the keys is the limit."""
    rows = min(padded(rows), 64)
    if widths.q_bytes == 4:
        tile = Tile(16, 32, 4, 0)
    elif widths.values > 256:
        tile = Tile(rows if gpu.sm == 90 else min(rows, 32), 64, 4 if rows == 16 else 8, 1, tight=rows == 64)
    elif rows > 16:
        tile = Tile(rows, 64, 4, 2)
    elif widths.kv_bytes == 1 and widths.values <= 128:
        # With half the bytes to read, the barriers of a softmax across warps would be the limit. One warp needs none.
        # Unmasked tiles save int8 a fifth of its time. They save fp8 up to 4% on long requests, and cost 15% on short.
        tile = Tile(16, 32, 1, 2, one_loop=not widths.int8_kv)
    elif widths.values <= 64:
        # Four programs keep the memory busy. More would only cut more requests into parts.
        tile = Tile(16, 64, 2, 2, resident=4)
    else:
        tile = Tile(16, 64, 2 if widths.values <= 128 else 4, 1)
    return _fitted(tile, gpu, widths)


def key_tiles(gpu: Gpu, widths: Widths, group: int, one_token: bool, most_rows: int) -> list[Tile]:
    """The tiles for requests of one token, and unless there are only those, of a few. They come in order of rows."""
    found = [key_tile(gpu, widths, min(group, most_rows))]
    if found[0].warps < 4:
        # For a batch too small to fill the memory system: more warps and loads, so that each step is short.
        found.append(_fitted(Tile(16, 64, 4, 2), gpu, widths))
    if not one_token and (tall := key_tile(gpu, widths, most_rows)).rows > found[0].rows:
        found.append(tall)
    return found
