"""Reading and checking one request of a recurrent batch on the device.

A grid has `B + 1` requests. The last is padding, and owns the rows after the batch. A request with a bad index is
not live either: it touches no state, and its rows get NaN instead of 0.

A request is misplaced if one of its two offsets is outside the rows, or out of order with the next one on either side.
So are those from a run of bad offsets on (see `common.offsets`).
The first of a run of misplaced requests takes all the rows between the well-placed ones, and the others take none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import fault_if, first_of, nan_if, report
from kernelcat.kernels.triton.common.offsets import first_tangled
from kernelcat.kernels.triton.common.tensors import count_of, pack_count, stride_of, varying

# Draft slots, and offsets, that are checked at a time.
_STEP = tl.constexpr(128)
_MOST_TOKENS = 2**31 - 1


def batch_alarm(op: str) -> Alarm:
    indices = "state_slots", "cu_seqlens_q", "seq_lens", "max_seqlen_q", "draft_slots", "save_at", "save_slots"
    return Alarm(op, *indices)


class Batch(NamedTuple):
    """A batch as one kernel argument. Counts are encoded by `pack_count`, and strides by `varying`.

    The exception is `offsets_stride`. Offsets are no column of a table that grows, so a kernel may specialise on it.
    """

    state_slots: Any
    state_slots_stride: Any
    offsets: Any
    offsets_stride: Any
    seq_lens: Any
    seq_lens_stride: Any
    draft_slots: Any
    draft_slots_stride: Any
    tree_mask: Any
    tree_row_stride: Any
    tree_word_stride: Any
    save_at: Any
    save_at_stride: Any
    save_slots: Any
    save_slots_stride: Any
    tree_words: Any
    requests: Any
    rows: Any
    max_seqlen_q: Any
    pool_size: Any
    alarm: Any


def _with_strides(tensor: Tensor | None, axes: int = 1) -> tuple[Any, ...]:
    return (None,) * (axes + 1) if tensor is None else (tensor, *map(varying, tensor.stride()))


def batch_of(
    alarm: Alarm,
    rows: int,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    draft_slots: Tensor | None,
    tree_mask: Tensor | None,
    save_at: Tensor | None,
    save_slots: Tensor | None,
) -> Batch:
    """This raises what an earlier call has reported, so a launcher calls it once, before it launches anything."""
    words = 0 if tree_mask is None else tree_mask.shape[1]
    counts = words, state_slots.shape[0], rows, min(int(max_seqlen_q), _MOST_TOKENS), states.shape[0]
    fields = (
        *_with_strides(state_slots),
        cu_seqlens_q,
        cu_seqlens_q.stride(0),
        *_with_strides(seq_lens),
        *_with_strides(draft_slots),
        *_with_strides(tree_mask, 2),
        *_with_strides(save_at),
        *_with_strides(save_slots),
        *map(pack_count, counts),
        alarm.on(states.device),
    )
    return Batch._make(fields)


class Request(NamedTuple):
    """One request. Rows and slots are int64, and a negative slot stands for none.

    Attributes:
        first, count: its first row and, in int32, the number of its rows.
        live: whether it is to be computed. Otherwise its rows get `filler`, and the later fields mean nothing.
        slot, has_state: where its state is, and whether to read that instead of starting from zeros.
        final_slot: where the state after its last token goes. In a verification, that is the token's draft slot.
        save_at, save_slot: the int32 number of tokens after which its state is saved, or 0, and where it goes.
        stepwise: whether it branches, or keeps a draft state before its last token. Otherwise chunks can serve it.
    """

    first: Any
    count: Any
    live: Any
    filler: Any
    slot: Any
    has_state: Any
    final_slot: Any
    save_at: Any
    save_slot: Any
    stepwise: Any


@triton.jit
def entry(values: tl.tensor, stride: tl.tensor, index: tl.tensor, present: tl.tensor) -> tl.tensor:
    """`values[index]` as int64, or -1 where it is not `present`."""
    return tl.load(values + stride_of(stride) * index, present, other=-1).to(tl.int64)


@triton.jit
def _offset(batch: Batch, index: tl.tensor) -> tl.tensor:
    """An entry of `cu_seqlens_q`, which is taken to have 0 before it and the number of rows after it."""
    stored = (index >= 0) & (index <= count_of(batch.requests))
    beyond = tl.where(index < 0, 0, count_of(batch.rows))
    return tl.load(batch.offsets + (index.to(tl.int64) * batch.offsets_stride), stored, other=beyond)


@triton.jit
def span_of(batch: Batch, index: tl.tensor) -> tl.tuple:
    """The two offsets of one request or of a block of them, and whether they or their neighbours show it misplaced."""
    rows = count_of(batch.rows)
    before, begin = _offset(batch, index - 1), _offset(batch, index)
    end, after = _offset(batch, index + 1), _offset(batch, index + 2)
    misplaced = (begin < 0) | (begin > end) | (end > rows) | ((index == 0) & (begin != 0))
    # A neighbour outside the rows is the wrong one for certain, and casts no doubt on this request.
    misplaced |= ((before > begin) & (before <= rows)) | ((after < end) & (after >= 0))
    return begin.to(tl.int64), end.to(tl.int64), misplaced


@triton.jit
def _gap(batch: Batch, index: tl.tensor, tangled: tl.tensor) -> tl.tuple:
    """The rows that a misplaced request takes."""
    _, begin, follows = span_of(batch, index - 1)
    follows = (follows | (index > tangled)) & (index > 0)
    begin = tl.where(follows | (index == 0), 0, begin)
    later, end, searching = index, begin, ~follows
    while searching:
        later += 1
        end, _end, searching = span_of(batch, later)
        searching = (searching | (later >= tangled)) & (later <= count_of(batch.requests))
    return begin, tl.maximum(begin, end)


@triton.jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    """An int32 whose lowest `count` bits are set. `count` may be any number."""
    return tl.where(count >= 32, -1, ~(-1 << tl.minimum(tl.maximum(count, 0), 31))).to(tl.int32)


@triton.jit
def _exponent(bits: tl.tensor) -> tl.tensor:
    """Of a number as a float. For a single bit, that is its place."""
    return (bits.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@triton.jit
def _tree_word(batch: Batch, row: tl.tensor, word: tl.tensor, present: tl.tensor) -> tl.tensor:
    start = batch.tree_mask + row * stride_of(batch.tree_row_stride)
    return tl.load(start + stride_of(batch.tree_word_stride) * word, present, other=-1)


@triton.jit
def _scan_drafts(batch: Batch, first: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Whether one of these rows' draft slots is beyond the pool, and whether the rows need `Request.stepwise`."""
    beyond, stepwise = tl.zeros([_STEP], tl.int1), tl.zeros([_STEP], tl.int1)
    for start in range(0, count, _STEP):
        token = start + tl.arange(0, _STEP)
        slot = entry(batch.draft_slots, batch.draft_slots_stride, first + token, token < count)
        beyond |= slot >= count_of(batch.pool_size)
        stepwise |= (slot >= 0) & (token < count - 1)
        if batch.tree_mask is not None:
            for word in range(count_of(batch.tree_words)):
                hidden = ~_tree_word(batch, first + token, word, token < count)
                stepwise |= (hidden & _low_bits(token - 32 * word)) != 0
    worst = tl.max(tl.where(beyond, 2, stepwise.to(tl.int32)))
    return worst == 2, worst == 1


@triton.jit
def read_request(batch: Batch, index: tl.tensor) -> Request:
    """Request `index`, an int32 from 0 to `B`. This reports its bad indices."""
    in_batch, pool_size = index < count_of(batch.requests), count_of(batch.pool_size)
    slot = entry(batch.state_slots, batch.state_slots_stride, index, in_batch)
    length = entry(batch.seq_lens, batch.seq_lens_stride, index, in_batch)
    first, end, misplaced = span_of(batch, index)
    tangled = first_tangled(batch.offsets, batch.offsets_stride, count_of(batch.requests), tl.arange(0, _STEP))
    misplaced |= index >= tangled
    if misplaced:
        first, end = _gap(batch, index, tangled)
    count = (end - first).to(tl.int32)
    wanted = ~misplaced & (slot >= 0) & (count > 0)

    fault = fault_if(count > count_of(batch.max_seqlen_q), "max_seqlen_q")
    fault = first_of(fault, fault_if(length < count, "seq_lens"))
    fault = first_of(fault, fault_if(slot >= pool_size, "state_slots"))
    final_slot, stepwise = slot, tl.full((), False, tl.int1)
    if batch.draft_slots is not None:
        final_slot = entry(batch.draft_slots, batch.draft_slots_stride, end - 1, wanted)
        beyond, stepwise = _scan_drafts(batch, first, tl.where(wanted, count, 0))
        fault = first_of(fault, fault_if(beyond, "draft_slots"))
    save_at, save_slot = tl.zeros((), tl.int32), tl.full((), -1, tl.int64)
    if batch.save_at is not None:
        save_slot = entry(batch.save_slots, batch.save_slots_stride, index, in_batch)
        tokens = entry(batch.save_at, batch.save_at_stride, index, in_batch)
        fault = first_of(fault, fault_if(save_slot >= pool_size, "save_slots"))
        fault = first_of(fault, fault_if((save_slot >= 0) & ((tokens < 1) | (tokens > count)), "save_at"))
        save_at = tl.where(save_slot >= 0, tokens, 0).to(tl.int32)

    fault = tl.where(wanted, fault, fault_if(misplaced, "cu_seqlens_q"))
    if fault != 0:
        report(batch.alarm, fault)
    live, filler = wanted & (fault == 0), nan_if(fault != 0, 0.0)
    return Request(first, count, live, filler, slot, length > count, final_slot, save_at, save_slot, stepwise)


@triton.jit
def slot_after(batch: Batch, request: Request, token: tl.tensor) -> tl.tensor:
    """Where the state after a live request's new token `token` goes, apart from its save. Negative for nowhere."""
    if batch.draft_slots is None:
        return tl.where(token == request.count - 1, request.final_slot, -1)
    else:
        return entry(batch.draft_slots, batch.draft_slots_stride, request.first + token, token < request.count)


@triton.jit
def sees(batch: Batch, request: Request, token: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Whether the new token `earlier` is among those that `token` follows. The batch must have a tree mask."""
    word = _tree_word(batch, request.first + token, earlier // 32, earlier // 32 < count_of(batch.tree_words))
    return (word >> (earlier % 32)) & 1 != 0


@triton.jit
def next_seen(batch: Batch, request: Request, token: tl.tensor, start: tl.tensor) -> tl.tensor:
    """The first new token from `start` on that `token` follows, or `token` itself. The batch must have a tree mask."""
    earlier, searching = start, start < token
    while searching:
        word = earlier // 32
        bits = _tree_word(batch, request.first + token, word, word < count_of(batch.tree_words)) & (-1 << earlier % 32)
        earlier = 32 * word + tl.where(bits == 0, 32, _exponent(bits & -bits))
        searching = (bits == 0) & (earlier < token)
    return tl.minimum(earlier, token)


@triton.jit
def branches(batch: Batch, request: Request, token: tl.tensor) -> tl.tensor:
    """Whether `token` does not continue from the token before. It then starts again from the tokens that it `sees`."""
    differing = tl.zeros((), tl.int32)
    for word in range(count_of(batch.tree_words)):
        own = _tree_word(batch, request.first + token, word, token > 0)
        # The bits that the token would have as a child of the one before.
        inherited = _tree_word(batch, request.first + token - 1, word, token > 0) | ~_low_bits(token - 1 - 32 * word)
        differing |= (own ^ inherited) & _low_bits(token - 32 * word)
    return differing != 0


@triton.jit
def parent_slot(batch: Batch, request: Request, token: tl.tensor) -> tl.tensor:
    """The draft slot that holds the state from which `token` continues. Negative if none does."""
    words = count_of(batch.tree_words)
    parent = tl.where(token > 32 * words, token - 1, -1)
    for word in range(words):
        bits = (_tree_word(batch, request.first + token, word, True) & _low_bits(token - 32 * word)).to(tl.uint32)
        # Without the bit below it, the highest one cannot be rounded up to the next exponent.
        parent = tl.maximum(parent, tl.where(bits == 0, -1, 32 * word + _exponent(bits ^ (bits & bits >> 1))))
    found = parent >= 0
    for word in range(words):
        own = _tree_word(batch, request.first + token, word, found)
        found &= (own ^ _tree_word(batch, request.first + parent, word, found)) & _low_bits(parent - 32 * word) == 0
    return entry(batch.draft_slots, batch.draft_slots_stride, request.first + parent, found)


@triton.jit
def fill_rows(request: Request, pointers: tl.tensor, row_stride: tl.tensor, inside: tl.tensor) -> None:
    """Give the rows of a request that is not live their filler. `pointers` are this program's part of row 0."""
    for token in range(request.count):
        tl.store(pointers + (request.first + token) * row_stride, request.filler, inside)
