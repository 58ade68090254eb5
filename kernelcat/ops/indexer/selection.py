"""attention.select_keys: from an indexer's queries to the keys that sparse attention reads."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import fail
from kernelcat.ops.indexer import scores
from kernelcat.ops.indexer.top_k import best_positions
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor, given_or


def select_keys(
    q: Tensor,
    weights: Tensor | None,
    k_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    top_k: int,
    *,
    group_size: int = 1,
    as_tokens: bool = False,
    with_tail: bool = False,
    tree_mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each query's `top_k` best keys, as int32 `[T, top_k]`: their places in the request, ascending, and then -1.

    This is `top_k_positions` of `index_scores`, whose arguments it has. It works through the queries in passes, so its
    scratch stays near 256 MiB at most, or one row of scores if that is more. Narrower `block_tables` mean fewer passes.
    Without a `tree_mask`, a query that sees at most `top_k` keys gets them all, and they are not scored.

    With `as_tokens`, each chosen key is replaced by its `group_size` tokens, so a row has `top_k * group_size` entries.
    `with_tail` then adds `group_size - 1` more, for the tokens of the unfinished group, up to the query's own.
    """
    a = Arguments(**locals())
    chosen = q.new_empty(len(q), _width(a), dtype=torch.int32) if out is None else out
    chosen.fill_(-1)
    for rows, seen, block in scores.scored_blocks(a):
        if tree_mask is None:
            keys = seen[:, None] // group_size
            block.masked_fill_((keys <= top_k) & (torch.arange(block.shape[1], device=q.device) < keys), math.inf)
        best = best_positions(block, top_k)
        chosen[rows] = _tokens(best, seen, group_size, with_tail) if as_tokens else best
    return chosen


def _tokens(groups: Tensor, seen: Tensor, group_size: int, with_tail: bool) -> Tensor:
    member = torch.arange(group_size, device=groups.device)
    tokens = (groups[:, :, None].long() * group_size + member).flatten(1)
    if with_tail:
        tail = (seen - seen % group_size)[:, None] + member[:-1]
        tokens = torch.cat([tokens, tail.masked_fill(tail >= seen[:, None], -1)], 1)
    return tokens.gather(1, (tokens < 0).byte().argsort(dim=1, stable=True)).clamp_min(-1)


def _width(a: Arguments) -> int:
    return a.top_k * a.group_size + (a.group_size - 1 if a.with_tail else 0) if a.as_tokens else a.top_k


def _check(a: Arguments) -> None:
    c = scores.check_batch(a)
    c.flags("as_tokens", "with_tail")
    c.integer("top_k", 1, scores.LONGEST // a.group_size)
    if a.with_tail and not a.as_tokens:
        fail("with_tail", "False without as_tokens, since an unfinished group has no key", True)
    c.tensor("out", f"T {_width(a)}", torch.int32, optional=True, dense_rows=True, written=True)


SELECT = register_op(
    Op(
        "attention.select_keys",
        select_keys,
        check=_check,
        check_values=scores.check_batch_values,
        writes=("out",),
        roles={"q": "q", "weights": "weights"},
        features=[
            *scores.BATCH_FEATURES,
            Feature("as_tokens", lambda a: bool(a.as_tokens), {"as_tokens": False, "with_tail": False}),
            Feature("with_tail", lambda a: bool(a.with_tail), {"with_tail": False}),
        ],
        returns=lambda a: given_or(a.out, NewTensor((a.q.shape[0], _width(a)), torch.int32)),
        cases="kernelcat.ops.indexer.cases.scores:SELECT",
    )
)

scores.register_scoring(SELECT, "indexer.launchers:select_keys", "The kernels of the scores and the top-k, in passes")
