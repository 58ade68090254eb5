"""MiniMax block selection. The scores and the choice are kernels of their own; the output is the attention core's."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.attention.core.config import Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.plan.plan import destination, plan_for
from kernelcat.kernels.triton.attention.plan.setup import Dims
from kernelcat.kernels.triton.common.tensors import pack_count, table, vector
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.sparse import indexer
from kernelcat.kernels.triton.sparse.block_scores import Choice, score_blocks
from kernelcat.kernels.triton.sparse.common import operand
from kernelcat.kernels.triton.sparse.page_table import page_table
from kernelcat.kernels.triton.sparse.top_blocks import top_blocks

_DECODE = Alarm("attention.flash_decode_with_topk_idx", "slot_ids", "req_to_token", contexts="seq_lens or max_seqlen")
_PREFILL = Alarm(
    "attention.flash_prefill_with_topk_index",
    "slot_ids",
    "req_to_token",
    contexts="seq_lens or max_seqlen_k",
    longest="max_seqlen_q",
    q_offsets="cu_seqlens, prefix_lens or seq_lens",
    layout="cu_seqblocks_q, all_seqblock_q or cu_seqlens",
)


def _factor(scale: float | None, default: float = 1.0) -> float:
    return default if scale is None else float(scale)


def _indexer(
    alarm: Alarm,
    q: Tensor,
    k_cache: Tensor,
    req_to_token: Tensor,
    vectors: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    longest: int,
    scale: float,
) -> indexer.Indexer:
    """`vectors` are the requests' rows in the table, their lengths, their prefixes, and their offsets into q."""
    gpu, sizes = gpu_of(q.device), (q.shape[0], req_to_token.shape[0], longest, k_cache.shape[0])
    limits = indexer.IndexerLimits(alarm.on(q.device), *map(pack_count, sizes))
    requests = vector(vectors[0]), vector(vectors[1]), vector(vectors[2]), vector(vectors[3])
    return indexer.Indexer(operand(q, gpu), operand(k_cache, gpu), table(req_to_token), *requests, limits, scale)


def _output(
    p: indexer.Indexer, v: Tensor, v_scale: float, sink: Tensor | None, sink_scale: float, queries: int, keys: int
) -> Tensor:
    """`queries` and `keys` bound those of a request."""
    q, gpu, batch = p.q[0], gpu_of(v.device), p.slot_ids.base.shape[0]
    (tokens, heads, head_dim), (_, kv_heads, v_dim) = q.shape, v.shape
    new = torch.empty if p.q_offsets is None else torch.zeros  # Offsets may leave rows to no request.
    out = new(tokens, heads, v_dim, dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype, device=q.device)
    sinks = None if sink is None else operand(sink.expand(2, -1, -1), gpu)
    dims = Dims(heads, kv_heads, head_dim, v_dim, 2, v.itemsize, main_width=head_dim)
    variant = Variant(one_token=p.q_offsets is None, positive_scale=p.scale > 0)
    plan = plan_for(q.device, dims, indexer.VALUED, variant)
    checks = guard(p.limits.alarm, tokens, None if p.q_offsets is None else queries)
    problem = indexer.Valued(checks, p, operand(v, gpu), v_scale, sinks, sink_scale)
    plan.run(problem, destination(out), batch, tokens, queries, batch * keys)
    return out


def decode(
    q: Tensor,
    sink: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    req_to_token: Tensor,
    seq_lens: Tensor,
    max_seqlen: int,
    slot_ids: Tensor,
    block_size: int,
    topk: int,
    init_blocks: int,
    local_blocks: int,
    sm_scale: float | None = None,
    use_tma: bool = True,
    score_type: str = "max",
    disable_index_value: bool = False,
    use_dense_main_attn: bool = False,
    page_size: int = 1,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    longest = min(int(max_seqlen), req_to_token.shape[1])
    scale = _factor(sm_scale, q.shape[2] ** -0.5) * _factor(q_scale)
    p = _indexer(_DECODE, q, k_cache, req_to_token, (slot_ids, seq_lens, None, None), longest, scale * _factor(k_scale))
    choice = Choice(int(block_size), int(topk), int(init_blocks), int(local_blocks), score_type == "lse")
    selection = top_blocks(p, score_blocks(p, choice, longest, q.shape[0]), choice)
    out = None
    if v_cache is not None and not disable_index_value:
        out = _output(p, v_cache, _factor(v_scale), sink, scale, 1, longest)
    if use_dense_main_attn:
        return out, *page_table(p, selection, choice.block_size, int(page_size))
    return out, selection, None


def prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    sink: Tensor | None,
    req_to_token: Tensor,
    slot_ids: Tensor,
    cu_seqlens: Tensor,
    seq_lens: Tensor,
    prefix_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_size_q: int,
    block_size_k: int,
    topk: int,
    init_blocks: int = 1,
    local_blocks: int = 2,
    sm_scale: float | None = None,
    use_tma: bool = False,
    score_type: str = "max",
    disable_index_value: bool = False,
    cu_seqblocks_q: Tensor | None = None,
    max_seqblock_q: int | None = None,
    all_seqblock_q: int | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> tuple[Tensor | None, Tensor]:
    scale, every = _factor(sm_scale, q.shape[2] ** -0.5) * _factor(q_scale), int(block_size_q)
    longest, vectors = min(int(max_seqlen_k), req_to_token.shape[1]), (slot_ids, seq_lens, prefix_lens, cu_seqlens)
    p = _indexer(_PREFILL, q, k_cache, req_to_token, vectors, longest, scale * _factor(k_scale))
    choice = Choice(int(block_size_k), int(topk), int(init_blocks), int(local_blocks), score_type == "lse", every)
    if cu_seqblocks_q is None or max_seqblock_q is None or all_seqblock_q is None:
        # The limits keep bad offsets, which the kernels report, from sizing the scratch.
        counts = (cu_seqlens.diff(prepend=cu_seqlens[:1]).clamp_(0, q.shape[0]) + (every - 1)) // every
        cu_seqblocks_q = counts.cumsum(0)
        all_seqblock_q = min(int(cu_seqblocks_q[-1]), q.shape[0])
    count = int(all_seqblock_q)
    lengths = torch.empty(count, dtype=torch.int32, device=q.device)
    scores = score_blocks(p, choice, longest, count, vector(cu_seqblocks_q), lengths)
    selection = top_blocks(p, scores, choice, lengths)
    if v_cache is None or disable_index_value:
        return None, selection
    return _output(p, v_cache, _factor(v_scale), sink, scale, int(max_seqlen_q), longest), selection
