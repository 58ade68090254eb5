"""`sparse_attention` on the attention core: the `Source` of a `SparseProblem`, its tiles and its launcher."""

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
from kernelcat.kernels.triton.common.tensors import View, dense_rows, heads, pack_count, starts, table_rows, varying
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.replay import empty, replayable
from kernelcat.kernels.triton.sparse import fp8_rows
from kernelcat.kernels.triton.sparse.common import latent_tile
from kernelcat.kernels.triton.sparse.few_heads import few_heads_kernels, has_few_heads
from kernelcat.kernels.triton.sparse.paged_problem import (
    Lists,
    Requests,
    Rows,
    SparseConstants,
    SparseProblem,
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

_ALARM = Alarm(
    "attention.sparse_attention",
    "indices",
    "k_scale",
    q_offsets="cu_seqlens_q",
    longest="max_seqlen_q",
    lengths="seq_lens",
    pages="block_tables",
)
# The list, the block table and the cache are read in turn.
_LEVELS = tl.constexpr(3)
# From so many lists for each SM on, whole lists fill the card in several rounds of programs.
_LISTS_PER_SM = 32


@triton.jit
def _places(keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The pages and rows of the keys `j`, the mask of those to read, and their faults."""
    p, t = keys
    position, faults = positions_of(t, list_entries(p, t, kv_head, j, span.hi, C), j, C)
    page, row = table_entries(p, t, position, C)
    stray = is_stray(p, position, page)
    return page.to(tl.int32), row, (position >= 0) & ~stray, first_of(faults, fault_if(stray, "pages"))


@triton.jit
def _find_latents(keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    page, row, present, faults = _places(keys, span, kv_head, j, C)
    return starts(keys[0].k, page, row, kv_head), present, faults


@triton.jit
def _read(keys: tl.tuple, span: Span, kv_head: tl.tensor, j: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tuple:
    p = keys[0]
    page, row, present, faults = _places(keys, span, kv_head, j, C)
    if C.row_bytes == 584:
        codes, exponents = fp8_rows.places_584(starts(p.k, page, kv_head * 0, kv_head), row, C.rows_per_page)
        k = fp8_rows.load_584(codes, exponents, present, C.aligned_words, C.native_e4m3)
        return k, k, k, present, faults
    elif C.row_bytes > 0:
        codes = starts(p.k, page, row, kv_head)
        k, k_tail = fp8_rows.load_interleaved(codes, present, C.row_bytes, C.aligned_words, C.native_e4m3)
        return k, k_tail, k, present, faults
    else:
        k_rows, v_rows = starts(p.k, page, row, kv_head), starts(p.v, page, row, kv_head)
        k, k_tail, v = load_pair(k_rows, v_rows, present, C.shared_kv, C)
        return k, k_tail, v, present, faults


@triton.jit
def body(
    p: SparseProblem, row: tl.tensor, rows: QueryRows, first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr
) -> State:
    t, query, alarm = token_at(p, row), load_query(p.q, rows, C), p.guard.alarm
    if C.row_bytes == 0:
        query = for_keys(query, p.k.base.dtype.element_ty)
    count = tl.where(t.length > 0, listed_keys(p, row, row >= 0, C), 0)
    span = Span(0, 0, first_tile * C.block_n, tl.minimum(last_tile * C.block_n, count))
    scale, v_scale = scales_of(p, rows, row, C)
    if C.reads_pairs:
        state = attend_pairs(query, rows, (p, t), span, scale, alarm, _find_latents, _LEVELS, C)
    else:
        state, mask = empty_state(C), Mask(0, None, MaskRule())
        state = attend_span(state, query, rows, (p, t), span, mask, scale, p.scoring, alarm, _read, _LEVELS, False, C)
    report(alarm, t.fault)
    return scale_values(State(state.acc, state.row_max, nan_if(t.fault != 0, state.row_sum)), v_scale)


_SPARSE = Source(sizes, body, Writer(store), start_cost=0)


def portable_kernels(setup: Setup) -> Kernels:
    dims = setup.dims
    if setup.own.row_bytes:
        return Portable(fp8_rows.fp8_rows_tile)(setup)
    if setup.shape.shared_kv and dims.v_dim > 256:
        return few_heads_kernels(setup) if has_few_heads(setup.gpu, dims) else Portable(latent_tile)(setup)
    # Without splits, neighbouring tokens of a prompt run at the same time, and find each other's keys in L2.
    return PORTABLE(setup)._replace(unsplit_from=_LISTS_PER_SM * setup.gpu.sm_count / dims.kv_heads)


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


def _constants(k: View, dims: Dims, block_size: int, causal: bool, has_fp8_rows: bool) -> SparseConstants:
    cache = k.base
    addresses = cache.data_ptr() | k.page_bytes
    is_e4m3 = cache.dtype in (torch.float8_e4m3fn, torch.uint8) and not has_fp8_rows
    is_latent = dims.shared_kv and dims.v_dim == 512 and dims.head_dim in (512, 576)
    return SparseConstants(
        rows_per_page=cache.shape[1],
        keys_per_entry=block_size,
        hides_later_keys=causal,
        row_bytes=cache.shape[3] if has_fp8_rows else 0,
        aligned_words=has_fp8_rows and not addresses & 7,
        native_e4m3=gpu_of(cache.device).has_e4m3,
        reads_pairs=is_e4m3 and is_latent and not (addresses | k.row_bytes | k.head_bytes) & 1,
    )


def _lists(indices: Tensor, counts: Tensor | None) -> Lists:
    indices = dense_rows(indices)
    strides = indices.stride(0), indices.stride(1) if indices.dim() == 3 else 0
    return Lists(indices, *map(varying, strides), pack_count(indices.shape[-1]), dense(counts))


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
        problem = SparseProblem(checks, heads(q), k, v, requests, _lists(indices, counts), scales)

        own = _constants(k, dims, int(block_size), bool(causal), v_cache is None)
        plan = plan_for(device, dims, _SPARSE, Variant(one_token=True, positive_scale=scale > 0), kernels, own)
        rows, *others = destination(out, sinks, lse)
        keys = tokens * indices.shape[-1] * own.keys_per_entry
        plan.run(problem, (Rows(*rows, offsets, pack_count(batch)), *others), tokens, tokens, 1, keys)
        return out if lse is None else (out, lse)

    return sparse_attention


sparse_attention = launcher(portable_kernels)
