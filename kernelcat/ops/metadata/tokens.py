"""Ops that turn one length a request into one entry a new token."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX, check_sizes
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import count_up, locate, scan, take
from kernelcat.registry.op import Arguments, Feature
from kernelcat.registry.results import NewTensor


def causal_lengths(seq_lens: Tensor, new_lens: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed new token: how many keys it sees, its request, and whether any request holds it."""
    owner, place, live = locate(new_lens, tokens)
    cached = take(seq_lens - new_lens, owner, live=live)
    return (cached + place + 1).clamp_min(0).where(live, 0), owner, live


def seqlens_expand_triton(extend_seq_lens: Tensor, seq_lens: Tensor, total_len: int, max_q_len: int) -> Tensor:
    """Give each new token the number of keys that it sees under causal attention, as int32 `[total_len]`.

    `seq_lens` includes the `extend_seq_lens` new tokens; both are `[N]`. Token `j` of request `b` gets
    `max(seq_lens[b] - extend_seq_lens[b] + 1 + j, 0)`. Entries after the last token are zero. `max_q_len` is a
    hint that no kernel needs.
    """
    return causal_lengths(seq_lens, extend_seq_lens, total_len)[0].int()


def compute_position_triton(
    extend_prefix_lens: Tensor, extend_seq_lens: Tensor, extend_seq_lens_sum: int
) -> tuple[Tensor, Tensor]:
    """Return each new token's position, int64 `[extend_seq_lens_sum]`, and each request's first row, int32 `[bs]`.

    Token `j` of request `b` has the position `extend_prefix_lens[b] + j`. An empty `extend_prefix_lens` means no
    prefixes. Positions after the last token are zero.
    """
    owner, place, live = locate(extend_seq_lens, extend_seq_lens_sum)
    if len(extend_prefix_lens) == len(extend_seq_lens):
        place = place + take(extend_prefix_lens, owner, live=live).long()
    return place.where(live, 0), scan(extend_seq_lens)[:-1].int()


def expand_prefill_causally(
    *,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    extend_seq_lens: Tensor,
    extend_start_loc: Tensor | None,
    seq_lens_cpu: Sequence[int] | None,
    extend_seq_lens_cpu: Sequence[int] | None,
    num_tokens: int,
    padded_num_tokens: int | None,
) -> SimpleNamespace:
    """Expand a prefill batch to one entry a new token, padded to `padded_num_tokens` if that is more.

    `seq_lens` includes the `extend_seq_lens` new tokens, whose sum is `num_tokens`. Returns an object with
    `seq_lens_casual`, the int32 number of keys that each token sees, and `req_pool_indices_repeated`, its pool row.
    Padding sees 1 key and repeats the last real token's row; with no token, the last request's; with no request, 0.
    `extend_start_loc` and the two lists repeat what the tensors say, and no kernel needs them.
    """
    visible, owner, live = causal_lengths(seq_lens, extend_seq_lens, max(num_tokens, padded_num_tokens or 0))
    if num_tokens:
        owner = owner[count_up(len(owner), owner).clamp_max(num_tokens - 1)]
    owner = owner.clamp_max(len(req_pool_indices) - 1)
    return SimpleNamespace(
        seq_lens_casual=visible.where(live, 1).int(),
        req_pool_indices_repeated=take(req_pool_indices, owner, live=owner >= 0),
    )


def _check_expand(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("extend_seq_lens", "N", INDICES)
    c.tensor("seq_lens", "N", INDICES)
    c.integer("total_len", 0)
    c.integer("max_q_len", 0)


def _check_expand_values(a: Arguments) -> None:
    check_sizes("extend_seq_lens", a.extend_seq_lens, a.total_len)
    check_range("seq_lens", a.seq_lens, 0, INT32_MAX)


def _check_positions(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("extend_seq_lens", "bs", INDICES)
    c.integer("extend_seq_lens_sum", 0, INT32_MAX)
    # `torch.tensor([])` is a float tensor.
    if len(c.tensor("extend_prefix_lens", "_", None)):
        c.tensor("extend_prefix_lens", "bs", INDICES)


def _check_position_values(a: Arguments) -> None:
    check_sizes("extend_seq_lens", a.extend_seq_lens, a.extend_seq_lens_sum)


def _check_prefill(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("req_pool_indices", "bs", INDICES)
    c.tensor("seq_lens", "bs", INDICES)
    c.tensor("extend_seq_lens", "bs", INDICES)
    c.tensor("extend_start_loc", "bs", INDICES, optional=True)
    c.integer("num_tokens", 0, None if c["bs"] else 0)
    c.integer("padded_num_tokens", 0, optional=True)
    for name in ("seq_lens_cpu", "extend_seq_lens_cpu"):
        if (lengths := c.value(name)) is not None and len(lengths) != c["bs"]:
            fail(name, f"None or {c['bs']} lengths", len(lengths))


def _check_prefill_values(a: Arguments) -> None:
    check_sizes("extend_seq_lens", a.extend_seq_lens, a.num_tokens, exact=True)
    check_range("seq_lens", a.seq_lens, 0, INT32_MAX)
    check_range("seq_lens - extend_seq_lens", a.seq_lens - a.extend_seq_lens, 0, None)


def _causal_returns(a: Arguments) -> Any:
    shape = (a.num_tokens if a.padded_num_tokens is None else torch.sym_max(a.num_tokens, a.padded_num_tokens),)
    return {
        "seq_lens_casual": NewTensor(shape, torch.int32),
        "req_pool_indices_repeated": NewTensor(shape, a.req_pool_indices.dtype),
    }


_DESCRIPTION = "One launch, parallel over tokens"

declare(
    seqlens_expand_triton,
    _DESCRIPTION,
    check=_check_expand,
    check_values=_check_expand_values,
    returns=lambda a: NewTensor((a.total_len,), torch.int32),
)
declare(
    compute_position_triton,
    _DESCRIPTION,
    check=_check_positions,
    check_values=_check_position_values,
    returns=lambda a: (
        NewTensor((a.extend_seq_lens_sum,), torch.int64),
        NewTensor(a.extend_seq_lens.shape, torch.int32),
    ),
)
declare(
    expand_prefill_causally,
    _DESCRIPTION,
    check=_check_prefill,
    check_values=_check_prefill_values,
    features=[Feature("padding", lambda a: (a.padded_num_tokens or 0) > a.num_tokens, {"padded_num_tokens": None})],
    returns=_causal_returns,
    honours={"padding"},
)
