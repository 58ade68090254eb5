"""attention.select_blocks: MiniMax-M3's indexer, in which each head chooses whole blocks of keys."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker
from kernelcat.ops.common.dtypes import FLOATS, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.indexer import scores
from kernelcat.ops.indexer.formats import check_cache, read_keys
from kernelcat.ops.slots.formula import BLOCK
from kernelcat.ops.sparse.selection import Choice
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.spec import Rule


def select_blocks(
    q: Tensor,
    k_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    block_size: int,
    top_k: int,
    *,
    local_blocks: int = 0,
    tree_mask: Tensor | None = None,
) -> Tensor:
    """Each head's `top_k` best blocks of keys, as int32 `[T, H, top_k]`: ascending, and then -1.

    The batch and the cache are those of `index_scores`, and `sparse_attention` takes the result as its `indices`. Block
    `e` holds a request's `block_size` keys from `e * block_size` on. For a head of `q [T, H, D]`, its score is the
    largest dot product with one of those keys, up to the query's own. Of equal scores, the earlier block wins. The last
    `local_blocks` blocks, which end with the query's own, are always among the chosen.

    `tree_mask` hides keys as in `index_scores`. Blocks then count only the keys that a query sees, in their order, as
    if its branch had been accepted.

    It works through the queries in passes, so its scratch is about 256 MiB at most. Narrower `block_tables` mean fewer
    passes.
    """
    a = Arguments(**locals())
    (tokens, heads, dim), page, dtype = q.shape, k_cache.shape[1], working_dtype(q)
    chosen = q.new_full((tokens, heads, top_k), -1, dtype=torch.int32)
    choice = Choice(block_size, top_k, 0, local_blocks, "max")
    for b, start, end, length in scores.requests(a):
        key = torch.arange(length, device=q.device)
        keys = read_keys(k_cache, block_tables[b, key // page].long(), key % page, dim, dtype)
        step = max(BLOCK // (heads * (length + block_size)), 1)
        for first in range(max(start, end - length), end, step):
            rows = slice(first, min(first + step, end))
            seen = torch.arange(rows.start, rows.stop, device=q.device) + length - end + 1
            products = q[rows].to(dtype).transpose(0, 1) @ keys.T
            if tree_mask is not None:
                visible = (key < seen[:, None]) & scores.in_tree(tree_mask[rows], key - (length - (end - start)))
                order = (~visible).byte().argsort(dim=1, stable=True)
                products, seen = products.gather(2, order.expand_as(products)), visible.sum(1)
            best = choice.of(products, seen)
            chosen[rows, :, : best.shape[2]] = best.transpose(0, 1)
    return chosen


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = c.tensor("q", "T H D", FLOATS, dense_rows=True)
    c.shape("q", q, "T >=1 >=1")
    check_cache(c, q.dtype)
    scores.check_requests(c, a)
    c.integer("block_size", 1, 2**20)
    c.integer("local_blocks", 0, c.integer("top_k", 1, 2**20))
    c.tensor("tree_mask", "T >=1", torch.int32, optional=True)


SELECT_BLOCKS = register_op(
    Op(
        "attention.select_blocks",
        select_blocks,
        check=_check,
        check_values=lambda a: scores.check_batch_values(Arguments(**vars(a), group_size=1)),
        roles={"q": "q"},
        features=[Feature("local_blocks", lambda a: a.local_blocks > 0, {"local_blocks": 0}), scores.TREE_MASK],
        returns=lambda a: NewTensor((*a.q.shape[:2], a.top_k), torch.int32),
        cases="kernelcat.ops.indexer.cases.blocks:CASES",
    )
)

register_triton(
    SELECT_BLOCKS,
    "indexer.blocks:select_blocks",
    KERNEL_FLOATS,
    description="Scores the blocks, then finds the best by bisection, in passes",
    features=SELECT_BLOCKS.feature_names,
    can_use=[Rule("at most 32 heads of at most 256 elements", lambda a: a.q.shape[1] <= 32 and a.q.shape[2] <= 256)],
)
