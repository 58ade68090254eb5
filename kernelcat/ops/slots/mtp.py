"""attention.unified_attention_3d_mtp_func: drafts attend to a paged cache that already holds their own keys."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.guards.overlap import span
from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import FP8, INDICES, working_dtype
from kernelcat.ops.common.regions import between
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.formula import Scoring, attend, gather
from kernelcat.registry.op import Arguments, Feature, Op


def unified_attention_3d_mtp_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    block_table: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> Tensor:
    """Causal attention of `q [T, Hq, D]` over a paged cache. Writes and returns `out [T, Hq, Dv]`.

    `k [pages, page, Hkv, D]` and `v [pages, page, Hkv, Dv]` are fp8 or have q's dtype. Request `b` has
    `N = seqused_k[b]` keys, and key `j` is `k[block_table[b, j // page], j % page]`. Its `E` queries, the rows
    `cu_seqlens_q[b] : cu_seqlens_q[b + 1]`, are its last `E` tokens: query `i` sees the keys `j <= N - E + i`. A query
    that sees none, as in a padding request with `N = 0`, gets 0.

    Keys and values are multiplied by `k_descale` and `v_descale`, fp32 tensors of one number each; None means 1.
    `max_seqlen_q` bounds `E`. `max_seqlen_k`, a bound on `N`, is a hint.
    """
    page, dtype, rows = k.shape[1], working_dtype(q), cu_seqlens_q.tolist()
    for b, length in enumerate(seqused_k.tolist()):
        own, pages = slice(rows[b], rows[b + 1]), block_table[b, : -(-length // page)]
        keys, values = _tokens(k, pages, k_descale, dtype)[:, :length], _tokens(v, pages, v_descale, dtype)[:, :length]
        first = length - (own.stop - own.start)
        out[own] = attend(q[None, own], keys, values, Scoring(softmax_scale), torch.ge, q_start=first)[0][0]
    return out


def _tokens(cache: Tensor, pages: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The pages end to end, as `[1, tokens, Hkv, width]`."""
    tokens = gather(cache, pages, 1.0, dtype).flatten(0, 1)[None]
    return tokens if descale is None else tokens * descale.flatten()[0]


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = contract.check_queries(c, "q", "T Hq D")
    keys = c.tensor("k", "pages page Hkv D", (q.dtype, *FP8), dense_rows=True)
    c.groups("k")
    if c["page"] < 1:
        fail("k", "pages of at least one token", list(keys.shape))
    c.tensor("v", "pages page Hkv Dv", keys.dtype, dense_rows=True)
    contract.check_output(c, "out", "T Hq Dv", q)
    c.tensor("seqused_k", "B", INDICES)
    c.tensor("cu_seqlens_q", ">=B+1", INDICES)
    c.tensor("block_table", ">=B _", INDICES)
    c.integer("max_seqlen_q", 0)
    c.integer("max_seqlen_k", 0)
    c.number("softmax_scale")
    for name in ("k_descale", "v_descale"):
        descale = c.tensor(name, None, (torch.float32, working_dtype(q)), optional=True)
        if descale is not None and (descale.numel() == 0 or span(descale) > 1):
            fail(name, "one number for all heads and requests, which may be expanded", f"shape {list(descale.shape)}")


def _check_values(a: Arguments) -> None:
    batch, page, width = len(a.seqused_k), a.k.shape[1], a.block_table.shape[1]
    offsets = a.cu_seqlens_q[: batch + 1]
    check_offsets("cu_seqlens_q", offsets, len(a.q))
    if batch and (longest := int(offsets.diff().max())) > a.max_seqlen_q:
        fail("max_seqlen_q", f"at least the {longest} queries of the longest request", a.max_seqlen_q)
    check_range("seqused_k", a.seqused_k, 0, width * page)
    used = torch.arange(width, device=a.q.device) * page < a.seqused_k[:, None]
    check_range("block_table", a.block_table[:batch][used], 0, len(a.k) - 1)


def _has_descales(a: Arguments) -> bool:
    return a.k_descale is not None or a.v_descale is not None


MTP = register_op(
    Op(
        "attention.unified_attention_3d_mtp_func",
        unified_attention_3d_mtp_func,
        check=_check,
        check_values=_check_values,
        writes=("out",),
        roles={"q": "q", "kv": "k", "out": "out"},
        features=(Feature("kv_scales", _has_descales, {"k_descale": None, "v_descale": None}),),
        returns=lambda a: a.out,
        defined=lambda a: {"out": between(a.cu_seqlens_q)},
        cases="kernelcat.ops.slots.cases.mtp:CASES",
    )
)

contract.register_core(MTP, "attention.paged.mtp:mtp", q="q", v="v", features={"kv_scales"})
