"""vLLM's, SGLang's and PyTorch's ways to score and choose index keys.

vLLM's first choice for DeepSeek's scores is DeepGEMM, which is not among the peers. Its Triton kernel stands in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import kernel_files
from benchmarks.peers.base import Prepared, require
from benchmarks.peers.sparse_attention import owners
from kernelcat.ops.indexer.formats import format_of
from kernelcat.registry.op import Arguments

TopK = Callable[[Tensor], Tensor]
_WORKSPACE_BYTES = 1 << 20
_COOPERATIVE_ROWS, _ROWS_AT_ONCE = 64, 256


def _vllm_top_k(variant: str, lengths: Tensor, top_k: int) -> TopK:
    """Its lists are in no order. An empty `variant` stands for the kernel that vLLM would choose."""
    kernel_files.load_library("_C_stable_libtorch")
    rows, ops = len(lengths), torch.ops._C
    variant = variant or ("cooperative" if rows <= _COOPERATIVE_ROWS else "per row")
    require(variant != "cooperative" or rows <= _COOPERATIVE_ROWS)
    out, starts = lengths.new_empty(rows, top_k), torch.zeros_like(lengths)
    workspace = lengths.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)

    def run(scores: Tensor) -> Tensor:
        if variant != "per row":
            getattr(ops, f"{variant}_topk")(scores, lengths, out, workspace, top_k, scores.shape[1])
        elif rows <= _COOPERATIVE_ROWS:
            ops.top_k_per_row_decode(scores, 1, lengths, out, rows, *scores.stride(), top_k)
        else:
            ops.top_k_per_row_prefill(scores, starts, lengths, out, rows, *scores.stride(), top_k)
        return out

    return run


def _in_sight(scores: Tensor, lengths: Tensor) -> Tensor:
    return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None], -math.inf)


def _as_ours(chosen: Tensor, scores: Tensor) -> Tensor:
    """Full lists in ascending order, with the earliest of the keys that tie for their last places."""
    own = scores.gather(1, chosen.long())
    last = own.amin(1, keepdim=True)
    ties = scores == last
    ties &= ties.cumsum(1, dtype=torch.int32) <= (own == last).sum(1, keepdim=True)
    marked = torch.zeros_like(ties).scatter_(1, chosen.long(), own > last) | ties
    return marked.nonzero()[:, 1].int()


def top_k(a: Arguments, variant: str) -> Prepared:
    require(a.lengths is None)
    lengths = a.scores.new_full(a.scores.shape[:1], a.scores.shape[1], dtype=torch.int32)
    run = functools.partial(_vllm_top_k(variant, lengths, a.top_k), a.scores)
    return Prepared(run, plain=lambda chosen: _as_ours(chosen, a.scores))


def torch_top_k(a: Arguments) -> Prepared:
    require(a.lengths is None)
    return Prepared(lambda: a.scores.topk(a.top_k, sorted=False)[1], plain=lambda chosen: _as_ours(chosen, a.scores))


def _keys_seen(a: Arguments) -> Tensor:
    return ((owners(a)[1] + 1) // a.group_size).int()


def _fp8_scores(a: Arguments) -> Callable[[], Tensor]:
    require(a.q.dtype == torch.float8_e4m3fn)
    kernels: Any = kernel_files.module("vllm.v1.attention.ops.rocm_aiter_mla_sparse")
    kernels._decode_logits_workspace = lambda *shape: a.weights.new_empty(shape)
    q, width = a.q.unflatten(0, (-1, a.max_seqlen_q)), a.block_tables.shape[1] * a.k_cache.shape[1]
    given = q, a.k_cache, a.weights, _keys_seen(a), a.block_tables, width
    return functools.partial(kernels.rocm_fp8_paged_mqa_logits_triton, *given)


def _mxfp4_scores(a: Arguments) -> Callable[[], Tensor]:
    """SGLang's. It takes a slot for each key, and rounds the products and the weights to bfloat16."""
    kernels, page = kernel_files.module("sglang.kernels.ops.attention.dsv4.fp4_indexer"), a.k_cache.shape[1]
    slots = (a.block_tables[:, :, None] * page + torch.arange(page, device=a.q.device)).flatten(1).int()
    given = a.q, a.weights.bfloat16(), owners(a)[0], slots, _keys_seen(a), a.k_cache.flatten(1), page, slots.shape[1]
    return functools.partial(kernels.fp4_index_logits_paged, *given, 1)


def _pooled_scores(a: Arguments) -> Callable[[], Tensor]:
    """Qwen4's. Its launcher goes on to a top-k, so the scores are caught on their way there."""
    require(a.weights is None)
    kernels: Any = kernel_files.module("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer")
    given, caught = (a.q, a.k_cache[:, :, None], a.block_tables, _keys_seen(a)), []
    kernels._topk = lambda scores, *_, **__: caught.append(scores)

    def run() -> Tensor:
        kernels.qsa_select_paged_decode(*given, a.group_size, a.group_size, a.max_seqlen_q, given[3][:, None])
        return caught.pop()

    return run


def _scores(a: Arguments) -> Callable[[], Tensor]:
    require(len(a.q) == len(a.seq_lens) * a.max_seqlen_q)
    return {"fp8": _fp8_scores, "mxfp4": _mxfp4_scores, "plain": _pooled_scores}[format_of(a.k_cache, a.q.shape[2])](a)


def scores(a: Arguments) -> Prepared:
    """Unlike ours, these kernels leave the places after a row's last key unwritten."""
    return Prepared(_scores(a), plain=lambda found: _in_sight(found, _keys_seen(a)))


def select_keys(a: Arguments) -> Prepared:
    """Any of the scores, and then vLLM's top-k."""
    score, lengths = _scores(a), _keys_seen(a)
    choose = _vllm_top_k("", lengths, a.top_k)

    def run() -> tuple[Tensor, Tensor]:
        return choose(found := score()), found

    return Prepared(run, plain=lambda both: _as_ours(both[0], _in_sight(both[1], lengths)))


def _block_scores(a: Arguments) -> Tensor:
    """`[T * H, blocks]` for pages of one block, with infinity for the blocks that are always chosen."""
    (request, position), found = owners(a), []
    block = torch.arange(a.block_tables.shape[1], device=a.q.device)
    for b, table in enumerate(a.block_tables):
        keys = a.k_cache[table.clamp_min(0)].float()
        found += [
            torch.einsum("thd,bkd->thbk", q.float(), keys).amax(3) for q in a.q[request == b].split(_ROWS_AT_ONCE)
        ]
    own = position[:, None, None] // a.block_size
    scores = torch.cat(found).masked_fill(block > own - a.local_blocks, math.inf)
    return scores.masked_fill(block > own, -math.inf).flatten(0, 1)


def select_blocks(a: Arguments) -> Prepared:
    """MiniMax-M3's. Its scores are out of reach in a decode, so PyTorch's tell which blocks tie."""
    kernels, heads = kernel_files.module("vllm.models.minimax_m3.common.ops.index_topk"), a.q.shape[1]
    require(a.k_cache.shape[1] == a.block_size == 128, a.local_blocks > 0)
    keys, longest, new = (a.q, a.k_cache, a.block_tables), int(a.seq_lens.max()), a.max_seqlen_q
    cached, choice = a.seq_lens - a.cu_seqlens_q.diff(), (a.top_k, 0, a.local_blocks)

    def run() -> Any:
        if new == 1:
            return kernels.minimax_m3_index_decode(*keys, a.seq_lens, longest, *choice, heads, 1, 1)
        found = kernels.minimax_m3_index_score(*keys, a.cu_seqlens_q, a.seq_lens, cached, new, longest, heads)
        return kernels.minimax_m3_index_topk(found, a.cu_seqlens_q, cached, new, *choice)

    return Prepared(run, plain=lambda blocks: _as_ours(blocks.transpose(0, 1).flatten(0, 1), _block_scores(a)))
