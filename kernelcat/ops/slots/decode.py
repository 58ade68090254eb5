"""attention.decode_attention_fwd: one new token of each request attends to all its cached tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import INDICES, working_dtype
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.formula import BLOCK, Scoring, add_sinks, attend, gather
from kernelcat.registry.op import Arguments, Op


def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale: float,
    k_scale: float,
    v_scale: float,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    enable_lean: bool | None = None,
    lean_Mp: Tensor | None = None,
    lean_Lp: Tensor | None = None,
    lean_Op: Tensor | None = None,
    lean_locks: Tensor | None = None,
) -> None:
    """Decode. Writes `o [B, Hq, Dv]`, the attention of `q [B, Hq, D]` over each request's cached keys and values.

    Request `b` sees the `N` slots `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]` of `k_buffer [slots, Hkv, D]` and
    `v_buffer [slots, Hkv, Dv]`, its own token included, and has the position `N - 1`. With `N = 0` its output is 0.
    The caches' dtypes, the scales, `logit_cap`, `xai_temperature_len`, `score_mod` and `sinks` are as in
    `extend_attention_fwd`.

    With `S = max_kv_splits`, `attn_logits` is fp32 scratch `[>= B, >= Hq, S, Dv]`. If `attn_lse [>= B, >= Hq, S]`
    arrives filled with -inf, the logsumexp of `attn_lse[:B, :Hq]` over the last axis is afterwards the LSE, without the
    sink.

    `num_kv_splits [>= B]`, `has_mla`, `use_pdl`, `page_size`, `enable_lean` and the `lean_*` tensors are hints.
    """
    dtype = working_dtype(q)
    scoring = Scoring(sm_scale, logit_cap, xai_temperature_len, score_mod, aux_tensors)
    lengths = kv_indptr[: len(q) + 1].diff()
    for length in lengths.unique().tolist():
        at_once = max(BLOCK // max(length * k_buffer.shape[1] * k_buffer.shape[2], 1), 1)
        for b in (lengths == length).nonzero()[:, 0].split(at_once):
            slots = kv_indices[kv_indptr[b, None] + torch.arange(length, device=q.device)]
            k, v = gather(k_buffer, slots, k_scale, dtype), gather(v_buffer, slots, v_scale, dtype)
            out, lse = attend(q[b, None], k, v, scoring, q_start=length - 1, q_rows=b)
            o[b] = add_sinks(out, lse, sinks)[0][:, 0].to(o.dtype)
            attn_lse[b, : q.shape[1], 0] = lse[:, 0].to(attn_lse.dtype)


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = contract.check_queries(c, "q", "B Hq D")
    contract.check_caches(c, q)
    contract.check_output(c, "o", "B Hq Dv", q)
    c.tensor("kv_indptr", ">=B+1", INDICES)
    c.tensor("kv_indices", "_", INDICES)
    c["max_kv_splits"] = c.integer("max_kv_splits", 1)
    scratch = (torch.float32, working_dtype(q))
    c.tensor("attn_logits", ">=B >=Hq max_kv_splits Dv", scratch)
    c.tensor("attn_lse", ">=B >=Hq max_kv_splits", scratch, written=True)
    c.tensor("num_kv_splits", ">=B", INDICES)
    c.number("sm_scale")
    c.integer("page_size", 1)
    c.flags("has_mla", "use_pdl")
    if a.has_mla and c["Dv"] > c["D"]:
        fail("has_mla", "values that are a slice of the keys", f"widths {c['D']} and {c['Dv']}")
    contract.check_scoring(c, "B")


def _check_values(a: Arguments) -> None:
    contract.check_slot_lists(a.kv_indptr[: len(a.q) + 1], a.kv_indices, len(a.k_buffer))


DECODE = register_op(
    Op(
        "attention.decode_attention_fwd",
        decode_attention_fwd,
        check=_check,
        check_values=_check_values,
        writes=("o", "attn_lse"),
        scratch=("attn_logits",),
        roles={"q": "q", "kv": "k_buffer", "out": "o"},
        features=contract.SCORE_FEATURES,
        reference_rules=(contract.HAS_TWIN,),
        defined=lambda a: {"attn_lse": None},
        cases="kernelcat.ops.slots.cases.decode:CASES",
    )
)

contract.register_core(
    DECODE,
    "attention.slots.decode:decode",
    q="q",
    v="v_buffer",
    features={"kv_scales", "logit_cap", "xai_temperature", "score_mod", "sinks"},
)
