"""attention.compress_kv: DeepSeek-V4's compressor, which pools each group of tokens into one entry."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.recurrent.batch import (
    BATCH_FEATURES,
    check_batch,
    check_batch_values,
    defined,
    live_requests,
    takes_recurrent_batch,
)
from kernelcat.ops.recurrent.walk import token_by_token, walk
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor, given_or


@takes_recurrent_batch
def compress_kv(
    kv: Tensor,
    gates: Tensor,
    position_bias: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    overlap: bool = False,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Pool each group of `G` tokens into one entry. Returns `[T, D]`, in `out` if that is given.

    Group `g` is a request's positions from `g * G` on. A token's position counts the cached tokens and the new ones
    that it follows. The row of a token that completes a group holds the group's entry, and all other rows are 0.

    `kv` and `gates` are `[T, W]`. The token at position `p` has the logits `gates + position_bias[p % G]`, where
    `position_bias` is `[G, W]`. Each feature of an entry is the mean of the group's `kv`, weighted by the softmax of
    their logits. Then `D = W`. With `overlap`, `D = W / 2`: a token's last `D` features count in its own group, and its
    first `D` in the next group, so that one softmax spans `2 * G` tokens.

    Unfinished groups wait in `states [slots, 3, W]`, in the columns of the features that they take next. The three rows
    are the largest logit so far, the sum of the weights `exp(logit - largest)`, and the weighted sum of `kv`. They are
    0 for a group that has no token yet.
    """
    a = Arguments(**locals())
    dtype, (size, width), positions = working_dtype(kv, states), position_bias.shape, _positions(a)
    dim = _entry_dim(a)

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        place = positions[row] % size
        logits = gates[row].to(dtype) + position_bias[place].to(dtype)
        before = state[0].masked_fill(state[1] == 0, -torch.inf)
        largest = torch.maximum(before, logits).nan_to_num(torch.nan, torch.inf, 0)
        kept, weight = (before - largest).exp(), (logits - largest).exp()
        state = torch.stack([largest, kept * state[1] + weight, kept * state[2] + weight * kv[row].to(dtype)])
        if place < size - 1:
            return state.new_zeros(dim), state
        _, weights, sums = state[:, width - dim :]
        return (sums / weights).masked_fill(weights == 0, 0), torch.nn.functional.pad(state[:, : width - dim], (dim, 0))

    return walk(a, token_by_token(step), dtype, kv.new_empty(len(kv), dim) if out is None else out)


def _positions(a: Arguments) -> dict[int, int]:
    """By row."""
    positions = {}
    for request in live_requests(a):
        for token, row in enumerate(request.rows):
            words = [] if a.tree_mask is None else a.tree_mask[row].tolist()
            hidden = sum(not words[t // 32] >> t % 32 & 1 for t in range(min(token, 32 * len(words))))
            positions[row] = request.length - len(request.rows) + token - hidden
    return positions


def _entry_dim(a: Arguments) -> int:
    return a.kv.shape[1] // (2 if a.overlap else 1)


def _check(a: Arguments) -> None:
    c = Checker(a)
    kv = c.tensor("kv", "T W", FLOATS, dense_rows=True)
    c.flags("overlap")
    if c["W"] < 1 or (a.overlap and c["W"] % 2):
        fail("kv", "a width of 1 or more, which is even with overlap", c["W"])
    c.tensor("gates", "T W", FLOATS, dense_rows=True)
    c.tensor("position_bias", "G W", FLOATS, dense_rows=True)
    if not 1 <= c["G"] <= 2**20:
        fail("position_bias", "a row for each of a group's 1 to 2^20 tokens", c["G"])
    check_batch(c, "3 W")
    c.tensor("states", None, (torch.float32, torch.float64))
    c.tensor("out", f"T {_entry_dim(a)}", kv.dtype, optional=True, dense_rows=True, written=True)


COMPRESS_KV = register_op(
    Op(
        "attention.compress_kv",
        compress_kv,
        check=_check,
        check_values=lambda a: check_batch_values(a, len(a.kv)),
        writes=("states", "out"),
        roles={"kv": "kv", "gates": "gates", "state": "states"},
        features=(*BATCH_FEATURES, Feature("overlap", lambda a: bool(a.overlap), {"overlap": False})),
        returns=lambda a: given_or(a.out, NewTensor((a.kv.shape[0], _entry_dim(a)), a.kv.dtype)),
        defined=defined,
        cases="kernelcat.ops.recurrent.cases.compress_kv:CASES",
    )
)

register_triton(
    COMPRESS_KV,
    "recurrent.compress:compress_kv",
    KERNEL_FLOATS,
    features=COMPRESS_KV.feature_names,
    description="One launch for decodes, drafts and prompts",
)
