"""attention.merge_state_triton: two partial results into one."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker
from kernelcat.ops.common.dtypes import FLOATS, FP8, KERNEL_FLOATS, narrow, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.merge.formula import merge_partials
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import given_or, new_like


def merge_state_triton(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output: Tensor | None = None,
    output_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Combine attention over two disjoint sets of keys into attention over their union.

    The outputs are `[T, H, D]` and the LSEs fp32 `[T, H]`, in natural log, with any strides. A side whose LSE is
    -inf or +inf is empty and its output is ignored; two empty sides give 0 and -inf. `output` and `output_lse` are
    written if given, and may be one of the inputs. Both are returned.
    """
    dtype = working_dtype(prefix_output, suffix_output)
    merged, lse = merge_partials(
        torch.stack([prefix_output.to(dtype), suffix_output.to(dtype)]),
        torch.stack([prefix_lse.to(dtype), suffix_lse.to(dtype)]),
    )
    output = torch.empty_like(prefix_output) if output is None else output
    output_lse = torch.empty_like(prefix_lse) if output_lse is None else output_lse
    return output.copy_(narrow(merged, output.dtype)), output_lse.copy_(lse)


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    lse_dtypes = {torch.float32, working_dtype(c.tensor("prefix_output", "T H D", FLOATS + FP8))}
    c.tensor("prefix_lse", "T H", lse_dtypes)
    c.tensor("suffix_output", "T H D", FLOATS + FP8)
    c.tensor("suffix_lse", "T H", lse_dtypes)
    c.tensor("output", "T H D", FLOATS + FP8, optional=True, written=True)
    c.tensor("output_lse", "T H", lse_dtypes, optional=True, written=True)


MERGE_STATE = register_op(
    Op(
        "attention.merge_state_triton",
        merge_state_triton,
        check=_check,
        writes=("output", "output_lse"),
        in_place=lambda a: [
            *(("output", part) for part in ("prefix_output", "suffix_output")),
            *(("output_lse", part) for part in ("prefix_lse", "suffix_lse")),
        ],
        roles={"prefix": "prefix_output", "suffix": "suffix_output", "out": "output"},
        reference_graph_safe=True,
        returns=lambda a: (
            given_or(a.output, new_like(a.prefix_output)),
            given_or(a.output_lse, new_like(a.prefix_lse)),
        ),
        infinities={"output_lse": -math.inf, "return[1]": -math.inf},
        cases="kernelcat.ops.merge.cases.merge_state:CASES",
    )
)

register_triton(
    MERGE_STATE,
    "merge.merge_state:merge_state",
    KERNEL_FLOATS,
    description="One pass, any strides",
    batch_invariant=True,
)
