"""`sparse_attention` of a prompt on large blocks, taken block by block.

Query by query, a block is read from L2 again for each query that lists it, and L2's bandwidth is the limit. Here the
*pairs* of a list and one of its entries are sorted by their blocks instead. A program keeps a block in shared memory
while the queries of its pairs pass by, and leaves a partial result for each. A last kernel merges those of each list.

The order within a block is left to chance. No bit depends on it, since the rows of a product are independent.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.core.epilogue import Output, write
from kernelcat.kernels.triton.attention.core.layout import QueryRows, load_query, load_rows, query_rows
from kernelcat.kernels.triton.attention.core.scores import score
from kernelcat.kernels.triton.attention.core.softmax import State, normalise, online_softmax
from kernelcat.kernels.triton.attention.paged.problem import scales_of
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import Arguments, QueryTiled
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.common import shared_memory as shared
from kernelcat.kernels.triton.common.checks import fault_if, first_of, nan_if, report
from kernelcat.kernels.triton.common.lse import NEG_INF, merge_tiles
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.tensors import Heads, count_of, pack_count, starts
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty
from kernelcat.kernels.triton.sparse.paged_problem import SparseProblem, first_tangled_row, listed_keys, token_at
from kernelcat.kernels.triton.sparse.runs import look_up_runs

SCRATCH_BYTES = 256 << 20
# In a smaller batch too few queries share a block, and a decode among the prompts shares its blocks with none.
_LEAST_PROMPT, _LEAST_LISTS, _TOKENS_PER_REQUEST = 512, 2048, 16
_MOST_ENTRIES = tl.constexpr(64)
# One program sorts at most so many pairs, by the low bits of their entries.
_SORTED_PAIRS, _BINS, _SORT_STEP = 16384, tl.constexpr(4096), tl.constexpr(2048)
# The pairs of one program of `_attend_pairs`, and those that the merge reads at a time.
_SHARE, _MERGE_STEP = tl.constexpr(32), tl.constexpr(4)


class Pairs(NamedTuple):
    """Pair `(kv_head * tokens + token) * entries + entry` has a word in `codes`. `order` lists the pairs by block.

    From its high end, a code has the block's first slot in 32 bits, the KV head in 12, the bin in 12, and in 8 the keys
    that the query sees. It is -1 after a fault.
    """

    codes: Any
    order: Any


class Partials(NamedTuple):
    """The outputs `[pairs, C.pair_rows, C.v_tile]` and LSEs of one pass, which has the lists `first .. end - 1`."""

    outputs: Any
    lses: Any
    first_code: Any
    end_code: Any


class PairConstants(NamedTuple):
    pair_rows: int  # the heads of a list, padded


@triton.jit
def _describe_pairs(p: SparseProblem, pairs: Pairs, C: tl.constexpr) -> None:
    """One program for each list."""
    wait_for_previous(C.pdl)
    p, tokens, entries = p, count_of(p.guard.rows_code), count_of(p.lists.entries_code)  # see `core.kernels`
    row, kv_head, entry = tl.program_id(0) % tokens, tl.program_id(0) // tokens, tl.arange(0, _MOST_ENTRIES)
    t = token_at(p, row)
    end = tl.where(t.length > 0, listed_keys(p, row, row >= 0, C), 0)
    slots, counts, faults, positions = look_up_runs(p, t, kv_head, entry * C.block_n, end, C)
    tangled = row >= first_tangled_row(p, tokens, tl.arange(0, 32))
    faults = first_of(fault_if(tangled, "q_offsets"), first_of(t.fault, faults))
    report(p.guard.alarm, faults)
    # The queries that see all of a block get a bin of their own, and a loop without masks.
    bins = tl.where(counts > 0, (positions // C.block_n * 2 + (counts < C.block_n)) % _BINS, _BINS - 1)
    codes = tl.where(counts > 0, slots, 0).to(tl.int64) << 32 | (kv_head << 20 | bins << 8 | counts)
    tl.store(pairs.codes + tl.program_id(0) * entries + entry, tl.where(faults != 0, -1, codes), entry < entries)


@triton.jit
def _bins(pairs: Pairs, pair: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(pairs.codes + pair, pair < end, -1).to(tl.int32) >> 8 & _BINS - 1


@triton.jit
def _sort_pairs(
    pairs: Pairs, size_code: tl.tensor, total_code: tl.tensor, stand_in: tl.tensor, C: tl.constexpr
) -> None:
    """A counting sort of each program's pairs. Steps keep their order, so that requests seldom mix within a bin."""
    memory, every, lane = shared.allocate(stand_in, _BINS), tl.arange(0, _BINS), tl.arange(0, _SORT_STEP)
    first = tl.program_id(0) * count_of(size_code)
    end = tl.minimum(first + count_of(size_code), count_of(total_code))
    shared.store(memory, every, every * 0, every >= 0)
    tl.debug_barrier()
    wait_for_previous(C.pdl)
    for start in range(first, end, _SORT_STEP):
        shared.add(memory, _bins(pairs, start + lane, end), (start + lane < end).to(tl.int32))
    tl.debug_barrier()
    counts = shared.load(memory, every)
    tl.debug_barrier()
    shared.store(memory, every, first + tl.cumsum(counts, 0) - counts, every >= 0)
    for start in range(first, end, _SORT_STEP):
        pair = start + lane
        bins = _bins(pairs, pair, end)
        tl.debug_barrier()
        tl.store(pairs.order + shared.add(memory, bins, (pair < end).to(tl.int32)), pair, pair < end)


@triton.jit
def _counts(codes: tl.tensor) -> tl.tensor:
    return tl.where(codes < 0, 0, codes.to(tl.int32) & 255)


@triton.jit
def _tile(p: SparseProblem, pairs: Pairs, kv_head: tl.tensor, run: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The pair of each row of a run's first tile, and the rows. Those past the run's end repeat its last pair."""
    lane, tokens, entries = tl.arange(0, C.block_m), count_of(p.guard.rows_code), count_of(p.lists.entries_code)
    pair = tl.load(pairs.order + tl.minimum(run[0] + lane // C.pair_rows, run[1] - 1))
    token = (pair.to(tl.uint32) // entries.to(tl.uint32)).to(tl.int32) - kv_head * tokens
    head = kv_head * C.group + tl.minimum(lane % C.pair_rows, C.group - 1)
    return pair, QueryRows(kv_head, kv_head * 0, kv_head * 0, lane * 0, token, head, lane >= 0)


@triton.jit
def _attend_block(
    p: SparseProblem,
    pairs: Pairs,
    partials: Partials,
    code: tl.tensor,
    run: tl.tuple,
    MASKED: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """For the pairs at a `run` of places in the order, which have the same block. `code` has the most of their keys."""
    STEP: tl.constexpr = C.block_m // C.pair_rows
    slot, kv_head, key = (code >> 32).to(tl.uint32), code.to(tl.int32) >> 20, tl.arange(0, C.block_n)
    page, row, live = slot // C.rows_per_page, slot % C.rows_per_page + key, key < _counts(code) if MASKED else None
    k = load_rows(starts(p.k, page, row, kv_head), live, C.main_width, C.main_tile)
    v = load_rows(starts(p.v, page, row, kv_head), live, C.v_width, C.v_tile)
    upcoming = load_query(p.q, _tile(p, pairs, kv_head, run, C)[1], C).main
    if MASKED:
        # A weight of 0 does not cancel a NaN in a value that only later queries see. So the NaN moves to its key.
        finite = tl.abs(v) < float("inf")
        k = nan_if(tl.min(finite.to(tl.int32), 1)[:, None] == 0, k).to(k.dtype)
        v = tl.where(finite, v, 0.0).to(v.dtype)
    lane, column, nothing = tl.arange(0, C.block_m), tl.arange(0, C.v_tile), tl.zeros([C.block_m], tl.float32)
    first_pair = count_of(partials.first_code) * count_of(p.lists.entries_code)
    for first in range(run[0], run[1], STEP):
        pair, rows = _tile(p, pairs, kv_head, (first, run[1]), C)
        dots = tl.dot(upcoming, tl.trans(k))
        # Triton's own pipeline would ask for these only at the end of the step.
        upcoming = load_query(p.q, _tile(p, pairs, kv_head, (first + STEP, run[1]), C)[1], C).main
        s, factor = score(dots, scales_of(p, rows, kv_head * 0, C)[0] + nothing, p.scoring, rows, lane, key, None, C)
        if MASKED:
            s = tl.where(key[None, :] < _counts(tl.load(pairs.codes + pair))[:, None], s, NEG_INF)
        weights, _, row_max, row_sum = online_softmax(nothing + NEG_INF, nothing, s, factor, v.dtype)
        values, lse = normalise(State(tl.dot(weights.to(v.dtype), v), row_max, row_sum))
        place = (pair - first_pair) * C.pair_rows + lane % C.pair_rows
        tl.store(partials.outputs + place[:, None] * C.v_tile + column[None, :], values)
        tl.store(partials.lses + place, lse)


@triton.jit
def _attend_pairs(p: SparseProblem, pairs: Pairs, partials: Partials, C: tl.constexpr) -> None:
    wait_for_previous(C.pdl)
    p, entries, lane = p, count_of(p.lists.entries_code), tl.arange(0, _SHARE)
    first = count_of(partials.first_code) * entries + tl.program_id(0) * _SHARE
    count = tl.minimum(count_of(partials.end_code) * entries - first, _SHARE)
    codes = tl.load(pairs.codes + tl.load(pairs.order + first + tl.minimum(lane, count - 1)))
    start = count * 0
    while start < count:
        block = tl.max(tl.where(lane == start, codes, -1)) >> 8
        stop = tl.min(tl.where((lane > start) & (codes >> 8 != block), lane, count))
        code = tl.max(tl.where((lane >= start) & (lane < stop), codes, -1))
        if _counts(code) == C.block_n:
            _attend_block(p, pairs, partials, code, (first + start, first + stop), False, C)
        elif _counts(code) > 0:
            _attend_block(p, pairs, partials, code, (first + start, first + stop), True, C)
        start = stop


@triton.jit(do_not_specialize=["lse_row_stride", "lse_head_stride"], do_not_specialize_on_alignment=["lse"])
def _merge_pairs(
    p: SparseProblem,
    pairs: Pairs,
    partials: Partials,
    o: Heads,
    sinks: tl.tensor,
    lse: tl.tensor,
    lse_row_stride: tl.tensor,
    lse_head_stride: tl.tensor,
    C: tl.constexpr,
) -> None:
    """One program for each list of the pass. The last come first, since their partial results are still in L2."""
    wait_for_previous(C.pdl)
    p, tokens, entries = p, count_of(p.guard.rows_code), count_of(p.lists.entries_code)
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    own, member, column = count_of(partials.first_code) + index, tl.arange(0, C.pair_rows), tl.arange(0, C.v_tile)
    values, total = tl.zeros([C.pair_rows, C.v_tile], tl.float32), tl.full([C.pair_rows], NEG_INF, tl.float32)
    for first in range(0, entries, _MERGE_STEP):
        parts = [(values, total)]
        for i in tl.static_range(_MERGE_STEP):
            code = tl.load(pairs.codes + own * entries + first + i, first + i < entries, 0)
            place, live = (index * entries + first + i) * C.pair_rows + member, _counts(code) > 0
            part = tl.load(partials.outputs + place[:, None] * C.v_tile + column[None, :], live, 0.0)
            parts += [(part.to(tl.float32), nan_if(code < 0, tl.load(partials.lses + place, live, NEG_INF)))]
        values, total = merge_tiles(parts)
    rows = query_rows(own % tokens, own * 0 + 1, own // tokens, 0, C.pair_rows, C)
    output = Output(o, sinks, lse, lse_row_stride, lse_head_stride)
    write(output, rows, column, values * scales_of(p, rows, own * 0, C)[1], total, C)


def suits(setup: Setup) -> bool:
    """Of those that `has_large_blocks`. A block's keys and values must fit in shared memory twice for each SM."""
    shape, block = setup.shape, setup.own.keys_per_entry
    fits = max(shape.main_tile, shape.v_tile) <= 128 and not shape.tail_tile and shape.group <= 32
    return fits and shape.kv_heads < 2048 and block <= 128 and setup.own.rows_per_page % block == 0


class ByBlock:
    """A plan's unsplit kernel, for a `Setup` that `suits`. Batches that are not mostly prompts go to `otherwise`."""

    def __init__(self, setup: Setup, otherwise: QueryTiled) -> None:
        self._setup, self._otherwise = setup, otherwise
        self._rows = next_power_of_2(setup.shape.group)
        record, block = PairConstants(self._rows), setup.own.keys_per_entry
        self._describing = setup.launch_options(Tile(64, block, 1, 0), record)
        self._options = setup.launch_options(Tile(64, block, 4, 0), record)
        pdl = setup.gpu.has_pdl
        self._sorting = {"C": constants(pdl=pdl), "num_warps": 16, "launch_pdl": pdl}

    def _takes(self, p: SparseProblem, tokens: int, entries: int) -> bool:
        longest, batch = p.guard.longest_code >> 32, p.requests.batch_code >> 32
        lists = tokens * self._setup.shape.kv_heads
        shared_enough = longest >= _LEAST_PROMPT and lists >= _LEAST_LISTS and tokens >= _TOKENS_PER_REQUEST * batch
        return shared_enough and 0 < entries <= _MOST_ENTRIES.value and lists * entries < 2**30

    def _scratch(self, problem: SparseProblem, pairs: int, at_once: int) -> tuple[Pairs, Tensor, Tensor]:
        device, rows = self._setup.device, at_once * self._rows
        described = Pairs(empty(pairs, torch.int64, device), empty(pairs, torch.int32, device))
        values = empty(rows * self._setup.shape.v_tile, problem.q.base.dtype, device)
        return described, values, empty(rows, torch.float32, device)

    def run(self, problem: SparseProblem, out: Arguments, load: Workload, min_q_len: int) -> bool:
        device, shape = self._setup.device, self._setup.shape
        tokens, entries = load.tokens, problem.lists.entries_code >> 32
        if not self._takes(problem, tokens, entries):
            return self._otherwise.run(problem, out, load, min_q_len)
        lists, sorted_lists = tokens * shape.kv_heads, _SORTED_PAIRS // entries
        list_bytes = entries * self._rows * shape.v_tile * 2
        step = sorted_lists * max(SCRATCH_BYTES // (sorted_lists * list_bytes), 1)
        pairs, outputs, lses = self._scratch(problem, lists * entries, min(step, lists) * entries)
        is_first = launch(_describe_pairs, (lists,), device, problem, pairs, **self._describing)
        sizes = pack_count(sorted_lists * entries), pack_count(lists * entries), shared.stand_in(_BINS.value, device)
        launch(_sort_pairs, (cdiv(lists, sorted_lists),), device, pairs, *sizes, **self._sorting)
        for first in range(0, lists, step):
            count = min(step, lists - first)
            given = problem, pairs, Partials(outputs, lses, pack_count(first), pack_count(first + count))
            launch(_attend_pairs, (cdiv(count * entries, _SHARE.value),), device, *given, **self._options)
            is_first |= launch(_merge_pairs, (count,), device, *given, *out, **self._options)
        return is_first

    def compile(self, problem: SparseProblem, out: Arguments) -> None:
        self._otherwise.compile(problem, out)
        device, code = self._setup.device, pack_count(0)
        pairs, outputs, lses = self._scratch(problem, 0, 0)
        given = problem, pairs, Partials(outputs, lses, code, code)
        compile_ahead(_describe_pairs, device, problem, pairs, **self._describing)
        compile_ahead(_sort_pairs, device, pairs, code, code, shared.stand_in(_BINS.value, device), **self._sorting)
        compile_ahead(_attend_pairs, device, *given, **self._options)
        compile_ahead(_merge_pairs, device, *given, *out, **self._options)
