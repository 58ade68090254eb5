"""Listing the long requests of a recurrent batch and their chunks, on the device.

A launcher gives its chunk kernels only these, so the decodes of a mixed batch cost them nothing. A request is cut in
two at `save_at`, and each part into chunks, so a saved state is always the state after some chunk. The list is made
from the offsets and slots alone: a kernel that writes results must still ask `read_request` whether a request is live.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kernelcat.kernels.triton.common.scans import owner_in
from kernelcat.kernels.triton.common.tensors import Vector, count_of
from kernelcat.kernels.triton.recurrent.batch import Batch, entry, span_of
from kernelcat.kernels.triton.runtime.launch import cdiv
from kernelcat.kernels.triton.runtime.replay import empty

# Requests, or chunks, that are handled at a time.
_STEP = tl.constexpr(256)
# The columns of `ChunkList.requests`: the place in the batch, the first chunk, the first row, the rows, and the cut.
_PLACE, _FIRST_CHUNK, _FIRST_ROW, _ROWS, _CUT, _COLUMNS = map(tl.constexpr, range(6))


class ChunkList(NamedTuple):
    """The int32 tensors that `list_chunks` fills.

    Attributes:
        counts: the numbers of listed requests and of chunks, and then whether each request of the batch is listed.
        requests: a row for each listed request.
        chunks: each chunk's first row and its number of rows.
    """

    counts: Any
    requests: Any
    chunks: Any


def new_chunk_list(device: torch.device, requests: int, rows: int, shortest: int, chunk: int, cut: bool) -> ChunkList:
    """Room for any lengths, when requests of `shortest` rows or more are listed, and `cut` if the batch has saves."""
    listed = min(requests, rows // shortest)
    shapes = (2 + requests,), (listed, _COLUMNS.value), (cdiv(rows, chunk) + listed * (1 + cut), 2)
    return ChunkList._make(empty(shape, torch.int32, device) for shape in shapes)


@triton.jit
def _list_requests(batch: Batch, work: ChunkList, SHORTEST: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    listed, chunks, rows = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int64)
    for start in range(0, count_of(batch.requests), _STEP):
        place = start + tl.arange(0, _STEP)
        present = place < count_of(batch.requests)
        first, end, misplaced = span_of(batch, place)
        slot = entry(batch.state_slots, batch.state_slots_stride, place, present)
        count = tl.where(~misplaced & (slot >= 0) & (end - first >= SHORTEST), end - first, 0)
        # After several bad offsets, requests may share rows, and so need more room than the list has.
        taken = (count > 0) & (rows + tl.cumsum(count, 0) <= count_of(batch.rows))
        rows += tl.sum(count)
        count = tl.where(taken, count, 0)

        cut = tl.zeros_like(count)
        if batch.save_at is not None:
            saved = entry(batch.save_slots, batch.save_slots_stride, place, present) >= 0
            cut = tl.minimum(tl.maximum(entry(batch.save_at, batch.save_at_stride, place, saved), 0), count)
        own_chunks, one = (tl.cdiv(cut, CHUNK) + tl.cdiv(count - cut, CHUNK)).to(tl.int32), taken.to(tl.int32)
        record = work.requests + (listed + tl.cumsum(one, 0) - one) * _COLUMNS
        tl.store(record + _PLACE, place, taken)
        tl.store(record + _FIRST_CHUNK, chunks + tl.cumsum(own_chunks, 0) - own_chunks, taken)
        tl.store(record + _FIRST_ROW, first, taken)
        tl.store(record + _ROWS, count, taken)
        tl.store(record + _CUT, cut, taken)
        tl.store(work.counts + 2 + place, one, present)
        listed, chunks = listed + tl.sum(one), chunks + tl.sum(own_chunks)
    return listed, chunks


@triton.jit
def list_chunks(batch: Batch, work: ChunkList, SHORTEST: tl.constexpr, CHUNK: tl.constexpr) -> None:
    """A kernel for one program, which fills `work`."""
    listed, chunks = _list_requests(batch, work, SHORTEST, CHUNK)
    tl.store(work.counts, listed)
    tl.store(work.counts + 1, chunks)
    tl.debug_barrier()
    for start in range(0, chunks, _STEP):
        chunk = start + tl.arange(0, _STEP)
        record = work.requests + owner_in(Vector(work.requests + _FIRST_CHUNK, _COLUMNS), listed, chunk) * _COLUMNS
        own, cut = chunk - tl.load(record + _FIRST_CHUNK), tl.load(record + _CUT)
        after_cut = own - tl.cdiv(cut, CHUNK)
        done = tl.where(after_cut < 0, own * CHUNK, cut + after_cut * CHUNK)
        left = tl.where(after_cut < 0, cut, tl.load(record + _ROWS)) - done
        tl.store(work.chunks + 2 * chunk, tl.load(record + _FIRST_ROW) + done, chunk < chunks)
        tl.store(work.chunks + 2 * chunk + 1, tl.minimum(left, CHUNK), chunk < chunks)


@triton.jit
def is_listed(counts: tl.tensor, place: tl.tensor, asked: tl.tensor) -> tl.tensor:
    """Whether the request at `place` in the batch is listed. Unless `asked`, it is not, and `counts` is not read."""
    return tl.load(counts + 2 + place, asked, 0) != 0


@triton.jit
def listed_requests(work: ChunkList) -> tl.tensor:
    return tl.load(work.counts)


@triton.jit
def listed_request(work: ChunkList, index: tl.tensor) -> tl.tuple:
    """A listed request's place in the batch, and the number of its first chunk."""
    record = work.requests + index * _COLUMNS
    return tl.load(record + _PLACE), tl.load(record + _FIRST_CHUNK)


@triton.jit
def listed_chunk(work: ChunkList, chunk: tl.tensor) -> tl.tuple:
    """A chunk's first row in int64, and its number of rows, which is 0 for the spare room at the list's end."""
    first, count = tl.load(work.chunks + 2 * chunk), tl.load(work.chunks + 2 * chunk + 1)
    return first.to(tl.int64), tl.where(chunk < tl.load(work.counts + 1), count, 0)
