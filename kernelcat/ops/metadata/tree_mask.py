"""attention.pack_tree_mask: an engine's flat mask of a draft tree, as the bits and depths that the paged ops take."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.paged_step import _packed
from kernelcat.ops.metadata.ragged import count_up, scan, take
from kernelcat.registry.op import Arguments, Feature


def pack_tree_mask(
    tree_mask: Tensor, position_offsets: Tensor, mask: Tensor, count: int, prefix_lens: Tensor | None = None
) -> None:
    """Fill `paged_attention`'s int32 `tree_mask [T, ceil(count / 32)]` and `position_offsets [T]` in place.

    Each of B = T / `count` requests has a tree of `count` new tokens. The flat bool or uint8 `mask` holds a row for
    each token in turn, which is nonzero at the token's ancestors. With `prefix_lens [B]`, each row first has that many
    entries for the request's cached tokens, which are not read. Entries past the end of `mask` count as 0, so that
    padding requests need none.

    A token gets the bits of its ancestors and its own, and its depth is the number of its ancestors.
    """
    token = count_up(len(tree_mask), mask)
    request, index, column = token // count, token % count, count_up(count, mask)
    prefix = token.new_zeros(len(token) // count) if prefix_lens is None else prefix_lens.long()
    start = scan((prefix + count) * count)[request] + index * (prefix[request] + count) + prefix[request]
    entry = start[:, None] + column
    seen = (take(mask, entry, live=entry < len(mask)) != 0) | (index[:, None] == column)
    tree_mask.copy_(_packed(seen, tree_mask.shape[1]))
    position_offsets.copy_(seen.sum(1) - 1)


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.integer("count", 1, INT32_MAX)
    c.tensor("mask", "_", (torch.bool, torch.uint8))
    c.tensor("position_offsets", "T", torch.int32, written=True)
    if c["T"] % a.count:
        fail("count", f"a divisor of the {c['T']} tokens", a.count)
    c.tensor("tree_mask", f"T {-(-a.count // 32)}", torch.int32, written=True)
    c.tensor("prefix_lens", str(c["T"] // a.count), INDICES, optional=True)


def _check_values(a: Arguments) -> None:
    if a.prefix_lens is not None:
        check_range("prefix_lens", a.prefix_lens, 0, INT32_MAX)


declare(
    pack_tree_mask,
    "One launch, with a program for each token",
    check=_check,
    check_values=_check_values,
    writes=("tree_mask", "position_offsets"),
    features=(Feature("prefix_lens", lambda a: a.prefix_lens is not None, {"prefix_lens": None}),),
    honours={"prefix_lens"},
)
