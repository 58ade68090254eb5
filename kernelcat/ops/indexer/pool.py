"""attention.pool_index_keys: one index key for each group of tokens, as in Qwen4 and GLM5-next."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, widen
from kernelcat.ops.common.specs import register_triton
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.spec import Rule


def pool_index_keys(
    token_keys: Tensor,
    slots: Tensor,
    group_size: int,
    *,
    gates: Tensor | None = None,
    gate_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    cos_sin: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The keys `[T, D]` of the groups that a step's tokens complete, and their slots `[T]`, for `write_index_keys`.

    `token_keys [pages, page, D]` holds a key for each token, and already has the step's in `slots [T]`. `page` is a
    multiple of `group_size`, so a group lies within one page, and a token completes one if `slot + 1` is a multiple of
    `group_size`. That token's row gets the group's key and the slot `slot // group_size`, which is the same page of a
    cache with `page // group_size` keys to a page. The other rows, and those with a negative slot, get 0 and -1.

    A group's key is the mean of its tokens' keys, taken through these steps in order:
    - `gates [pages, page, D]` weigh that mean by their softmax over the group's tokens, for each element separately.
      `gate_bias [group_size, D]` is added to them first.
    - `norm_weight [D]`: an RMS norm with `norm_eps`.
    - `cos_sin [pages, page, R]` holds each token's cosines, then its sines. Those of the group's first token turn the
      elements `j` and `j + R / 2`, for each `j < R / 2`.
    """
    completes = (slots >= 0) & (slots % group_size == group_size - 1)
    members = slots[completes, None].long() + torch.arange(1 - group_size, 1, device=slots.device)
    page, row = members // token_keys.shape[1], members % token_keys.shape[1]
    keys = widen(token_keys[page, row])
    if gates is None:
        pooled = keys.mean(1)
    else:
        logits = gates[page, row].to(keys.dtype) + (0 if gate_bias is None else gate_bias.to(keys.dtype))
        pooled = (logits.softmax(1) * keys).sum(1)
    if norm_weight is not None:
        pooled = pooled * (pooled.square().mean(1, keepdim=True) + norm_eps).rsqrt() * norm_weight.to(keys.dtype)
    if cos_sin is not None:
        cos, sin = cos_sin[page[:, 0], row[:, 0]].to(keys.dtype).chunk(2, 1)
        first, second = pooled[:, : cos_sin.shape[2]].chunk(2, 1)
        pooled[:, : cos_sin.shape[2]] = torch.cat([first * cos - second * sin, second * cos + first * sin], 1)
    result = token_keys.new_zeros(len(slots), token_keys.shape[2])
    result[completes] = pooled.to(result.dtype)
    return result, torch.where(completes, slots // group_size, -1).contiguous()


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.tensor("token_keys", "pages page D", FLOATS, dense_rows=True)
    c.shape("token_keys", a.token_keys, "pages >=1 >=1")
    c.tensor("slots", "T", INDICES)
    c["G"] = c.integer("group_size", 1)
    if c["page"] % c["G"]:
        fail("group_size", f"a divisor of the {c['page']} tokens of a page", c["G"])
    if c.tensor("gates", "pages page D", FLOATS, optional=True, dense_rows=True) is None:
        c.unused("without gates", "gate_bias")
    c.tensor("gate_bias", "G D", FLOATS, optional=True)
    c.tensor("norm_weight", "D", FLOATS, optional=True)
    if c.number("norm_eps") < 0:
        fail("norm_eps", "at least 0", a.norm_eps)
    rotates = c.tensor("cos_sin", "pages page R", FLOATS, optional=True, dense_rows=True) is not None
    if rotates and (c["R"] % 2 or not 0 < c["R"] <= c["D"]):
        fail("cos_sin", f"an even width from 2 to {c['D']}", c["R"])


POOL = register_op(
    Op(
        "attention.pool_index_keys",
        pool_index_keys,
        check=_check,
        check_values=lambda a: check_range("slots", a.slots, None, a.token_keys.shape[:2].numel() - 1),
        features=[
            Feature("gates", lambda a: a.gates is not None, {"gates": None, "gate_bias": None}),
            Feature("norm", lambda a: a.norm_weight is not None, {"norm_weight": None}),
            Feature("rope", lambda a: a.cos_sin is not None, {"cos_sin": None}),
        ],
        returns=lambda a: (
            NewTensor((a.slots.shape[0], a.token_keys.shape[2]), a.token_keys.dtype),
            NewTensor(a.slots.shape, a.slots.dtype),
        ),
        cases="kernelcat.ops.indexer.cases.write:POOL",
    )
)

register_triton(
    POOL,
    "indexer.pool:pool_index_keys",
    KERNEL_FLOATS,
    description="A program for each token",
    features=POOL.feature_names,
    can_use=[Rule("groups of at most 32,768 elements", lambda a: a.group_size * a.token_keys.shape[2] <= 32768)],
    batch_invariant=True,
)
