"""attention.merge_states: any number of partial results into one."""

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
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor, given_or


def merge_states(
    outputs: Tensor, lses: Tensor, *, output: Tensor | None = None, output_lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Combine attention over N disjoint sets of keys into attention over their union.

    `outputs` is `[N, T, H, D]` and `lses` fp32 `[N, T, H]`, in natural log. Strides are free, so parts that are kept
    along another axis need only a `movedim`. A part whose LSE is -inf or +inf is empty and its output is ignored;
    where every part is empty, or N is 0, the result is 0 and -inf.

    Returns the merged `[T, H, D]` output and its `[T, H]` LSE: `output` and `output_lse` if given, which may be one
    of the parts, and otherwise new contiguous tensors in the inputs' dtypes.
    """
    dtype = working_dtype(outputs, lses)
    merged, lse = merge_partials(outputs.to(dtype), lses.to(dtype))
    output = outputs.new_empty(outputs.shape[1:]) if output is None else output
    output_lse = lses.new_empty(lses.shape[1:]) if output_lse is None else output_lse
    return output.copy_(narrow(merged, output.dtype)), output_lse.copy_(lse)


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    lse_dtypes = {torch.float32, working_dtype(c.tensor("outputs", "N T H D", FLOATS + FP8))}
    c.tensor("lses", "N T H", lse_dtypes)
    c.tensor("output", "T H D", FLOATS + FP8, optional=True, written=True)
    c.tensor("output_lse", "T H", lse_dtypes, optional=True, written=True)


def _returns(a: Arguments) -> Any:
    output, lse = NewTensor(a.outputs.shape[1:], a.outputs.dtype), NewTensor(a.lses.shape[1:], a.lses.dtype)
    return given_or(a.output, output), given_or(a.output_lse, lse)


MERGE_STATES = register_op(
    Op(
        "attention.merge_states",
        merge_states,
        check=_check,
        writes=("output", "output_lse"),
        in_place=lambda a: [("output", "outputs"), ("output_lse", "lses")],
        roles={"parts": "outputs", "out": "output"},
        reference_graph_safe=True,
        returns=_returns,
        infinities={"output_lse": -math.inf, "return[1]": -math.inf},
        cases="kernelcat.ops.merge.cases.merge_states:CASES",
    )
)

register_triton(
    MERGE_STATES,
    "merge.merge_states:merge_states",
    KERNEL_FLOATS + FP8,
    description="One pass, any strides",
    batch_invariant=True,
)
