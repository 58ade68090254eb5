"""Tile shapes, as rules on the head dims, the dtypes and the card's limits."""

from __future__ import annotations

from typing import NamedTuple

from kernelcat.kernels.triton.hardware import Gpu
from kernelcat.kernels.triton.launch import next_power_of_2


class Widths(NamedTuple):
    """The padded widths of a tile, and the bytes of one element of the queries and of the stored keys."""

    main: int
    tail: int
    values: int
    q_bytes: int
    kv_bytes: int
    shared_kv: bool


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    style: int = 0
    resident: int = 8
    registers: int | None = None


def padded(width: int) -> int:
    """Matrix instructions need a power of two, and at least 16."""
    return max(next_power_of_2(width), 16)


def split_width(width: int) -> tuple[int, int]:
    """Cut a head dim into two parts that pad to less than the whole would: 192 is 128 + 64, but 112 stays whole."""
    main = padded(width) // 2
    return (main, width - main) if main >= 32 and padded(width - main) < main else (width, 0)


def query_tile(gpu: Gpu, widths: Widths) -> Tile:
    if widths.q_bytes == 4 or widths.values > 256:
        return Tile(16, 16, 4, 1)
    return Tile(128, 64, 8, 3, 1)


def key_tile(gpu: Gpu, widths: Widths, rows: int) -> Tile:
    if widths.q_bytes == 4:
        return Tile(16, 16, 4, 1)
    if widths.values > 256:
        return Tile(16, 32, 4, 3)
    return Tile(min(padded(rows), 64), 64, 4, 3)
