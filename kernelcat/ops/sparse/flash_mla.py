"""attention.flash_mla_with_kvcache_sm120: sparse decode over the packed cache, behind FlashMLA's keywords."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_keywords
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.sparse import packed
from kernelcat.registry.op import Arguments, Feature, Op

_HINTS = ("block_table", "cache_seqlens", "tile_scheduler_metadata", "num_splits")
_EXTRA = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")


def flash_mla_with_kvcache_sm120(
    *,
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    head_dim_v: int,
    softmax_scale: float | None = None,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Sparse decode over DeepSeek-V4's packed cache, on any card.

    `k_cache [pages, P, 1, 584]` is raw bytes, whose pages are `stride(0)` apart. A page holds `P` rows of 576 bytes
    (448 e4m3 values, then 64 bf16 values), then `P` times 8 bytes: the exponents `e` that scale each 64 of a row's
    e4m3 values by `2^(e - 127)`, and one unused byte. A row's first `head_dim_v` elements are also its value.

    Each query of bf16 `q [B, S, H, 512]` attends to the slots `indices [B, S, K]`, except negative entries and those
    from `topk_length[b]` on. The `extra_*` arguments add a second such list.
    `softmax_scale` defaults to `512^-0.5`. `attn_sink [H]` is an unscaled logit that joins the denominator.

    Returns bf16 `[B, S, H, head_dim_v]` and the fp32 LSE `[B, H, S]`, which leaves out the sink. A query with no slot
    gives 0 and -inf. As in FlashMLA's sparse decode, `causal` must be false and `is_fp8_kvcache` true, and nothing
    reads `block_table`, `cache_seqlens`, `tile_scheduler_metadata` or `num_splits`. Any other keyword is an error.
    """
    scopes = [packed.Scope(k_cache, indices, topk_length)]
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        scopes.append(packed.Scope(extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    scale = packed.WIDTH**-0.5 if softmax_scale is None else softmax_scale
    return packed.attend_scopes(q, scopes, scale, head_dim_v, attn_sink)


def _has_extra(a: Arguments) -> bool:
    return a.extra_k_cache is not None and a.extra_indices_in_kvcache is not None


def _scope_names(a: Arguments) -> list[tuple[str, str, str]]:
    names = [("k_cache", "indices", "topk_length"), _EXTRA]
    return names if _has_extra(a) else names[:1]


def scopes_of(a: Arguments) -> dict[str, packed.Scope]:
    """A call's scopes, by the name of their indices."""
    return {names[1]: packed.Scope(*(getattr(a, name) for name in names)) for names in _scope_names(a)}


def _check(a: Arguments) -> None:
    c = Checker(a)
    check_keywords(a.kwargs, _HINTS, {"causal": (False, None), "is_fp8_kvcache": (True, None)})
    c.together("extra_k_cache", "extra_indices_in_kvcache")
    if not _has_extra(a):
        c.unused("without extra_k_cache", "extra_topk_length")
    packed.check_queries(c, (torch.bfloat16, torch.float64), "head_dim_v")
    c.number("softmax_scale", optional=True)
    for names in _scope_names(a):
        packed.check_scope(c, *names)


def _check_values(a: Arguments) -> None:
    for name, scope in scopes_of(a).items():
        packed.check_slots(name, scope)


FLASH_MLA = register_op(
    Op(
        "attention.flash_mla_with_kvcache_sm120",
        flash_mla_with_kvcache_sm120,
        check=_check,
        check_values=_check_values,
        roles={"q": "q"},
        features=(
            Feature("sinks", lambda a: a.attn_sink is not None, {"attn_sink": None}),
            Feature("second_scope", _has_extra, dict.fromkeys(_EXTRA)),
        ),
        anywhere=("kwargs",),
        returns=lambda a: packed.planned_results(a.q, a.head_dim_v),
        infinities={"return[1]": -math.inf},
        cases="kernelcat.ops.sparse.cases.packed:FLASH_MLA",
    )
)

register_triton(
    FLASH_MLA,
    "sparse.packed:flash_mla",
    (torch.bfloat16,),
    description="The attention core, decoding packed rows",
    features={"sinks", "second_scope"},
)
