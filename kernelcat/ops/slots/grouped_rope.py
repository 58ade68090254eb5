"""attention.decode_attention_fwd_grouped_rope: absorbed MLA decode that rotates the query and the newest key."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker
from kernelcat.ops.common.dtypes import INDICES, working_dtype
from kernelcat.ops.common.regions import NOWHERE
from kernelcat.ops.rope.contract import check_positions, check_rotary_dim, check_table
from kernelcat.ops.rope.formula import cos_sin, rotate
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.formula import Scoring, attend, gather
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.spec import Rule


def decode_attention_fwd_grouped_rope(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    k_pe_tokens: Tensor | None,
    kv_lora_rank: int,
    rotary_dim: int,
    cos_sin_cache: Tensor | None,
    positions: Tensor | None,
    attn_logits: Tensor,
    num_kv_splits: int,
    sm_scale: float,
    logit_cap: float = 0.0,
    use_rope: bool = False,
    is_neox_style: bool = False,
) -> None:
    """Decode with `q [B, Hq, C + R]`, `k_buffer [slots, Hkv, C + R]` and `v_buffer [slots, Hkv, C]`, where
    `C = kv_lora_rank`. Writes `o [B, Hq, C]`. The slot lists and `logit_cap` are as in `decode_attention_fwd`.

    With `use_rope`, the last `R` features (the tail) of `q[b]` and of the request's last listed key arrive unrotated.
    The first `rotary_dim` of them turn by the row `cos_sin_cache[positions[b]]`, which holds the cosines and then the
    sines; pairs are half that width apart if `is_neox_style`, and otherwise adjacent. `q` and `k_buffer` are not
    changed: the key's rotated tail goes to `k_pe_tokens` (`[B, Hkv, R]`, or `[B, R]` for one KV head), for the caller
    to store. A request without keys gets the output 0 and no tail. Without `use_rope` none of these five is read.

    `attn_logits`, fp32 `[>= B, Hq, num_kv_splits, C + 1]`, is scratch, and `num_kv_splits` a hint.
    """
    dtype, lists = working_dtype(q), kv_indptr.tolist()
    for b in range(len(q)):
        slots, query = kv_indices[lists[b] : lists[b + 1]], q[b, None]
        k, v = gather(k_buffer, slots, 1.0, dtype), gather(v_buffer, slots, 1.0, dtype)
        if use_rope and len(slots):
            assert k_pe_tokens is not None and cos_sin_cache is not None and positions is not None
            cos, sin = cos_sin(cos_sin_cache, positions[b, None])
            query, k[-1:] = (rotate(x, cos, sin, is_neox_style, kv_lora_rank) for x in (query, k[-1:]))
            k_pe_tokens[b] = k[-1, :, kv_lora_rank:].view_as(k_pe_tokens[b])
        o[b] = attend(query[None], k[None], v[None], Scoring(sm_scale, logit_cap))[0][0, 0]


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = contract.check_queries(c, "q", "B Hq D")
    c["kv_lora_rank"] = c.integer("kv_lora_rank", 1, c["D"])
    c["tail"] = c["D"] - c["kv_lora_rank"]
    c.tensor("k_buffer", "slots Hkv D", q.dtype, dense_rows=True)
    c.groups("k_buffer")
    c.tensor("v_buffer", "slots Hkv kv_lora_rank", q.dtype, dense_rows=True)
    contract.check_output(c, "o", "B Hq kv_lora_rank", q)
    c.tensor("kv_indptr", ">=B+1", INDICES)
    c.tensor("kv_indices", "_", INDICES)
    c["num_kv_splits"] = c.integer("num_kv_splits", 1)
    c.tensor("attn_logits", ">=B Hq num_kv_splits kv_lora_rank+1", (torch.float32, working_dtype(q)))
    c.number("sm_scale")
    c.number("logit_cap")
    c.flags("use_rope", "is_neox_style")
    if a.use_rope:
        check_rotary_dim(c, "rotary_dim", c["tail"])
        check_table(c, "cos_sin_cache")
        c.tensor("positions", "B", INDICES)
        tails = c.tensor("k_pe_tokens", None, q.dtype, dense_rows=True, written=True)
        c.shape("k_pe_tokens", tails, "B tail" if tails.dim() == 2 and c["Hkv"] == 1 else "B Hkv tail")


def _check_values(a: Arguments) -> None:
    contract.check_slot_lists(a.kv_indptr[: len(a.q) + 1], a.kv_indices, len(a.k_buffer))
    if a.use_rope:
        check_positions("positions", a.positions, a.cos_sin_cache)


GROUPED_ROPE = register_op(
    Op(
        "attention.decode_attention_fwd_grouped_rope",
        decode_attention_fwd_grouped_rope,
        check=_check,
        check_values=_check_values,
        writes=("o", "k_pe_tokens"),
        scratch=("attn_logits",),
        only_read=lambda a: () if a.use_rope else ("k_pe_tokens",),
        roles={"q": "q", "out": "o"},
        features=(
            contract.LOGIT_CAP,
            Feature("rope", lambda a: bool(a.use_rope), {"use_rope": False}),
            Feature("neox", lambda a: bool(a.use_rope and a.is_neox_style), {"is_neox_style": False}),
        ),
        defined=lambda a: {
            "k_pe_tokens": a.kv_indptr[: len(a.q) + 1].diff().nonzero()[:, 0] if a.use_rope else NOWHERE
        },
        cases="kernelcat.ops.slots.cases.grouped_rope:CASES",
    )
)

_NARROW_TAIL = Rule(
    "at most 128 features after kv_lora_rank with use_rope, or 64 in fp32",
    lambda a: not a.use_rope or (a.q.shape[2] - a.kv_lora_rank) * a.q.itemsize <= 256,
)

_LIMITS = (*contract.core_limits("q", "v_buffer"), _NARROW_TAIL)
contract.register_core(
    GROUPED_ROPE,
    "attention.special.grouped_rope:grouped_rope",
    q="q",
    v="v_buffer",
    can_use=_LIMITS,
    features={"logit_cap", "rope", "neox"},
)
