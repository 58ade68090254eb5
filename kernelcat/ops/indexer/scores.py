"""attention.index_scores: how much each query's indexer wants each key of its request."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.specs import NVIDIA_ONLY, register_triton
from kernelcat.ops.indexer.formats import E4M3, check_cache, read_keys
from kernelcat.ops.paged.contract import check_longest, check_packing
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor, given_or
from kernelcat.registry.spec import Rule

LONGEST = 2**30
_PRODUCTS_AT_ONCE = 1 << 24


def index_scores(
    q: Tensor,
    weights: Tensor | None,
    k_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    group_size: int = 1,
    tree_mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The fp32 scores `[T, N]` of the N keys that a row of `block_tables` can hold, with -inf for those out of sight.

    Query `t` gives key `x` the sum over the heads of `weights[t, h] * relu(q[t, h] . key)`, where `q` is `[T, H, D]`.
    Scales belong in `weights [T, H]`, and None stands for ones. `select_keys` chooses by these scores without holding
    them all at once.

    Requests are packed as for `paged_attention`. Request `b` owns the `n <= max_seqlen_q` rows from `cu_seqlens_q[b]`,
    and has `length = seq_lens[b]` tokens, its new ones included. Its query `i` is token `p = length - n + i`. Key `x`
    is key `x % page` of the page `block_tables[b, x // page]`. Rows that no request owns see no key.

    `k_cache` has a format of `write_index_keys`, with scales that are not negative. Unquantised, it has the dtype of
    `q`. A `q` in e4m3 needs an fp8 cache, and asks for fp8 matmuls, whose sums may keep as few as 13 bits.

    Key `x` stands for the `group_size` tokens from `x * group_size`, and is in sight once `p` has reached the last of
    them. `tree_mask [T, words]` hides further keys as in `paged_attention`: new token `t < 32 * words` needs bit
    `t % 32` of the query's word `t // 32`. It needs a `group_size` of 1, since each branch would have its own groups.
    """
    a = Arguments(**locals())
    scores = q.new_empty(len(q), key_capacity(a), dtype=torch.float32) if out is None else out
    scores.fill_(-math.inf)
    for rows, _, block in scored_blocks(a):
        scores[rows, : block.shape[1]] = block
    return scores


def key_capacity(a: Arguments) -> int:
    return a.block_tables.shape[1] * a.k_cache.shape[1]


def requests(a: Arguments) -> Iterator[tuple[int, int, int, int]]:
    """The index, first row, end row and length of each request that has queries."""
    bounds = itertools.pairwise(a.cu_seqlens_q.tolist())
    for b, ((start, end), length) in enumerate(zip(bounds, a.seq_lens.tolist(), strict=True)):
        if end > start:
            yield b, start, end, length


def in_tree(tree_mask: Tensor, token: Tensor) -> Tensor:
    """Whether each row of the mask allows each new `token`. Cached tokens are negative."""
    covered = (token >= 0) & (token < 32 * tree_mask.shape[1])
    token = token * covered
    return ~covered | (tree_mask[:, token // 32] >> (token % 32) & 1).bool()


def scored_blocks(a: Arguments) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of a request's rows, with the number of tokens up to each row's own, and their scores of its keys."""
    (_, heads, dim), page, device, dtype = a.q.shape, a.k_cache.shape[1], a.q.device, working_dtype(a.q)
    for b, start, end, length in requests(a):
        key = torch.arange(length // a.group_size, device=device)
        keys = read_keys(a.k_cache, a.block_tables[b, key // page].long(), key % page, dim, dtype)
        step = max(_PRODUCTS_AT_ONCE // (heads * max(len(key), dim)), 1)
        for first in range(start, end, step):
            rows = slice(first, min(first + step, end))
            products = (a.q[rows].to(dtype) @ keys.T).relu()
            scores = (products if a.weights is None else products * a.weights[rows, :, None].to(dtype)).sum(1)
            seen = (torch.arange(rows.start, rows.stop, device=device) + length - end + 1).clamp_min(0)
            visible = key < seen[:, None] // a.group_size
            if a.tree_mask is not None:
                visible &= in_tree(a.tree_mask[rows], key - (length - (end - start)))
            yield rows, seen, scores.float().masked_fill(~visible, -math.inf)


def check_requests(c: Checker, a: Arguments) -> None:
    c.tensor("cu_seqlens_q", "B+1", INDICES)
    c.tensor("seq_lens", "B", INDICES)
    c.tensor("block_tables", ">=B _", INDICES)
    if key_capacity(a) > LONGEST:
        fail("block_tables", "rows that hold at most 2^30 keys", key_capacity(a))
    check_longest(c)


def check_batch(a: Arguments) -> Checker:
    """The arguments that `select_keys` has too."""
    c = Checker(a)
    c.tensor("q", "T H D", (*FLOATS, E4M3), dense_rows=True)
    c.shape("q", a.q, "T >=1 >=1")
    c.tensor("weights", "T H", FLOATS, optional=True)
    if check_cache(c, a.q.dtype) != "fp8" and a.q.dtype == E4M3:
        fail("q", "16 or 32 bits, since k_cache is not fp8", "float8_e4m3fn")
    check_requests(c, a)
    if c.integer("group_size", 1, LONGEST) > 1:
        c.unused("with a group_size above 1", "tree_mask")
    c.tensor("tree_mask", "T >=1", torch.int32, optional=True)
    return c


def check_batch_values(a: Arguments) -> None:
    check_packing("cu_seqlens_q", a.cu_seqlens_q, len(a.q))
    for b, start, end, length in requests(a):
        if end - start > a.max_seqlen_q:
            fail("max_seqlen_q", f"at least a request's {end - start} queries", a.max_seqlen_q)
        room = min((key_capacity(a) + 1) * a.group_size - 1, LONGEST)
        if not 0 <= length <= room:
            fail("seq_lens", f"0 to the {room} tokens whose keys a row of block_tables holds", length)
        pages = -(-(length // a.group_size) // a.k_cache.shape[1])
        check_range("block_tables", a.block_tables[b, :pages], 0, len(a.k_cache) - 1)


def _check(a: Arguments) -> None:
    check_batch(a).tensor("out", f"T {key_capacity(a)}", torch.float32, optional=True, dense_rows=True, written=True)


TREE_MASK = Feature("tree_mask", lambda a: a.tree_mask is not None, {"tree_mask": None})
BATCH_FEATURES = Feature("groups", lambda a: a.group_size > 1, {"group_size": 1}), TREE_MASK


def register_scoring(op: Op, target: str, description: str, *limits: Rule) -> None:
    fields: dict[str, Any] = {"description": description, "features": op.feature_names}
    fields["capabilities"] = NVIDIA_ONLY  # the queries alone may fill gfx942's shared memory, and the top-k needs PTX
    fits = Rule(
        "at most 128 heads of at most 256 elements, and 64 KiB of queries to a token",
        lambda a: a.q.shape[1] <= 128 and a.q.shape[2] <= 256 and _padded_bytes(a.q) <= 65536,
    )
    roles = {"q": (*KERNEL_FLOATS, E4M3), "weights": KERNEL_FLOATS}
    register_triton(op, target, roles=roles, can_use=[fits, *limits], **fields)


def _padded_bytes(q: Tensor) -> int:
    return q.itemsize << sum((size - 1).bit_length() for size in q.shape[1:])


SCORES = register_op(
    Op(
        "attention.index_scores",
        index_scores,
        check=_check,
        check_values=check_batch_values,
        writes=("out",),
        roles={"q": "q", "weights": "weights"},
        features=BATCH_FEATURES,
        returns=lambda a: given_or(a.out, NewTensor((a.q.shape[0], key_capacity(a)), torch.float32)),
        infinities={"return": -math.inf, "out": -math.inf},
        cases="kernelcat.ops.indexer.cases.scores:SCORES",
    )
)

register_scoring(
    SCORES,
    "indexer.launchers:index_scores",
    "Persistent programs with equal shares of the batch's keys",
    Rule("at most 2^34 scores, with 256 more for each row", lambda a: len(a.q) * (key_capacity(a) + 256) <= 2**34),
)
