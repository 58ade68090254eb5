"""attention.fused_qk_gemma_rmsnorm_rope_gate: Qwen3.5's attention prologue."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, widen
from kernelcat.ops.common.specs import AMD, register_triton
from kernelcat.ops.rope.contract import check_axis_map, check_eps, check_positions, check_rotary_dim, check_table
from kernelcat.ops.rope.formula import cos_sin, rms, rotate
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor, new_like
from kernelcat.registry.spec import CapabilityRequirement


def fused_qk_gemma_rmsnorm_rope_gate(
    q_gate: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    eps: float,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    has_gate: bool = True,
    mrope_axis_map: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Normalise and rotate Q and K, and split off the output gate.

    With D = `head_dim`, `q_gate` is `[T, Hq * 2D]`, each head's D query features followed by its D gate features, or
    `[T, Hq * D]` without `has_gate`. `k` is `[T, Hk * D]` and the weights `[D]`. Each head becomes
    rms(x) · (1 + weight), rounded to the input dtype; then its first `rotary_dim` features turn in NeoX style by
    `cos_sin_cache [P, rotary_dim]`. `positions` is `[T]`, or `[3, T]` with `mrope_axis_map [rotary_dim / 2]`, which
    names the row that each lane follows.

    Returns new contiguous `q [T, Hq * D]`, `k [T, Hk * D]` and the gate `[T, Hq, D]`, an exact copy, or None.
    """
    cos, sin = cos_sin(cos_sin_cache, positions, mrope_axis_map)

    def prepared(x: Tensor, weight: Tensor) -> Tensor:
        normalised = rms(x, eps, 1 + widen(weight)).to(x.dtype)
        return rotate(normalised, cos, sin, neox=True).to(x.dtype).flatten(1)

    q = q_gate.unflatten(1, (num_q_heads, 2 if has_gate else 1, head_dim))
    gate = q[:, :, 1].clone(memory_format=torch.contiguous_format) if has_gate else None
    return prepared(q[:, :, 0], q_weight), prepared(k.unflatten(1, (num_kv_heads, head_dim)), k_weight), gate


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.flags("has_gate")
    c["D"] = dim = c.integer("head_dim", 1)
    check_rotary_dim(c, "rotary_dim", dim)
    q_width = c.integer("num_q_heads", 1) * dim * (2 if arguments.has_gate else 1)
    q_gate = c.tensor("q_gate", f"T {q_width}", FLOATS)
    c.tensor("k", f"T {c.integer('num_kv_heads', 1) * dim}", q_gate.dtype)
    c.tensor("q_weight", "D", FLOATS)
    c.tensor("k_weight", "D", FLOATS)
    check_eps(c, "eps")
    check_table(c, "cos_sin_cache")
    if arguments.mrope_axis_map is not None:
        check_axis_map(c, "mrope_axis_map")
    elif c.tensor("positions", None, INDICES).dim() == 2:
        fail("mrope_axis_map", "a tensor, since the positions have three axes", None)
    c.tensor("positions", "T" if arguments.mrope_axis_map is None else "3 T", INDICES)


def _check_values(a: Arguments) -> None:
    check_positions("positions", a.positions, a.cos_sin_cache)
    if a.mrope_axis_map is not None:
        check_range("mrope_axis_map", a.mrope_axis_map, 0, 2)


def _returns(a: Arguments) -> Any:
    tokens, dtype = a.q_gate.shape[0], a.q_gate.dtype
    gate = NewTensor((tokens, a.num_q_heads, a.head_dim), dtype) if a.has_gate else None
    return NewTensor((tokens, a.num_q_heads * a.head_dim), dtype), new_like(a.k), gate


GATED_NORM_ROPE = register_op(
    Op(
        "attention.fused_qk_gemma_rmsnorm_rope_gate",
        fused_qk_gemma_rmsnorm_rope_gate,
        check=_check,
        check_values=_check_values,
        roles={"q": "q_gate"},
        reference_graph_safe=True,
        returns=_returns,
        cases="kernelcat.ops.rope.cases.gated_norm_rope:CASES",
    )
)

register_triton(
    GATED_NORM_ROPE,
    "rope.gated_norm_rope:gated_norm_rope",
    KERNEL_FLOATS,
    description="Q, K and the gate in one launch",
    batch_invariant=True,
    # For gfx950, the LLVM of Triton 3.8 and 3.9 ends the process on some shapes, such as heads of 72 in fp32.
    capabilities={CapabilityRequirement.cuda(min_sm=(7, 5)), AMD["gfx942"]},
)
