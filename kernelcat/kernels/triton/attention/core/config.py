"""All that an attention kernel knows at compile time.

Device functions read the fields of these records as attributes of one constant, `C`, into which `flattened` merges
them. A source of keys may add a record of its own. Each distinct `C` is compiled separately.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelcat.kernels.triton.runtime.launch import Constants, constants

FARTHEST = 2**30
"""Positions are 32-bit, and none is this far from another."""

DeviceFunction = Callable[..., Any]


class Shape(NamedTuple):
    """The heads, and their widths. A tile's width is a power of two, so a head dim of 192 is held as 128 + 64."""

    kv_heads: int
    group: int  # query heads for each KV head
    main_width: int  # the first part of the head dim
    main_tile: int  # the same, padded
    tail_width: int  # the rest of the head dim, or 0
    tail_tile: int
    v_width: int
    v_tile: int
    shared_kv: bool  # the cached values are the main part of the keys, so one read serves both


class Tile(NamedTuple):
    """What one program holds at a time, and how it is launched."""

    block_m: int  # rows of queries
    block_n: int  # keys
    num_warps: int
    prefetch: int  # tiles of keys that are being loaded while one is used
    one_loop: bool = True  # mask every tile, instead of compiling a second loop for those that need no mask
    resident: int = 16  # the most programs that are worth putting on one SM
    registers: int | None = None  # for each thread, if the compiler is not to choose
    recompute_invariants: bool = False  # with `one_loop`, where holding them in registers would spill
    widen_once: bool = False  # the warps share out the widening of 8-bit keys and values, through shared memory


class Buckets(NamedTuple):
    """T5's relative bias, which has an entry for each bucket of distances."""

    exact_buckets: int  # the first so many distances have a bucket each
    bucket_starts: tuple[int, ...]  # the distances at which the further buckets begin
    bucket_edges: int  # how many of those there are
    buckets_ahead: int  # the first bucket of the keys after the query, or 0 if they have none of their own


class Variant(NamedTuple):
    """The options that change the core's code. The others are values in the problem, or None there when off."""

    one_token: bool = False  # no request has more than one query
    causal: bool = False
    positive_scale: bool = True  # the scale cannot change which score is largest, so the softmax may apply it late
    patterned: bool = False  # the mask may hide any key, so no tile goes unmasked
    bounded: bool = False  # each query has key bounds of its own
    narrow: bool = False  # a query sees only a few tiles of keys, so short tiles waste less
    invariant: bool = False  # keys are split only at fixed places (see `fixed_splits`)
    aligned: bool = False  # tiles start at multiples of their size, which makes a row's bits independent of other rows
    score_mod: DeviceFunction | None = None
    buckets: Buckets | None = None
    sink_in_lse: bool = True
    empty_lse_is_positive: bool = False  # a row without keys gets the LSE +inf, as FlashMLA has it


class Writer(NamedTuple):
    """For an output that is more than `Heads`, or that has rows which belong to no request."""

    store: DeviceFunction | None = None  # as `epilogue.store`
    fill_row: DeviceFunction | None = None  # (output, row, scan, NAN, C) writes NaN, or a row of padding
    first_padding: DeviceFunction | None = None  # (problem, batch) -> the first row that may be padding
    clear: DeviceFunction | None = None  # (problem, output, first, scan, C) writes this program's share of the padding


_PLAIN_ROWS = Writer()


@dataclass(frozen=True, eq=False)
class Source:
    """How the kernels read one type of problem, which is a tuple of an op's tensors and numbers with a `guard`.

    Make each one once, since plans are remembered by its identity.
    """

    sizes: DeviceFunction  # (problem, request, batch, C) -> Sizes, for one request or a vector of them
    body: DeviceFunction  # (problem, request, rows, first_tile, last_tile, C) -> the State of those tiles of keys
    writer: Writer = _PLAIN_ROWS
    visited: DeviceFunction | None = None  # (problem, request, live, first_token, last_token, C) -> a range of tiles
    first_tangled: DeviceFunction | None = None  # (problem, batch, scan), if offsets say where the requests' rows are
    unordered: bool = False  # requests may lie anywhere among the rows
    start_cost: int = 1  # what starting a request costs, in tiles of keys; 0 only if every request has a tile
    min_split_tiles: int = 1  # idle SMs cost a short call more than combining many splits does
    head_by_head: bool = False  # unsplit, all requests go through one KV head before the next, so L2 holds its keys


class UnitConstants(NamedTuple):
    """For the kernels that take units (see `units`)."""

    min_height: int  # a partial result takes at least so many rows of scratch, or a whole tile, which bounds the units
    combine_rows: int  # in a block of `combine_units`


class Launching(NamedTuple):
    pdl: bool  # the kernel may start before the previous one ends (see `common.pdl`)


def _fields(record: Any) -> Iterator[tuple[str, Any]]:
    for name, value in (vars(record) if isinstance(record, Source) else record._asdict()).items():
        yield from _fields(value) if hasattr(value, "_asdict") else [(name, value)]


def flattened(*records: Source | tuple[Any, ...] | None) -> Constants:
    """The `C` that has the fields of all these records, and of those within them."""
    fields = [field for record in records if record is not None for field in _fields(record)]
    if len(dict(fields)) < len(fields):
        raise ValueError(f"two records have a field of the same name: {sorted(name for name, _ in fields)}")
    return constants(**dict(fields))
