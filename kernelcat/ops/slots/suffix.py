"""attention.merge_suffix_attention_in_place: attention over a few draft tokens, folded into that over the prefix."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, INDICES, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.regions import NOWHERE
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.merge.formula import merge_partials
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.formula import BLOCK, Scoring, attend, gather
from kernelcat.registry.op import Arguments, Op


def merge_suffix_attention_in_place(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    suffix_page_table: Tensor,
    suffix_cache_seqlens: Tensor,
    prefix: Tensor,
    prefix_lse: Tensor,
    softmax_scale: float,
) -> Tensor:
    """Extend each query's attention over a shared prefix to a few more keys. Updates and returns `prefix`.

    Query `t` of `q [T, Hq, D]` also sees the slots `suffix_page_table[t, : suffix_cache_seqlens[t]]` of
    `k_cache [slots, Hkv, D]` and `v_cache [slots, Hkv, Dv]`. `prefix [T, Hq, Dv]` is its attention so far, with the
    natural-log LSE `prefix_lse`, which is fp32 `[Hq, T]` and is not updated. Every axis may have any stride.

    A prefix whose LSE is -inf or +inf is empty and its row is ignored; with an empty suffix too, the result is 0.
    A table of width 0 changes nothing.
    """
    tokens, width = suffix_page_table.shape
    at_once = max(BLOCK // max(width * k_cache.shape[1] * k_cache.shape[2], 1), 1)
    for start in range(0, tokens if width else 0, at_once):
        t = slice(start, start + at_once)
        out, lse = _attend_listed(q[t], k_cache, v_cache, suffix_page_table[t], suffix_cache_seqlens[t], softmax_scale)
        outputs, lses = torch.stack([prefix[t].to(out), out]), torch.stack([prefix_lse[:, t].T.to(lse), lse])
        prefix[t] = merge_partials(outputs, lses)[0]
    return prefix


def _attend_listed(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    # Slot 0 stands in for the unlisted entries, unless there is no such slot and so nothing is listed.
    table = table if len(k_cache) else table[:, :0]
    listed = torch.arange(table.shape[1], device=q.device) < lengths[:, None]
    k, v = (
        gather(cache, table * listed, 1.0, working_dtype(q)).masked_fill(~listed[..., None, None], 0)
        for cache in (k_cache, v_cache)
    )
    out, lse = attend(q[:, None], k, v, Scoring(scale), lambda p, j: listed[:, None, None])
    return out[:, 0], lse[:, 0]


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = c.tensor("q", "T Hq D", FLOATS)
    if c["D"] < 1:
        fail("q", "heads of width 1 or more", list(q.shape))
    keys = c.tensor("k_cache", "slots Hkv D", (q.dtype, *FP8))
    c.groups("k_cache")
    c.tensor("v_cache", "slots Hkv Dv", keys.dtype)
    c.tensor("suffix_page_table", "T _", INDICES)
    c.tensor("suffix_cache_seqlens", "T", INDICES)
    c.tensor("prefix", "T Hq Dv", (q.dtype, torch.float32), written=True)
    c.tensor("prefix_lse", "Hq T", (torch.float32, working_dtype(q)))
    c.number("softmax_scale")


def _check_values(a: Arguments) -> None:
    table, lengths = a.suffix_page_table, a.suffix_cache_seqlens
    if width := table.shape[1]:
        check_range("suffix_cache_seqlens", lengths, 0, width)
        listed = torch.arange(width, device=table.device) < lengths[:, None]
        check_range("suffix_page_table", table[listed], 0, len(a.k_cache) - 1)


SUFFIX = register_op(
    Op(
        "attention.merge_suffix_attention_in_place",
        merge_suffix_attention_in_place,
        check=_check,
        check_values=_check_values,
        writes=("prefix",),
        roles={"q": "q", "kv": "k_cache", "out": "prefix"},
        reference_graph_safe=True,
        returns=lambda a: a.prefix,
        defined=lambda a: {} if a.suffix_page_table.shape[1] else {"prefix": NOWHERE},
        cases="kernelcat.ops.slots.cases.suffix:CASES",
    )
)

register_triton(
    SUFFIX,
    "attention.special.suffix:suffix",
    KERNEL_FLOATS,
    {"kv": KERNEL_FLOATS + FP8},
    description="Reads each key once for its group of heads; any strides",
    can_use=contract.core_limits("q", "v_cache"),
    batch_invariant=True,
)
