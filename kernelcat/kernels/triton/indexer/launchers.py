"""The launchers of the scores, the top-k, and the two in turn."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.fp8 import storage
from kernelcat.kernels.triton.common.shared_memory import stand_in
from kernelcat.kernels.triton.common.tensors import heads, pack_count, table, varying
from kernelcat.kernels.triton.indexer.batch import Batch, batch_of
from kernelcat.kernels.triton.indexer.cache import cache_of, format_of
from kernelcat.kernels.triton.indexer.scores import Window, score_tiles
from kernelcat.kernels.triton.indexer.top_k import (
    CAPACITY,
    MOST_FILTERED,
    MOST_PARTS,
    SHARED_FROM,
    THREADS,
    WORDS,
    Lengths,
    choose_best,
    filter_parts,
)
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import (
    cdiv,
    compile_ahead,
    constants,
    launch,
    next_power_of_2,
    resident_programs,
)
from kernelcat.kernels.triton.runtime.replay import empty, replayable

SCRATCH_BYTES = 256 << 20
# Under the causal mask a prefill's programs have unequal work, which evens out over several waves of them.
_PREFILL_WAVES = 4

_INDICES = "block_tables", "cu_seqlens_q", "seq_lens", "max_seqlen_q"
_SCORES_ALARM, _SELECT_ALARM = Alarm("attention.index_scores", *_INDICES), Alarm("attention.select_keys", *_INDICES)
_TOP_K_ALARM = Alarm("attention.top_k_positions", "lengths")

_resident: dict[tuple[Any, ...], int] = {}


class Tiles(NamedTuple):
    """A tile has `tile_keys` keys and `tile_queries` tokens. `stages` is the depth of the pipeline of loads."""

    tile_keys: int
    tile_queries: int
    padded_heads: int
    padded_dim: int
    stages: int
    warps: int = 4


@functools.cache
def _tiles(gpu: Gpu, head_count: int, dim: int, q_bytes: int, k_bytes: int, decode: bool) -> Tiles:
    padded_heads, padded_dim = next_power_of_2(head_count), max(next_power_of_2(dim), 32)
    fewest = cdiv(16, padded_heads)  # a matrix instruction has at least 16 columns
    if q_bytes == 4:  # without tensor cores
        return Tiles(16, fewest, padded_heads, padded_dim, 1)
    if gpu.has_wgmma and decode and k_bytes == 2 and padded_heads <= 16:
        # With so little to multiply, many small programs start sooner than a deep pipeline fills.
        return Tiles(64, fewest, padded_heads, padded_dim, 3, warps=2)
    # Only the cards whose matrix instructions read shared memory need not keep the queries in registers.
    columns = 64 * 128 // max(padded_dim, 128) if gpu.multiplies_from_registers else 128
    tile_queries = fewest if decode else min(max(columns // padded_heads, fewest), 16)
    tile_keys = 32 if gpu.multiplies_from_registers and padded_dim * k_bytes > 256 else 64
    free = gpu.shared_bytes // 2 - tile_queries * padded_heads * padded_dim * 2
    # A key's address comes from another load, so each tile in flight takes two stages.
    in_flight = min(max(free // (tile_keys * padded_dim * k_bytes) - 1, 1), 3)
    return Tiles(tile_keys, tile_queries, padded_heads, padded_dim, 2 * in_flight + 1)


class Scorer:
    """Launches the scores of a call, for any window of its rows."""

    def __init__(
        self,
        q: Tensor,
        weights: Tensor | None,
        k_cache: Tensor,
        block_tables: Tensor,
        tree_mask: Tensor | None,
        batch: Batch,
        max_seqlen_q: int,
        **options: Any,
    ) -> None:
        self.device, self.gpu, self.longest = q.device, gpu_of(q.device), max_seqlen_q
        _, head_count, dim = q.shape
        tree = table(tree_mask), 0 if tree_mask is None else tree_mask.shape[1]
        queries = heads(storage(q, self.gpu)), table(weights)
        self.arguments = *queries, cache_of(k_cache), table(block_tables), *tree, batch
        self.sizes = head_count, dim, q.itemsize, k_cache.itemsize
        card = {"has_e4m3": self.gpu.has_e4m3, "pdl": self.gpu.has_pdl}
        self.fixed = {**format_of(k_cache, dim), **card, **options, "heads": head_count}
        self.kind = self.device, q.dtype, tree_mask is None

    def _options(self, decode: bool) -> dict[str, Any]:
        tiles, form = _tiles(self.gpu, *self.sizes, decode), self.fixed
        _, dim, q_bytes, _ = self.sizes
        decodes = form["aligned_scales"] and (form["mxfp4"] or self.gpu.has_e4m3) and (dim, q_bytes) == (128, 2)
        reorders = decodes and tiles.tile_keys == 64 and form["page"] % 64 == 0
        registers = None
        if self.gpu.has_wgmma and dim <= 128 and q_bytes < 4:
            # With three programs to an SM, one multiplies while the others sum and load. Decoding MXFP4 takes a fourth.
            registers = 128 if decode and reorders and form["mxfp4"] else 168
        fixed = constants(**form, **tiles._asdict(), reorders=reorders)
        limit = {} if registers is None else {"maxnreg": registers}
        return {"C": fixed, "num_warps": tiles.warps, "launch_pdl": self.gpu.has_pdl, **limit}

    def run(self, window: Window) -> None:
        decode, arguments = self.longest <= 1, (*self.arguments, window)
        options = self._options(decode)
        if (key := (options["C"], *self.kind)) not in _resident:
            _resident[key] = resident_programs(compile_ahead(score_tiles, self.device, *arguments, **options), self.gpu)
        programs = self.gpu.sm_count * _resident[key] * (_PREFILL_WAVES if self.longest > 256 else 1)
        if launch(score_tiles, (programs,), self.device, *arguments, **options):
            self.compile_other(arguments, decode)

    def compile_other(self, arguments: tuple[Any, ...], decode: bool) -> None:
        compile_ahead(score_tiles, self.device, *arguments, **self._options(not decode))


def _window(scores: Tensor, first: int, end: int) -> Window:
    return Window(scores, varying(scores.stride(0)), pack_count(first), pack_count(end))


class Chooser:
    """Launches the top-k for windows of at most `rows` rows of `width` scores, and holds its scratch."""

    def __init__(self, out: Tensor, rows: int, width: int, top_k: int, **options: int) -> None:
        self.device, gpu, self.out = out.device, gpu_of(out.device), table(out)
        # With 64 registers an SM holds two programs, so that one reads while the other counts.
        self.launch_options = {"num_warps": THREADS.value // 32, "maxnreg": 64, "launch_pdl": gpu.has_pdl}
        self.fixed = {"top_k": top_k, "width": out.shape[1], **options, "pdl": gpu.has_pdl}
        self.filters = top_k <= MOST_FILTERED.value
        shares = self.filters and width > SHARED_FROM.value
        self.parts = min(max(gpu.sm_count // max(rows, 1), 1), MOST_PARTS.value) if shares else 1
        lists = rows * self.parts if self.parts > 1 else 0
        candidates, counts = (empty(size, torch.int32, self.device) for size in (lists * CAPACITY.value, lists))
        self.scratch = candidates, counts, stand_in(WORDS.value, self.device)

    def run(self, window: Window, rows: int, batch: Batch | None, lengths: Lengths | None, *units: int) -> None:
        """The first of `units` divides the scores' width and stride. Other calls may need the others."""
        shared = window, batch, lengths, *self.scratch
        options = [{"C": constants(**self.fixed, unit=unit), **self.launch_options} for unit in units]
        if self.parts > 1:
            launch(filter_parts, (rows, self.parts), self.device, *shared, **options[0])
        if launch(choose_best, (rows,), self.device, *shared, self.parts, self.out, **options[0]):
            self.compile_all(shared, options)

    def compile_all(self, shared: tuple[Any, ...], options: list[dict[str, Any]]) -> None:
        for each in options:
            compile_ahead(choose_best, self.device, *shared, self.parts, self.out, **each)
            if self.filters:
                compile_ahead(filter_parts, self.device, *shared, **each)


def rows_per_pass(rows: int, row_bytes: int) -> int:
    """The passes are about equal, so that the last does not leave the card idle."""
    most = max(SCRATCH_BYTES // row_bytes, 1)
    return cdiv(rows, cdiv(rows, most)) if rows else 1


@replayable
def index_scores(
    q: Tensor,
    weights: Tensor | None,
    k_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    group_size: int = 1,
    tree_mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    rows, capacity, device = q.shape[0], block_tables.shape[1] * k_cache.shape[1], q.device
    batch = batch_of(cu_seqlens_q, seq_lens, rows, max_seqlen_q, capacity, _SCORES_ALARM.on(device))
    scores = empty((rows, capacity), torch.float32, device) if out is None else out
    if rows:
        options = {"group_size": int(group_size), "unscored": 0, "fills": True}
        scorer = Scorer(q, weights, k_cache, block_tables, tree_mask, batch, max_seqlen_q, **options)
        scorer.run(_window(scores, 0, rows))
    return scores


@replayable
def top_k_positions(scores: Tensor, top_k: int, *, lengths: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    (rows, width), device, top_k = scores.shape, scores.device, int(top_k)
    alarm = _TOP_K_ALARM.on(device)
    chosen = empty((rows, top_k), torch.int32, device) if out is None else out
    own = Lengths(lengths, None if lengths is None else lengths.stride(0), pack_count(width), alarm)
    chooser = Chooser(chosen, rows, width, top_k, group_size=1, unscored=0, expansion=1, with_tail=0)
    units = (4, 1) if (width | scores.stride(0) | scores.data_ptr() // 4) % 4 == 0 else (1, 4)
    chooser.run(_window(scores, 0, rows), rows, None, own, *units)
    return chosen


@replayable
def select_keys(
    q: Tensor,
    weights: Tensor | None,
    k_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    top_k: int,
    *,
    group_size: int = 1,
    as_tokens: bool = False,
    with_tail: bool = False,
    tree_mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    rows, capacity, device = q.shape[0], block_tables.shape[1] * k_cache.shape[1], q.device
    batch = batch_of(cu_seqlens_q, seq_lens, rows, max_seqlen_q, capacity, _SELECT_ALARM.on(device))
    top_k, group_size = int(top_k), int(group_size)
    expansion = group_size if as_tokens else 1
    width = top_k * expansion + (group_size - 1 if with_tail else 0)
    chosen = empty((rows, width), torch.int32, device) if out is None else out

    shared = {"group_size": group_size, "unscored": top_k if tree_mask is None else 0}
    scorer = Scorer(q, weights, k_cache, block_tables, tree_mask, batch, max_seqlen_q, **shared, fills=False)
    columns = cdiv(max(capacity, 1), 32) * 32
    step = rows_per_pass(rows, 4 * columns)
    chooser = Chooser(chosen, step, capacity, top_k, **shared, expansion=expansion, with_tail=int(with_tail))
    scores = empty((step, columns), torch.float32, device)
    for first in range(0, rows, step):
        end = min(first + step, rows)
        scorer.run(window := _window(scores, first, end))
        chooser.run(window, end - first, batch, None, 4)
    return chosen
