"""How a Gluon kernel reads one type of problem. There the kernel, not the compiler, issues each load."""

from __future__ import annotations

from typing import NamedTuple

from kernelcat.kernels.triton.attention.core.config import DeviceFunction


class Loader(NamedTuple):
    """Device functions that join `C`. `p` is the problem, `r` a `Request`, and `j` the positions of some keys."""

    describe: DeviceFunction  # (p, request) -> Request
    query_starts: DeviceFunction  # (p, rows) -> pointers
    scales: DeviceFunction  # (p, rows, request, C) -> (what multiplies the dot products, and the values)
    key_entries: DeviceFunction  # (p, r, j, C) -> their slots or pages, which are read well ahead of `key_faults`
    key_faults: DeviceFunction  # (p, entries) -> their faults

    # For the MLA kernel.
    list_keys: DeviceFunction  # (p, r, j, C) -> a number for each key, which is read one tile ahead
    key_rows: DeviceFunction  # (p, r, j, numbers, kv_head, C) -> (pointers to the latents and the tails, the live rows)
    query_tails: DeviceFunction | None = None  # (p, rows) -> pointers, unless the tails follow the latents
    fillers: bool = False  # keys with a negative number are skipped
    producer: DeviceFunction | None = None  # in place of `mla_producer.produce`; it fills `Latents.marks` too
    loader_registers: int = 72  # for each thread of the producer of `mla_decode_sm90`
    compact: bool = False  # results are stored in runs of 16 bytes, and partial ones as `mla_partials` has them

    # For the prefill kernels.
    paged: bool = False  # all of a request's keys are one run, with no new ones apart from the cached
    keys_to_check: DeviceFunction | None = None  # (p, r, work, tile, lane, C) -> (whether any are due, their `j`)
    look_up: DeviceFunction | None = None  # (p, tma_descs, r, work, tile, C) -> what `fetch` needs, a tile ahead
    fetch: DeviceFunction | None = None  # as `sm90.page_loader.fetch`
