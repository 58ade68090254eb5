"""The requests of block selection, and their index attention on the attention core."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import Source
from kernelcat.kernels.triton.attention.core.faults import Guard, Sizes, confined, stray, too_long
from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, Span
from kernelcat.kernels.triton.attention.core.mainloop import attend_span
from kernelcat.kernels.triton.attention.core.mask import Mask, MaskRule
from kernelcat.kernels.triton.attention.core.scores import Scoring
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state, scale_values
from kernelcat.kernels.triton.common.checks import fault_if, first_of, outside
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.lse import LOG2E
from kernelcat.kernels.triton.common.offsets import UNTANGLED, beside_a_fall, first_tangled
from kernelcat.kernels.triton.common.rows import load_columns, rows_at
from kernelcat.kernels.triton.common.scans import cells, read
from kernelcat.kernels.triton.common.tensors import Table, Vector, count_of
from kernelcat.kernels.triton.sparse.common import as_query, load_heads


class IndexerLimits(NamedTuple):
    """What the indices are checked against. The sizes are encoded with `pack_count`, and `longest` bounds a context."""

    alarm: tl.tensor
    q_rows: tl.tensor
    table_rows: tl.tensor
    longest: tl.tensor
    cache_rows: tl.tensor


class Indexer(NamedTuple):
    """`lengths` include the new tokens. In decode, request `b` is row `b`, and has no `prefixes` or `q_offsets`."""

    q: tl.tuple
    k: tl.tuple
    slots: Table
    slot_ids: Vector
    lengths: Vector
    prefixes: Vector | None
    q_offsets: Vector | None
    limits: IndexerLimits
    scale: tl.tensor
    scoring: Scoring = Scoring()
    seal: None = None


class Valued(NamedTuple):
    """What the output needs besides. `sink` may be None."""

    guard: Guard
    indexer: Indexer
    v: tl.tuple
    v_scale: tl.tensor
    sink: tl.tuple
    sink_scale: tl.tensor
    seal: None = None


class Extent(NamedTuple):
    """A request has `tokens` rows of q from `first_row`, the first at `position`. The rest is as in `Sizes`."""

    first_row: tl.tensor
    tokens: tl.tensor
    position: tl.tensor
    fault: tl.tensor
    lost: tl.tensor


@triton.jit
def extent(p: Indexer, request: tl.tensor, live: tl.tensor, batch: tl.tensor = None) -> Extent:
    """Of one request or a block of them. For one with a fault, `position + tokens`, its number of keys, is 0.

    A request that has not been checked yet comes with the size of its `batch`.
    """
    length, limits = read(p.lengths, request, live), p.limits
    if p.q_offsets is None:
        first_row, tokens, lost, used = request, live.to(tl.int32), request < 0, length != 0
    else:
        begin, end = read(p.q_offsets, request, live), read(p.q_offsets, request + 1, live)
        prefix = read(p.prefixes, request, live)
        # The lengths say again how many tokens there are, so even an offset that is only a little off shows.
        lost = (begin < 0) | (begin > end) | (end > count_of(limits.q_rows))
        lost |= (prefix < 0) | (prefix > length) | (length - prefix != end - begin)
        if batch is not None:
            lost |= beside_a_fall(p.q_offsets, request, batch, count_of(limits.q_rows))
        first_row, tokens = tl.where(lost, 0, begin).to(tl.int32), tl.where(lost, 0, end - begin).to(tl.int32)
        used = tokens > 0
    fault = fault_if(outside(length, count_of(limits.longest) + 1), "contexts")
    fault = first_of(fault, stray(read(p.slot_ids, request, live), limits.table_rows, "slot_ids"))
    fault = first_of(fault, fault_if(count_of(limits.cache_rows) == 0, "req_to_token"))
    fault = first_of(fault_if(lost, "q_offsets"), tl.where(used, fault, 0))
    return Extent(first_row, tokens, tl.where(used & (fault == 0), length, 0).to(tl.int32) - tokens, fault, lost)


@triton.jit
def first_tangled_request(p: Indexer, batch: tl.tensor, scan: tl.tensor) -> tl.tensor:
    if p.q_offsets is None:
        return batch * 0 + UNTANGLED
    else:
        return first_tangled(p.q_offsets.base, p.q_offsets.stride, batch, scan)


@triton.jit
def load_query(p: Indexer, rows: QueryRows, C: tl.constexpr) -> Query:
    q = load_heads(p.q, rows, 0, C.main_width, C.main_tile)
    return as_query(q, q, p.k[0].dtype.element_ty)


@triton.jit
def load_cached(
    cache: tl.tuple, slot: tl.tensor, kv_head: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    tile = load_columns(rows_at(cache, slot.to(tl.int64), kv_head.to(tl.int64), live), 0, WIDTH, PADDED)
    if tile.dtype == tl.int8:
        # e4m3fnuz. Moved into an fp16's fields, the bits are the value times 2^-7. Its NaN stands where -0 would.
        bits = tile.to(tl.uint8, bitcast=True).to(tl.uint16)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 128.0
        return tl.where(bits == 0x80, float("nan"), half).to(tl.float16)
    else:
        return tile


@triton.jit
def _read(p: Valued, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    present = j < span.hi
    slot = tl.load(cells(p.indexer.slots, span.origin, j), present, 0)
    rows_code = p.indexer.limits.cache_rows
    slot, faults = confined(slot, rows_code), stray(slot, rows_code, "req_to_token")
    k = load_cached(p.indexer.k, slot, kv_head, present, C.main_width, C.main_tile)
    return k, k, load_cached(p.v, slot, kv_head, present, C.v_width, C.v_tile), present, faults


@triton.jit
def _first_tangled(p: Valued, batch: tl.tensor, scan: tl.tensor) -> tl.tensor:
    return first_tangled_request(p.indexer, batch, scan)


@triton.jit
def sizes(p: Valued, request: tl.tensor, batch: tl.tensor, C: tl.constexpr) -> Sizes:
    first_row, tokens, position, fault, lost = extent(p.indexer, request, request < batch, batch)
    fault = first_of(fault, too_long(p.guard, tokens))
    return Sizes(first_row, tokens, tl.cdiv(position + tokens, C.block_n), fault, lost)


@triton.jit
def body(
    p: Valued, request: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    indexer = p.indexer
    own = extent(indexer, request, request >= 0)
    tokens, position = own.tokens, own.position
    query, state = load_query(indexer, rows, C), empty_state(C)
    if p.sink is not None:
        # The sink is a key with the value 0. It goes with tile 0, so it counts once however the keys are split.
        sink = load_heads(p.sink, rows, 0, C.main_width, C.main_tile)
        z = tl.sum(widen(query.main, tl.float32) * sink.to(tl.float32), 1) * query.gain * (p.sink_scale * LOG2E)
        opens = (first_tile == 0) & (last_tile > 0)
        state = State(state.acc, tl.where(opens, z, state.row_max), tl.where(opens, 1.0, state.row_sum))
    end = tl.minimum(last_tile * C.block_n, position + tokens)
    span, mask = Span(read(indexer.slot_ids, request), 0, first_tile * C.block_n, end), Mask(position, None, MaskRule())
    scale, alarm = indexer.scale, p.guard.alarm
    state = attend_span(state, query, rows, p, span, mask, scale, indexer.scoring, alarm, _read, 2, not C.one_token, C)
    return scale_values(state, p.v_scale)


VALUED = Source(sizes, body, first_tangled=_first_tangled)
