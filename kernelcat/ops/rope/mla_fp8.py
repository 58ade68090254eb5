"""attention.mla_quantize_and_rope_for_fp8: MLA queries and keys, made ready for fp8 attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, narrow, widen
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.rope.contract import check_positions, check_rotary_dim, check_table
from kernelcat.ops.rope.formula import cos_sin, rotate
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor


def mla_quantize_and_rope_for_fp8(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    pos_ids: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate the RoPE parts of MLA queries and keys, and convert everything to e4m3: saturating, with no scale.

    With C = `kv_lora_rank` and R = `qk_rope_head_dim`, the queries are `[T, H, C]` and `[T, H, R]`, and the keys
    `[T, C]` and `[T, R]`, or both with a head axis. `pos_ids` is `[T]` and `cos_sin_cache` `[P, R]`, cosines then
    sines. `is_neox` pairs features (j, j + R/2), and otherwise (2j, 2j + 1).

    Returns new contiguous `q [T, H, C + R]`, with the unrotated part first, and the two keys in their own shapes.
    """
    cos, sin = cos_sin(cos_sin_cache, pos_ids)
    q = torch.cat([widen(q_nope), rotate(q_rope, cos, sin, is_neox)], 2)
    rope = rotate(k_rope if k_rope.dim() == 3 else k_rope[:, None], cos, sin, is_neox).reshape(k_rope.shape)
    q, nope, rope = (narrow(x, torch.float8_e4m3fn).contiguous() for x in (q, k_nope, rope))
    return q, nope, rope


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.flags("is_neox")
    c["C"] = c.integer("kv_lora_rank", 0)
    check_rotary_dim(c, "qk_rope_head_dim")
    dtype = c.tensor("q_nope", "T H C", FLOATS).dtype
    c.tensor("q_rope", "T H R", dtype)
    leading = "T Hk" if c.tensor("k_nope", None, dtype).dim() == 3 else "T"
    c.tensor("k_nope", f"{leading} C", dtype)
    c.tensor("k_rope", f"{leading} R", dtype)
    c.tensor("pos_ids", "T", INDICES)
    check_table(c, "cos_sin_cache")


def _returns(a: Arguments) -> Any:
    q = (*a.q_nope.shape[:2], a.q_nope.shape[2] + a.q_rope.shape[2])
    return tuple(NewTensor(shape, torch.float8_e4m3fn) for shape in (q, a.k_nope.shape, a.k_rope.shape))


MLA_FP8 = register_op(
    Op(
        "attention.mla_quantize_and_rope_for_fp8",
        mla_quantize_and_rope_for_fp8,
        check=_check,
        check_values=lambda a: check_positions("pos_ids", a.pos_ids, a.cos_sin_cache),
        roles={"q": "q_nope", "table": "cos_sin_cache"},
        features=(Feature("adjacent_pairs", lambda a: not a.is_neox, {"is_neox": True}),),
        reference_graph_safe=True,
        returns=_returns,
        cases="kernelcat.ops.rope.cases.mla_fp8:CASES",
    )
)

register_triton(
    MLA_FP8,
    "rope.mla_fp8:mla_rope_to_fp8",
    KERNEL_FLOATS,
    {"table": FLOATS},
    features={"adjacent_pairs"},
    description="Queries and keys in one launch, any strides",
    batch_invariant=True,
)
