"""attention.flash_prefill_with_topk_index: causal block selection for a packed batch of new tokens."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.sparse import selection
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.spec import Rule


def flash_prefill_with_topk_index(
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
    """Block selection as in `flash_decode_with_topk_idx`, for new tokens that are already in the cache.

    Request `b` owns the `L` rows of `q [T, H, D]` from `cu_seqlens[b]` to `cu_seqlens[b + 1]`, and its token `i` sees
    `prefix_lens[b] + i + 1` positions. `seq_lens` is `prefix_lens + L`. `max_seqlen_q` and `max_seqlen_k` bound `L` and
    `seq_lens`. Blocks have `block_size_k` keys, and the values' width `Dv` may differ from `D`.

    Returns `out [T, H, Dv]` or None, and int32 `[H, Q, topk]`, with a row for each request's tokens 0, `block_size_q`,
    `2 * block_size_q` and so on. Rows of `out` that no request owns are zero.

    `cu_seqblocks_q [B + 1]`, `max_seqblock_q` and `all_seqblock_q` are the running sum, the maximum and the total `Q`
    of `ceil(L / block_size_q)`. Given all three, the call does not wait for the device and can be captured in a graph.
    """
    values = None if disable_index_value else v_cache
    indexer = selection.Indexer(q, k_cache, values, sink, sm_scale, q_scale, k_scale, v_scale)
    choice = selection.Choice(block_size_k, topk, init_blocks, local_blocks, score_type)
    counts = _deciding(cu_seqlens, block_size_q).tolist()
    chosen = q.new_full((q.shape[1], sum(counts), topk), -1, dtype=torch.int32)
    rows = itertools.pairwise(cu_seqlens.tolist())
    for (start, end), request, length, own in zip(
        rows, slot_ids.tolist(), seq_lens.tolist(), chosen.split(counts, 1) if counts else (), strict=True
    ):
        if end > start:
            indexer.run(slice(start, end), req_to_token[request, :length], choice, own, block_size_q)
    return indexer.out, chosen


def _deciding(cu_seqlens: Tensor, block_size_q: int) -> Tensor:
    return -(-cu_seqlens.diff() // block_size_q)


def _has_layout(a: Arguments) -> bool:
    return a.cu_seqblocks_q is not None and a.max_seqblock_q is not None and a.all_seqblock_q is not None


def _check(a: Arguments) -> None:
    c = Checker(a)
    selection.check(c, "T", "block_size_k", "Dv")
    c.tensor("cu_seqlens", "B+1", INDICES)
    c.tensor("prefix_lens", "B", INDICES)
    c.tensor("cu_seqblocks_q", "B+1", INDICES, optional=True)
    c.integer("max_seqlen_q", 0)
    c.integer("max_seqlen_k", 0)
    c.integer("block_size_q", 1)
    c.integer("max_seqblock_q", 0, optional=True)
    c.integer("all_seqblock_q", 0, c["T"], optional=True)


def _check_values(a: Arguments) -> None:
    check_offsets("cu_seqlens", a.cu_seqlens, len(a.q))
    check_range("prefix_lens", a.prefix_lens, 0, None)
    lengths, counts = a.cu_seqlens.diff(), _deciding(a.cu_seqlens, a.block_size_q)
    if (a.seq_lens != a.prefix_lens + lengths).any():
        fail("seq_lens", "prefix_lens plus the lengths in cu_seqlens", "other values")
    if (lengths > a.max_seqlen_q).any():
        fail("max_seqlen_q", f"at least the longest request's {int(lengths.max())} tokens", a.max_seqlen_q)
    selection.check_contexts(a, "max_seqlen_k", lengths > 0)
    if _has_layout(a):
        if a.cu_seqblocks_q[0] != 0 or (a.cu_seqblocks_q.diff() != counts).any():
            fail("cu_seqblocks_q", "the running sum of ceil(length / block_size_q)", "other values")
        if (counts > a.max_seqblock_q).any():
            fail("max_seqblock_q", f"at least {int(counts.max())}", a.max_seqblock_q)
        if a.all_seqblock_q != counts.sum():
            fail("all_seqblock_q", str(int(counts.sum())), a.all_seqblock_q)


def _returns(a: Arguments) -> Any:
    rows = a.all_seqblock_q if _has_layout(a) else None
    return selection.planned_output(a), NewTensor((a.q.shape[1], rows, a.topk), torch.int32)


SELECT_PREFILL = register_op(
    Op(
        "attention.flash_prefill_with_topk_index",
        flash_prefill_with_topk_index,
        check=_check,
        check_values=_check_values,
        roles={"q": "q", "kv": "k_cache"},
        features=selection.FEATURES,
        returns=_returns,
        cases="kernelcat.ops.sparse.cases.selection:PREFILL",
    )
)

selection.register_selector(
    SELECT_PREFILL,
    "sparse.selection:prefill",
    Rule("cu_seqblocks_q, max_seqblock_q and all_seqblock_q", _has_layout),
    description="Scores the blocks, then finds the best by bisection",
    features={"index_value", "sink", "lse_scores"},
)
selection.register_selector(
    SELECT_PREFILL,
    "sparse.selection:prefill",
    Rule("no complete layout of the selection rows", lambda a: not _has_layout(a)),
    name="counting",
    priority=5,
    description="The same, after reading the number of selection rows from the device",
    graph_safe=False,
    features={"index_value", "sink", "lse_scores"},
)
