"""attention.triton_sparse_attn_decode: sparse decode over the packed cache, with each scope as an object."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker
from kernelcat.ops.common.dtypes import FLOATS, KERNEL_FLOATS
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.sparse import packed
from kernelcat.registry.op import Arguments, Feature, Op

_FIELDS = ("blocked_k_quantized", "indices_in_kvcache", "topk_length")


def _scope(holder: Any) -> packed.Scope:
    return packed.Scope(*(getattr(holder, field) for field in _FIELDS))


def triton_sparse_attn_decode(
    q: Tensor, kv_scope: Any, extra_kv_scope: Any, sm_scale: float, d_v: int = 512, attn_sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The attention of `flash_mla_with_kvcache_sm120`, except that a query with no slot has the LSE **+inf**.

    `kv_scope`, and `extra_kv_scope` unless it is None, are objects with the attributes `blocked_k_quantized` (the
    packed cache), `blocked_k` (a tensor whose `shape[1]` is the page size), `indices_in_kvcache [B, S, K]` and
    `topk_length` (`[B]` or None). Kernels round `q [B, S, H, 512]` to bf16.

    Returns bf16 `[B, S, H, d_v]` and the fp32 LSE `[B, H, S]`, which leaves out the sink.
    """
    scopes = [_scope(holder) for holder in (kv_scope, extra_kv_scope) if holder is not None]
    out, lse = packed.attend_scopes(q, scopes, sm_scale, d_v, attn_sink)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


def _holders(a: Arguments) -> list[str]:
    return ["kv_scope"] if a.extra_kv_scope is None else ["kv_scope", "extra_kv_scope"]


def scopes_of(a: Arguments) -> dict[str, packed.Scope]:
    """A call's scopes, by the name of their indices."""
    return {f"{name}.indices_in_kvcache": _scope(getattr(a, name)) for name in _holders(a)}


def _check(a: Arguments) -> None:
    c = Checker(a)
    packed.check_queries(c, FLOATS, "d_v")
    c.number("sm_scale")
    for name in _holders(a):
        packed.check_scope(c, *(f"{name}.{field}" for field in _FIELDS))
        blocked, size = c.tensor(f"{name}.blocked_k", None, None), getattr(a, name).blocked_k_quantized.shape[1]
        c.shape(f"{name}.blocked_k", blocked, f"_ {size}" + " _" * (blocked.dim() - 2))


def _check_values(a: Arguments) -> None:
    for name, scope in scopes_of(a).items():
        packed.check_slots(name, scope)


SCOPED_DECODE = register_op(
    Op(
        "attention.triton_sparse_attn_decode",
        triton_sparse_attn_decode,
        check=_check,
        check_values=_check_values,
        roles={"q": "q"},
        features=(
            Feature("sinks", lambda a: a.attn_sink is not None, {"attn_sink": None}),
            Feature("second_scope", lambda a: a.extra_kv_scope is not None, {"extra_kv_scope": None}),
        ),
        attributes=(*_FIELDS, "blocked_k"),
        anywhere=("kv_scope.blocked_k", "extra_kv_scope.blocked_k"),  # only its shape counts
        returns=lambda a: packed.planned_results(a.q, a.d_v),
        infinities={"return[1]": math.inf},
        cases="kernelcat.ops.sparse.cases.packed:SCOPED_DECODE",
    )
)

register_triton(
    SCOPED_DECODE,
    "sparse.packed:scoped_decode",
    KERNEL_FLOATS,
    description="The attention core, decoding packed rows",
    features={"sinks", "second_scope"},
)
