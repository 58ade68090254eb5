"""attention.flash_decode_with_topk_idx: block selection for one new token of each request."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.sparse import selection
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor


def flash_decode_with_topk_idx(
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
    """Choose `topk` blocks of keys for each head of `q [B, H, D]`. Returns `(out, selection, lengths)`.

    Request `b` sees the slots `req_to_token[slot_ids[b], : seq_lens[b]]` of `k_cache` and `v_cache`, which are
    `[slots, Hkv, D]`. `max_seqlen` bounds `seq_lens`. A key's score is `sm_scale * q_scale * k_scale * q.k`; the
    defaults are `D^-0.5` and 1. A block of `block_size` keys has their "max" or their "lse" as its score.

    `selection` is int32 `[H, B, topk]`: the first `init_blocks`, the last `local_blocks` and the best of the other
    blocks, in ascending order, then -1. `lengths` is None.

    `out [B, H, D]` is the attention over all the keys, times `v_scale`, in the dtype of `q` or for e4m3 in bf16.
    `sink [H, D]` is one more key, without `k_scale` and with the value 0. With `disable_index_value`, `out` is None.

    With `use_dense_main_attn`, row `b * H + h` of `selection [B * H, topk * block_size / page_size]` lists the chosen
    blocks' pages as `slot // page_size * H + h`, and `lengths [B * H]` counts their keys. Further entries are
    zero. `use_tma` is a hint.
    """
    values = None if disable_index_value else v_cache
    indexer = selection.Indexer(q, k_cache, values, sink, sm_scale, q_scale, k_scale, v_scale)
    choice = selection.Choice(block_size, topk, init_blocks, local_blocks, score_type)
    chosen = q.new_full((q.shape[1], len(q), topk), -1, dtype=torch.int32)
    for b, (request, length) in enumerate(zip(slot_ids.tolist(), seq_lens.tolist(), strict=True)):
        if length > 0:
            indexer.run(slice(b, b + 1), req_to_token[request, :length], choice, chosen[:, b : b + 1])
    if not use_dense_main_attn:
        return indexer.out, chosen, None
    return indexer.out, *_page_table(chosen, req_to_token, seq_lens, slot_ids, block_size, page_size)


def _page_table(
    chosen: Tensor, req_to_token: Tensor, seq_lens: Tensor, slot_ids: Tensor, block_size: int, page_size: int
) -> tuple[Tensor, Tensor]:
    starts = chosen.transpose(0, 1).long()[..., None] * block_size
    positions = starts + torch.arange(0, block_size, page_size, device=chosen.device)
    keys = ((seq_lens[:, None, None, None] - positions).clamp(0, page_size) * (starts >= 0)).flatten(2)
    request, head, _ = used = keys.nonzero(as_tuple=True)
    table = torch.zeros(keys.shape, dtype=torch.int32, device=chosen.device)
    table[used] = (req_to_token[slot_ids[request], positions.flatten(2)[used]] // page_size * len(chosen) + head).int()
    return table.flatten(0, 1), keys.sum(2).flatten().int()


def _check(a: Arguments) -> None:
    c = Checker(a)
    selection.check(c, "B", "block_size", "D")
    c.integer("max_seqlen", 0)
    c.flags("use_dense_main_attn")
    if a.use_dense_main_attn and a.block_size % c.integer("page_size", 1):
        fail("page_size", f"a divisor of block_size = {a.block_size}", a.page_size)


def _returns(a: Arguments) -> Any:
    batch, heads = a.q.shape[:2]
    if not a.use_dense_main_attn:
        return selection.planned_output(a), NewTensor((heads, batch, a.topk), torch.int32), None
    table = NewTensor((batch * heads, a.topk * a.block_size // a.page_size), torch.int32)
    return selection.planned_output(a), table, NewTensor((batch * heads,), torch.int32)


SELECT_DECODE = register_op(
    Op(
        "attention.flash_decode_with_topk_idx",
        flash_decode_with_topk_idx,
        check=_check,
        check_values=lambda a: selection.check_contexts(a, "max_seqlen", a.seq_lens > 0),
        roles={"q": "q", "kv": "k_cache"},
        features=(
            *selection.FEATURES,
            Feature("page_table", lambda a: bool(a.use_dense_main_attn), {"use_dense_main_attn": False}),
        ),
        returns=_returns,
        cases="kernelcat.ops.sparse.cases.selection:DECODE",
    )
)

selection.register_selector(
    SELECT_DECODE,
    "sparse.selection:decode",
    description="Scores the blocks, then finds the best by bisection",
    features={"index_value", "sink", "lse_scores", "page_table"},
)
