"""Combining the ranks' partial attention results in decode context parallelism."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker
from kernelcat.ops.common.dtypes import FLOATS, FP8, KERNEL_FLOATS, narrow, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.merge.formula import merge_partials
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor, given_or


def _merge_shards(outputs: Tensor, lses: Tensor, base_e: bool) -> tuple[Tensor, Tensor]:
    """`merge_partials` for LSEs in base e or 2, of which NaN too marks an empty shard."""
    dtype, to_natural = working_dtype(outputs, lses), 1.0 if base_e else math.log(2)
    lses = lses.to(dtype).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    # The base is changed after subtracting the maximum, which keeps large LSEs exact.
    max_lse = lses.amax(0).nan_to_num(neginf=0.0)
    merged, total = merge_partials(outputs.to(dtype), (lses - max_lse) * to_natural)
    return merged, max_lse + total / to_natural


def correct_attn_out(
    out: Tensor,
    lses: Tensor,
    cp_rank: int,
    ctx: Any,
    new_output: Tensor | None = None,
    is_lse_base_on_e: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rescale this rank's partial output, so that a sum over the ranks gives full attention.

    `out` is `[B, H, D]` or `[B, 1, H, D]`. `lses` holds every rank's fp32 LSE as `[N, B, H]`, `[N, B, H, 1]` or
    `[N, 1, B, H]`, in **base 2** unless `is_lse_base_on_e`. NaN, +inf and -inf mark an empty shard, whose result is 0
    whatever `out` holds. `ctx` is a launch cache that is not needed here; pass None.

    Returns `new_output`, head-major `[H, B, D]` and if None allocated in `out`'s dtype, and the new `[B, H]` LSE of
    all the shards together, in the same base.
    """
    batch, (heads, dim) = len(out), out.shape[-2:]
    out, lses = out.reshape(batch, heads, dim), lses.reshape(len(lses), batch, heads)
    # Merging outputs that are 1 on this rank and 0 on the others gives this rank's weight.
    is_own = (torch.arange(len(lses), device=out.device) == cp_rank).to(working_dtype(out))
    weight, total = _merge_shards(is_own[:, None, None, None].expand(*lses.shape, 1), lses, is_lse_base_on_e)
    scaled = torch.where(lses[cp_rank, ..., None].isfinite(), out.to(weight.dtype) * weight, 0)
    new_output = out.new_empty(heads, batch, dim) if new_output is None else new_output
    return new_output.copy_(narrow(scaled.transpose(0, 1), new_output.dtype)), total.to(lses.dtype).contiguous()


def dcp_lse_combine_triton(
    recv_output: Tensor, recv_lse: Tensor, is_lse_base_on_e: bool = True, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Merge N ranks' partial outputs `[N, B, H, D]`, given their fp32 LSEs `[N, B, H]`, after an all-to-all exchange.

    The LSEs are in **base e**, or base 2 without `is_lse_base_on_e`. NaN, +inf and -inf mark an empty shard, whose
    output is ignored; where all are empty the result is 0 and -inf. Strides are free.

    Returns a new contiguous `[B, H, D]`, and with `return_lse` the merged `[B, H]` LSE in the same base, else None.
    """
    merged, total = _merge_shards(recv_output, recv_lse, is_lse_base_on_e)
    return narrow(merged, recv_output.dtype).contiguous(), total.to(recv_lse.dtype).contiguous() if return_lse else None


def _check_correct(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.flags("is_lse_base_on_e")
    out = c.tensor("out", "B 1 H D" if c.tensor("out", None, None).dim() == 4 else "B H D", FLOATS + FP8)
    lses = c.tensor("lses", None, {torch.float32, working_dtype(out)})
    if lses.dim() != 4:
        c.shape("lses", lses, "N B H")
    else:
        c.shape("lses", lses, "N 1 B H" if lses.shape[1:] == (1, c["B"], c["H"]) else "N B H 1")
    c.integer("cp_rank", 0, c["N"] - 1)
    c.tensor("new_output", "H B D", FLOATS + FP8, optional=True, written=True)


def _check_combine(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.flags("is_lse_base_on_e", "return_lse")
    outputs = c.tensor("recv_output", "N B H D", FLOATS + FP8)
    c.shape("recv_output", outputs, ">=1 B H D")
    c.tensor("recv_lse", "N B H", {torch.float32, working_dtype(outputs)})


def _corrected_returns(a: Arguments) -> Any:
    batch, (heads, dim) = a.out.shape[0], a.out.shape[-2:]
    return given_or(a.new_output, NewTensor((heads, batch, dim), a.out.dtype)), NewTensor((batch, heads), a.lses.dtype)


def _combined_returns(a: Arguments) -> Any:
    lse = NewTensor(a.recv_lse.shape[1:], a.recv_lse.dtype) if a.return_lse else None
    return NewTensor(a.recv_output.shape[1:], a.recv_output.dtype), lse


_BASE_2 = Feature("base_2", lambda a: not a.is_lse_base_on_e, {"is_lse_base_on_e": True})

CORRECT = register_op(
    Op(
        "attention.correct_attn_out",
        correct_attn_out,
        check=_check_correct,
        writes=("new_output",),
        roles={"part": "out", "out": "new_output"},
        features=(_BASE_2,),
        reference_graph_safe=True,
        returns=_corrected_returns,
        infinities={"return[1]": -math.inf},
        cases="kernelcat.ops.parallel.cases.combine:CORRECT",
    )
)

COMBINE = register_op(
    Op(
        "attention.dcp_lse_combine_triton",
        dcp_lse_combine_triton,
        check=_check_combine,
        roles={"parts": "recv_output"},
        features=(_BASE_2,),
        reference_graph_safe=True,
        returns=_combined_returns,
        infinities={"return[1]": -math.inf},
        cases="kernelcat.ops.parallel.cases.combine:COMBINE",
    )
)

for _op, _launcher in ((CORRECT, "correct_attn_out"), (COMBINE, "lse_combine")):
    register_triton(
        _op,
        f"parallel.combine:{_launcher}",
        KERNEL_FLOATS + FP8,
        features={"base_2"},
        description="The kernel of merge_states",
        batch_invariant=True,
    )
