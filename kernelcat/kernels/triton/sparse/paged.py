"""`sparse_attention` on the attention core: the `Source` of a `SparseProblem`, its tiles and its launcher.

A program first turns its share of a list into slots of the cache, in a scratch. In the main loop each thread would
repeat that work for every row that it loads a part of, which takes more instructions than all the rest. Large
blocks need no such scratch (see `runs`).
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import FARTHEST, Source, Variant, Writer
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.core.layout import QueryRows, Span, for_keys, load_pair, load_query
from kernelcat.kernels.triton.attention.core.mainloop import attend_span
from kernelcat.kernels.triton.attention.core.mask import Mask, MaskRule
from kernelcat.kernels.triton.attention.core.softmax import State, empty_state, scale_values
from kernelcat.kernels.triton.attention.paged.arguments import dense, scale_of, view
from kernelcat.kernels.triton.attention.paged.problem import Scales, scales_of
from kernelcat.kernels.triton.attention.plan.kernels import PORTABLE, Kernels, KernelsFor, Portable
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims, Setup
from kernelcat.kernels.triton.common.checks import fault_if, first_of, nan_if, report
from kernelcat.kernels.triton.common.tensors import (
    Heads,
    View,
    dense_rows,
    heads,
    pack_count,
    starts,
    stride_of,
    table_rows,
    varying,
)
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.replay import empty, replayable
from kernelcat.kernels.triton.sparse import fp8_rows
from kernelcat.kernels.triton.sparse.common import clamped, latent_tile
from kernelcat.kernels.triton.sparse.few_heads import few_heads_kernels, has_few_heads
from kernelcat.kernels.triton.sparse.large_blocks import RUN, has_large_blocks, large_block_kernels
from kernelcat.kernels.triton.sparse.paged_problem import (
    Lists,
    Requests,
    Rows,
    SparseConstants,
    SparseProblem,
    Token,
    first_tangled_row,
    is_stray,
    list_entries,
    listed_keys,
    positions_of,
    sizes,
    store,
    table_entries,
    token_at,
)
from kernelcat.kernels.triton.sparse.pairs import attend_pairs
from kernelcat.kernels.triton.sparse.runs import attend_runs

_ALARM = Alarm(
    "attention.sparse_attention",
    "indices",
    "k_scale",
    q_offsets="cu_seqlens_q",
    longest="max_seqlen_q",
    lengths="seq_lens",
    pages="block_tables",
)
# From so many lists for each SM on, whole lists fill the card in several rounds of programs.
_LISTS_PER_SM = 16


@triton.jit
def _write_slots(p: SparseProblem, t: Token, kv_head: tl.tensor, span: Span, C: tl.constexpr) -> tl.tuple:
    """Leave the slots of a span's keys in the scratch, with -1 for those that are not read.

    Returns where the token's slots are, the end of those to read, and the fault of any.
    """
    STEP: tl.constexpr = 256 * C.num_warps
    lists = p.lists
    slots = lists.slots + (t.number * stride_of(lists.slots_row_code) + kv_head * stride_of(lists.slots_head_code))
    ends, faults = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.int32)
    for start in range(span.lo, span.hi, STEP):
        j = start + tl.arange(0, STEP)
        position, beyond = positions_of(t, list_entries(p, t, kv_head, j, span.hi, C), j, C)
        page, row = table_entries(p, t, position, C)
        stray = is_stray(p, position, page)
        present = (position >= 0) & ~stray
        tl.store(slots + j, tl.where(present, page.to(tl.int32) * C.rows_per_page + row, -1), j < span.hi)
        ends, faults = tl.where(present, j + 1, ends), tl.maximum(faults, first_of(beyond, fault_if(stray, "pages")))
    # Other threads read these slots. Programs that share a list write the same ones, so they need not wait.
    tl.debug_barrier()
    return slots, tl.max(ends), tl.max(faults)


@triton.jit
def _slots(keys: tl.tuple, span: Span, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The slots of the keys `j`, and the mask of those to read."""
    slot = tl.load(keys[1] + clamped(j, span.hi))
    return slot.to(tl.uint32), slot >= 0


@triton.jit
def slot_starts(cache: View, slot: tl.tensor, kv_head: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.gapless_pages:
        return starts(cache, None, slot, kv_head)
    else:
        return starts(cache, slot // C.rows_per_page, slot % C.rows_per_page, kv_head)


@triton.jit
def _find_latents(keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    slot, listed = _slots(keys, span, j)
    return slot_starts(keys[0].k, slot, kv_head, C), listed, j * 0


@triton.jit
def _read(keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    p = keys[0]
    slot, listed = _slots(keys, span, j)
    if C.row_bytes == 584:
        page, row = starts(p.k, slot // C.rows_per_page, kv_head, kv_head), (slot % C.rows_per_page).to(tl.int32)
        codes, exponents = fp8_rows.places_584(page, row, C.rows_per_page)
        k = fp8_rows.load_584(codes, exponents, listed, C.aligned_words, C.native_e4m3)
        k_tail, v = k, k
    elif C.row_bytes > 0:
        codes = slot_starts(p.k, slot, kv_head, C)
        k, k_tail = fp8_rows.load_interleaved(codes, listed, C.row_bytes, C.aligned_words, C.native_e4m3)
        v = k
    else:
        k, k_tail, v = load_pair(
            slot_starts(p.k, slot, kv_head, C), slot_starts(p.v, slot, kv_head, C), listed, C.shared_kv, C
        )
    return k, k_tail, v, inside & listed, j * 0


@triton.jit
def body(
    p: SparseProblem, row: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    t, query, first = token_at(p, row), load_query(p.q, rows, C), first_tile * C.block_n
    count = tl.where(t.length > 0, listed_keys(p, row, row >= 0, C), 0)
    span = Span(0, 0, first, tl.minimum(last_tile * C.block_n, count))
    if C.row_bytes == 0:
        query = for_keys(query, p.k.base.dtype.element_ty)
    scale, v_scale = scales_of(p, rows, row, C)
    if C.keys_per_entry % C.block_n == 0 and C.rows_per_page % C.block_n == 0 and not C.shared_kv:
        state, fault = attend_runs(p, t, query, rows, span, scale, C)
    else:
        slots, end, fault = _write_slots(p, t, rows.kv_head, span, C)
        span, keys = Span(0, 0, first, end), (p, slots)
        if C.reads_pairs:
            state = attend_pairs(query, rows, keys, span, scale, None, _find_latents, C)
        else:
            state, mask = empty_state(C), Mask(0, None, MaskRule())
            state = attend_span(state, query, rows, keys, span, mask, scale, p.scoring, None, _read, 2, False, C)
    fault = first_of(t.fault, fault)
    report(p.guard.alarm, fault)
    return scale_values(State(state.acc, state.row_max, nan_if(fault != 0, state.row_sum)), v_scale)


_SPARSE = Source(sizes, body, Writer(store), first_tangled=first_tangled_row, start_cost=0, head_by_head=True)


def portable_kernels(setup: Setup) -> Kernels:
    dims = setup.dims
    if setup.own.row_bytes:
        return Portable(fp8_rows.fp8_rows_tile)(setup)
    if setup.shape.shared_kv and dims.v_dim > 256:
        return few_heads_kernels(setup) if has_few_heads(setup.gpu, dims) else Portable(latent_tile)(setup)
    # Without splits, neighbouring tokens of a prompt run at the same time, and find each other's keys in L2.
    query_tiled_from = _LISTS_PER_SM * setup.gpu.sm_count / dims.kv_heads
    if has_large_blocks(setup):
        return large_block_kernels(setup, query_tiled_from)
    return PORTABLE(setup)._replace(query_tiled_from=query_tiled_from)


def _shares_rows(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Tensors without memory all have the address 0. Of those, take one KV head for MLA."""
    address = k_cache.data_ptr()
    same = address == v_cache.data_ptr() and k_cache.stride() == v_cache.stride()
    return same and (address != 0 or k_cache.shape[2] == 1)


def _dims(q: Tensor, k_cache: Tensor, v_cache: Tensor | None) -> Dims:
    _, query_heads, head_dim = q.shape
    if v_cache is None:
        return Dims(query_heads, 1, head_dim, 512, 2, 2, shared_kv=True)
    sizes = q.itemsize, k_cache.itemsize
    return Dims(query_heads, k_cache.shape[2], head_dim, v_cache.shape[3], *sizes, _shares_rows(k_cache, v_cache))


def is_aligned(q: Heads, k: View) -> bool:
    """For copies of 16 bytes from 16-bit queries, and from the cache."""
    return not any(n % 16 for n in (q.base.data_ptr(), 2 * q.row_stride, 2 * q.head_stride, k.base.data_ptr(), *k[1:]))


def _constants(p: SparseProblem, dims: Dims, block_size: int, causal: bool, has_fp8_rows: bool) -> SparseConstants:
    k, v, cache = p.k, p.v, p.k.base
    addresses = cache.data_ptr() | k.page_bytes
    is_e4m3 = cache.dtype in (torch.float8_e4m3fn, torch.uint8) and not has_fp8_rows
    is_latent = dims.shared_kv and dims.v_dim == 512 and dims.head_dim in (512, 576)
    return SparseConstants(
        rows_per_page=cache.shape[1],
        gapless_pages=all(pages.page_bytes == pages.row_bytes * cache.shape[1] > 0 for pages in (k, v)),
        keys_per_entry=block_size,
        hides_later_keys=causal,
        row_bytes=cache.shape[3] if has_fp8_rows else 0,
        aligned_words=has_fp8_rows and not addresses & 7,
        aligned_rows=has_fp8_rows and is_aligned(p.q, View(cache, k.page_bytes, 0, 0)),
        native_e4m3=gpu_of(cache.device).has_e4m3,
        reads_pairs=is_e4m3 and is_latent and not (addresses | k.row_bytes | k.head_bytes) & 1,
    )


def _lists(indices: Tensor, counts: Tensor | None, block_size: int, in_runs: bool) -> Lists:
    def stride_codes(lists: Tensor) -> tuple[int, int]:
        return varying(lists.stride(0)), varying(lists.stride(1) if lists.dim() == 3 else 0)

    indices, entries = dense_rows(indices), indices.shape[-1]
    lists = indices, *stride_codes(indices), pack_count(entries), dense(counts)
    if in_runs:
        return Lists(*lists)
    slots = empty((*indices.shape[:-1], entries * block_size), torch.int32, indices.device)
    return Lists(*lists, slots, *stride_codes(slots))


def launcher(kernels: KernelsFor) -> Callable[..., Tensor | tuple[Tensor, Tensor]]:
    @replayable
    def sparse_attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor | None,
        block_tables: Tensor,
        cu_seqlens_q: Tensor,
        seq_lens: Tensor,
        max_seqlen_q: int,
        indices: Tensor,
        *,
        block_size: int = 1,
        counts: Tensor | None = None,
        causal: bool = True,
        sm_scale: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
        out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        device, tokens, batch, dims = q.device, len(q), len(seq_lens), _dims(q, k_cache, v_cache)
        checks = guard(_ALARM.on(device), tokens, max_seqlen_q)
        out = empty((tokens, dims.heads, dims.v_dim), q.dtype, device) if out is None else out
        lse = empty((tokens, dims.heads), torch.float32, device) if return_lse else None
        if batch == 0:
            return out.zero_() if lse is None else (out.zero_(), lse.fill_(-torch.inf))

        (k_number, k_factor), (v_number, v_factor) = scale_of(k_scale), scale_of(v_scale)
        scale = k_number * (dims.head_dim**-0.5 if sm_scale is None else float(sm_scale))
        offsets, room = cu_seqlens_q.contiguous(), min(block_tables.shape[1] * k_cache.shape[1], FARTHEST)
        batch_sizes, pages = (pack_count(batch), pack_count(room)), pack_count(len(k_cache))
        requests = Requests(offsets, seq_lens.contiguous(), *batch_sizes, *table_rows(block_tables), pages)
        k, v = view(k_cache, False), view(k_cache if v_cache is None else v_cache, False)
        scales = Scales(scale, v_number, k=k_factor, v=v_factor)
        in_runs = not (dims.shared_kv or block_size % RUN or k_cache.shape[1] % RUN)
        lists = _lists(indices, counts, int(block_size), in_runs)
        problem = SparseProblem(checks, heads(q), k, v, requests, lists, scales)

        own = _constants(problem, dims, int(block_size), bool(causal), v_cache is None)
        plan = plan_for(device, dims, _SPARSE, Variant(one_token=True, positive_scale=scale > 0), kernels, own)
        (base, row_stride, head_stride), *others = destination(out, sinks, lse)
        rows = Rows(base, row_stride, head_stride, offsets, pack_count(batch))
        keys = tokens * indices.shape[-1] * own.keys_per_entry
        plan.run(problem, (rows, *others), tokens, tokens, 1, keys)
        return out if lse is None else (out, lse)

    return sparse_attention


sparse_attention = launcher(portable_kernels)
