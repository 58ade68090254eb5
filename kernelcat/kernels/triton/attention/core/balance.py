"""Choosing how finely to split the requests' keys, on the device, from their real lengths.

A *lane* is one tile of a request's queries for one KV head. A request whose lanes have more than `length` tiles of keys
is split. 32 such lengths are tried side by side, and the one with the shortest estimated time is taken. In a simulation
of skewed batches, that was on average within 1% of the best of them.

Times are counted in tiles of keys. Every function here works element by element, on one request or on many.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.fixed_splits import chunks_of
from kernelcat.kernels.triton.attention.core.scheduler import Served, served_sizes

# What a unit takes beside its keys, and what leaving a partial result adds to that.
_START, _PARTIAL = tl.constexpr(1.2), tl.constexpr(0.8)
NEVER = tl.constexpr(1e30)
NEVER_SPLIT = tl.constexpr(4)
"""Splitting a lane of so few tiles costs more than it saves."""


class Demand(NamedTuple):
    """What a request asks of a launch. Its first and last tile of queries visit `shortest` and `longest` tiles of keys.

    In the batch-invariant mode, its keys lie in so many `chunks` from `first_chunk`.
    """

    first_row: tl.tensor
    tokens: tl.tensor
    shortest: tl.tensor
    longest: tl.tensor
    first_chunk: tl.tensor
    chunks: tl.tensor


class Load(NamedTuple):
    """What requests come to with one `length`. The first four numbers add up, and of the others the largest counts.

    `large` counts the units of over half the length. No SM has time for two of those in one round.
    """

    work: tl.tensor
    large: tl.tensor
    large_work: tl.tensor
    scratch_rows: tl.tensor
    unit_time: tl.tensor
    splits: tl.tensor


@triton.jit
def visited(
    problem: tl.tuple,
    request: tl.tensor,
    batch: tl.tensor,
    first_token: tl.tensor,
    last_token: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A range of the request's tiles of keys, outside which these tokens see none."""
    if C.visited is None:
        return request * 0, C.sizes(problem, request, batch, C).key_tiles
    else:
        first, last = C.visited(problem, request, request < batch, first_token, last_token, C)
        return first, tl.maximum(first, last)


@triton.jit
def demand_of(problem: tl.tuple, batch: Served, request: tl.tensor, C: tl.constexpr) -> Demand:
    first_row, tokens, _tiles = served_sizes(batch, problem, request, C)
    TOKENS: tl.constexpr = (C.block_m + C.group - 1) // C.group
    first, early_end = visited(problem, request, batch.size, tokens * 0, tl.minimum(tokens, TOKENS) - 1, C)
    late, end = visited(problem, request, batch.size, tl.maximum(tokens - TOKENS, 0), tokens - 1, C)
    first_chunk, last_chunk = tokens * 0, tokens * 0
    if C.invariant:
        first_chunk, last_chunk = chunks_of(tl.where(tokens > 0, first, 0), tl.where(tokens > 0, end, 0), C)
    shortest, longest = tl.where(tokens > 0, early_end - first, 0), tl.where(tokens > 0, end - late, 0)
    return Demand(first_row, tokens, shortest, longest, first_chunk, last_chunk - first_chunk)


@triton.jit
def lanes_of(tokens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tokens * C.group, C.block_m) * C.kv_heads


@triton.jit
def height_of(tokens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The rows of scratch that each partial result of the request takes."""
    return tl.minimum(tl.maximum(tokens * C.group, C.min_height), C.block_m)


@triton.jit
def splits_of(demand: Demand, length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.invariant:
        return tl.where(demand.longest.to(tl.float32) > length, demand.chunks, 1)
    else:
        return tl.minimum(((demand.longest.to(tl.float32) - 0.5) / length).to(tl.int32) + 1, 256)


@triton.jit
def whole_work(demand: Demand, C: tl.constexpr) -> tl.tensor:
    return lanes_of(demand.tokens, C).to(tl.float32) * ((demand.shortest + demand.longest).to(tl.float32) / 2 + _START)


@triton.jit
def could_gain(work: tl.tensor, longest: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether the `longest` lane is worth splitting, in itself and beside a program's share of the `work`."""
    return (longest > NEVER_SPLIT) & (4 * longest.to(tl.float32) * programs.to(tl.float32) > work)


@triton.jit
def lengths_to_try(work: tl.tensor, programs: tl.tensor, trial: tl.tensor) -> tl.tensor:
    """Trial 0 splits nothing. The others go from twice a program's share of the `work` down to a seventh of it."""
    share = tl.maximum(work / programs.to(tl.float32), 4.0)
    return tl.where(trial == 0, NEVER, tl.ceil(share * tl.exp2(1 - trial.to(tl.float32) / 8)))


@triton.jit
def load_of(demand: Demand, length: tl.tensor, longest: tl.tensor, C: tl.constexpr) -> Load:
    """`longest` is that of all the requests."""
    splits = splits_of(demand, length, C).to(tl.float32)
    units, extra = lanes_of(demand.tokens, C).to(tl.float32) * splits, tl.where(splits > 1, _START + _PARTIAL, _START)
    if C.invariant:
        extra += tl.where(splits > 1, 0.0, (demand.chunks - 1).to(tl.float32) * (_START + _PARTIAL))
    mean = (demand.shortest + demand.longest).to(tl.float32) / (2 * splits) + extra
    large = tl.where(2 * mean > tl.minimum(length, longest.to(tl.float32)), units, 0.0)
    rows = tl.where(splits > 1, units * height_of(demand.tokens, C).to(tl.float32), 0.0)
    time = tl.where(units > 0, tl.ceil(demand.longest.to(tl.float32) / splits - 0.01) + extra, 0.0)
    return Load(units * mean, large, large * mean, rows, time, splits)


@triton.jit
def added(a: Load, b: Load) -> Load:
    return Load(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], tl.maximum(a[4], b[4]), tl.maximum(a[5], b[5]))


@triton.jit
def best_length(load: Load, lengths: tl.tensor, programs: tl.tensor, capacity: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of the `lengths` whose partial results fit in `capacity` rows of scratch."""
    count = programs.to(tl.float32)
    rounds = tl.ceil((load.large - 0.5) / count) * load.large_work / tl.maximum(load.large, 1.0)
    # Even a long queue does not end on all SMs at once.
    time = tl.maximum(tl.maximum(load.work / count + 0.1 * load.unit_time, load.unit_time), rounds)
    combining = 1 + 1.7 * load.scratch_rows / (count * C.block_m) + load.splits / 20
    time += tl.where(load.scratch_rows > 0, combining, 0.0)
    time = tl.where(load.scratch_rows <= capacity.to(tl.float32), time, NEVER)
    return tl.max(tl.where(time == tl.min(time), lengths, 0.0))
