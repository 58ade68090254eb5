"""attention.kda_qwen38_qsa_sm121: decode over selected keys that have been gathered into packed rows.

The op runs anywhere. One of its specs is for a single card and a single model, and so shows how to gate a kernel:
a closed range of capabilities, a dtype, and the rest of its contract as rules that `kernelcat explain` can print.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import describe, get_kernel, register_op
from kernelcat.ops.common.checks import Checker, check_keywords, check_offsets, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.formula import Scoring, attend
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import new_like
from kernelcat.registry.spec import CapabilityRequirement, Rule


def kda_qwen38_qsa_sm121(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
) -> Tensor:
    """Decode over packed keys, on any device. Returns a new tensor like `q [B, Hq, D]`.

    Request `b` has the one query row `cu_seqlens_q[b]`, normally `b`. It sees all the rows
    `cu_seqlens_k[b] : cu_seqlens_k[b + 1]` of `k` and `v [rows, Hkv, D]`, and gets 0 if there are none. Both offset
    tensors are `[B + 1]`. `max_seqlen_k`, a bound on the ranges' lengths, is a hint.
    """
    out, bounds = q.new_empty(q.shape), cu_seqlens_k.tolist()
    for b, row in enumerate(cu_seqlens_q[:-1].tolist()):
        own = slice(bounds[b], bounds[b + 1])
        out[row] = attend(q[row][None, None], k[None, own], v[None, own], Scoring(softmax_scale))[0][0, 0]
    return out


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = contract.check_queries(c, "q", "B Hq D")
    c.tensor("k", "rows Hkv D", q.dtype, dense_rows=True)
    c.groups("k")
    c.tensor("v", "rows Hkv D", q.dtype, dense_rows=True)
    c.tensor("cu_seqlens_q", "B+1", INDICES)
    c.tensor("cu_seqlens_k", "B+1", INDICES)
    c.integer("max_seqlen_k", 0)
    c.number("softmax_scale")


def _check_values(a: Arguments) -> None:
    if sorted(rows := a.cu_seqlens_q[:-1].tolist()) != list(range(len(a.q))):
        fail("cu_seqlens_q", "a different row of q for each request", rows)
    check_offsets("cu_seqlens_k", a.cu_seqlens_k, len(a.k))


QSA = register_op(
    Op(
        "attention.kda_qwen38_qsa_sm121",
        kda_qwen38_qsa_sm121,
        check=_check,
        check_values=_check_values,
        roles={"q": "q"},
        returns=lambda a: new_like(a.q),
        cases="kernelcat.ops.slots.cases.qsa:CASES",
    )
)


def _tensors(a: Arguments) -> tuple[Tensor, ...]:
    return a.q, a.k, a.v, a.cu_seqlens_q, a.cu_seqlens_k


_SM121 = CapabilityRequirement.cuda(min_sm=(12, 1), max_sm=(12, 1))
_QWEN38 = (
    Rule("a head dim of 256", lambda a: a.q.shape[2] == 256),
    Rule("12/1 or 24/2 query/KV heads", lambda a: (a.q.shape[1], a.k.shape[1]) in ((12, 1), (24, 2))),
    Rule("1 to 128 requests", lambda a: 1 <= len(a.q) <= 128),
    Rule("a max_seqlen_k from 1 to 2055", lambda a: 1 <= a.max_seqlen_k <= 2055),
    Rule("int32 offsets", lambda a: a.cu_seqlens_q.dtype == a.cu_seqlens_k.dtype == torch.int32),
    Rule("contiguous tensors", lambda a: all(tensor.is_contiguous() for tensor in _tensors(a))),
)

register_triton(
    QSA,
    "attention.slots.qsa:qsa_sm121",
    (torch.bfloat16,),
    name="sm121",
    priority=20,
    capabilities={_SM121},
    can_use=_QWEN38,
    description="Tiled for Qwen3.8 in 99 KiB of shared memory. Never run on sm121 hardware",
)
contract.register_core(QSA, "attention.slots.qsa:qsa", q="q", v="v")


def can_use_kda_qwen38_qsa_sm121(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_k: int
) -> bool:
    """Whether the call is within the sm121 spec's contract. It reads no device values and never raises.

    That takes contiguous tensors on one sm121 card: bf16 with head dim 256, 12/1 or 24/2 heads, 1 to 128 requests,
    int32 offsets, and `1 <= max_seqlen_k <= 2055`. The op itself also runs where this is false.
    """
    a = Arguments(**locals(), softmax_scale=1.0)
    try:
        _check(a)
    except ValueError:
        return False
    on_the_card = all(tensor.device == q.device for tensor in _tensors(a)) and _SM121.admits(describe(q.device))
    return on_the_card and q.dtype == torch.bfloat16 and all(rule.holds(a) for rule in _QWEN38)


_HINTS = ("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "deterministic")
_OFF = {
    **dict.fromkeys(("alibi_slopes", "block_table", "sinks", "q_descale", "k_descale", "v_descale"), (None,)),
    **dict.fromkeys(("dropout_p", "softcap", "return_attn_probs", "return_softmax_lse"), (None, 0)),
    "window_size": ((-1, -1), [-1, -1], (None, None)),
}


def qwen38_qsa_sm121_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int = 1,
    max_seqlen_k: int = 0,
    softmax_scale: float = 1.0,
    causal: bool = True,
    **ignored: Any,
) -> Tensor:
    """`kda_qwen38_qsa_sm121` with FlashAttention's arguments. A lone query sees every key, whatever `causal` says.

    Raises ValueError unless `max_seqlen_q` is 1 and `can_use_kda_qwen38_qsa_sm121` holds. Of FlashAttention's other
    keywords it takes the tuning hints, and options that are off.
    """
    check_keywords(ignored, _HINTS, _OFF, "qwen38_qsa_sm121_varlen: ")
    if max_seqlen_q != 1:
        fail("qwen38_qsa_sm121_varlen: max_seqlen_q", "1", max_seqlen_q)
    if not can_use_kda_qwen38_qsa_sm121(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_k):
        needs = ", ".join([f"bfloat16 on one {_SM121} card", *(rule.text for rule in _QWEN38)])
        raise ValueError(f"qwen38_qsa_sm121_varlen: needs {needs}; get_kernel({QSA.name!r}) has none of these limits")
    return get_kernel(QSA.name)(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_k, softmax_scale)
